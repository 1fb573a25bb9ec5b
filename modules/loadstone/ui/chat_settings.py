"""The panel of one chat's settings: character, system prompt, soft prompt and sampling."""

from dataclasses import asdict
from functools import partial
from typing import Any

import gradio as gr

from loadstone.chat.records import ChatSettings
from loadstone.chat.templates import thinking_switch
from loadstone.engine.messages import Request
from loadstone.errors import LoadstoneError
from loadstone.shared import SharedState
from loadstone.ui.controls import name_list, on_commit, or_none
from loadstone.ui.fragments import fragment
from loadstone.ui.mix_controls import MixControls
from loadstone.ui.sampling_controls import SamplingControls
from loadstone.ui.transfers import Uploads
from loadstone.ui.wiring import Updates


class SettingsPanel:
    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared = shared
        self.system_prompt = gr.Textbox(
            label="System prompt", lines=4, max_lines=12, placeholder="How the model should behave",
            elem_id="system-prompt", elem_classes="field",
        )  # fmt: skip
        self._thinking = gr.Checkbox(
            True, label="Think before answering", visible="hidden", elem_id="thinking", elem_classes="field"
        )
        self.character = name_list("Character", "chat-character", value="")
        self._mix = MixControls(shared)
        with gr.Accordion("Parameters", open=False, elem_id="parameters"):
            self._sampling = SamplingControls(shared, uploads)
            field = partial(gr.Textbox, elem_classes="field")
            self._max_tokens = field(label="Longest reply, in tokens", placeholder="No limit", max_lines=1)
            self._seed = field(label="Seed", placeholder="Random", max_lines=1)
            self._stop = field(label="Stop strings", lines=2, placeholder="One on each line; \\n is a line break")
            self._start = field(label="Begin each reply with", lines=2, placeholder="The model carries on from it")
        # What this tab was last told is stored. Only what differs from it is saved.
        self._stored = gr.JSON(asdict(ChatSettings()), visible=False)
        self._texts = [self.system_prompt, self._max_tokens, self._seed, self._stop, self._start]
        self.inputs = {*self._texts, self._thinking, self.character, self._stored}
        self.inputs |= self._mix.inputs | self._sampling.inputs
        self.outputs = self.inputs | self._mix.outputs | self._sampling.outputs

    def wire(self, chat: gr.HTML, notice: gr.HTML) -> None:
        def save(values: Updates) -> Updates:
            try:
                saved = self.save(values, values[chat])
            except LoadstoneError as error:
                return {notice: fragment("common.problem", text=error)}
            return saved | {notice: "" if saved else gr.skip()}

        def choose(values: Updates) -> Updates:
            checked = self._mix.checked(values)
            return save(values | checked) | checked

        inputs, outputs = {chat, *self.inputs}, {notice, *self.outputs}
        on_commit("settings", [*self._texts, self._thinking], save, inputs, outputs)
        on_commit("mix", self._mix.inputs, choose, inputs, outputs)
        self._sampling.wire(save, inputs, outputs)

    def save(self, values: Updates, chat_id: str) -> Updates:
        if (changes := self.changes(values)) and chat_id:
            self._shared.chats.store.change_settings(chat_id, changes)
            return self.saved(values)
        return {}

    def changes(self, values: Updates) -> dict[str, Any]:
        return {name: value for name, value in self._read(values).items() if value != values[self._stored].get(name)}

    def saved(self, values: Updates) -> Updates:
        return {self._stored: self._read(values)}

    def show(self, settings: ChatSettings, *, unsaved: bool = False) -> Updates:
        return self._sampling.show(settings.sampling) | self._mix.show(settings) | {
            self.system_prompt: settings.system_prompt,
            self._thinking: settings.thinking,
            self.character: self._characters() | {"value": settings.character},
            self._max_tokens: "" if settings.max_tokens is None else str(settings.max_tokens),
            self._seed: "" if settings.seed is None else str(settings.seed),
            self._stop: "\n".join(text.replace("\n", "\\n") for text in settings.stop),
            self._start: settings.reply_start,
            self._stored: asdict(ChatSettings() if unsaved else settings),
        }  # fmt: skip

    def refresh(self, values: Updates, stored: ChatSettings) -> Updates:
        """For when the model, or what is on the disk, has changed."""
        model = self._shared.models.current
        updates = self._mix.refresh(values) | self._sampling.choices() | {self.character: self._characters()}
        updates[self._thinking] = gr.update(visible=bool(model and thinking_switch(model.vocabulary)) or "hidden")
        # `values` may have been sent before the chat that is being opened was shown.
        uses_defaults = values[self._sampling.defaults] and not stored.sampling
        return updates | (self._sampling.show_defaults() if uses_defaults else {})

    def _characters(self) -> dict[str, Any]:
        named = [(character.name, key) for key, character in self._shared.characters.all().items()]
        return dict(gr.update(choices=[*or_none([]), *named]))

    def _read(self, values: Updates) -> dict[str, Any]:
        settings = ChatSettings(
            system_prompt=values[self.system_prompt] or "",
            sampling=self._sampling.read(values),
            max_tokens=_whole_number(values[self._max_tokens], "The longest reply", 1),
            seed=_whole_number(values[self._seed], "The seed", 0),
            stop=[line.replace("\\n", "\n") for line in (values[self._stop] or "").splitlines() if line],
            character=values[self.character] or "",
            reply_start=values[self._start] or "",
            thinking=bool(values[self._thinking]),
            **self._mix.read(values),
        )
        Request((), stop=tuple(settings.stop))  # raises on too many
        return asdict(settings)


def _whole_number(text: str | None, label: str, lowest: int) -> int | None:
    digits = (text or "").strip().replace(",", "")
    if not digits:
        return None
    if not (digits.isdecimal() and len(digits) <= 15 and int(digits) >= lowest):  # what JavaScript holds exactly
        raise LoadstoneError(f"{label} must be a whole number from {lowest} up, of at most 15 digits, or empty.")
    return int(digits)
