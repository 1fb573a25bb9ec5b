"""FP8 and MXFP4 checkpoints: narrow floats, with scales in tensors beside them."""

from collections.abc import Mapping

from loadstone.formats.packed.claims import Claim
from loadstone.formats.tensors import TensorInfo

FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
FP8_SCALES = ("_scale_inv", "_scale")  # after the weight's own name
_FOR_ACTIVATIONS = ("activation_scale", ".input_scale", ".k_scale", ".v_scale")  # which only FP8 kernels round
_MXFP4_BLOCK = 32


def scaled_method(tensors: Mapping[str, TensorInfo], claims: list[Claim]) -> str:
    """fp8, mxfp4, or empty for any other checkpoint."""
    if any(claim.method == "mxfp4" for claim in claims) and any(name.endswith("_blocks") for name in tensors):
        return "mxfp4"
    narrow = [name for name, info in tensors.items() if info.dtype in FP8_TYPES]
    # NVFP4 has FP8 tensors too, as the scales of 4-bit values.
    are_weights = not any(name.endswith(FP8_SCALES) for name in narrow)
    return "fp8" if narrow and are_weights and any(c.method in ("fp8", "compressed-tensors") for c in claims) else ""


def float_shapes(tensors: Mapping[str, TensorInfo]) -> dict[str, tuple[int, ...]]:
    """Of each weight once it is unpacked, under the name that it then has."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, info in tensors.items():
        if name.endswith("_blocks") and len(info.shape) == 4:
            experts, outputs, blocks, _ = info.shape
            shapes[name.removesuffix("_blocks")] = experts, blocks * _MXFP4_BLOCK, outputs
        elif not _is_scale(name, tensors):
            shapes[name] = info.shape
    return shapes


def _is_scale(name: str, tensors: Mapping[str, TensorInfo]) -> bool:
    owners = [name.removesuffix(suffix) for suffix in FP8_SCALES if name.endswith(suffix)]
    if name.endswith("_scales"):
        owners.append(name.removesuffix("_scales") + "_blocks")
    return name.endswith(_FOR_ACTIVATIONS) or any(owner in tensors for owner in owners)
