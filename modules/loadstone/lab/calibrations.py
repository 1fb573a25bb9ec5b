"""Calibrates a model, and keeps the latest calibration of each."""

import shutil
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from loadstone.errors import LoadstoneError
from loadstone.files import read_record, write_object, writing_to
from loadstone.lab.charts import as_file
from loadstone.lab.corpus import Corpus
from loadstone.lab.layers import Export, Layer
from loadstone.lab.options import CALIBRATING, LabOptions, parse_options
from loadstone.lab.plots import layer_charts
from loadstone.lab.sources import context_for, layerwise_config
from loadstone.lab.staging import beside, check_disk, flush, staging
from loadstone.lab.texts import Texts, plan_draw
from loadstone.lab.workers import run_worker
from loadstone.models.loaders.calibrated import (
    CALIBRATION_NAME,
    CALIBRATION_VERSION,
    calibration_folder,
    weights_fingerprint,
)
from loadstone.models.loaders.weight_formats import converted_bytes
from loadstone.models.manager import ModelManager
from loadstone.settings import Settings
from loadstone.tasks import Task
from loadstone.units import format_seconds, local_time


@dataclass(frozen=True)
class Calibration:
    model: str
    stamp: str  # the weights' fingerprint, under its stored name
    calibration: dict[str, Any]  # the text, as in a quantized copy's record
    first_positions: list[int]
    export: Export
    layers: list[Layer]
    notes: list[str]
    made: str
    seconds: float

    @property
    def summary(self) -> str:
        return "{model} was calibrated on {samples:,} samples of {length:,} tokens of {text}, in {time}.".format(
            model=self.model, time=format_seconds(self.seconds), **self.calibration
        )


class Calibrations:
    def __init__(self, settings: Settings, models: ModelManager, texts: Texts) -> None:
        self._settings, self._models, self._texts = settings, models, texts

    @property
    def home(self) -> Path:
        return self.folder("any model").parent

    def folder(self, model: str) -> Path:
        return calibration_folder(self._settings, model)

    def find(self, model: str) -> Calibration | None:
        path = self.folder(model) / CALIBRATION_NAME
        return read_record(path, Calibration, CALIBRATION_VERSION, "Calibrate it again.") if path.is_file() else None

    def run(self, name: str, corpus: Corpus, given: Mapping[str, object], task: Task) -> Calibration:
        started, options = time.monotonic(), parse_options("Calibration", CALIBRATING, given)
        context = context_for(self._models, name, options, task)
        if (entry := context.entry).kind in ("gguf", "rwkv"):
            raise LoadstoneError(f"Calibration needs a transformers folder, which {entry.name} is not.")
        runtime_config, draw = layerwise_config(context), plan_draw(context, corpus, options)
        target = self.folder(entry.name)
        bits, ranks = options.get("kv_bits", LabOptions.kv_bits), options.get("num_tp", LabOptions.num_tp)
        export = Export(bits, options.get("kv_sym") == "on", ranks)
        statistics_bytes = 200 * entry.layers * (entry.shape.inner + entry.shape.hidden_size)
        converted = converted_bytes(context, runtime_config.dtype) if entry.kind == "float" else 0
        check_disk(target.parent, statistics_bytes + converted, "--data-dir")
        samples, where = self._texts.samples(context, draw), (target.parent, "--data-dir")
        with writing_to(*where), staging(target.parent, "new") as folder:
            arguments = runtime_config, samples, entry.context_length or draw.length, export, folder
            layers, starts, notes = run_worker(self._models.warm_worker, task, where, "statistics.collect", *arguments)
            seconds, notes = round(time.monotonic() - started, 1), [*corpus.notes, *notes]
            result = Calibration(
                entry.name,
                weights_fingerprint(entry),
                draw.record,
                starts,
                export,
                layers,
                notes,
                local_time(),
                seconds,
            )
            write_object(folder / CALIBRATION_NAME, {"version": CALIBRATION_VERSION, **asdict(result)})
            (folder / "layers.svg").write_bytes(as_file(layer_charts(layers)))
            flush(folder)
            if target.exists():
                target.rename(beside(folder, "old"))
            folder.rename(target)
        return result

    def copy_to(self, model: str, target: Path) -> None:
        with writing_to(target, "--output"):
            shutil.copytree(self.folder(model), target, dirs_exist_ok=True)
