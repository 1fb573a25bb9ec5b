"""Small random recurrent models."""

import gguf
import numpy as np
import torch
from safetensors.numpy import load_file

from tests.support import models

WIDTH, HEADS = 64, 2


def _block_shapes(version):
    vector, square, by_head = (1, 1, WIDTH), (WIDTH, WIDTH), (HEADS, WIDTH // HEADS)
    shapes = {f"{norm}.{part}": (WIDTH,) for norm in ("ln1", "ln2") for part in ("weight", "bias")}
    shapes |= {f"att.{name}.weight": square for name in ("key", "value", "receptance", "output")}
    shapes |= {"ffn.key.weight": (4 * WIDTH, WIDTH), "ffn.value.weight": (WIDTH, 4 * WIDTH)}
    if version > 4:
        shapes |= {"att.ln_x.weight": (WIDTH,), "att.ln_x.bias": (WIDTH,)}
    if version == 7:
        vectors = [*(f"att.x_{x}" for x in "rwkvag"), "att.w0", "att.a0", "att.v0", "att.k_k", "att.k_a", "ffn.x_k"]
        shapes |= {f"att.{x}1": (WIDTH, 8) for x in "wavg"} | {f"att.{x}2": (8, WIDTH) for x in "wavg"}
        return shapes | dict.fromkeys(vectors, vector) | {"att.r_k": by_head}
    mix, letters = {4: ("mix", "kvr"), 5: ("mix", "kvrg"), 6: ("maa", "xwkvrg")}[version]
    shapes |= {f"att.time_{mix}_{x}": vector for x in letters} | {f"ffn.time_{mix}_{x}": vector for x in "kr"}
    shapes["ffn.receptance.weight"] = square
    if version == 4:
        return shapes | {"att.time_decay": (WIDTH,), "att.time_first": (WIDTH,)}
    shapes |= {
        "att.gate.weight": square,
        "att.time_faaaa": by_head,
        "att.time_decay": by_head if version == 5 else vector,
    }
    if version == 6:
        shapes |= {"att.time_maa_w1": (WIDTH, 40), "att.time_maa_w2": (5, 8, WIDTH)}
        shapes |= {"att.time_decay_w1": (WIDTH, 8), "att.time_decay_w2": (8, WIDTH)}
    return shapes


def write_rwkv(path, version, rows=65536):
    shapes = {"emb.weight": (rows, WIDTH), "head.weight": (rows, WIDTH)}
    shapes |= {f"{norm}.{part}": (WIDTH,) for norm in ("blocks.0.ln0", "ln_out") for part in ("weight", "bias")}
    shapes |= {f"blocks.{block}.{name}": shape for block in range(2) for name, shape in _block_shapes(version).items()}
    random = torch.Generator().manual_seed(version)
    state = {name: torch.randn(shape, generator=random) * 0.15 for name, shape in shapes.items()}
    for name, tensor in state.items():
        tensor += 1 if "ln" in name and name.endswith("weight") else -2 if name.endswith("time_decay") else 0
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({name: tensor.bfloat16() for name, tensor in state.items()}, path)
    return path


def write_mamba_gguf(path, folder):
    """From a folder of transformers' Mamba, 128 wide, with states of 8."""
    writer, names = gguf.GGUFWriter(path, "mamba"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.MAMBA, 2)
    sizes = {"context_length": 4096, "embedding_length": 128, "feed_forward_length": 0, "attention.head_count": 0,
             "block_count": 2, "ssm.conv_kernel": 4, "ssm.inner_size": 256, "ssm.state_size": 8,
             "ssm.time_step_rank": 8}  # fmt: skip
    for key, value in sizes.items():
        writer.add_uint32(f"mamba.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    models.add_byte_pairs(writer, folder)
    for name, values in load_file(folder / "model.safetensors").items():
        target = names.get_name(name, (".weight", ".bias"))
        writer.add_tensor(target, -np.exp(values) if name.endswith("A_log") else values.squeeze())
    return models.finish_gguf(writer, path)
