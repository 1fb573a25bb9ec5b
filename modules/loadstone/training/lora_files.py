"""Saves a trained LoRA as a PEFT folder, with no need of PyTorch."""

import json
import math
import shutil
import uuid
from dataclasses import dataclass
from itertools import accumulate, count
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from loadstone.errors import LoadstoneError
from loadstone.files import safe_file_name, writing_to, written_aside
from loadstone.softprompts.peft import CONFIG, WEIGHTS
from loadstone.softprompts.soft_prompt import FloatArray


@dataclass(frozen=True)
class LoraLayout:
    config: dict[str, Any]  # PEFT's own
    shapes: dict[str, list[int]]  # of the factors, which lie end to end in a run's one array


@dataclass(frozen=True)
class LoraFolder:
    path: Path

    def check_free(self, name: str) -> None:
        if not name.strip():
            raise LoadstoneError("Give the LoRA a name.")
        if self._is_taken(stem := safe_file_name(name)):
            raise LoadstoneError(f"There is a LoRA named {stem} already. Choose another name.")

    def run_of(self, name: str) -> str:
        """The id of the run that saved it, if one did."""
        try:
            with safe_open(self.path / name / WEIGHTS, framework="numpy") as file:
                return str((file.metadata() or {}).get("loadstone_run", ""))
        except (SafetensorError, OSError):
            return ""

    def save(self, name: str, layout: LoraLayout, values: FloatArray, model: str, run: str) -> str:
        """Only what the same run saved is written over. Returns the name, with a number added if it was taken."""
        ends = [*accumulate(map(math.prod, layout.shapes.values()))]
        parts = zip(layout.shapes.items(), np.split(values, ends[:-1]), strict=True)
        weights = save(
            {key: part.reshape(shape) for (key, shape), part in parts}, {"format": "pt", "loadstone_run": run}
        )
        stem = safe_file_name(name)
        with writing_to(self.path, "--lora-dir"):
            if self.run_of(stem) == run:
                with written_aside(self.path / stem / WEIGHTS) as aside:
                    aside.write_bytes(weights)
                return stem
            (staged := self.path / f".{uuid.uuid4().hex}.tmp").mkdir(parents=True)
            try:
                (staged / WEIGHTS).write_bytes(weights)
                (staged / CONFIG).write_text(json.dumps(layout.config | {"base_model_name_or_path": model}, indent=2))
                names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
                return staged.rename(self.path / next(own for own in names if not self._is_taken(own))).name
            finally:
                shutil.rmtree(staged, ignore_errors=True)

    def _is_taken(self, name: str) -> bool:
        return any(path.name.casefold() == name.casefold() for path in self.path.glob("*"))
