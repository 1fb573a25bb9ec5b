"""Writes what the converter has made, a few rows at a time, in the types that Loadstone chooses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from loadstone.converter.library import Weights, run_converter
from loadstone.converter.tracing import Run, parts_of, sources_of, trace
from loadstone.formats.gguf_blocks import BLOCK, block_kind, to_blocks
from loadstone.formats.gguf_types import SUMMARY_KEY, OutsideF16Error, Storage, check_f16_holds, size_of, summarize
from loadstone.formats.gguf_vocabulary import AddVocabulary
from loadstone.formats.packed.layer import Grid
from loadstone.tasks import Report

_TORCH_TYPES = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}


@dataclass
class _Matrix:
    """Stands for an array in the converter's GGUFWriter."""

    lazy: Any
    runs: list[Run] | None  # None if its values are computed
    kind: Kind
    keeps_weights: bool
    from_bfloat16: bool = False
    on_written: Callable[[int], None] = lambda _: None

    @property
    def nbytes(self) -> int:
        return size_of(self.lazy.shape, self.kind)

    def tofile(self, file: IO[bytes]) -> None:
        peak = 0.0
        for part in parts_of(self.lazy, self.runs):
            if isinstance(part, Run) and part.source.codes and self.keeps_weights:
                data = _moved_codes(part, self.kind)
            else:
                values = part.values() if isinstance(part, Run) else part
                if self.from_bfloat16 and self.kind == Kind.F16:
                    peak = max(peak, float(values.abs().max()))
                data = _rounded(values, self.kind)
            data.tofile(file)
            self.on_written(data.nbytes)
        check_f16_holds(peak)
        self.lazy = None  # it holds every step of a computed tensor


def write_gguf(
    hparams: dict[str, Any],
    weights: Weights,
    storage: Storage | None,
    target: Path,
    report: Report,
    add_vocabulary: AddVocabulary | None = None,
) -> None:
    """With no `storage`, every matrix is written in float32."""
    try:
        _write(run_converter(hparams, weights, add_vocabulary), storage, target, report)
    except OutsideF16Error:
        _write(
            run_converter(hparams, weights, add_vocabulary),
            storage and replace(storage, prefer_bf16=True),
            target,
            report,
        )


def _write(converted: tuple[Any, dict[str, Any]], storage: Storage | None, target: Path, report: Report) -> None:
    writer, lazies = converted
    (tensors,) = writer.tensors
    kinds, done = {}, 0

    def on_written(size: int) -> None:
        nonlocal done
        done += size
        report("Converting it for llama.cpp", done / total)

    for name, info in tensors.items():
        if info.dtype == Kind.F16 and name in lazies:  # the others must stay as the converter has them
            info.tensor = matrix = _plan_matrix(name, lazies[name], storage)
            info.dtype, info.nbytes, matrix.on_written = matrix.kind, matrix.nbytes, on_written
            kinds[name] = matrix.kind, matrix.keeps_weights
        elif info.dtype == Kind.MXFP4:
            kinds[name] = Kind.MXFP4, True
    lazies.clear()
    total = sum(info.nbytes for info in tensors.values())
    writer.add_string(SUMMARY_KEY, summarize(kinds, bool(storage and storage.bits)))
    write_out(writer, target)


def write_out(writer: Any, target: Path) -> None:
    try:
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _plan_matrix(name: str, lazy: Any, storage: Storage | None) -> _Matrix:
    runs, sources = trace(lazy), sources_of(lazy)
    if storage is None:
        return _Matrix(lazy, runs, Kind.F32, True)
    if not any(source.is_quantized for source in sources):
        stored = max((source.dtype for source in sources), default="float32")  # the widest sorts last
        kind = storage.float_kind(name, lazy.shape, stored)
        return _Matrix(lazy, runs, kind, kind in _TORCH_TYPES, stored == "bfloat16")
    grids = [_moved_grid(run) for run in runs or ()]
    found = {block_kind(grid) if grid else None for grid in grids}
    if found == {(Kind.Q4_0, True), (Kind.Q4_1, True)}:  # the second holds all that the first does
        return _Matrix(lazy, runs, Kind.Q4_1, True)
    if len(found) == 1 and (only := found.pop()):
        return _Matrix(lazy, runs, *only)
    return _Matrix(lazy, runs, Kind.F16 if lazy.shape[-1] % BLOCK else Kind.Q8_0, False)


def _moved_grid(run: Run) -> Grid | None:
    if not (run.source.grid and (places := run.rows_and_columns())):
        return None
    grid = run.source.grid().rows(places[0].numpy())
    return replace(grid, groups=grid.groups[places[1].numpy()])


def _moved_codes(run: Run, kind: Kind) -> NDArray[Any]:
    places, grid = run.rows_and_columns(), _moved_grid(run)
    assert run.source.codes
    assert places
    assert grid
    codes = run.source.codes()[places[0].numpy()].take(places[1].numpy(), axis=1)
    return to_blocks(codes, grid, kind, keeps_codes=True)


def _rounded(values: torch.Tensor, kind: Kind) -> NDArray[Any]:
    if kind in _TORCH_TYPES:
        return np.asarray(values.to(_TORCH_TYPES[kind]).contiguous().view(torch.uint8))
    return gguf.quantize(values.float().numpy(), kind)
