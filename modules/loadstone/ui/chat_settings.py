"""The panel of one chat's settings: system prompt, soft prompt and sampling."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import gradio as gr

from loadstone.chat.records import ChatSettings
from loadstone.chat.reply import chat_sampling
from loadstone.engine.messages import Request, Sampling
from loadstone.errors import LoadstoneError
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment
from loadstone.ui.wiring import AT_ONCE, IN_ORDER, Updates, panel

# name -> label, lowest, highest, step
_SLIDERS = {
    "temperature": ("Temperature", 0, 2, 0.05),
    "top_k": ("Top-k", 0, 200, 1),
    "top_p": ("Top-p", 0, 1, 0.01),
    "min_p": ("Min-p", 0, 1, 0.01),
    "typical_p": ("Typical-p", 0, 1, 0.01),
    "repetition_penalty": ("Repetition penalty", 1, 2, 0.01),
    "presence_penalty": ("Presence penalty", -2, 2, 0.05),
    "frequency_penalty": ("Frequency penalty", -2, 2, 0.05),
}


def _slider(label: str, lowest: float, highest: float, step: float, value: float) -> gr.Slider:
    slider = gr.Slider(lowest, highest, value, step=step, label=label, buttons=[], elem_classes="field")
    # Its ends are a convenience: a model's own default may lie past them, and `Sampling` checks the value.
    # Not a subclass, because Gradio writes a stub file beside the source of each.
    slider.preprocess = lambda payload: payload
    return slider


class SettingsPanel:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self.system_prompt = gr.Textbox(
            label="System prompt", lines=4, max_lines=12, placeholder="How the model should behave",
            elem_id="system-prompt", elem_classes="field",
        )  # fmt: skip
        # Custom values, because a tab that outlives the server knows choices that the new server never offered.
        self.soft_prompt = gr.Dropdown(
            [("None", "")], value="", label="Soft prompt", allow_custom_value=True, elem_id="soft-prompt"
        )
        self._about_soft_prompt = panel("soft-prompt-about")
        with gr.Accordion("Parameters", open=False, elem_id="parameters"):
            self._defaults = gr.Checkbox(True, label="Use the model's defaults")
            self._sliders = {name: _slider(*look, self._sampling({})[name]) for name, look in _SLIDERS.items()}
            self._max_tokens = gr.Textbox(label="Longest reply, in tokens", placeholder="No limit", max_lines=1)
            self._seed = gr.Textbox(label="Seed", placeholder="Random", max_lines=1)
            self._stop = gr.Textbox(label="Stop strings", lines=2, placeholder="One on each line; \\n is a line break")
        # What this tab was last told is stored. Only what differs from it is saved.
        self._stored = gr.JSON(asdict(ChatSettings()), visible=False)
        self._texts = [self.system_prompt, self._max_tokens, self._seed, self._stop]
        self.inputs = {*self._texts, self.soft_prompt, self._defaults, *self._sliders.values(), self._stored}
        self.outputs = {*self.inputs, self._about_soft_prompt}

    def wire(self, chat: gr.HTML, notice: gr.HTML) -> None:
        def save(values: Updates) -> Updates:
            try:
                changes = self.changes(values)
                if values[chat] and changes:
                    self._shared.chats.store.change_settings(values[chat], changes)
                    return self.saved(values) | {notice: ""}
            except LoadstoneError as error:
                return {notice: fragment("common.problem", text=error)}
            return {notice: gr.skip()}

        def choose(values: Updates) -> Updates:
            about, usable = self._about(values[self.soft_prompt])
            if not usable:
                values = values | {self.soft_prompt: ""}
            return save(values) | {self._about_soft_prompt: about, self.soft_prompt: values[self.soft_prompt]}

        def toggle(values: Updates) -> Updates:
            return save(values) | (self._show_sampling({}) if values[self._defaults] else {})

        inputs, outputs, sliders = {chat, *self.inputs}, {notice, *self.outputs}, self._sliders.values()
        options: dict[str, Any] = IN_ORDER | {"trigger_mode": "always_last"}
        gr.on([slider.input for slider in sliders], None, None, self._defaults, js="() => false", **AT_ONCE)
        gr.on([*(box.blur for box in self._texts), *(s.release for s in sliders)], save, inputs, outputs, **options)
        self.soft_prompt.input(choose, inputs, outputs, **options)
        self._defaults.input(toggle, inputs, outputs, **options)

    def changes(self, values: Updates) -> dict[str, Any]:
        return {name: value for name, value in self._read(values).items() if value != values[self._stored][name]}

    def saved(self, values: Updates) -> Updates:
        return {self._stored: self._read(values)}

    def show(self, settings: ChatSettings) -> Updates:
        return self._show_sampling(settings.sampling) | {
            self.system_prompt: settings.system_prompt,
            self.soft_prompt: gr.update(choices=self._choices(), value=settings.soft_prompt),
            self._about_soft_prompt: self._about(settings.soft_prompt)[0],
            self._defaults: not settings.sampling,
            self._max_tokens: "" if settings.max_tokens is None else str(settings.max_tokens),
            self._seed: "" if settings.seed is None else str(settings.seed),
            self._stop: "\n".join(text.replace("\n", "\\n") for text in settings.stop),
            self._stored: asdict(settings),
        }

    def refresh(self, values: Updates, stored: ChatSettings) -> Updates:
        """For when the model or the folder of soft prompts has changed."""
        updates: Updates = {self.soft_prompt: gr.update(choices=self._choices())}
        if values[self.soft_prompt]:
            updates[self._about_soft_prompt] = self._about(values[self.soft_prompt])[0]
        # `values` may have been sent before the chat that is being opened was shown.
        return updates | (self._show_sampling({}) if values[self._defaults] and not stored.sampling else {})

    def _read(self, values: Updates) -> dict[str, Any]:
        sampling = {} if values[self._defaults] else {name: values[s] for name, s in self._sliders.items()}
        if empty := [_SLIDERS[name][0] for name, value in sampling.items() if not isinstance(value, int | float)]:
            raise LoadstoneError(f"{empty[0]} needs a number.")
        settings = ChatSettings(
            system_prompt=values[self.system_prompt] or "",
            soft_prompt=values[self.soft_prompt] or "",
            sampling=sampling,
            max_tokens=_whole_number(values[self._max_tokens], "The longest reply", 1),
            seed=_whole_number(values[self._seed], "The seed", 0),
            stop=[line.replace("\\n", "\n") for line in (values[self._stop] or "").splitlines() if line],
        )
        Request((), Sampling(**sampling), stop=tuple(settings.stop))  # raises on a value out of range
        return asdict(settings)

    def _sampling(self, chosen: Mapping[str, float]) -> dict[str, Any]:
        return asdict(Sampling()) | chat_sampling(self._shared.models.current) | dict(chosen)

    def _show_sampling(self, chosen: Mapping[str, float]) -> Updates:
        values = self._sampling(chosen)
        return {slider: values[name] for name, slider in self._sliders.items()}

    def _choices(self) -> list[tuple[str, str]]:
        return [("None", ""), *((name, name) for name in self._shared.soft_prompts.names())]

    def _about(self, name: str | None) -> tuple[str, bool]:
        if not name:
            return "", True
        try:
            if model := self._shared.models.current:
                self._shared.prompter.rows(model, name)
            return fragment("chat.soft_prompt", prompt=self._shared.soft_prompts.get(name)), True
        except LoadstoneError as error:
            return fragment("common.problem", text=error), False


def _whole_number(text: str | None, label: str, lowest: int) -> int | None:
    digits = (text or "").strip().replace(",", "")
    if not digits:
        return None
    if not (digits.isdecimal() and len(digits) <= 15 and int(digits) >= lowest):  # what JavaScript holds exactly
        raise LoadstoneError(f"{label} must be a whole number from {lowest} up, of at most 15 digits, or empty.")
    return int(digits)
