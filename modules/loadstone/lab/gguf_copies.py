"""Plans a copy of a model as one GGUF file."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from loadstone.engine.tokenizers.huggingface import TokenizerFiles
from loadstone.errors import LoadstoneError
from loadstone.files import writing_to
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.formats.gguf_types import SUMMARY_KEY, Storage
from loadstone.formats.mapping import map_checkpoint
from loadstone.formats.mapping.rules import UnmappableError
from loadstone.formats.repack import Repack
from loadstone.lab.options import KEEP
from loadstone.lab.sources import already_quantized
from loadstone.lab.staging import CopyPlan, beside
from loadstone.models.loaders.base import PACKED, LoadContext
from loadstone.process.parent import run_job
from loadstone.tasks import Report

_FLOAT_GGUF = ("F32", "F16", "BF16")
_Write = Callable[[Path, Report], list[str]]  # given the file to write, in a worker. It returns notes


def is_float(context: LoadContext) -> bool:
    return context.entry.kind == "float" or (context.entry.format == "gguf" and context.entry.precision in _FLOAT_GGUF)


def plan_gguf_copy(context: LoadContext, kind: str | None) -> CopyPlan:
    """With no `kind`, float weights become Q4_K_M, and packed ones stay as they are."""
    entry = context.entry
    if entry.kind not in ("float", "gguf", *PACKED):
        raise LoadstoneError(f"{entry.name} cannot be written as GGUF. Choose float, GPTQ or AWQ weights.")
    context.require("ggml")
    kind = kind or (KEEP if entry.kind in PACKED else "Q4_K_M")
    if kind != KEEP and not is_float(context):
        other_cure = ", or write this one as it is with the type keep" if entry.kind in PACKED else ""
        raise already_quantized(context, other_cure)
    rounded = (entry.parameters or 0) * 9 // 8  # at the most
    if entry.kind == "gguf":
        if kind == KEEP:
            raise LoadstoneError(f"{entry.name} is a file for llama.cpp already. Choose a type to round it to.")
        write = partial(_round, entry.path, kind, context.threads)
        return CopyPlan(kind, {"type": kind}, rounded, 0, partial(_make, context, kind, write))
    try:
        repack = Repack(context.checkpoint, map_checkpoint(context.checkpoint), Storage())
    except UnmappableError as why:
        raise LoadstoneError(f"{entry.name} cannot be written as GGUF, because {why}. Use it as it is.") from None
    assert context.tokenizer is not None
    length, why_not = repack.mapping.holds_up_to or (0, "")
    notes = [f"Past {length:,} tokens, {why_not}."] if length else []
    write = partial(_convert, repack, context.tokenizer, entry.end_tokens, kind, context.threads, notes)
    make, whole = partial(_make, context, kind, write), sum(repack.sizes.values())
    if kind == KEEP:
        return CopyPlan("GGUF", {"type": kind}, whole, 0, make)
    return CopyPlan(kind, {"type": kind}, rounded, whole, make)


def _make(context: LoadContext, kind: str, write: _Write, folder: Path) -> list[str]:
    file = folder / f"{folder.name}.gguf"
    notes = run_job(partial(_write, write, context.settings.model_dirs[0], file), "quantizer", context.task)
    return notes + _fallbacks(file, kind)


def _write(write: _Write, home: Path, target: Path, report: Report) -> list[str]:
    with writing_to(home, "--model-dir"):
        return write(target, report)


def _round(source: Path, kind: str, threads: int, target: Path, report: Report) -> list[str]:
    from loadstone.lab.workers.gguf_export import round_to

    round_to(kind, source, target, threads, report)
    return []


def _convert(
    repack: Repack,
    tokenizer: TokenizerFiles,
    ends: frozenset[int],
    kind: str,
    threads: int,
    notes: list[str],
    target: Path,
    report: Report,
) -> list[str]:
    from loadstone.lab.workers.gguf_export import write_standalone

    whole = target if kind == KEEP else beside(target.parent, "whole.gguf")
    notes = notes + write_standalone(repack, tokenizer, ends, whole, report)
    if kind == KEEP:
        return [*notes, f"It was {read_gguf_header(whole).metadata[SUMMARY_KEY]}."]
    return notes + _round(whole, kind, threads, target, report)


def _fallbacks(file: Path, kind: str) -> list[str]:
    """llama.cpp takes another type, unasked, for a matrix that does not fill the blocks of a K-quant."""
    tensors = read_gguf_header(file).tensors
    kinds = Counter(one.kind for name, one in tensors.items() if name.startswith("blk.") and one.shape[1:])
    others = {name: number for name, number in kinds.items() if not name.endswith("_K")}
    if "_K" not in kind or not others:
        return []
    return [
        f"K-quants need rows that are a multiple of 256 long, so {sum(others.values())} of its {kinds.total()} "
        f"matrices are {' or '.join(sorted(others))}, and it is larger than its name suggests."
    ]
