"""What a checkpoint's config files say of its quantization. The tensors decide; this is the cross-check."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from loadstone.errors import BadFileError
from loadstone.formats.packed.layer import Layout, PackedLayer

_METHODS = ("gptq", "awq", "compressed-tensors")
_AWQ_LAYOUTS = {"gemm": Layout.GEMM, "gemv": Layout.GEMV, "gemv_fast": Layout.GEMV_FAST}
_KNOWN_FORMATS = {"", "gptq", "gptq_v2", "pack-quantized", "exllama", "ipex", "llm-awq", *_AWQ_LAYOUTS}
OTHER_VERSION = "Use a GPTQ, AWQ or GGUF version of the model."


@dataclass(frozen=True)
class Claim:
    file: str
    values: Mapping[str, Any]

    @property
    def format(self) -> str:
        return str(self._first("checkpoint_format", "format", "version") or "").strip().lower()

    @property
    def method(self) -> str:
        return (
            str(self._first("quant_method", "method") or ("awq" if self.format in _AWQ_LAYOUTS else "")).strip().lower()
        )

    @property
    def bits(self) -> int | None:
        return _whole(self._uniform().get("num_bits", self._first("bits", "w_bit", "wbits")))

    @property
    def group_size(self) -> int | None:
        return _whole(self._uniform().get("group_size", self._first("group_size", "q_group_size")))

    @property
    def symmetric(self) -> bool:
        return self._uniform().get("symmetric", self.values.get("sym")) is True

    @property
    def act_order(self) -> bool:
        shuffled = (
            self.values.get("desc_act") is True and not self.values.get("static_groups") and self.group_size != -1
        )
        return shuffled or self._uniform().get("actorder") in ("group", True)

    @property
    def by_gptqmodel(self) -> bool:
        meta = self.values.get("meta")
        return isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer")).lower()

    def refuse_if_unsupported(self) -> None:
        if what := self.unsupported():
            raise BadFileError(f"{self.file} describes {what}, which Loadstone does not read. {OTHER_VERSION}")

    def check(self, layer: PackedLayer, file: str) -> None:
        def contradiction(said: str, found: str) -> BadFileError:
            return BadFileError(
                f"{self.file} says {said}, but {layer.path} in {file} {found}. "
                f"Use the {self.file} that came with these weights."
            )

        if self.method not in ("", layer.layout.method):
            raise contradiction(self.method, f"is {layer.layout.method}")
        claimed = _AWQ_LAYOUTS.get(self.format, layer.layout)
        if claimed is not layer.layout and "llm" not in str(self.values.get("backend")).lower():
            raise contradiction(claimed.name, f"is laid out as {layer.layout.name}")
        # Per-layer overrides are patterns from the file, which need not be run: the tensors say the same.
        if self.values.get("dynamic") or layer.path.endswith("lm_head"):
            return
        if self.bits not in (None, layer.bits):
            raise contradiction(f"{self.bits} bits", f"has {layer.bits}")
        size = self.group_size
        if size and layer.group_size and (layer.inputs if size < 0 else min(size, layer.inputs)) != layer.group_size:
            raise contradiction(f"groups of {size}", f"has groups of {layer.group_size}")

    def unsupported(self) -> str | None:
        values = self.values
        if values.get("is_marlin_format") or "marlin" in (self.format, self.method):
            return "Marlin's layout"
        if self.method in ("fp8", "mxfp4"):  # a checkpoint that has such tensors does not come this far
            return f"{self.method} quantization for weights of another type"
        if self.method not in ("", *_METHODS):
            return f"{self.method} quantization"
        if self.format not in _KNOWN_FORMATS:
            return f"the {self.format} layout"
        if "int32" not in str(values.get("pack_dtype", "int32")) and self.format not in ("gemv_fast", "llm-awq"):
            return f"codes packed in {values['pack_dtype']}"
        if values.get("rotation") or values.get("transform_config"):
            return "rotated weights"
        for group in self._groups():
            if group.get("input_activations") or group.get("output_activations"):
                return "quantized activations"
            if isinstance(weights := group.get("weights"), dict) and weights.get("type", "int") != "int":
                return f"weights of the type {weights['type']}"
        return None

    def _groups(self) -> list[Mapping[str, Any]]:
        groups = self.values.get("config_groups")
        return [group for group in groups.values() if isinstance(group, dict)] if isinstance(groups, dict) else []

    def _uniform(self) -> Mapping[str, Any]:
        """compressed-tensors' settings for weights, if there is one set for all."""
        groups = self._groups()
        return groups[0]["weights"] if len(groups) == 1 and isinstance(groups[0].get("weights"), dict) else {}

    def _first(self, *keys: str) -> object:
        return next((self.values[key] for key in keys if self.values.get(key) is not None), None)


def zeros_less_one(claims: list[Claim]) -> Literal["field", "word"] | None:
    """GPTQ's two formats have the same names and shapes, so only the config tells them apart."""
    formats = {claim.format: claim.file for claim in claims if claim.format in ("gptq", "gptq_v2")}
    if len(formats) > 1:
        raise BadFileError(
            f"{formats['gptq']} says that the format is gptq, and {formats['gptq_v2']} says gptq_v2. "
            "Use the files that came with these weights."
        )
    return None if "gptq_v2" in formats else "word" if any(claim.by_gptqmodel for claim in claims) else "field"


def _whole(value: object) -> int | None:
    digits = str(value).removesuffix(".0")[:12]
    return int(digits) if digits.removeprefix("-").isdecimal() else None
