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
from loadstone.ui.controls import slider
from loadstone.ui.fragments import fragment
from loadstone.ui.mix_controls import MixControls
from loadstone.ui.wiring import AT_ONCE, IN_ORDER, Updates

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


class SettingsPanel:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self.system_prompt = gr.Textbox(
            label="System prompt", lines=4, max_lines=12, placeholder="How the model should behave",
            elem_id="system-prompt", elem_classes="field",
        )  # fmt: skip
        self._mix = MixControls(shared)
        with gr.Accordion("Parameters", open=False, elem_id="parameters"):
            self._defaults = gr.Checkbox(True, label="Use the model's defaults")
            self._sliders = {name: slider(*look, self._sampling({})[name]) for name, look in _SLIDERS.items()}
            self._max_tokens = gr.Textbox(label="Longest reply, in tokens", placeholder="No limit", max_lines=1)
            self._seed = gr.Textbox(label="Seed", placeholder="Random", max_lines=1)
            self._stop = gr.Textbox(label="Stop strings", lines=2, placeholder="One on each line; \\n is a line break")
        # What this tab was last told is stored. Only what differs from it is saved.
        self._stored = gr.JSON(asdict(ChatSettings()), visible=False)
        self._texts = [self.system_prompt, self._max_tokens, self._seed, self._stop]
        self.inputs = {*self._texts, *self._mix.inputs, self._defaults, *self._sliders.values(), self._stored}
        self.outputs = {*self.inputs, *self._mix.outputs}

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
            checked = self._mix.checked(values)
            return save(values | checked) | checked

        def toggle(values: Updates) -> Updates:
            return save(values) | (self._show_sampling({}) if values[self._defaults] else {})

        inputs, outputs, sliders = {chat, *self.inputs}, {notice, *self.outputs}, self._sliders.values()
        options: dict[str, Any] = IN_ORDER | {"trigger_mode": "always_last"}
        gr.on([slider.input for slider in sliders], None, None, self._defaults, js="() => false", **AT_ONCE)
        gr.on([*(box.blur for box in self._texts), *(s.release for s in sliders)], save, inputs, outputs, **options)
        gr.on(self._mix.events, choose, inputs, outputs, **options)
        self._defaults.input(toggle, inputs, outputs, **options)

    def changes(self, values: Updates) -> dict[str, Any]:
        return {name: value for name, value in self._read(values).items() if value != values[self._stored][name]}

    def saved(self, values: Updates) -> Updates:
        return {self._stored: self._read(values)}

    def show(self, settings: ChatSettings, *, unsaved: bool = False) -> Updates:
        return self._show_sampling(settings.sampling) | self._mix.show(settings) | {
            self.system_prompt: settings.system_prompt,
            self._defaults: not settings.sampling,
            self._max_tokens: "" if settings.max_tokens is None else str(settings.max_tokens),
            self._seed: "" if settings.seed is None else str(settings.seed),
            self._stop: "\n".join(text.replace("\n", "\\n") for text in settings.stop),
            self._stored: asdict(ChatSettings() if unsaved else settings),
        }  # fmt: skip

    def refresh(self, values: Updates, stored: ChatSettings) -> Updates:
        """For when the model or the folder of soft prompts has changed."""
        updates = self._mix.refresh(values)
        # `values` may have been sent before the chat that is being opened was shown.
        return updates | (self._show_sampling({}) if values[self._defaults] and not stored.sampling else {})

    def _read(self, values: Updates) -> dict[str, Any]:
        sampling = {} if values[self._defaults] else {name: values[s] for name, s in self._sliders.items()}
        if empty := [_SLIDERS[name][0] for name, value in sampling.items() if not isinstance(value, int | float)]:
            raise LoadstoneError(f"{empty[0]} needs a number.")
        settings = ChatSettings(
            system_prompt=values[self.system_prompt] or "",
            sampling=sampling,
            max_tokens=_whole_number(values[self._max_tokens], "The longest reply", 1),
            seed=_whole_number(values[self._seed], "The seed", 0),
            stop=[line.replace("\\n", "\n") for line in (values[self._stop] or "").splitlines() if line],
            **self._mix.read(values),
        )
        Request((), Sampling(**sampling), stop=tuple(settings.stop))  # raises on a value out of range
        return asdict(settings)

    def _sampling(self, chosen: Mapping[str, float]) -> dict[str, Any]:
        return asdict(Sampling()) | chat_sampling(self._shared.models.current) | dict(chosen)

    def _show_sampling(self, chosen: Mapping[str, float]) -> Updates:
        values = self._sampling(chosen)
        return {slider: values[name] for name, slider in self._sliders.items()}


def _whole_number(text: str | None, label: str, lowest: int) -> int | None:
    digits = (text or "").strip().replace(",", "")
    if not digits:
        return None
    if not (digits.isdecimal() and len(digits) <= 15 and int(digits) >= lowest):  # what JavaScript holds exactly
        raise LoadstoneError(f"{label} must be a whole number from {lowest} up, of at most 15 digits, or empty.")
    return int(digits)
