"""Keeps repacked models in a size-capped folder, named by their source. The source is never touched."""

import hashlib
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from loadstone.engine.process import run_job
from loadstone.files import read_object, writer_of, written_aside
from loadstone.formats.gguf_mapping import GgufMapping, UnmappableError, map_checkpoint
from loadstone.formats.repack import REPACK_VERSION, repack, repacked_size
from loadstone.formats.tensors import TensorInfo
from loadstone.formats.weights import list_tensors
from loadstone.loaders.base import Job, UnsuitableError
from loadstone.settings import limit_hint
from loadstone.tasks import Report
from loadstone.units import MIB, format_bytes

_DISK_RESERVE = 256 * MIB  # so that chats can still be saved


def source_identity(paths: list[Path], *extra: object) -> str:
    facts = [(os.path.realpath(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr((facts, extra)).encode()).hexdigest()[:32]


def repacked(job: Job) -> Path:
    """The model as a GGUF file, from the cache or made now."""
    entry, folder, prefer_bf16 = job.entry, job.settings.cache_dir / "repacked", job.hardware.fast_bf16
    config = read_object(entry.path / "config.json")
    target = folder / f"{source_identity(list(entry.files), config, REPACK_VERSION, prefer_bf16)}.gguf"
    if target.is_file():
        with suppress(OSError):
            target.touch()  # marks it as recently used
        return target
    tensors = list_tensors(entry.files)
    try:
        mapping = map_checkpoint(config, tensors)
        _make_room(job, folder, repacked_size(mapping, tensors))
        job.task.report("Repacking for llama.cpp", 0)
        with written_aside(target) as aside:
            run_job(partial(_repack, mapping, tensors, aside, prefer_bf16), "repack", job.task)
    except UnmappableError as why:
        raise UnsuitableError(f"It cannot be repacked for llama.cpp, because {why}.") from None
    except OSError as error:
        raise _cannot_write(folder, error) from None
    return target


def _repack(
    mapping: GgufMapping, tensors: dict[str, TensorInfo], target: Path, prefer_bf16: bool, report: Report
) -> None:
    try:
        repack(mapping, tensors, target, prefer_bf16, report)
    except OSError as error:
        raise _cannot_write(target.parent, error) from None


def _cannot_write(folder: Path, error: OSError) -> UnsuitableError:
    return UnsuitableError(
        f"The repacked copy cannot be written to {folder} ({error.strerror or 'the disk is full'}). "
        "Free some space, or choose another --data-dir."
    )


def _make_room(job: Job, folder: Path, needed: int) -> None:
    cap = job.settings.limits.repack_cache_bytes
    if needed > cap:
        raise UnsuitableError(
            f"Its repacked copy would take {format_bytes(needed)}, and the cache is limited to {format_bytes(cap)}. "
            + limit_hint("repack_cache_bytes")
        )
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if (writer := writer_of(path)) and not psutil.pid_exists(writer):
            path.unlink()
    sizes = {path: path.stat().st_size for path in sorted(folder.glob("*.gguf"), key=lambda p: p.stat().st_mtime)}
    removable = [path for path in sizes if path not in job.files_in_use]
    free = shutil.disk_usage(folder).free - _DISK_RESERVE
    if needed > free + sum(sizes[path] for path in removable):
        raise UnsuitableError(
            f"Repacking it for llama.cpp needs {format_bytes(needed)} of disk space, and {folder} has "
            f"{format_bytes(max(free, 0))} to spare. Free some space, or choose another --data-dir."
        )
    excess = max(needed - free, sum(sizes.values()) + needed - cap)
    for path in removable:
        if excess <= 0:
            break
        path.unlink()
        excess -= sizes[path]
