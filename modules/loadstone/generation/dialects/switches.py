"""The variables by which a template turns reasoning on and off, or is told how much of it to ask for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from loadstone.errors import LoadstoneError

Variables = Mapping[str, Any]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_EFFORT_NAMES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
# Each with its values for on and for off. None leaves it to the template.
_SWITCHES: tuple[tuple[str, object, object], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("reasoning", True, False),
    ("disable_reasoning", False, True),
    ("reasoning_effort", "high", "no_think"),
    ("reasoning_effort", None, "none"),
    ("thinking_budget", None, 0),
)


def check_effort(effort: str | None) -> None:
    if effort is not None and effort not in EFFORTS:
        raise LoadstoneError(f"The reasoning effort must be none, {', '.join(EFFORTS)}, not '{effort[:40]}'.")


@dataclass(frozen=True)
class Switches:
    on: Variables = field(default_factory=dict)
    off: Variables = field(default_factory=dict)  # empty if reasoning cannot be turned off
    effort_name: str = ""
    efforts: tuple[str, ...] = ()  # those that the template takes

    def variables(self, thinking: bool | None, effort: str | None = None, budget: int | None = None) -> Variables:
        if (thinking is False or budget == 0) and self.off:
            return self.off
        chosen = dict(self.on) if thinking or (thinking is None and effort) else {}
        if (effort := EFFORTS[0] if thinking is False else effort) and self.efforts:
            wanted = EFFORTS.index(effort)
            chosen[self.effort_name] = min(reversed(self.efforts), key=lambda one: abs(EFFORTS.index(one) - wanted))
        return chosen if budget is None else chosen | {"thinking_budget": budget}


def learn_switches(source: str, render: Callable[[Variables], str]) -> Switches:
    """A variable counts if it changes the prompt. `render` gives an empty text for values that the template refuses."""
    words = set(re.findall(r"\w+", source))
    on, off = dict[str, Any](), dict[str, Any]()
    for name, yes, no in _SWITCHES:
        if name not in words or (isinstance(no, str) and not re.search(f"[\"']{no}[\"']", source)):
            continue
        turned_on = {} if yes is None else {name: yes}
        with_it, without = render(turned_on), render({name: no})
        # A template that only prints the effort has no switch, whatever it prints.
        is_printed = isinstance(no, str) and without.replace(no, "?") == render({name: "?"})
        if with_it and without and with_it != without and not is_printed:
            on, off = turned_on, {name: no}
            break
    for name in (name for name in _EFFORT_NAMES if name in words):
        prompts = {effort: text for effort in EFFORTS if (text := render(on | {name: effort}))}
        if len({*prompts.values()}) > 1:
            # One that prints any word at all was trained on the usual three.
            is_printed = (
                prompts.get("max", "").replace("max", "?") == render(on | {name: "?"}).replace("max", "?") != ""
            )
            return Switches(on, off, name, ("low", "medium", "high") if is_printed else tuple(prompts))
    return Switches(on, off)
