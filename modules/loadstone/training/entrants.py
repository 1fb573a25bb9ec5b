"""What can be evaluated: the library's soft prompts and the LoRAs, each with the runs that made it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from loadstone.errors import LoadstoneError, NotFoundError
from loadstone.models.loaders.adapters import find_adapters
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.soft_prompt import SoftPrompt
from loadstone.training.launcher import Training
from loadstone.training.runs import Run
from loadstone.training.workbench import run_id_of
from loadstone.units import format_names

_LORA = "lora:"  # tells a LoRA from a soft prompt of the same name


@dataclass(frozen=True)
class Entrant:
    name: str
    prompt: SoftPrompt | None
    lora: str
    size: int  # in bytes
    runs: tuple[Run, ...]  # its own, then each that it was started from
    is_history_known: bool  # whether those are all that it has learnt from

    @property
    def kind(self) -> str:
        if self.prompt is None:
            return "lora"
        if self.prompt.is_control_vector:
            return "vector"
        return "deep" if self.prompt.kv_shape else "shallow"


class Entrants:
    def __init__(self, library: SoftPromptLibrary, lora_dir: Path, training: Training) -> None:
        self._library, self._lora_dir, self._training = library, lora_dir, training

    def names(self) -> list[str]:
        prompts = [entry.name for entry in self._library.entries() if entry.prompt]
        return prompts + [_LORA + name if name in prompts else name for name in find_adapters(self._lora_dir)]

    def name_of(self, run: Run) -> str:
        """That of what it saved. Empty if there is no such thing, or no longer."""
        if not self._training.is_in_library(run):
            return ""
        if run.kind != "lora":
            return self._library.current_name(run.saved_as)
        return _LORA + run.saved_as if run.saved_as in self._library.names() else run.saved_as

    def find(self, wanted: Sequence[str]) -> list[Entrant]:
        """Each is the name of a soft prompt, a LoRA or a run, or a pattern such as `pirate-*`."""
        known, runs = self.names(), self._training.runs.all()
        names = dict.fromkeys(name for one in wanted for name in self._matches(one, known, runs))
        if not names:
            raise LoadstoneError("Choose one soft prompt or LoRA, or more.")
        return [self._entrant(name, runs) for name in names]

    def _matches(self, wanted: str, known: list[str], runs: list[Run]) -> list[str]:
        for name in (wanted, wanted.removeprefix(_LORA), self._library.current_name(wanted)):
            if name in known:
                return [name]
        if run := next((run for run in runs if wanted in (run.name, run.id)), None):
            if name := self.name_of(run):
                return [name]
            raise NotFoundError(f"The run {run.name} saved nothing, or that has been removed. Leave it out.")
        if matches := [name for name in known if fnmatchcase(name, wanted)]:
            return matches
        if wanted in self._library.names():
            self._library.get(wanted)  # says what is wrong with its file
        cure = f"Choose from {format_names(known)}." if known else "Train one first."
        raise NotFoundError(f"There is no soft prompt or LoRA named '{wanted}'. {cure}")

    def _entrant(self, name: str, runs: list[Run]) -> Entrant:
        if name in self._library.names():
            prompt = self._library.get(name)
            own = next((run for run in runs if run.id == run_id_of(prompt)), None)
            return Entrant(name, prompt, "", prompt.prompt_embeds.nbytes, *self._history(own, runs))
        path = find_adapters(self._lora_dir)[lora := name.removeprefix(_LORA)]
        size = sum(file.stat().st_size for file in (path.glob("adapter_model.*") if path.is_dir() else [path]))
        own = next((run for run in runs if run.kind == "lora" and self.name_of(run) == name), None)
        return Entrant(name, None, lora, size, *self._history(own, runs))

    def _history(self, run: Run | None, runs: list[Run]) -> tuple[tuple[Run, ...], bool]:
        history: list[Run] = []
        while run:
            history.append(run)
            if not (start := run.options.get("start_from")):
                return tuple(history), True
            # The name may have gone to a later soft prompt since. An id starts with its run's time.
            earlier = [other for other in runs if _time(other) <= _time(run) and other not in history]
            run = next((other for other in earlier if other.id == self._run_id(start)), None)
            run = run or next((other for other in earlier if other.saved_as == start), None)
        return tuple(history), False

    def _run_id(self, name: str) -> str:
        with suppress(LoadstoneError):
            return run_id_of(self._library.get(name))
        return ""


def _time(run: Run) -> str:
    return run.id.rpartition("-")[0]
