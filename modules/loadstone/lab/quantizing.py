"""Makes a smaller copy of a model in the first model folder: whole, with its record, or not at all."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from loadstone import __version__
from loadstone.catalog.entry import ModelEntry
from loadstone.engine.json_vocabulary import TokenizerFiles
from loadstone.engine.process import run_job
from loadstone.engine.scratch import Scratch, new_scratch
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import read_object, safe_file_name, write_object, writing_to
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.formats.mapping import map_checkpoint
from loadstone.formats.mapping.rules import UnmappableError
from loadstone.formats.repack import SUMMARY_KEY, Repack
from loadstone.loaders.base import PACKED, Job
from loadstone.loaders.manager import ModelManager
from loadstone.loaders.planner import stamp_of
from loadstone.planning.budget import DISK_HEADROOM
from loadstone.tasks import Report, Task
from loadstone.units import format_bytes

RECORD_NAME, _VERSION = "loadstone-quantized.json", 1
KEEP = "keep"
GGUF_TYPES = (KEEP, "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q4_0", "Q3_K_M", "Q3_K_S", "Q2_K")
_WORKSHOP = ".loadstone-work"  # the catalog passes over hidden folders
_FLOAT_GGUF = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class Made:
    entry: ModelEntry
    record: dict[str, Any]
    is_new: bool


@dataclass(frozen=True)
class _Way:
    label: str
    most_bytes: int  # on the disk at any one time
    write: Callable[[Path, Report], list[str]]  # given the file to write, in a worker. It returns notes


def quantize_to_gguf(models: ModelManager, name: str, kind: str | None, task: Task) -> Made:
    """With no `kind`, float weights become Q4_K_M, and packed ones stay as they are."""
    source = models.catalog.get(name)
    if source.kind not in ("float", "gguf", *PACKED) and not source.problem:
        raise LoadstoneError(f"{source.name} cannot be written as GGUF. Choose float, GPTQ or AWQ weights.")
    loader, options, _ = models.planner.choose(source, "llama.cpp", {})
    job = models.planner.job(source, loader, options, models.residents, task, replacing=False)
    kind = kind or (KEEP if job.entry.kind in PACKED else "Q4_K_M")
    way, home = _gguf_way(job, kind), job.settings.model_dirs[0]
    lent: dict[str, Any] = {name: options[name] for name in ("base_model", "tokenizer", "groupsize") if name in options}
    request: dict[str, Any] = {
        "source": source.name,
        "source_stamp": stamp_of(source),
        "method": "gguf",
        "settings": {"type": kind, **lent},
    }
    if made := _made_before(models, home, request):
        return made
    started, stem = (
        time.monotonic(),
        safe_file_name(f"{source.name.rpartition('/')[2].removesuffix('.gguf')}-{way.label}"),
    )
    with writing_to(home, "--model-dir"), _workshop(home, way.most_bytes) as folder:
        notes = run_job(partial(_write, way.write, file := folder / f"{stem}.gguf"), "quantizer", task)
        with file.open("r+b") as written:
            os.fsync(written.fileno())
        record = {
            "version": _VERSION, **request, "calibration": None, "notes": [*notes, *_fallbacks(file, kind)],
            "made": datetime.now().astimezone().isoformat(timespec="seconds"), "loadstone": __version__,
            "seconds": round(time.monotonic() - started, 1), "size": file.stat().st_size,
        }  # fmt: skip
        write_object(folder / RECORD_NAME, record)
        targets = (home / (stem if number == 1 else f"{stem}-{number}") for number in count(1))
        target = folder.rename(next(path for path in targets if not os.path.lexists(path)))
    return Made(next(entry for entry in models.catalog.scan() if entry.path.parent == target), record, is_new=True)


def _gguf_way(job: Job, kind: str) -> _Way:
    entry = job.entry
    is_float = entry.kind == "float" or (entry.format == "gguf" and entry.precision in _FLOAT_GGUF)
    if kind != KEEP and not is_float:
        other = ", or write this one as it is with the type keep" if entry.kind in PACKED else ""
        raise LoadstoneError(
            f"{entry.name} is quantized already ({entry.precision}), and rounding it again would add to its errors. "
            f"Quantize the float model that it was made from{other}."
        )
    rounded = 0 if kind == KEEP else (entry.parameters or 0) * 9 // 8
    if entry.kind == "gguf":
        if kind == KEEP:
            raise LoadstoneError(f"{entry.name} is a file for llama.cpp already. Choose a type to round it to.")
        return _Way(kind, rounded, partial(_round, entry.path, kind, job.threads))
    try:
        repack = Repack(job.checkpoint, map_checkpoint(job.checkpoint), prefer_bf16=False, small_tables=False)
    except UnmappableError as why:
        raise LoadstoneError(f"{entry.name} cannot be written as GGUF, because {why}. Use it as it is.") from None
    assert job.tokenizer is not None
    length, why_not = repack.mapping.holds_up_to or (0, "")
    notes = [f"Past {length:,} tokens, {why_not}."] if length else []
    write = partial(_convert, repack, job.tokenizer, entry.end_tokens, kind, job.threads, notes)
    return _Way("GGUF" if kind == KEEP else kind, sum(repack.sizes.values()) + rounded, write)


def _write(write: Callable[[Path, Report], list[str]], target: Path, report: Report) -> list[str]:
    with writing_to(target.parents[3], "--model-dir"):
        return write(target, report)


def _round(source: Path, kind: str, threads: int, target: Path, report: Report) -> list[str]:
    from loadstone.lab.gguf_export import round_to

    round_to(kind, source, target, threads, report)
    return []


def _convert(
    repack: Repack, tokenizer: TokenizerFiles, ends: frozenset[int], kind: str, threads: int, notes: list[str],
    target: Path, report: Report,
) -> list[str]:  # fmt: skip
    from loadstone.lab.gguf_export import write_standalone

    whole = target if kind == KEEP else target.parent.with_name("whole.gguf")
    notes = notes + write_standalone(repack, tokenizer, ends, whole, report)
    return notes + (_round(whole, kind, threads, target, report) if kind != KEEP else _kept_notes(whole))


def _kept_notes(file: Path) -> list[str]:
    summary = read_gguf_header(file).metadata[SUMMARY_KEY]
    return [f"It was {summary}."]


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


def _made_before(models: ModelManager, home: Path, request: dict[str, Any]) -> Made | None:
    for entry in models.catalog.scan():
        if entry.path.parent.parent == home and entry.format == "gguf" and not entry.problem:
            with suppress(BadFileError):
                record = read_object(entry.path.with_name(RECORD_NAME), optional=True)
                if record.items() >= (request | {"version": _VERSION, "size": entry.size}).items():
                    return Made(entry, record, is_new=False)
    return None


@contextmanager
def _workshop(home: Path, needed: int) -> Iterator[Path]:
    """A folder to build the result in. Whatever else is put beside it goes when the block ends."""
    (shop := home / _WORKSHOP).mkdir(parents=True, exist_ok=True)
    try:
        with closing(Scratch(scratch := new_scratch(shop))):  # this clears what a killed job has left
            if needed > (free := shutil.disk_usage(shop).free - DISK_HEADROOM):
                raise LoadstoneError(
                    f"That needs up to {format_bytes(needed)} of disk space, and {home} has "
                    f"{format_bytes(max(free, 0))} to spare. Free some space, or put another --model-dir first."
                )
            (result := scratch / "result").mkdir()
            yield result
    finally:
        with suppress(OSError):  # another job is at work in it
            shop.rmdir()
