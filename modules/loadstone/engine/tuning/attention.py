"""Whether a model is faster without flash attention here. An idle worker finds out, for the model's next load."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from loadstone.engine.runtime import Attending
from loadstone.engine.tuning.measured import Measured

_CLEAR_GAIN = 0.85  # without it, a step takes more memory, and several replies slow each other more


@dataclass(frozen=True)
class AttentionChoice:
    folder: Path
    subject: str  # the model, and where it runs

    @property
    def is_faster_without(self) -> bool:
        return bool(self._measured.get("without_flash_attention", bool))

    def measure_if_due(self, runtime: Attending, is_wanted_back: Callable[[], bool]) -> None:
        measured = self._measured
        if measured.get("seconds", dict) is None and (seconds := runtime.time_attention(is_wanted_back)) is not None:
            measured.set("without_flash_attention", bool(seconds) and seconds["off"] < _CLEAR_GAIN * seconds["auto"])
            measured.set("seconds", seconds)

    @property
    def _measured(self) -> Measured:
        return Measured(self.folder, "attention", self.subject)
