"""The context that a client gets of each model, and a longer one for a client that asks."""

import logging
import threading
import time
from collections.abc import Sequence
from functools import partial

from loadstone.errors import LoadstoneError
from loadstone.hardware import Hardware
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.manager import ModelManager
from loadstone.models.plan import LoadPlan
from loadstone.models.planner import fingerprint_of

log = logging.getLogger(__name__)

_FRESH_SECONDS = 60  # clients poll the list of models, and free memory seldom changes much


class ContextLengths:
    def __init__(self, manager: ModelManager) -> None:
        self._manager, self._planning = manager, threading.Lock()
        self._planned: dict[str, tuple[object, float, int | None]] = {}  # name -> from what, when, and the length

    def of(self, entries: Sequence[ModelEntry]) -> list[int | None]:
        """A loaded model's own, and else what a load would give it. For one that cannot load, what its files state."""
        lengths, hardware = [], None
        for entry in entries:
            if self._manager.is_loaded(entry) and (model := self._manager.find(entry.name)):
                length: int | None = model.runtime.context_length
            elif entry.problem:
                length = None
            else:
                with self._planning:
                    length, hardware = self._if_loaded(entry, hardware)
            lengths.append(length or entry.context_length)
        return lengths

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

    def _if_loaded(self, entry: ModelEntry, hardware: Hardware | None) -> tuple[int | None, Hardware | None]:
        """Also the hardware, which is slow to ask about, for the next model."""
        planner, length = self._manager.planner, None
        basis = fingerprint_of(entry), self._manager.remembered.choice(entry.name), planner.unavailable().keys()
        earlier, when, earlier_length = self._planned.get(entry.name, (None, 0, None))
        if earlier == basis and time.monotonic() - when < _FRESH_SECONDS:
            return earlier_length, hardware
        try:
            loader, options, _ = planner.choose(entry)
            context = planner.context(entry, loader, options, self._manager.residents, None, hardware=hardware)
            hardware, length = context.hardware, planner.plan(context).memory.context_length
        except LoadstoneError:
            pass
        except Exception:  # one odd model must not take the list of all the others with it
            log.exception("%s could not be planned.", entry.name)
        self._planned[entry.name] = basis, time.monotonic(), length
        return length, hardware


def _longest(entry: ModelEntry, plan: LoadPlan) -> int | None:
    scaling = getattr(plan.runtime_config, "rope_scaling", None)
    return scaling.context_length if scaling else entry.context_length


def _fits(plan: LoadPlan, usual: LoadPlan) -> bool:
    """In memory, and with the same weights. It may cost GPU layers."""
    uses_more_disk = plan.memory.at("disk").total > usual.memory.at("disk").total
    return plan.summary == usual.summary and not (plan.memory.overdrawn or uses_more_disk)
