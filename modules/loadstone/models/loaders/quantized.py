"""The loaders that keep weights quantized on PyTorch: `gptq` and `awq`, `8bit` and `4bit`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from loadstone.errors import LoadError
from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.packed.layer import PackedLayer
from loadstone.formats.packed.standard import fills_whole_words, is_standard, rewrite_codes, rewritten_size
from loadstone.formats.weights import WeightReader
from loadstone.models.loaders.base import LoadContext, Loader, opening
from loadstone.models.loaders.options import HINTS, loader_options
from loadstone.models.loaders.pytorch import PLACED_OPTIONS, plan_torch
from loadstone.models.loaders.repack_cache import plan_conversion, source_identity
from loadstone.models.loaders.weight_formats import WeightFormat
from loadstone.models.plan import LoadPlan
from loadstone.tasks import Report

KERNEL_ENVIRONMENT = {
    "GPTQMODEL_CPU_WORKERS": "2",  # it refuses to start on two cores unless told
    "TORCHDYNAMO_DISABLE": "1",  # its slowest kernels would otherwise compile for minutes during a reply
}


def plan_kernels(context: LoadContext) -> LoadPlan:
    context.require("gptqmodel")
    checkpoint, rewrite = context.checkpoint, None
    if others := [layer for layer in checkpoint.packed.values() if fills_whole_words(layer) and not is_standard(layer)]:
        name = f"{source_identity(list(context.entry.files), 'standard')}.safetensors"
        write = partial(_rewrite, checkpoint, others)
        rewrite = plan_conversion(context, name, rewritten_size(others), write, "gptqmodel")
    # On a CPU the kernels are seven times faster in bfloat16. On a GPU the fast ones need float16.
    label = f"GPTQModel's kernels for {context.entry.precision}"
    weight_format = WeightFormat("float16", "bfloat16", label, packed_bits(checkpoint), unpacks=0, converts=16)
    load_plan = plan_torch(context, weight_format, kernels=True, rewritten=rewrite.path if rewrite else None)
    return replace(load_plan, environment=KERNEL_ENVIRONMENT, conversions=(rewrite,) if rewrite else ())


def packed_bits(checkpoint: Checkpoint) -> float:
    stored = sum(info.size for name, info in checkpoint.tensors.items()) - sum(
        i.size for i in checkpoint.plain.values()
    )
    return 8 * stored / sum(layer.outputs * layer.inputs for layer in checkpoint.packed.values())


def _rewrite(checkpoint: Checkpoint, layers: list[PackedLayer], target: Path, report: Report) -> None:
    rewrite_codes(layers, WeightReader(checkpoint.tensors), target, report)


def plan_bitsandbytes(context: LoadContext, bits: int) -> LoadPlan:
    context.require("bitsandbytes")
    kind, double = context.options.get("quant_type", "nf4"), context.options.get("double_quant") == "on"
    settings: dict[str, object] = {"load_in_8bit": True}
    if bits == 4:
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": double}
    if context.checkpoint.bitsandbytes:
        if given := sorted(context.options.keys() & {"quant_type", "double_quant"}):
            raise LoadError(f"{context.entry.name} was saved quantized, so {given[0]} cannot be changed. Unset it.")
        settings, label = {}, f"bitsandbytes {bits}-bit, as saved"
    else:
        label = f"quantized by bitsandbytes to {'8-bit' if bits == 8 else str(kind).upper()}"
        label += " with double quantization" if double else ""
    on_gpu = "bfloat16" if context.entry.precision == "bfloat16" else "float16"
    stored = 8 if bits == 8 else 4.127 if double else 4.5  # a float32 for each 64 weights, unless those are rounded too
    return plan_torch(
        context, WeightFormat(on_gpu, "float32", label, stored, unpacks=4, converts=12), bitsandbytes=settings
    )


def _kernel_loader(name: str) -> Loader:
    description = f"{name.upper()} and compressed-tensors weights on PyTorch, with GPTQModel's kernels."
    opens = opening(name, "compressed-tensors")
    return Loader(name, description, (*PLACED_OPTIONS, *HINTS), plan_kernels, opens, ("torch", "gptqmodel"))


GPTQ, AWQ = _kernel_loader("gptq"), _kernel_loader("awq")
EIGHT_BIT = Loader(
    "8bit", "bitsandbytes at 8 bits: half the memory of fp16, and slower.", PLACED_OPTIONS,
    partial(plan_bitsandbytes, bits=8), opening("float", "8bit"), ("torch", "bitsandbytes"),
)  # fmt: skip
FOUR_BIT = Loader(
    "4bit",
    "bitsandbytes at 4 bits: a quarter of the memory of fp16.",
    (*PLACED_OPTIONS, *loader_options("quant_type", "double_quant")),
    partial(plan_bitsandbytes, bits=4),
    opening("float", "4bit"),
    ("torch", "bitsandbytes"),
)
