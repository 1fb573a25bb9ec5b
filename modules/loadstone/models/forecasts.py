"""What a load would give each model, kept until the model, its options or the machine's free memory changes."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from loadstone.errors import LoadstoneError
from loadstone.hardware import Hardware
from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.fit import Fit, fit_of_plan
from loadstone.models.loaders.memory_budget import NoRoomError
from loadstone.models.manager import ModelManager
from loadstone.models.usage import hardware_without
from loadstone.units import MIB

log = logging.getLogger(__name__)

_FRESH_SECONDS = 5  # a GPU's driver is slow to ask
_NOTABLE_SHARE, _NOTABLE_BYTES = 0.1, 256 * MIB  # a smaller change in what is free is only the system at work


class Forecast(NamedTuple):
    fit: Fit | None = None  # None if it has no plan, for another reason than room
    context_length: int | None = None
    problem: str = ""


_UNPLANNED = None, Forecast()


class Forecasts:
    def __init__(self, manager: ModelManager) -> None:
        self._manager, self._planning = manager, threading.Lock()
        self._planned: dict[str, tuple[object, Forecast]] = {}  # by name, with what it was made from
        self._machine: tuple[float, Hardware | None] = (-math.inf, None)

    def hardware(self) -> Hardware:
        """As it would be with no model loaded. It is the same object until there is a notable change."""
        asked, known = self._machine
        if known is None or time.monotonic() - asked > _FRESH_SECONDS:
            now = hardware_without(self._manager.residents, self._manager.catalog.roots[0])
            known = known if known and _is_alike(known, now) else now
            self._machine = time.monotonic(), known
        return known

    def of(self, entries: Sequence[ModelEntry], seconds: float = math.inf) -> tuple[dict[str, Forecast], bool]:
        """By name, and whether all are up to date. After `seconds` it plans no more, and gives what it has."""
        machine = self.hardware(), {*self._manager.planner.unavailable()}
        deadline, found, is_complete = time.monotonic() + seconds, {}, True
        for entry in (entry for entry in entries if not entry.problem):
            basis = entry, self._manager.remembered.choice(entry.name), machine
            with self._planning:
                if self._planned.get(entry.name, _UNPLANNED)[0] != basis:
                    if time.monotonic() < deadline:
                        self._planned[entry.name] = basis, self._plan(entry, machine[0])
                    else:
                        is_complete = False
                found[entry.name] = self._planned.get(entry.name, _UNPLANNED)[1]
        return found, is_complete

    def _plan(self, entry: ModelEntry, hardware: Hardware) -> Forecast:
        planner = self._manager.planner
        try:
            loader, options, _ = planner.choose(entry)
            plan = planner.plan(planner.context(entry, loader, options, (), None, hardware=hardware))
        except LoadstoneError as error:
            return Forecast("none" if isinstance(error, NoRoomError) else None, problem=str(error))
        except Exception:  # one odd model must not take the list of all the others with it
            log.exception("%s could not be planned.", entry.name)
            return Forecast(problem="It could not be planned. The log says why.")
        return Forecast(fit_of_plan(plan), plan.memory.context_length)


def _is_alike(before: Hardware, now: Hardware) -> bool:
    sizes = [[one.free_memory, one.free_disk, *(gpu.free_memory for gpu in one.gpus)] for one in (before, now)]
    return len(before.gpus) == len(now.gpus) and all(
        math.isclose(old, new, rel_tol=_NOTABLE_SHARE, abs_tol=_NOTABLE_BYTES) for old, new in zip(*sizes, strict=True)
    )
