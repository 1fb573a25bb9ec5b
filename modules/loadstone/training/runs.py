"""Training runs on disk, each with its own copy of its examples, so that it can be resumed whatever has moved."""

import json
import logging
import shutil
import time
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from loadstone.errors import BadFileError, LoadstoneError, NotFoundError
from loadstone.files import locked, read_object, write_object, writing_to, written_aside
from loadstone.softprompts.soft_prompt import FloatArray
from loadstone.training.document.recall import Recall
from loadstone.training.examples import Example
from loadstone.training.lora_files import LoraLayout
from loadstone.training.options import Kind, Method
from loadstone.units import format_number

log = logging.getLogger(__name__)

_VERSION, _FILE = 2, "run.safetensors"
_STARTING_SECONDS = 60  # after which a run that lives holds its lock
_HELD_OUT_UNITS = {"examples": "example", "text": "passage", "system prompt": "question", "document": "question"}
# The best step is chosen on the same examples, so on a handful it can look good by chance.
_FEWEST_TO_JUDGE_BY = 8
Part = Literal["trained", "held-out", "answered"]  # the last is the held-out examples, with any replies made for them


@dataclass
class Run:
    """A training run's settings and history. Its fields are stored by name. Only the thread that trains writes it."""

    name: str
    model: str
    options: dict[str, Any]  # those that were given, and the steps and vectors
    source: str  # the data's name
    method: Method
    system_prompt: str = ""  # or the document's text: what the result stands in for
    id: str = field(default_factory=lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
    state: Literal["unfinished", "done", "failed"] = "unfinished"
    error: str = ""
    route: str = ""  # the load plan's summary, and the device
    notes: list[str] = field(default_factory=list)
    learning_rate: float = 0
    prompt_tokens: int = 0
    loss_without: float | None = None
    losses: list[float] = field(default_factory=list)  # of each step
    checks: list[tuple[int, float]] = field(default_factory=list)  # step, held-out loss
    questions: list[str] = field(default_factory=list)
    replies_without: list[str] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)
    seconds: float = 0
    saved_as: str = ""
    lora: LoraLayout | None = None
    recall: Recall | None = None  # of a document. It has no contexts until the training has ended
    held_out_count: int = 0  # not stored: it is that of the examples beside the run

    @property
    def steps(self) -> int:
        return int(self.options["steps"])

    @property
    def split_seed(self) -> int:
        return int(self.options.get("split_seed", self.options.get("seed", 0)))

    @property
    def kind(self) -> Kind:
        return cast(Kind, self.options.get("kind", "shallow"))

    @property
    def best(self) -> tuple[int, float] | None:
        """The step that is kept. For a document that is the last, as choosing by its questions would flatter it."""
        if self.method == "document" and self.checks:
            return self.checks[-1]
        return min(self.checks, key=lambda check: check[1], default=None)

    @property
    def outcome(self) -> str:
        if not (self.best and self.best[0] and self.loss_without):
            return ""
        if self.recall and self.recall.contexts:
            return self.recall.outcome
        (step, loss), without = self.best, self.loss_without
        unit = _HELD_OUT_UNITS[self.method]
        held_out = format_number(self.held_out_count, f"held-out {unit}")
        measure = "the KL from the model under its system prompt" if self.method == "system prompt" else "the loss"
        nothing = "no LoRA" if self.kind == "lora" else "no soft prompt"
        figures = f"At step {step}, on {held_out}, {measure} is {loss:.3g}, against {without:.3g} with {nothing}."
        if self.held_out_count < _FEWEST_TO_JUDGE_BY:
            return f"{figures} That is too few to tell how it does on others: hold out {_FEWEST_TO_JUDGE_BY} or more."
        return f"{figures} So it does not help." if loss >= without else figures


class RunStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[Path, tuple[int, Run | None]] = {}

    def all(self) -> list[Run]:
        """Every stored run, newest first."""
        known = {}
        for path in sorted(self._folder.glob(f"*/{_FILE}"), reverse=True):
            with suppress(FileNotFoundError):
                modified, last = path.stat().st_mtime_ns, self._known.get(path)
                known[path] = last if last and last[0] == modified else (modified, _read_or_warn(path))
        self._known = known
        return [run for _, run in known.values() if run]

    def get(self, wanted: str) -> Run:
        """A fresh copy of the run with that id, or of the newest with that name."""
        for run in self.all():
            if wanted in (run.id, run.name, run.saved_as):
                return _read(self._folder / run.id / _FILE)
        raise NotFoundError(f"There is no training run named '{wanted}' in {self._folder}.")

    def arrays(self, run: Run) -> dict[str, FloatArray]:
        return dict(load_file(self._folder / run.id / _FILE))

    def save(self, run: Run, arrays: dict[str, FloatArray]) -> None:
        """Write the run and its arrays as one file, so that the history and the vectors are always of the same step."""
        stored = {name: value for name, value in asdict(run).items() if name != "held_out_count"}
        with self._writing(), written_aside(self._folder / run.id / _FILE) as aside:
            aside.write_bytes(save(arrays, {"version": str(_VERSION), "run": json.dumps(stored)}))

    def examples(self, run: Run, part: Part) -> tuple[Example, ...]:
        stored = read_object(self._folder / run.id / f"{part}.json")
        return tuple(map(Example.from_stored, stored["examples"]))

    def save_examples(self, run: Run, part: Part, examples: Sequence[Example]) -> None:
        with self._writing():
            write_object(self._folder / run.id / f"{part}.json", {"examples": [e.stored() for e in examples]})

    def holding(self, run: Run) -> AbstractContextManager[None]:
        return locked(self._folder / run.id / "lock", refusal=f"{run.name} is being trained. Stop it first.")

    def forget(self, run: Run) -> None:
        with self._writing():
            self._remove(self._folder / run.id)

    def clear_abandoned(self) -> None:
        """Remove the examples of runs that were killed before their first step, which nothing lists."""
        for folder in self._folder.glob("[0-9]*-*-*/"):
            with suppress(OSError, LoadstoneError):
                if not (folder / _FILE).exists() and time.time() - folder.stat().st_mtime > _STARTING_SECONDS:
                    self._remove(folder)

    def _remove(self, folder: Path) -> None:
        with locked(folder / "lock", refusal="That run is being trained. Stop it first."):
            (folder / _FILE).unlink(missing_ok=True)
        shutil.rmtree(folder)

    def _writing(self) -> AbstractContextManager[None]:
        return writing_to(self._folder, "--data-dir")


def _read(path: Path) -> Run:
    try:
        with safe_open(path, framework="numpy") as file:
            stored = file.metadata()
        if int(stored["version"]) > _VERSION:
            raise BadFileError(f"{path} was written by a newer Loadstone. Update this one.")
        fields = json.loads(stored["run"])
        run = Run(**fields | {"id": path.parent.name})
        run.lora = LoraLayout(**fields["lora"]) if run.lora else None
        run.recall = Recall.from_stored(fields["recall"]) if run.recall else None
        run.held_out_count = len(read_object(path.with_name("held-out.json"), optional=True).get("examples", ()))
    except (SafetensorError, OSError, ValueError, TypeError, KeyError) as error:
        raise BadFileError(f"{path} is damaged ({error}). Delete its folder.") from None
    run.checks = [(step, loss) for step, loss in run.checks]
    return run


def _read_or_warn(path: Path) -> Run | None:
    try:
        return _read(path)
    except BadFileError as error:
        log.warning("A training run is left out. %s", error)
        return None
