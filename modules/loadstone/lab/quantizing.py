"""Makes a smaller copy of a model in the first model folder, with a record of how."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from loadstone import __version__
from loadstone.errors import BadFileError, LoadstoneError
from loadstone.files import read_object, safe_file_name, write_object, writing_to
from loadstone.lab.corpus import Corpus
from loadstone.lab.gguf_copies import plan_gguf_copy
from loadstone.lab.options import METHODS, SAMPLES, method_options
from loadstone.lab.sources import context_for, lent_options
from loadstone.lab.staging import CopyPlan, check_disk, flush, staging
from loadstone.lab.texts import Texts
from loadstone.lab.torch_copies import SearchResults, TorchCopies
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.loaders.base import LoadContext
from loadstone.models.manager import ModelManager
from loadstone.models.planner import fingerprint_of
from loadstone.tasks import Task
from loadstone.units import format_bytes, format_seconds, local_time

RECORD_NAME, _VERSION = "loadstone-quantized.json", 1


@dataclass(frozen=True)
class QuantizedCopy:
    """A finished copy, with the record that is stored beside its weights."""

    entry: ModelEntry
    record: dict[str, Any]
    is_new: bool

    @property
    def summary(self) -> list[str]:
        how = f"was made in {format_seconds(self.record['seconds'])}" if self.is_new else "had been made already"
        return [f"{self.entry.name} ({format_bytes(self.entry.size)}) {how}.", *self.record.get("notes", ())]


@dataclass(frozen=True)
class PendingCopy:
    """A copy that is yet to be made, and has passed every quick check."""

    context: LoadContext
    plan: CopyPlan
    identity: dict[str, Any]  # the part of the record that tells it from other copies
    existing: QuantizedCopy | None  # made by an earlier job


class Quantizer:
    def __init__(self, models: ModelManager, texts: Texts) -> None:
        self._models, self._torch = models, TorchCopies(models, texts)

    def plan(
        self,
        name: str,
        method: str,
        given: Mapping[str, object],
        task: Task,
        corpus: Corpus | None = None,
        results: SearchResults | None = None,
    ) -> PendingCopy:
        options, corpus = method_options(method, given), corpus or Corpus()
        if results and method != "awq":
            raise LoadstoneError(f"Search results are for the method awq, not {method}. Leave them out.")
        if corpus.is_given and (results or SAMPLES not in METHODS[method]):
            what = "Applying search results" if results else f"The method {method}"
            raise LoadstoneError(f"{what} needs no calibration text. Leave {corpus.name} out.")
        context = context_for(self._models, name, options, task)
        if method == "gguf":
            plan = plan_gguf_copy(context, options.get("type"))
        else:
            plan = self._torch.plan(context, method, options, corpus, results)
        identity = {
            "source": context.entry.name,
            "source_stamp": fingerprint_of(self._models.catalog.get(name)),
            "method": method,
            "settings": {**plan.settings, **lent_options(context)},
            "calibration": plan.calibration,
        }
        return PendingCopy(context, plan, identity, self._made_before(context.settings.model_dirs[0], identity))

    def check_disk(self, *copies: PendingCopy) -> None:
        if plans := [copy.plan for copy in copies if not copy.existing]:
            needed = sum(plan.size for plan in plans) + max(plan.extra_bytes for plan in plans)
            check_disk(copies[0].context.settings.model_dirs[0], needed, "first --model-dir")

    def make(self, copy: PendingCopy) -> QuantizedCopy:
        if copy.existing:
            return copy.existing
        self.check_disk(copy)
        started, home, catalog = time.monotonic(), copy.context.settings.model_dirs[0], self._models.catalog
        stem = safe_file_name(f"{copy.context.entry.name.rpartition('/')[2].removesuffix('.gguf')}-{copy.plan.label}")
        with writing_to(home, "--model-dir"), staging(home, stem) as folder:
            notes = copy.plan.make(folder)
            weights = [path for path in folder.iterdir() if path.suffix in (".gguf", ".safetensors")]
            record = {
                "version": _VERSION,
                **copy.identity,
                "notes": notes,
                "made": local_time(),
                "loadstone": __version__,
                "seconds": round(time.monotonic() - started, 1),
                "size": sum(path.stat().st_size for path in weights),
            }
            write_object(folder / RECORD_NAME, record)
            flush(folder)
            copy.context.task.raise_if_cancelled()
            targets = (home / (stem if number == 1 else f"{stem}-{number}") for number in count(1))
            target = folder.rename(next(path for path in targets if not os.path.lexists(path)))
        return QuantizedCopy(
            next(entry for entry in catalog.scan() if _folder_of(entry) == target), record, is_new=True
        )

    def _made_before(self, home: Path, identity: dict[str, Any]) -> QuantizedCopy | None:
        for entry in self._models.catalog.scan():
            if entry.is_local_and_usable and _folder_of(entry).parent == home:
                with suppress(BadFileError):
                    record = read_object(_folder_of(entry) / RECORD_NAME, optional=True)
                    if record.items() >= (identity | {"version": _VERSION, "size": entry.size}).items():
                        return QuantizedCopy(entry, record, is_new=False)
        return None


def _folder_of(entry: ModelEntry) -> Path:
    return entry.path.parent if entry.format == "gguf" else entry.path
