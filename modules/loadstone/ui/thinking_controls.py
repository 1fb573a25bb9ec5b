"""A chat's settings for a model that reasons. Each shows only if the current model can use it."""

from contextlib import suppress
from typing import Any

import gradio as gr

from loadstone.chat.store.records import ChatSettings
from loadstone.errors import LoadstoneError
from loadstone.generation.dialects.switches import EFFORTS, check_effort
from loadstone.shared import SharedState
from loadstone.ui.controls import digits, whole_number
from loadstone.ui.wiring import Updates

_LABELS = {"": "The model's default", **{effort: effort.capitalize() for effort in EFFORTS}, "xhigh": "Very high"}


class ThinkingControls:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        field: dict[str, Any] = {"visible": "hidden", "elem_classes": "field", "interactive": True}
        self._switch = gr.Checkbox(True, label="Think before answering", elem_id="thinking", **field)
        # Every effort is offered, since a chat outlives its model. The template is given the nearest that it takes.
        choices = [(label, effort) for effort, label in _LABELS.items()]
        self._effort = gr.Dropdown(
            choices, value="", label="Reasoning effort", filterable=False, elem_id="reasoning-effort", **field
        )
        self._budget = gr.Textbox(
            label="Longest reasoning, in tokens",
            placeholder="No limit",
            max_lines=1,
            elem_id="thinking-budget",
            **field,
        )
        self.inputs = [self._switch, self._effort, self._budget]

    def read(self, values: Updates) -> dict[str, Any]:
        check_effort(values[self._effort] or None)
        return {
            "thinking": bool(values[self._switch]),
            "reasoning_effort": values[self._effort] or "",
            "thinking_budget": whole_number(values[self._budget], "The longest reasoning", 0),
        }

    def show(self, settings: ChatSettings) -> Updates:
        values = (settings.thinking, settings.reasoning_effort, digits(settings.thinking_budget))
        return dict(zip(self.inputs, values, strict=True))

    def refresh(self) -> Updates:
        shown = (False, False, False)
        if model := self._shared.selection.current:
            with suppress(LoadstoneError):  # a template that does not work says so at the first message
                chat = self._shared.prompter.chat_format(model)
                shown = (chat.thinks, bool(chat.switches.efforts), chat.thinks)
        return {
            control: gr.update(visible=is_shown or "hidden")
            for control, is_shown in zip(self.inputs, shown, strict=True)
        }
