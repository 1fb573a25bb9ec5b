"""Keeps converted models in a size-capped folder, named by their source. The source is never touched."""

import hashlib
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from loadstone.errors import OutOfMemoryError, WorkerError
from loadstone.files import writer_of, written_aside
from loadstone.formats.checkpoint import Checkpoint
from loadstone.formats.mapping.rules import UnmappableError
from loadstone.models.loaders.base import LoadContext, UnsuitableError
from loadstone.models.memory.budget import DISK_HEADROOM
from loadstone.models.plan import Conversion
from loadstone.process.parent import run_job
from loadstone.settings import limit_hint
from loadstone.tasks import Report
from loadstone.units import format_bytes

Write = Callable[[Path, Report], None]


def source_identity(paths: list[Path], *extra: object) -> str:
    facts = [(os.path.realpath(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr((facts, extra)).encode()).hexdigest()[:32]


def shape_identity(checkpoint: Checkpoint) -> str:
    """The same for copies of a model on two machines."""
    shapes = sorted((name, info.dtype, info.shape) for name, info in checkpoint.tensors.items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:32]


def plan_conversion(context: LoadContext, name: str, size: int, write: Write, backend: str) -> Conversion:
    cap, target = context.settings.limits.repack_cache_bytes, context.settings.cache_dir / "repacked" / name
    with suppress(OSError):
        raise UnsuitableError(_refusal(target).read_text("utf-8"))
    if size > cap and not target.is_file():
        raise UnsuitableError(
            f"Its repacked copy would take {format_bytes(size)}, and the cache is limited to {format_bytes(cap)}. "
            + limit_hint("repack_cache_bytes")
        )
    return Conversion(target, size, write, backend)


def convert(context: LoadContext, conversion: Conversion, keep: Collection[Path] = ()) -> Path:
    """The file from the cache, or made now in a process of its own. `keep` is not dropped to make room."""
    target = conversion.path
    if target.is_file():
        with suppress(OSError):
            target.touch()  # marks it as recently used
        return target
    try:
        _make_room(context, target.parent, conversion.size, keep)
        context.task.report("Converting it", 0)
        with written_aside(target) as aside:
            run_job(partial(_write, conversion.write, aside), "repack", context.task)
    except OSError as error:
        raise _cannot_write(target.parent, error) from None
    except UnmappableError as why:
        with suppress(OSError):  # the same files would fail again, after as long a wait
            _refusal(target).write_text(str(unmappable(why)), "utf-8")
        raise unmappable(why) from None
    except (WorkerError, OutOfMemoryError) as error:
        raise UnsuitableError(f"It could not be repacked for llama.cpp. {error}") from None
    return target


def _refusal(target: Path) -> Path:
    return target.with_suffix(".refused")


def unmappable(why: UnmappableError) -> UnsuitableError:
    return UnsuitableError(f"It cannot be repacked for llama.cpp, because {why}.")


def _write(write: Write, target: Path, report: Report) -> None:
    try:
        write(target, report)
    except OSError as error:
        raise _cannot_write(target.parent, error) from None


def _cannot_write(folder: Path, error: OSError) -> UnsuitableError:
    return UnsuitableError(
        f"The repacked copy cannot be written to {folder} ({error.strerror or 'the disk is full'}). "
        "Free some space, or choose another --data-dir."
    )


def _make_room(context: LoadContext, folder: Path, needed: int, keep: Collection[Path]) -> None:
    cap = context.settings.limits.repack_cache_bytes
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if (writer := writer_of(path)) and not psutil.pid_exists(writer):
            path.unlink()
    sizes = {path: path.stat().st_size for path in sorted(folder.glob("[!.]*"), key=lambda p: p.stat().st_mtime)}
    removable = [path for path in sizes if path not in context.files_in_use and path not in keep]
    free = shutil.disk_usage(folder).free - DISK_HEADROOM
    if needed > free + sum(sizes[path] for path in removable):
        raise UnsuitableError(
            f"Its repacked copy needs {format_bytes(needed)} of disk space, and {folder} has "
            f"{format_bytes(max(free, 0))} to spare. Free some space, or choose another --data-dir."
        )
    excess = max(needed - free, sum(sizes.values()) + needed - cap)
    for path in removable:
        if excess <= 0:
            break
        path.unlink()
        excess -= sizes[path]
