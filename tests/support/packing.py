"""Writes each packed layout the slow, literal way, from its description."""

import json
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.data import copy_model, edit_json, read_json


@dataclass
class Layer:
    bits: int
    codes: np.ndarray  # [outputs, inputs]
    scales: np.ndarray  # [outputs, groups], float16
    zeros: np.ndarray
    groups: np.ndarray  # [inputs]

    @property
    def weights(self):
        return (self.codes - self.zeros[:, self.groups]).astype(np.float32) * self.scales[:, self.groups]


def quantize(weights, bits=4, group_size=32, *, symmetric=True, act_order=False):
    """Round to nearest."""
    groups, top = np.arange(weights.shape[1]) // group_size, 2**bits - 1
    if act_order:
        groups = np.random.default_rng(0).permutation(groups)
    parts = [weights[:, groups == group].astype(np.float32) for group in range(groups.max() + 1)]
    low, high = (np.stack([reduce(part, axis=1, initial=0) for part in parts], 1) for reduce in (np.min, np.max))
    scales = np.maximum((2 * np.maximum(high, -low) if symmetric else high - low) / top, 1e-4).astype(np.float16)
    zeros = (np.full(scales.shape, 2 ** (bits - 1)) if symmetric else np.round(-low / scales).clip(0, top)).astype(int)
    codes = (np.round(weights / scales[:, groups]) + zeros[:, groups]).clip(0, top).astype(int)
    return Layer(bits, codes, scales, zeros, groups)


def words(rows, bits):
    """Each row as one little-endian number, cut into 32-bit words."""
    length = -(-rows.shape[1] * bits // 32) * 4
    numbers = (sum(code << (bits * at) for at, code in enumerate(row)) for row in rows.tolist())
    return np.array([np.frombuffer(number.to_bytes(length, "little"), np.int32) for number in numbers])


def gptq(layer, zero_format="v1"):
    zeros = words((layer.zeros.T - (zero_format != "v2")) % 2**layer.bits, layer.bits)
    if zero_format == "gptqmodel" and layer.bits != 3:
        zeros = words(layer.zeros.T, layer.bits) - {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[layer.bits]
    return {"qweight": words(layer.codes, layer.bits).T, "qzeros": zeros, "scales": layer.scales.T,
            "g_idx": layer.groups.astype(np.int32)}  # fmt: skip


def gptq_without_index(layer):
    tensors = gptq(layer)
    return {"qweight": tensors["qweight"], "qzeros": tensors["qzeros"], "scales": layer.scales.T.astype(np.float32)}


def oldest_gptq(layer):
    scales = layer.scales.astype(np.float32)
    return {"qweight": gptq(layer)["qweight"], "scales": scales, "zeros": (scales * layer.zeros).astype(np.float32)}


def gemm(layer):
    order = [start + offset for start in range(0, len(layer.codes), 8) for offset in (0, 2, 4, 6, 1, 3, 5, 7)]
    return {
        "qweight": words(layer.codes[order].T, 4),
        "qzeros": words(layer.zeros[order].T, 4),
        "scales": layer.scales.T,
    }


def _padded(layer, values):
    multiple = 8 * {32: 4, 64: 2}.get(np.bincount(layer.groups).max(), 1)
    return np.pad(values, ((0, 0), (0, -values.shape[1] % multiple)))


def gemv(layer):
    zeros = words(_padded(layer, layer.zeros), 4)
    return {"qweight": words(layer.codes, 4), "qzeros": zeros, "scales": _padded(layer, layer.scales)}


def gemv_fast(layer):
    n, k = np.indices(layer.codes.shape)
    packed = np.zeros((len(layer.codes) // 4, layer.codes.shape[1]), np.uint16)
    column = 64 * (k // 64) + 16 * (n % 4) + 8 * (k % 64 // 32) + k % 8
    np.bitwise_or.at(packed, (n // 4, column), (layer.codes << 4 * (k % 32 // 8)).astype(np.uint16))
    offsets = (-layer.scales.astype(np.float32) * layer.zeros).astype(np.float16)
    return {"qweight": packed.view(np.int16), "scales": _padded(layer, layer.scales).T,
            "scaled_zeros": _padded(layer, offsets).T}  # fmt: skip


def compressed(layer):
    return {"weight_packed": words(layer.codes, layer.bits), "weight_scale": layer.scales,
            "weight_zero_point": words(layer.zeros.T, layer.bits).T, "weight_g_idx": layer.groups.astype(np.int32),
            "weight_shape": np.array(layer.codes.shape)}  # fmt: skip


def save(tensors, path):
    save_file({name: np.ascontiguousarray(values) for name, values in tensors.items()}, path, {"format": "pt"})
    return path


def packed_copy(source, target, layout=gptq, config=None, choose=lambda name: {}, **settings):
    """Quantizes a float folder's layers. Returns a float twin, beside `target`'s model folder, for transformers."""
    floats, packed = load_file(source / "model.safetensors"), {}
    transposed = read_json(source / "config.json")["model_type"] == "gpt2"
    for name, values in floats.items():
        own = choose(name)
        if values.ndim != 2 or not any(part.isdigit() for part in name.split(".")) or own is None:
            packed[name] = values
            continue
        layer = quantize(values.T if transposed else values, **settings | own)
        floats[name] = layer.weights.T if transposed else layer.weights
        packed |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in layout(layer).items()}
    save(packed, copy_model(target, source) / "model.safetensors")
    if config:
        edit_json(target / "config.json", quantization_config=json.loads(json.dumps(config)))
    twin = copy_model(target.with_name(f".{target.name}-twin"), source)
    return save(floats, twin / "model.safetensors").parent
