"""RWKV's raw checkpoints, which have no config."""

from collections.abc import Mapping

from loadstone.errors import BadFileError
from loadstone.formats.tensors import TensorInfo

WORLD_ROWS = 65536
PILE_ROWS = (50277, 50304)


def is_rwkv(tensors: Mapping[str, TensorInfo]) -> bool:
    return "blocks.0.ln0.weight" in tensors or ("emb.weight" in tensors and "blocks.0.att.key.weight" in tensors)


def rwkv_version(tensors: Mapping[str, TensorInfo]) -> int:
    """Raises for a file that the `rwkv` package would fail on."""
    path = next(iter(tensors.values())).path
    if path.suffix != ".pth":
        raise BadFileError(f"{path.name} is an RWKV model. The rwkv package opens only PyTorch files named *.pth.")
    if "blocks.0.ffn.s_emb.weight" in tensors:
        raise BadFileError(f"{path.name} is RWKV's DeepEmbed variant, which Loadstone does not run. Use a plain one.")
    first = [name.removeprefix("blocks.0.") for name in tensors if name.startswith("blocks.0.") and ".ln0." not in name]
    blocks = {name.split(".")[1] for name in tensors if name.startswith("blocks.")}
    needed = [f"blocks.{block}.{name}" for block in range(len(blocks)) for name in first]
    needed += [
        "emb.weight",
        "head.weight",
        *(f"{n}.{p}" for n in ("blocks.0.ln0", "ln_out") for p in ("weight", "bias")),
    ]
    if missing := next((name for name in needed if name not in tensors), None):
        raise BadFileError(f"{path.name} lacks {missing}. Download it again.")
    marks = ((7, "att.r_k"), (6, "att.time_maa_x"), (5, "att.ln_x.weight"))
    return next((version for version, name in marks if name in first), 4)
