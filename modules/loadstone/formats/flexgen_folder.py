"""FlexGen's `-np` folders: an OPT model as one NumPy file for each tensor, with no config."""

import tokenize
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from numpy.lib import format as npy

from loadstone.errors import BadFileError
from loadstone.formats.signatures import truncated
from loadstone.formats.tensors import FLOAT_TYPES, TensorInfo

TOKENIZER_REPOSITORY = "facebook/opt-125m"  # every OPT model has the same one
_TOKENS, _POSITIONS = "decoder.embed_tokens.weight", "decoder.embed_positions.weight"
_PARTS = (
    *(f"self_attn.{letter}_proj" for letter in ("q", "k", "v", "out")),
    *("self_attn_layer_norm", "fc1", "fc2", "final_layer_norm"),
)
# No tensor's shape tells the number of heads. These are the published OPT models', by width.
_HEADS = {768: 12, 2048: 32, 2560: 32, 4096: 32, 5120: 40, 7168: 56, 9216: 72, 12288: 96}
_OPT_TOKENS = 50272


def is_npy(start: bytes) -> bool:
    return start.startswith(npy.MAGIC_PREFIX)


def flexgen_files(names: Collection[str]) -> list[str]:
    """All that such a folder must hold, going by what it does. FlexGen never reads its copy named lm_head.weight."""
    if _TOKENS not in names and "decoder.layers.0.fc1.weight" not in names:
        return []
    numbers = [parts[2] for name in names if (parts := name.split("."))[:2] == ["decoder", "layers"] and parts[3:]]
    layers = 1 + max((int(number) for number in numbers if number.isdecimal() and len(number) < 4), default=0)
    modules = ["decoder.layer_norm", *(f"decoder.layers.{at}.{part}" for at in range(layers) for part in _PARTS)]
    return [_TOKENS, _POSITIONS, *(f"{module}.{kind}" for module in modules for kind in ("weight", "bias"))]


def tensor_name(file_name: str) -> str:
    return "model." + file_name.replace("decoder.layer_norm.", "decoder.final_layer_norm.")


def read_npy_header(path: Path) -> tuple[TensorInfo, int | None]:
    """The tensor, and where its values start, unless they are stored by columns."""
    with path.open("rb") as file:
        try:
            read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, by_columns, dtype = read(file)
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
            raise BadFileError(f"{path.name} is not a NumPy array ({error}). Convert the model again.") from None
        info, start = TensorInfo(dtype.name, shape, path), file.tell()
    if dtype.name not in FLOAT_TYPES or not dtype.isnative or min(shape, default=0) < 1:
        raise BadFileError(f"{path.name} holds {dtype} of shape {shape}, not weights. Convert the model again.")
    if start + info.size > path.stat().st_size:
        raise truncated(path, start + info.size)
    return info, None if by_columns else start


def published_config(tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """Empty unless the shapes are those of a published OPT model."""
    tokens, positions = (tensors[tensor_name(name)].shape for name in (_TOKENS, _POSITIONS))
    if tokens[0] != _OPT_TOKENS or tokens[-1] not in _HEADS:
        return {}
    return {
        "model_type": "opt", "vocab_size": tokens[0], "hidden_size": tokens[-1], "ffn_dim": 4 * tokens[-1],
        "num_hidden_layers": sum(name.endswith("fc1.weight") for name in tensors),
        "num_attention_heads": _HEADS[tokens[-1]], "max_position_embeddings": positions[0] - 2, "eos_token_id": 2,
    }  # fmt: skip
