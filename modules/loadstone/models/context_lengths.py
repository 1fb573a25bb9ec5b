"""The context that a client gets of each model, and a longer one for a client that asks."""

from collections.abc import Sequence
from functools import partial

from loadstone.errors import LoadstoneError
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.forecasts import Forecasts
from loadstone.models.manager import ModelManager
from loadstone.models.plan import LoadPlan


class ContextLengths:
    def __init__(self, manager: ModelManager) -> None:
        self._manager, self.forecasts = manager, Forecasts(manager)

    def of(self, entries: Sequence[ModelEntry]) -> list[int | None]:
        """A loaded model's own, and else what a load would give it. For one that cannot load, what its files state."""
        residents = {model.name: model for model in self._manager.residents}
        lengths: dict[str, int | None] = {
            entry.name: residents[entry.name].runtime.context_length
            for entry in entries
            if entry.name in residents and self._manager.is_loaded(entry)
        }
        forecasts, _ = self.forecasts.of([entry for entry in entries if entry.name not in lengths])
        lengths |= {name: forecast.context_length for name, forecast in forecasts.items()}
        return [lengths.get(entry.name) or entry.context_length for entry in entries]

    def widen(self, entry: ModelEntry, wanted: int) -> None:
        """Loads the model with a context of `wanted`, if it would have less and that fits."""
        if entry.kind == "remote" or entry.problem or wanted <= (length := self.of([entry])[0] or 0):
            return
        model = self._manager.find(entry.name)
        loader = model.load_plan.loader if model else None
        preview = partial(self._manager.preview, entry.name, loader)
        try:
            usual = preview({})
            wanted = min(wanted, _longest(entry, usual) or wanted)
            fits = wanted > length and _fits(preview({"context_length": wanted}), usual)
        except LoadstoneError:  # it has no such plan. If it has none at all, its load will say why
            return
        if fits:
            self._manager.widen(entry.name, loader, wanted)


def _longest(entry: ModelEntry, plan: LoadPlan) -> int | None:
    scaling = getattr(plan.runtime_config, "rope_scaling", None)
    return scaling.context_length if scaling else entry.context_length


def _fits(plan: LoadPlan, usual: LoadPlan) -> bool:
    """In memory, and with the same weights. It may cost GPU layers."""
    uses_more_disk = plan.memory.at("disk").total > usual.memory.at("disk").total
    return plan.summary == usual.summary and not (plan.memory.overdrawn or uses_more_disk)
