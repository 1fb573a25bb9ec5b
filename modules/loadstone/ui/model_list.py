"""The Models tab's list: searched, sorted, and with a model's quantizations together."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal

from loadstone.models.catalog.abilities import Ability, abilities_of
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.quantizations import family_of, quantization_of
from loadstone.models.downloads import DownloadJob
from loadstone.models.fit import fit_of_plan
from loadstone.models.forecasts import Forecast
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment

Order = Literal["name", "newest", "largest", "smallest"]
Show = Literal["all", "loaded", "fits", "vision", "tools", "reasoning", "embed"]
State = Literal["current", "loaded", "loading", "downloading", ""]

_PLANNING_SECONDS = 0.03  # the page asks again for the fits that are left, so the rows need not wait for them
_IN_MEMORY = ("gpu", "ram", "split", "rounded", "remote")
_FORMATS = {"gguf": "GGUF", "ggml": "old GGML", "rwkv": "RWKV", "pytorch": "PyTorch", "flexgen": "FlexGen"}

_family = lru_cache(maxsize=8192)(family_of)


@dataclass(frozen=True)
class Row:
    entry: ModelEntry
    state: State
    forecast: Forecast = field(default_factory=Forecast)

    @property
    def title(self) -> str:
        return self.entry.name if self.entry.store == "Ollama" else _family(self.entry.name)

    @property
    def abilities(self) -> tuple[Ability, ...]:
        return abilities_of(self.entry)

    @property
    def format(self) -> str:
        return _FORMATS.get(self.entry.format, self.entry.format)

    @property
    def precision(self) -> str:
        """A GGUF's name can say more than its header, which calls UD-Q4_K_XL a Q4_K_M."""
        named = quantization_of(self.entry.name) if self.entry.kind == "gguf" else ""
        return named or self.entry.precision or ""

    @property
    def source(self) -> str:
        """Who published it, or the folder that it lies in."""
        return self.entry.name.rpartition("/")[0].partition("/")[0]


@dataclass(frozen=True)
class Group:
    rows: list[Row]

    @property
    def main(self) -> Row:
        return next((row for row in self.rows if not row.entry.problem), self.rows[0])

    @property
    def title(self) -> str:
        return _family(self.main.entry.name)

    @cached_property
    def abilities(self) -> list[Ability]:
        """Those that all its usable models have. One that lacks its projector does not see."""
        each = [row.abilities for row in self.rows if not row.entry.problem]
        return [ability for ability in self.main.abilities if all(ability in one for one in each)]

    def tells_apart(self, row: Row) -> bool:
        """Whether no other has the same precision from the same source. Else only the whole name does."""
        marks = [(one.precision, one.source, one.format, one.entry.store) for one in (row, *self.rows)]
        return marks.count(marks[0]) == 2


class ModelList:
    def __init__(self, shared: SharedState) -> None:
        self._shared, self._forecasts = shared, shared.selection.context_lengths.forecasts

    def page(self, words: str, show: Show, order: Order, most: int) -> dict[str, Any]:
        """`most` counts rows, though no group is cut. `first` is the model to select if none is."""
        entries, states = self._shared.catalog.entries(), self.states()
        found, is_complete = _matching(entries, words), True
        if show == "loaded":
            found = [entry for entry in found if states.get(entry.name) in ("current", "loaded")]
        elif show == "fits":
            forecasts, is_complete = self._forecasts.of(found, _PLANNING_SECONDS)
            found = [entry for entry in found if forecasts.get(entry.name, Forecast()).fit in _IN_MEMORY]
        elif show != "all":
            found = [entry for entry in found if {show, show.replace("embed", "rerank")} & {*abilities_of(entry)}]
        groups, shown = [], list[ModelEntry]()
        for group in _grouped(found, order):
            if len(shown) >= most:
                break
            groups.append(group)
            shown += group
        forecasts, has_all_fits = self._forecasts.of(shown, _PLANNING_SECONDS)
        forecasts |= {one.name: Forecast(fit_of_plan(one.load_plan)) for one in self._shared.models.residents}
        html = fragment(
            "models.rows",
            groups=[
                Group([Row(one, states.get(one.name, ""), forecasts.get(one.name, Forecast())) for one in group])
                for group in groups
            ],
            left=len(found) - len(shown),
            total=len(entries),
            size=sum(entry.size for entry in entries),
            folder=self._shared.catalog.roots[0],
        )
        current = self._shared.models.current
        usable = sorted((entry for entry in shown if not entry.problem), key=lambda entry: entry.task != "generate")
        first = current.name if current else usable[0].name if usable else ""
        return {"html": html, "is_complete": is_complete and has_all_fits, "first": first}

    def states(self) -> dict[str, State]:
        models = self._shared.models
        downloads = [job for job in self._shared.jobs.recent(DownloadJob) if job.running]
        states: dict[str, State] = {job.model_name: "downloading" for job in downloads}
        states |= {model.name: "loaded" for model in models.residents if not model.asleep}
        if (current := models.current) and not current.asleep:
            states[current.name] = "current"
        if (task := models.task) and task.running:
            states[task.title.removeprefix("Loading ")] = "loading"
        return states


def _matching(entries: Sequence[ModelEntry], words: str) -> list[ModelEntry]:
    def text(entry: ModelEntry) -> str:
        facts = entry.name, entry.architecture, entry.precision, entry.format, entry.store
        return " ".join(filter(None, facts)).casefold()

    wanted = words.casefold().split()
    return [entry for entry in entries if all(map(text(entry).__contains__, wanted))] if wanted else [*entries]


def _grouped(entries: Sequence[ModelEntry], order: Order) -> list[list[ModelEntry]]:
    groups: dict[str, list[ModelEntry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.size):
        groups.setdefault(_family(entry.name).casefold(), []).append(entry)
    keys: dict[Order, Callable[[list[ModelEntry]], float]] = {
        "name": lambda _: 0,
        "newest": lambda group: -max(map(_added, group)),
        "largest": lambda group: -group[-1].size,
        "smallest": lambda group: group[0].size,
    }
    by_name = (groups[name] for name in sorted(groups))
    return sorted(by_name, key=lambda group: (all(map(_is_unusable, group)), keys[order](group)))


def _is_unusable(entry: ModelEntry) -> bool:
    return bool(entry.problem) and not entry.incomplete


def _added(entry: ModelEntry) -> float:
    with suppress(OSError):
        return 0 if entry.kind == "remote" else (*entry.files, entry.path)[0].stat().st_mtime
    return 0
