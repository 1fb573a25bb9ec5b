"""The GGUF file that llama.cpp runs for a model: its own, a converted one, or a repacked one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from loadstone.converter.job import TESTED_TYPES, ConverterJob, add_vocabulary
from loadstone.files import read_object
from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.formats.gguf_types import SUMMARY_KEY, Storage
from loadstone.formats.mapping import MAPPERS, map_checkpoint
from loadstone.formats.mapping.rules import Metadata, UnmappableError
from loadstone.formats.model_types import stated_text_config, text_config
from loadstone.formats.old_ggml import convert_old_ggml
from loadstone.formats.repack import REPACK_VERSION, Repack
from loadstone.formats.vision import can_see
from loadstone.install.packages import LLAMA_CPP
from loadstone.models.loaders.base import LoadContext, UnsuitableError
from loadstone.models.loaders.repack_cache import convert, plan_conversion, source_identity, unmappable
from loadstone.models.memory.context import wanted_context
from loadstone.models.plan import Conversion
from loadstone.runtimes.configs import TokenizerSource


@dataclass(frozen=True)
class GgufSource:
    path: Path
    sizes: Mapping[str, int]  # of each tensor
    summary: str
    notes: tuple[str, ...] = ()
    conversion: Conversion | None = None  # that makes it, unless it is the model's own file


def gguf_source(context: LoadContext, bits: int = 0) -> GgufSource:
    """Float weights are rounded to `bits`, if that is given."""
    entry = context.entry
    if entry.format == "gguf":
        return GgufSource(entry.path, entry.gguf_sizes, str(entry.precision))
    if entry.format == "ggml":
        return _converted(context)
    try:
        return _repacked(context, bits)
    except UnmappableError as why:
        raise unmappable(why) from None


def prepare_gguf(context: LoadContext) -> Path:
    source = gguf_source(context)
    return convert(context, source.conversion) if source.conversion else source.path


def tokenizer_source(context: LoadContext) -> TokenizerSource:
    inside_gguf = context.tokenizer is None and context.entry.kind == "gguf"
    if inside_gguf:
        context.require("ggml")
    return TokenizerSource(context.tokenizer, prepare_gguf(context) if inside_gguf else None, context.chat_template)


def lora_needs_torch(context: LoadContext) -> bool:
    """Whether a folder's LoRA is of a family for which its place in the GGUF is not known."""
    lora, checkpoint = str(context.options.get("lora", "")), context.entry.checkpoint
    if not checkpoint or not lora or lora.lower().endswith(".gguf"):
        return False
    return stated_text_config(checkpoint.config).get("model_type") not in (*MAPPERS, *TESTED_TYPES)


def _repacked(context: LoadContext, bits: int) -> GgufSource:
    if context.settings.trust_remote_code and "AutoModelForCausalLM" in str(context.checkpoint.config.get("auto_map")):
        raise UnmappableError("it has code of its own, which --trust-remote-code lets run")
    if lora_needs_torch(context):
        raise UnsuitableError("A PEFT LoRA cannot be converted for this architecture. Use a PyTorch loader for it.")
    checkpoint = context.checkpoint
    small_tables = bool(bits or 0 < checkpoint.bits <= 4) and context.options.get("embeddings") != "keep"
    storage = Storage(context.hardware.fast_bf16, small_tables, bits)
    writer, holds_up_to = _writer(checkpoint, storage)
    length, why = holds_up_to or (0, "")
    if 0 < length < wanted_context(context.entry, context.options.get("context_length")):
        raise UnsuitableError(f"Past {length:,} tokens, {why}. With a context_length of {length:,}, it can be used.")
    is_own = isinstance(writer, Repack)
    version = REPACK_VERSION if is_own else (REPACK_VERSION, LLAMA_CPP.version)
    choices: list[object] = [checkpoint.config, checkpoint.packed, storage.prefer_bf16, small_tables, version]
    if isinstance(writer, ConverterJob) and writer.head_names:
        choices.append(writer.head_names)
    if can_see(checkpoint, context.entry.base or context.entry.path) and (tokenizer := context.tokenizer):
        # mtmd looks up a picture's marks in the GGUF.
        rows = int(text_config(checkpoint.config)["vocab_size"])
        writer = replace(writer, add_vocabulary=partial(add_vocabulary, tokenizer, rows))
        choices.append(source_identity([tokenizer.definition] if tokenizer.definition.is_file() else []))
    name = f"{source_identity(list(context.entry.files), *choices)}{f'-{bits}' if bits else ''}.gguf"
    sizes, summary = writer.sizes, f"repacked and rounded to {bits} bits" if bits else "repacked"
    conversion = plan_conversion(context, name, sum(sizes.values()), writer.write, "ggml" if is_own else "converter")
    if conversion.path.is_file():  # only writing it shows which tensors had to be rounded
        header = read_gguf_header(conversion.path)
        sizes, summary = {name: one.size for name, one in header.tensors.items()}, header.metadata[SUMMARY_KEY]
    elif not is_own:
        context.require("converter", "torch")
    return GgufSource(conversion.path, sizes, summary, (), conversion)


def _writer(checkpoint: Checkpoint, storage: Storage) -> tuple[Repack | ConverterJob, tuple[int, str] | None]:
    """Our own mapping where there is one, as that needs no PyTorch. Also a context length that it holds up to."""
    try:
        mapping = map_checkpoint(checkpoint)
    except UnmappableError:
        if checkpoint.bitsandbytes:
            raise
        job = ConverterJob.of(checkpoint, storage)
        return job, job.holds_up_to
    return Repack(checkpoint, mapping, storage), mapping.holds_up_to


def _converted(context: LoadContext) -> GgufSource:
    entry = context.entry
    config = read_object(entry.base / "config.json") if entry.base else {}
    unstated: Metadata = {
        "context_length": entry.context_length or 4096,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        "rope.freq_base": float((config.get("rope_parameters") or config).get("rope_theta", 10000)),
    }
    name = f"{source_identity([entry.path], unstated, REPACK_VERSION)}.gguf"
    conversion = plan_conversion(context, name, entry.size, partial(convert_old_ggml, entry.path, unstated), "ggml")
    note = "The file states no norm epsilon or rope base, so the first LLaMA's are used. base_model can give others."
    summary = f"{entry.precision}, converted to GGUF with the same weights"
    return GgufSource(conversion.path, entry.gguf_sizes, summary, () if config else (note,), conversion)
