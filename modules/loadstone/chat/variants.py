"""The choices that a comparison sends one message to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from loadstone.chat.presets import Presets
from loadstone.errors import LoadstoneError, NoModelError
from loadstone.models.loaders.registry import why_not
from loadstone.models.selection import ModelSelection
from loadstone.people import acting

MOST_VARIANTS = 8


@dataclass(frozen=True)
class Variant:
    """Whatever is not given is as in the chat."""

    model: str = ""
    loader: str = ""
    soft_prompt: str | None = None  # "" is none at all
    preset: str = ""  # its name

    def changes(self, presets: Presets) -> dict[str, Any]:
        """To the chat's settings."""
        changes: dict[str, Any] = {}
        if self.soft_prompt is not None:
            changes |= {
                "soft_prompt": self.soft_prompt,
                "strength": 1.0,
                "blend_with": "",
                "stacked": [],
                "strengths": {},
            }
        return changes | ({"sampling": presets.get(presets.require(self.preset)).sampling} if self.preset else {})


def settled(variants: Sequence[Variant], models: ModelSelection) -> list[Variant]:
    """With every model and loader named now, as the current ones may change before a choice has its turn."""
    if not 2 <= len(variants) <= MOST_VARIANTS:
        raise LoadstoneError(f"Compare from 2 to {MOST_VARIANTS} choices.")
    planner, named = models.manager.planner, []
    running, unavailable = (
        {model.name: model.load_plan.loader for model in models.manager.residents},
        planner.unavailable(),
    )
    for one in variants:
        if not (name := one.model or (models.current.name if models.current else "")):
            raise NoModelError("No model is loaded. Choose one for each side of the comparison.")
        entry = models.manager.catalog.get(name)
        loader = planner.choose(entry, one.loader or running.get(entry.name), {})[0]
        if why := entry.problem or why_not(loader, entry, unavailable):
            raise LoadstoneError(f"{entry.name} cannot run on {loader.name}. {why}")
        named.append(replace(one, model=entry.name, loader=loader.name))
    if len(set(named)) < len(named):
        raise LoadstoneError("Two of the choices are the same. Give one another model, loader, soft prompt or preset.")
    return named


def take_up(chosen: Variant, models: ModelSelection) -> None:
    """Puts a choice's model and loader in force, which comparing them has not done."""
    if not acting().is_admin:
        models.choose_resident(chosen.model)
        return
    current = models.current
    if (
        models.manager.loading
        or not current
        or (current.name, current.load_plan.loader) != (chosen.model, chosen.loader)
    ):
        load = partial(models.manager.load_within, name=chosen.model, loader=chosen.loader)
        models.manager.in_background(f"Loading {chosen.model}", load)
