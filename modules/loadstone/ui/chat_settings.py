"""The panel of a chat's or a project's settings: character, system prompt, soft prompt and sampling."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import gradio as gr

from loadstone.chat.conversations import loaded_model
from loadstone.chat.store.records import ChatSettings
from loadstone.engine.request import Request
from loadstone.errors import LoadstoneError
from loadstone.shared import SharedState
from loadstone.ui.chat_places import change_settings_at, project_at, settings_at, source_of
from loadstone.ui.controls import digits, name_list, on_commit, or_none, whole_number
from loadstone.ui.fragments import fragment
from loadstone.ui.mix_controls import MixControls
from loadstone.ui.sampling_controls import SamplingControls
from loadstone.ui.thinking_controls import ThinkingControls
from loadstone.ui.tool_controls import ToolControls
from loadstone.ui.transfers import Uploads
from loadstone.ui.unsaved import UnsavedEdits
from loadstone.ui.wiring import Updates, on_signal, panel, signal

_PROMPT_HINT = "How the model should behave"


class SettingsPanel:
    """A new chat has the id "", and its settings are only in the panel until its first message.

    A project's page has an id too, as in chat_places.py, and the panel then holds the project's settings.
    """

    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared = shared
        panel("settings-heading", fragment("chat.drawer_heading", title="Chat settings"))
        panel("project-settings-heading", fragment("projects.settings_heading"))
        self._notice = panel("settings-notice")
        field = partial(gr.Textbox, elem_classes="field")
        self._system_prompt = field(
            label="System prompt", lines=4, max_lines=12, placeholder=_PROMPT_HINT,
            elem_id="system-prompt",
        )  # fmt: skip
        self.model = name_list("Model", "project-model", value="")  # a chat's is changed at the top of the page
        self._thinking = ThinkingControls(shared)
        self.character = name_list("Character", "chat-character", value="")
        self._mix = MixControls(shared)
        self._tools = ToolControls()
        with gr.Accordion("Parameters", open=False, elem_id="parameters"):
            self._sampling = SamplingControls(shared, uploads)
            self._max_tokens = field(label="Longest reply, in tokens", placeholder="No limit", max_lines=1)
            self._seed = field(label="Seed", placeholder="Random", max_lines=1)
            self._stop = field(
                label="Stop strings", lines=2, placeholder="One on each line; \\n is a line break",
                elem_id="stop-strings",
            )  # fmt: skip
            self._start = field(
                label="Begin each reply with", lines=2, placeholder="The model carries on from it",
                elem_id="reply-start",
            )  # fmt: skip
        self._source = panel("settings-source")
        self._unsaved = UnsavedEdits("settings", [self._system_prompt, self._stop, self._start])
        # Whose settings these are. It differs from the open chat while another is being opened.
        self._chat = signal("settings-chat")
        # That chat's id, and the settings that this tab last knew to be in force. Only what differs is saved.
        self._accepted = signal("settings-accepted")
        self._own = [self._system_prompt, self._max_tokens, self._seed, self._stop, self._start, *self._thinking.inputs]
        self.inputs = {*self._own, self.character, self.model, self._chat, self._accepted, self._tools.chosen}
        self.inputs |= self._mix.inputs | self._sampling.inputs
        self.outputs = self.inputs | self._mix.outputs | self._sampling.outputs
        self.outputs |= {self._notice, self._source, self._unsaved.signal}

    def wire(self) -> None:
        def choose(values: Updates) -> Updates:
            checked = self._mix.checked(values, self._in_force(values))
            return checked | self.save(values | checked)

        on_commit("settings", self._own, self.save, self.inputs, self.outputs)
        on_signal(self._tools.chosen, self.save, self.inputs, self.outputs)
        on_commit("mix", self._mix.inputs, choose, self.inputs, self.outputs)
        self._sampling.wire(self.save, self._in_force, self.inputs, self.outputs)
        self._unsaved.wire()

    def save(self, values: Updates) -> Updates:
        """Saves every setting that can be saved. Of the others, a number or a choice goes back to what is in force."""
        chat_id, before = values[self._chat], self._in_force(values)
        accepted, problems = before, []
        restored: Updates = {}
        for read, controls in self._readers(values, before):
            try:
                accepted = replace(accepted, **read())
            except LoadstoneError as error:
                problems.append(error)
                restored |= controls()
        try:
            if chat_id and (changes := _differences(accepted, before)):
                change_settings_at(self._shared.chats.store, chat_id, changes)
        except LoadstoneError as error:
            return self.show(chat_id, before) | {self._notice: fragment("common.problem", text=error)}
        updates = restored | self._accept(chat_id, accepted)
        if chat_id:
            updates |= self._unsaved.saved(chat_id, self._texts(accepted), chat_id)
        return updates | {self._notice: fragment("common.outcome", notes=(), problems=problems)}

    def changes(self, values: Updates, chat_id: str) -> dict[str, Any]:
        """What the panel shows for that chat and the store does not hold. Raises if any of it cannot be used."""
        if values[self._chat] != chat_id:
            return {} if chat_id else _differences(self._stored(""), ChatSettings())
        return _differences(self._read(values), self._in_force(values) if chat_id else ChatSettings())

    def saved(self, values: Updates, chat_id: str, new_id: str) -> Updates:
        """For when those changes have been stored, in the chat `new_id`."""
        if values[self._chat] != chat_id:
            return self.show(new_id, self._stored(new_id))
        settings = self._read(values)
        updates = self._accept(new_id, settings) | self._unsaved.saved(chat_id, self._texts(settings), new_id)
        return updates | {self._chat: new_id, self._notice: ""}

    def show(self, chat_id: str, settings: ChatSettings, *, discard: bool = False) -> Updates:
        """With `discard`, what was typed and not saved goes."""
        updates = self._sampling.show(settings.sampling) | self._mix.show(settings) | self._texts(settings)
        updates |= self._accept(chat_id, settings) | self._show_model(chat_id, settings.model)
        updates |= self._unsaved.shown(chat_id, self._texts(settings), discard=discard)
        updates |= self._tools.show(settings)
        updates[self._system_prompt] = self._prompt_hint(settings) | {"value": settings.system_prompt}
        return updates | self._thinking.show(settings) | self._show_character(settings.character) | {
            self._max_tokens: digits(settings.max_tokens),
            self._seed: digits(settings.seed),
            self._chat: chat_id,
            self._notice: "",
        }  # fmt: skip

    def show_casting(self, chat_id: str) -> Updates:
        """What a character brings to the new chat that they open. The rest of the panel stays as it is."""
        settings = self._stored(chat_id)
        return self._show_character(settings.character) | self._mix.show(settings) | self._accept(chat_id, settings)

    def refresh(self, values: Updates, stored: ChatSettings) -> Updates:
        """For when the model, or what is on the disk, has changed."""
        updates = self._mix.refresh(values, stored) | self._sampling.choices() | self._thinking.refresh()
        updates[self._system_prompt] = self._prompt_hint(stored)
        updates[self.model] = self._models(values[self._chat])
        updates[self.character] = self._characters(stored.character)
        # `values` may have been sent before the chat that is being opened was shown.
        uses_defaults = values[self._sampling.defaults] and not stored.sampling
        return updates | (self._sampling.show_defaults(values) if uses_defaults else {})

    def _accept(self, chat_id: str, settings: ChatSettings) -> Updates:
        shown = self._as_shown(settings)
        return {self._accepted: json.dumps([chat_id, asdict(shown)]), self._source: self._source_html(chat_id, shown)}

    def _as_shown(self, settings: ChatSettings) -> ChatSettings:
        return replace(settings, sampling=self._sampling.as_shown(settings.sampling))

    def _source_html(self, chat_id: str, shown: ChatSettings) -> str:
        project, source = source_of(self._shared.chats.store, chat_id)
        differs = replace(shown, character="") != self._as_shown(source)
        return fragment("chat.settings_source", project=project, differs=differs, has_defaults=source != ChatSettings())

    def _in_force(self, values: Updates) -> ChatSettings:
        chat_id, settings = json.loads(values[self._accepted] or "[null, null]")
        # A late answer about the chat before may have overwritten it.
        return ChatSettings(**settings) if chat_id == values[self._chat] else self._stored(values[self._chat])

    def _stored(self, chat_id: str) -> ChatSettings:
        return settings_at(self._shared.chats.store, chat_id)

    def _texts(self, settings: ChatSettings) -> Updates:
        return {
            self._system_prompt: settings.system_prompt,
            self._stop: "\n".join(text.replace("\n", "\\n") for text in settings.stop),
            self._start: settings.reply_start,
        }

    def _prompt_hint(self, settings: ChatSettings) -> dict[str, Any]:
        """An Ollama model may bring a system prompt, which applies while the box is empty."""
        model = loaded_model(self._shared.selection, settings)
        own = model.load_plan.modelfile.system if model else ""
        return dict(gr.update(placeholder=f"The model's own: {own}" if own else _PROMPT_HINT))

    def _show_model(self, chat_id: str, name: str) -> Updates:
        return {self.model: self._models(chat_id) | {"value": name}}

    def _models(self, chat_id: str) -> dict[str, Any]:
        names = self._shared.selection.choosable() if project_at(chat_id) else []  # a chat opens with no scan
        return dict(gr.update(choices=[("Whichever is loaded", ""), *((name, name) for name in names)]))

    def _show_character(self, key: str) -> Updates:
        return {self.character: self._characters(key) | {"value": key}}

    def _characters(self, chosen: str) -> dict[str, Any]:
        characters = self._shared.characters.all()
        named = [(character.name, key) for key, character in characters.items()]
        if chosen and chosen not in characters:
            named.append((f"{chosen} (deleted)", chosen))
        return dict(gr.update(choices=[*or_none([]), *named]))

    def _read(self, values: Updates) -> ChatSettings:
        settings = self._in_force(values)
        for read, _ in self._readers(values, settings):
            settings = replace(settings, **read())
        return settings

    def _readers(
        self, values: Updates, before: ChatSettings
    ) -> list[tuple[Callable[[], dict[str, Any]], Callable[[], Updates]]]:
        """For each part: what reads it, and what puts it back if that raises. Stop strings stay as typed."""
        plain = {
            "system_prompt": values[self._system_prompt] or "",
            "reply_start": values[self._start] or "",
        }
        return [
            (lambda: plain | self._tools.read(values), dict),
            (lambda: {"stop": _stop_strings(values[self._stop])}, dict),
            (
                lambda: {"character": self._chosen_character(values[self.character], before.character)},
                lambda: self._show_character(before.character),
            ),
            (
                lambda: {"model": self._chosen_model(values[self.model], before.model)},
                lambda: self._show_model(values[self._chat], before.model),
            ),
            (
                lambda: {"max_tokens": whole_number(values[self._max_tokens], "The longest reply", 1)},
                lambda: {self._max_tokens: digits(before.max_tokens)},
            ),
            (
                lambda: {"seed": whole_number(values[self._seed], "The seed", 0)},
                lambda: {self._seed: digits(before.seed)},
            ),
            (lambda: self._thinking.read(values), lambda: self._thinking.show(before)),
            (lambda: {"sampling": self._sampling.read(values)}, lambda: self._sampling.show(before.sampling)),
            (lambda: self._mix.read(values), lambda: self._mix.show(before)),
        ]

    def _chosen_model(self, name: str | None, before: str) -> str:
        if name and name != before and name not in self._shared.selection.choosable():
            raise LoadstoneError(f"There is no model named '{name}'. Choose one from the list.")
        return name or ""

    def _chosen_character(self, key: str | None, before: str) -> str:
        if key and key != before and key not in self._shared.characters.all():
            raise LoadstoneError(f"There is no character named '{key}'. Choose one from the list.")
        return key or ""


def _differences(new: ChatSettings, old: ChatSettings) -> dict[str, Any]:
    return {name: value for name, value in asdict(new).items() if value != getattr(old, name)}


def _stop_strings(text: str | None) -> list[str]:
    stop = [line.replace("\\n", "\n") for line in (text or "").splitlines() if line]
    Request((), stop=tuple(stop))  # raises on too many
    return stop
