"""Tells packed layers' layouts, bits and group sizes from the names and shapes of their tensors."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from loadstone.errors import BadFileError
from loadstone.formats.packed.bits import WIDTHS
from loadstone.formats.packed.claims import OTHER_VERSION, Claim, zeros_less_one
from loadstone.formats.packed.layer import Layout, PackedLayer
from loadstone.formats.tensors import FLOAT_TYPES, TensorInfo
from loadstone.formats.weights import read_small_tensors

Shapes = dict[str, tuple[int, ...]]
_OTHER_LAYOUTS = {".B": "Marlin", ".q_weight": "EXL2", ".trellis": "EXL3", ".W_q": "HQQ"}
_SUFFIXES = {suffix for layout in Layout for suffix in layout.suffixes}
_OPTIONAL = ("g_idx", "weight_g_idx", "weight_zero_point")
_USUAL_GROUP_SIZES = [2**power for power in range(3, 13)]


def find_packed_layers(
    tensors: Mapping[str, TensorInfo], claims: list[Claim], width: int, group_hint: int | None
) -> dict[str, PackedLayer]:
    """`width` is the model's hidden size, which the oldest GPTQ files cannot be read without."""
    for name, info in tensors.items():
        if kind := next((kind for suffix, kind in _OTHER_LAYOUTS.items() if name.endswith(suffix)), None):
            raise BadFileError(
                f"{info.path.name} is in {kind}'s layout, which Loadstone does not read. {OTHER_VERSION}"
            )
    # Any of these marks a layer, so that one which has lost its codes is noticed.
    marks = (".qweight", ".qzeros", ".scaled_zeros", ".weight_packed")
    paths = dict.fromkeys(name.rpartition(".")[0] for name in tensors if name.endswith(marks))
    parts = {path: {s: tensors[f"{path}.{s}"] for s in _SUFFIXES if f"{path}.{s}" in tensors} for path in paths}
    sizes = read_small_tensors({name: info for name, info in tensors.items() if name.endswith(".weight_shape")})
    rows = Counter(own["qweight"].shape[:1] for own in parts.values() if "zeros" in own and "qweight" in own)
    oldest_bits = 32 * sum(rows.most_common(1)[0][0]) // width if rows and width else 0  # most layers read that width
    is_gptq = any(claim.method == "gptq" for claim in claims)

    layers, counts = {}, {}
    for path, own in parts.items():
        file = next(iter(own.values())).path.name
        try:
            layer, counts[path] = _measure(path, own, is_gptq, oldest_bits, sizes.get(f"{path}.weight_shape"))
        except KeyError as missing:
            raise BadFileError(f"{file} lacks {path}.{missing.args[0]}. Download the model again.") from None
        except (ValueError, TypeError, ZeroDivisionError):
            shapes = ", ".join(f"{suffix} {info.dtype} {list(info.shape)}" for suffix, info in sorted(own.items()))
            raise BadFileError(
                f"{path} in {file} is in no layout that Loadstone reads ({shapes}). {OTHER_VERSION}"
            ) from None
        layers[path] = replace(layer, zeros_less_one=zeros_less_one(claims)) if layer.layout is Layout.GPTQ else layer

    hints = [size for size in (*(claim.group_size for claim in claims), group_hint) if size and size > 0]
    layers = _with_group_sizes(layers, counts, hints)
    for path, layer in layers.items():
        for claim in claims:
            claim.check(layer, parts[path][layer.layout.suffixes[0]].path.name)
    return layers


def _measure(
    path: str, own: Mapping[str, TensorInfo], is_gptq: bool, oldest_bits: int, size: list[int] | None
) -> tuple[PackedLayer, int]:
    """The layer, and how many groups it has: 0 where padding hides that."""
    if "weight_packed" in own:
        return _measure_compressed(path, own, size)
    (rows, columns), scales = own["qweight"].shape, own["scales"].shape
    wanted: Shapes
    if own["qweight"].dtype == "int16":
        layer, groups = PackedLayer(path, Layout.GEMV_FAST, 4 * rows, columns, 4), 0
        wanted = dict.fromkeys(("scales", "scaled_zeros" if "scaled_zeros" in own else "qzeros"), (scales[0], 4 * rows))
        _require(columns % 64 == 0 and all(own[suffix].dtype in FLOAT_TYPES for suffix in wanted))
    elif "zeros" in own:
        layer, groups = PackedLayer(path, Layout.OLDEST_GPTQ, columns, 32 * rows // oldest_bits, oldest_bits), 1
        wanted = dict.fromkeys(("scales", "zeros"), (columns, 1) if len(scales) == 2 else (columns,))
    elif scales[0] == rows and "g_idx" not in own and not (is_gptq and scales[1] == columns):
        layer, groups = PackedLayer(path, Layout.GEMV, rows, 8 * columns, 4), 0
        wanted = {"scales": (rows, 8 * own["qzeros"].shape[-1]), "qzeros": (rows, scales[1] // 8)}
    elif scales[1:] == (columns,):
        bits = 32 * own["qzeros"].shape[-1] // columns
        layer, groups = PackedLayer(path, Layout.GPTQ, columns, 32 * rows // bits, bits), scales[0]
        wanted = {"qzeros": (groups, columns * bits // 32), "g_idx": (layer.inputs,)}
        _require(32 * rows % bits == columns * bits % 32 == 0)
    else:
        layer, groups = PackedLayer(path, Layout.GEMM, 8 * columns, rows, 4), scales[0]
        wanted = {"scales": (groups, 8 * columns), "qzeros": (groups, columns)}
    words = [own[suffix].dtype for suffix in ("qweight", "qzeros") if suffix in own]
    _require(layer.layout is Layout.GEMV_FAST or set(words) == {"int32"})
    return _checked(layer, own, wanted), groups


def _measure_compressed(path: str, own: Mapping[str, TensorInfo], size: list[int] | None) -> tuple[PackedLayer, int]:
    _require(own["weight_shape"].shape == (2,) and own["weight_packed"].dtype == "int32")
    outputs, inputs = size or []
    (_, columns), (_, groups) = own["weight_packed"].shape, own["weight_scale"].shape
    bits = next((bits for bits in (2, 4, 8) if -(-inputs * bits // 32) == columns), 0)
    wanted: Shapes = {"weight_packed": (outputs, columns), "weight_scale": (outputs, groups), "weight_g_idx": (inputs,)}
    packed_points = "weight_zero_point" in own and own["weight_zero_point"].dtype == "int32"
    wanted["weight_zero_point"] = (-(-outputs * bits // 32) if packed_points else outputs, groups)
    return _checked(PackedLayer(path, Layout.COMPRESSED, outputs, inputs, bits), own, wanted), groups


def _checked(layer: PackedLayer, own: Mapping[str, TensorInfo], wanted: Shapes) -> PackedLayer:
    _require(layer.bits in WIDTHS and all(info.elements for info in own.values()))
    _require(
        all(own[suffix].shape == shape for suffix, shape in wanted.items() if suffix in own or suffix not in _OPTIONAL)
    )
    return layer


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _with_group_sizes(
    layers: dict[str, PackedLayer], counts: dict[str, int], hints: list[int]
) -> dict[str, PackedLayer]:
    """A last group may be short, so one layer can fit several sizes. One that fits all layers is the likeliest."""

    def fits(size: int, path: str) -> bool:
        return -(-layers[path].inputs // size) == counts[path]

    counted = [path for path in layers if counts[path]]
    even = {path: -(-layers[path].inputs // counts[path]) for path in counted}
    candidates = dict.fromkeys([*hints, *_USUAL_GROUP_SIZES, *even.values()])
    common = [size for size in candidates if all(fits(size, path) for path in counted)]
    for path in counted:
        size = next(
            size
            for size in (*common, *hints, *_USUAL_GROUP_SIZES, even[path])
            if fits(size, path) or size == even[path]
        )
        layers[path] = replace(layers[path], group_size=min(size, layers[path].inputs))
    return layers
