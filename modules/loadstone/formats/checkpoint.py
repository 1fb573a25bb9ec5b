"""A transformers-style model as its headers describe it: a config, float tensors and packed layers."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from loadstone.errors import BadFileError
from loadstone.formats.packed.claims import Claim
from loadstone.formats.packed.detection import find_packed_layers
from loadstone.formats.packed.layer import PackedLayer
from loadstone.formats.scaled_floats import float_shapes, scaled_method
from loadstone.formats.tensors import TensorInfo
from loadstone.units import format_names

# Old checkpoints store causal masks and rotary frequencies, which are computed anew.
_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")
_SCALED_BITS = {"fp8": 8, "mxfp4": 4}


@dataclass(frozen=True)
class Checkpoint:
    config: Mapping[str, Any]  # without what it said of packed layers
    tensors: Mapping[str, TensorInfo]  # all that is stored
    packed: Mapping[str, PackedLayer] = field(default_factory=dict)  # by the name of the weight that each stands for
    bitsandbytes: int = 0  # its bits, if that library saved the weights
    symmetric: bool = False  # these two are only what the config says, for estimates
    act_order: bool = False
    by_gptqmodel: bool = False
    scaled: str = ""  # fp8 or mxfp4. The config then keeps its quantization_config

    @property
    def plain(self) -> dict[str, TensorInfo]:
        """The parameters that are not part of a packed layer."""
        parts = {f"{layer.path}.{suffix}" for layer in self.packed.values() for suffix in layer.layout.suffixes}
        return {name: info for name, info in self.tensors.items() if name not in parts and not name.endswith(_BUFFERS)}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every weight as a float. A packed layer's is [outputs, inputs]."""
        plain = float_shapes(self.plain) if self.scaled else {name: info.shape for name, info in self.plain.items()}
        return plain | {name: (layer.outputs, layer.inputs) for name, layer in self.packed.items()}

    @property
    def method(self) -> str | None:
        if self.bitsandbytes:
            return f"{self.bitsandbytes}bit"
        return next((layer.layout.method for layer in self.packed.values()), self.scaled or None)

    @property
    def bits(self) -> int:
        """Of most packed layers."""
        counts = Counter(layer.bits for layer in self.packed.values())
        return counts.most_common(1)[0][0] if counts else _SCALED_BITS.get(self.scaled, self.bitsandbytes)

    @property
    def parameters(self) -> int:
        if self.bitsandbytes:  # 4-bit weights are stored two to a byte
            weights = (info for name, info in self.plain.items() if name.endswith((".weight", ".bias")))
            return sum(info.elements * (2 if info.dtype == "uint8" else 1) for info in weights)
        return sum(map(math.prod, self.shapes.values()))

    @property
    def stores_linears_transposed(self) -> bool:
        """GPT-2's Conv1D keeps a float weight as [inputs, outputs]. Packed, it is like any other."""
        return self.config.get("model_type") in ("gpt2", "openai-gpt")

    def lacks(self, names: list[str]) -> str:
        files = sorted({info.path for info in self.tensors.values()})
        where = files[0].name if len(files) == 1 else files[0].parent.name
        return f"The weights in {where} lack {format_names(names, 3)}."


def describe_checkpoint(
    config: Mapping[str, Any], tensors: Mapping[str, TensorInfo], claims: list[Claim], group_hint: int | None = None
) -> Checkpoint:
    if bits := _bitsandbytes_bits(tensors, claims):
        return Checkpoint({**config, "quantization_config": claims[-1].values}, tensors, bitsandbytes=bits)
    if scaled := scaled_method(tensors, claims):
        return Checkpoint({**config, "quantization_config": claims[-1].values}, tensors, scaled=scaled)
    for claim in claims:
        claim.refuse_if_unsupported()
    embeddings = [info.shape[1] for info in tensors.values() if len(info.shape) == 2 and info.dtype != "int32"]
    width = next(
        (config[key] for key in ("hidden_size", "n_embd", "d_model") if key in config), max(embeddings, default=0)
    )
    layers = find_packed_layers(tensors, claims, width if isinstance(width, int) else 0, group_hint)
    if claims and tensors and not layers:
        raise BadFileError(
            f"{claims[0].file} says that the weights are quantized, but {_first_file(tensors)} has no packed layer. "
            f"Use the {claims[0].file} that came with these weights, or remove what it says of quantization."
        )
    own = {key: value for key, value in config.items() if key not in ("quantization_config", "compression_config")}
    packed = {f"{path}.weight": layer for path, layer in layers.items()}
    return Checkpoint(
        own,
        tensors,
        packed,
        symmetric=any(claim.symmetric for claim in claims),
        act_order=any(claim.act_order for claim in claims),
        by_gptqmodel=any(claim.by_gptqmodel for claim in claims),
    )


def _bitsandbytes_bits(tensors: Mapping[str, TensorInfo], claims: list[Claim]) -> int:
    bits = next((4 if "__" in n else 8 for n in tensors if n.endswith(".SCB") or ".bitsandbytes__" in n), 0)
    said = claims[-1].values if claims else {}
    claimed = next((b for b in (4, 8) if said.get(f"load_in_{b}bit") or said.get(f"_load_in_{b}bit")), 0)
    if bits != claimed:
        raise BadFileError(
            f"config.json {f'says {claimed}-bit' if claimed else 'does not mention'} bitsandbytes, but "
            f"{_first_file(tensors)} holds {f'its {bits}-bit weights' if bits else 'no such weights'}. "
            "Use the config.json that came with these weights."
        )
    return bits


def _first_file(tensors: Mapping[str, TensorInfo]) -> str:
    return next((info.path.name for info in tensors.values()), "the weights' file")
