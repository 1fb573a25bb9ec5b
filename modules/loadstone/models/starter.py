"""Starts a model: prepares its plan, makes room for it, and tries again if that can help."""

import logging
from collections.abc import Collection
from dataclasses import replace

from loadstone.errors import LoadError, OutOfMemoryError
from loadstone.hardware import Hardware, system_memory
from loadstone.models.housekeeping import SHORT_OF_MEMORY
from loadstone.models.loaders.base import LoadContext
from loadstone.models.memory.eviction import Tenant, who_stays
from loadstone.models.model import Model
from loadstone.models.plan import LoadPlan
from loadstone.models.planner import Planner
from loadstone.models.residency import ModelHost
from loadstone.process.warm_worker import WarmWorker
from loadstone.units import GIB, format_bytes

log = logging.getLogger(__name__)

_ROOM_FOR_THE_WARM_WORKER = GIB
_SHARE_OF_A_FAILED_PLAN = 0.7


class Starter:
    def __init__(self, planner: Planner, host: ModelHost, warm_worker: WarmWorker) -> None:
        self._planner, self._host, self._warm_worker = planner, host, warm_worker

    def start(
        self, context: LoadContext, plan: LoadPlan, grace: float | None, sleepers: Collection[str] | None = None
    ) -> Model:
        """`plan` is prepared, so whatever can be refused has been, before any model goes.

        `grace` and `sleepers` are as for `ModelHost.switching`.
        """
        ram = plan.memory.at("cpu").total
        if ram and context.hardware.free_memory - ram - plan.memory.program < _ROOM_FOR_THE_WARM_WORKER:
            self._warm_worker.dismiss()
            plan = replace(plan, from_warm_worker=False)
        with self._host.switching(plan, context.task, grace, sleepers) as switch:
            switch.evict(self._in_the_way(context, plan))
            while True:
                try:
                    model = switch.start(plan)
                    break
                except LoadError as error:
                    if isinstance(error, OutOfMemoryError) and any(other.pids for other in self._host.residents):
                        switch.evict([other.key for other in self._host.residents])
                    else:
                        plan = replace(self._next_plan(context, plan, error), is_variant=plan.is_variant)
        facts = f"{plan.summary}, on {model.runtime.device}, {model.runtime.context_length:,} tokens of context."
        log.info("Loaded %s: %s", model.name, " ".join(filter(None, (facts, plan.reason, *model.notes))))
        return model

    def smaller_plan(self, context: LoadContext, failed: LoadPlan, error: OutOfMemoryError) -> LoadPlan:
        """Free memory has just proved a poor guide, so the caps come from what the failed plan was to take."""
        cure = "Close other programs, or choose a smaller model or context_length."
        if failed.second_try:
            raise OutOfMemoryError(f"{error} That was with a second, smaller plan. {cure}")
        context.task.report("Memory ran out. Planning a smaller load")
        shares = [one for one in failed.memory.shares if one.total and one.place != "disk"]
        short = [one for one in shares if (one.place != "cpu") == error.on_gpu] or shares
        caps = {one.place: int(one.total * _SHARE_OF_A_FAILED_PLAN) for one in short}
        try:
            plan = self._planner.prepare(replace(context, tighter=caps))
        except LoadError:
            plan = None
        if plan is None or plan.memory.overdrawn:
            why = f"The {context.loader} loader has no smaller plan with these options."
            raise OutOfMemoryError(f"{error} {why} {cure}")
        before, after = _size(failed), _size(plan)
        changed = f", of {after} in the place of {before}" if before != after else ""
        note = f"Memory ran out with the first plan, so this is a smaller one{changed}."
        return replace(plan, notes=(note, *plan.notes), second_try=True)

    def _next_plan(self, context: LoadContext, failed: LoadPlan, error: LoadError) -> LoadPlan:
        """Raises if there is nothing else to try."""
        if self._host.is_closed:
            raise error
        self._planner.loader_of(context).on_failure(error)
        if isinstance(error, OutOfMemoryError):
            return self.smaller_plan(context, failed, error)
        if context.loader == "auto" and failed.runtime == "ggml" and context.entry.kind != "gguf":
            return self._planner.prepare(context.without("ggml", f"llama.cpp could not start it: {error}"))
        raise error

    def _in_the_way(self, context: LoadContext, plan: LoadPlan) -> list[str]:
        residents = self._host.residents
        working = [model.load_plan for model in residents if not (model.failure or plan.second_try)]
        working.sort(key=lambda one: one.is_variant)  # a variant is the first to make room
        others = [one for one in working if one.key != plan.key]
        if not (plan.recipe and _fits_beside_all(plan, context.hardware)):
            fitting = who_stays(_tenant(plan), [*map(_tenant, others)], context.hardware, len(others) + 1)
            others = [one for one in others if one.key in fitting]
        # Encoders are counted by themselves, so that the limit never makes one take turns with the chat's model.
        most = context.settings.limits.loaded_models
        alike = [one.key for one in others if bool(one.recipe) == bool(plan.recipe)]
        staying = {one.key for one in others} - {*alike[max(0, most - 1) :]}
        return [model.key for model in residents if model.key not in staying]


def _fits_beside_all(plan: LoadPlan, hardware: Hardware) -> bool:
    """For an encoder, whose part of a GPU was planned that way already."""
    is_unified = any(gpu.shares_ram for gpu in hardware.gpus)
    ram = sum(share.total for share in plan.memory.shares if share.place == "cpu" or is_unified)
    return ram + plan.memory.program + SHORT_OF_MEMORY <= system_memory()[1]


def _tenant(plan: LoadPlan) -> Tenant:
    return Tenant(plan.key, plan.memory, plan.tuning.swap_bytes, bool(plan.scratch))


def _size(plan: LoadPlan) -> str:
    return format_bytes(sum(share.total for share in plan.memory.shares if share.place != "disk"))
