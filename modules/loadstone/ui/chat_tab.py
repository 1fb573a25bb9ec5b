"""The Chat tab."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gradio as gr

from loadstone.chat.conversations import Conversations, loaded_model
from loadstone.chat.store.database import StorageError
from loadstone.chat.store.records import ChatSettings
from loadstone.chat.variants import Variant
from loadstone.errors import BusyError, LoadstoneError
from loadstone.people import acting
from loadstone.shared import SharedState
from loadstone.ui.chat_actions import ChatActions
from loadstone.ui.chat_places import exists, project_at, settings_at
from loadstone.ui.chat_settings import SettingsPanel
from loadstone.ui.chat_view import LIST_STEP, Window, history_html, list_html, project_html
from loadstone.ui.controls import on_commit
from loadstone.ui.extension_panels import build_side_panels
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads
from loadstone.ui.unsaved import news
from loadstone.ui.wiring import AT_ONCE, IN_ORDER, Updates, on_signal, panel, signal

_LATEST = "latest"  # what a tab with no chat of its own asks for


class ChatTab:
    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared = shared
        with gr.Row(elem_id="chat-layout"):
            with gr.Column(elem_id="chat-sidebar", scale=0, min_width=0):
                panel("chat-sidebar-holder", fragment("chat.sidebar"))
            with gr.Column(elem_id="chat-main", min_width=0):
                with gr.Row(elem_id="chat-bar"):
                    panel("sidebar-button", fragment("chat.drawer_button", drawer="chats", label="Chats"))
                    self._model = gr.Dropdown(
                        [], label="Model", container=False, allow_custom_value=True, elem_id="model-switcher"
                    )
                    panel("settings-button", fragment("chat.drawer_button", drawer="settings", label="Chat settings"))
                panel("model-line-holder", '<div id="model-line" role="status"></div>')
                self._model_note = panel("model-note")
                panel("project-holder", '<div id="project-page"></div>')
                with gr.Column(elem_id="transcript"):
                    panel("transcript-holder", '<div id="history"></div><div id="live"></div>')
                self._notice = panel("chat-notice")
                panel("composer-extras", fragment("composer.extras"))
                with gr.Row(elem_id="composer"):
                    self._draft = gr.Textbox(
                        label="Message", placeholder="Write a message", container=False, max_lines=8, elem_id="draft"
                    )
                    panel("composer-tools", fragment("composer.tools"))
                    self._send = gr.Button("Send", variant="primary", scale=0, min_width=76, elem_id="send")
                    self._stop = gr.Button("Stop", scale=0, min_width=76, elem_id="stop")
            with gr.Column(elem_id="chat-settings", scale=0, min_width=0):
                self._settings = SettingsPanel(shared, uploads)
                build_side_panels(shared.extensions)
        self._chat, self._listed, self._window = signal("chat"), signal("listed"), signal("window")
        self._order, self._files, self._variants = signal("act"), signal("files"), signal("variants")
        self._list, self._history, self._live = signal("list"), signal("history"), signal("live")  # the page draws them
        self._project_page = signal("project-page")
        self._opened, self._edit_taken = signal("opened"), signal("edit-taken")  # for composer.js and editor.js

    def wire(self, changed: gr.HTML) -> None:
        chat, settings, notice = self._chat, self._settings, self._notice
        use, ended = signal("use"), signal("ended")
        viewing = {chat, self._listed, self._window}
        inputs = {*viewing, self._order, use, *settings.inputs}
        drawn = {self._list, self._history, self._live, self._project_page, self._model_note}
        outputs = {*drawn, chat, self._window, self._variants, notice, self._opened, self._edit_taken}
        outputs |= {self._model, *settings.outputs}

        def use_soft_prompt(values: Updates) -> Updates:
            """In a new chat, on the model that it was made for."""
            shared, current = self._shared, self._shared.selection.current
            own = shared.workbench.own_model(shared.soft_prompts.get(values[use]))
            updates = self._open(values, "") | settings.show("", ChatSettings(soft_prompt=values[use]))
            if own and not (current and current.name == own):
                shared.load_in_background(own)
                updates[self._model] = own
            return updates

        def cast(values: Updates) -> Updates:
            """A character that is chosen for an empty chat opens it."""
            if values[chat] or values[settings.character] not in self._shared.characters.all():
                return settings.save(values)
            return self._act(values | {self._order: json.dumps({"do": "greet", "id": values[settings.character]})})

        def choose_model(values: Updates) -> Updates:
            return settings.save(values) | self._switcher(settings_at(self._chats.store, values[chat]))

        def end(values: Updates) -> Updates:
            return self._view(values) | ({notice: ""} if _refused_for(values[notice]) == BusyError.code else {})

        on_signal(chat, self._then_show(lambda values: self._open(values, values[chat])), inputs, outputs)
        on_signal(self._order, self._then_show(self._act), inputs, outputs)
        on_signal(use, self._then_show(use_soft_prompt), inputs, outputs)
        on_signal(ended, end, {*viewing, notice}, {*drawn, notice})
        for source in (self._listed, self._window):
            on_signal(source, self._view, viewing, drawn)
        on_commit("cast", [settings.character], self._then_show(cast), inputs, outputs)
        self._wire_sending(inputs, outputs)
        on_commit("project-model", [settings.model], self._then_show(choose_model), inputs, outputs)
        switching = {chat, self._model, notice, *settings.inputs}
        switched = {self._model, self._model_note, notice, *settings.outputs}
        on_commit("switch", [self._model], self._switch, switching, switched)
        on_signal(changed, self._refresh, switching, switched)
        settings.wire()

    def _wire_sending(self, inputs: set[Any], outputs: set[Any]) -> None:
        sending = gr.on(
            [self._draft.submit, self._send.click],
            self._then_show(self._submit),
            {*inputs, self._draft, self._files, self._variants},
            outputs,
            js="(...values) => Loadstone._sendDraft(values)",
            **IN_ORDER,
        )
        for after in (sending.then, sending.failure):
            after(None, self._opened, js="(news) => Loadstone._settleDraft(news)", **AT_ONCE)
        self._stop.click(lambda chat_id: self._chats.stop(chat_id), self._chat, **AT_ONCE)

    @property
    def _chats(self) -> Conversations:
        return self._shared.chats

    def _then_show(self, action: Callable[[Updates], Updates]) -> Callable[[Updates], Updates]:
        def handler(values: Updates) -> Updates:
            try:
                updates = action(values)
            except LoadstoneError as error:
                return self._view(values) | {self._notice: fragment("chat.refusal", error=error)}
            return self._view(values | updates) | {self._notice: ""} | updates

        return handler

    def _find(self, wanted: str) -> str:
        """The id of a chat or of a project's page. With no such, "" for a new chat."""
        store = self._chats.store
        if wanted == _LATEST:
            return next((chat.id for chat in store.recent(1)), "")
        return wanted if exists(store, wanted) else ""

    def _open(self, values: Updates, wanted: str, *, carried: str | None = None) -> Updates:
        """`carried` is a chat whose draft goes into the one that is opened."""
        self._settings.save(values)  # a change may still be on its way
        if not (found := self._find(wanted)) and wanted:
            carried = wanted  # it has been deleted in another tab
        settings = settings_at(self._chats.store, found)
        return self._settings.show(found, settings) | self._switcher(settings) | self._now_in(found, carried=carried)

    def _switcher(self, settings: ChatSettings) -> Updates:
        """Shows the model that will answer. During a load, it keeps showing what was just chosen."""
        if self._shared.models.loading and not settings.model:
            return {}
        current = self._shared.selection.current
        return {self._model: settings.model or (current.name if current else None)}

    def _note_on_model(self, settings: ChatSettings) -> Updates:
        if not settings.model or loaded_model(self._shared.selection, settings):
            return {self._model_note: ""}
        return {self._model_note: fragment("projects.model_note", can_load=acting().is_admin)}

    def _now_in(self, chat_id: str, *, carried: str | None, sent: bool = False) -> Updates:
        return {self._chat: chat_id, self._window: "", self._opened: news(chat=chat_id, carried=carried, sent=sent)}

    def _act(self, values: Updates) -> Updates:
        order, chat_id, updates = json.loads(values[self._order]), values[self._chat], Updates()
        name, editor = order.pop("do"), order.pop("editor", None)
        if name.startswith("_"):
            raise LoadstoneError(f"There is no action named {name}.")
        actions = ChatActions(self._shared, chat_id, lambda: self._settings.changes(values, chat_id))
        outcome = getattr(actions, name)(**order)
        if outcome.began:
            updates |= self._settings.saved(values, "", outcome.began) | self._now_in(outcome.began, carried="")
            updates |= self._settings.show_casting(outcome.began)
        elif outcome.open is not None:
            updates |= self._open(values, outcome.open)
        elif outcome.replying:
            updates |= self._settings.saved(values, chat_id, chat_id)
        elif outcome.settings:
            updates |= self._settings.show(chat_id, outcome.settings, discard=True) | self._switcher(outcome.settings)
        if outcome.window:
            updates[self._window] = str(outcome.window)
        if outcome.model:
            updates[self._model] = outcome.model
        if editor:
            updates[self._edit_taken] = news(editor=editor)
        return updates | {self._notice: outcome.notice}

    def _submit(self, values: Updates) -> Updates:
        store, listed = self._chats.store, json.loads(values[self._files] or "[]")
        files = [store.draft_files.get(one.get("id"), one["name"]) for one in listed]
        if not ((text := values[self._draft] or "").strip() or files):
            return {}
        known = "" if values[self._chat] == _LATEST else values[self._chat]
        project_id = project_at(known)
        if known and not exists(store, known):
            gone = "project" if project_id else "chat"
            said = f"That {gone} has been deleted. Your message is now in a new chat, and has not been sent."
            return self._open(values, known) | {self._notice: fragment("common.problem", text=said)}
        variants = [Variant(**one) for one in json.loads(values[self._variants] or "[]")]
        changes = self._settings.changes(values, known)
        if project_id:
            store.projects.change_settings(project_id, changes)
            chat_id = self._chats.send(None, text, {}, files, variants, project_id=project_id)
        else:
            chat_id = self._chats.send(known or None, text, changes, files, variants)
        with suppress(StorageError):  # the message has been taken, and they expire by themselves
            store.draft_files.remove(one["id"] for one in listed)
        updates = self._settings.saved(values, known, chat_id) | {self._variants: ""}
        return updates | self._now_in(chat_id, carried=known, sent=True)

    def _view(self, values: Updates) -> Updates:
        shared, place, window = self._shared, values[self._chat], Window.parse(values[self._window])
        chat = self._chats.store.find(place)
        history, live = history_html(shared, chat, window)
        return self._note_on_model(ChatSettings() if live else settings_at(self._chats.store, place)) | {
            self._list: list_html(shared, place, chat, int(values[self._listed] or LIST_STEP)),
            self._project_page: project_html(shared, place, window),
            self._history: history,
            self._live: live,
        }

    def _switch(self, values: Updates) -> Updates:
        """A chat or a project that has a model of its own gets this one in its place."""
        name, stored = values[self._model] or "", settings_at(self._chats.store, values[self._chat])
        try:
            switch = self._shared.load_in_background if acting().is_admin else self._shared.selection.choose_resident
            switch(name)
        except LoadstoneError as error:
            current = self._shared.selection.current
            shown = stored.model or (current and current.name)
            return {self._model: shown, self._notice: fragment("chat.refusal", error=error)}
        updates = {self._model: name, self._model_note: "", self._notice: ""}
        if stored.model:
            updates |= (own := {self._settings.model: name}) | self._settings.save(values | own)
        return updates

    def _refresh(self, values: Updates) -> Updates:
        stored = settings_at(self._chats.store, self._find(values[self._chat]))
        updates = self._settings.refresh(values, stored) | self._note_on_model(stored)
        switcher = {"choices": self._shared.selection.choosable()}
        if self._shared.models.loading and values[self._model]:  # it keeps showing what was just chosen
            return updates | {self._model: gr.update(**switcher)}
        current = self._shared.selection.current
        name = stored.model or (current.name if current else None)
        updates[self._model] = gr.update(value=name, **switcher)
        if name and name != values[self._model] and _refused_for(values[self._notice]):
            updates[self._notice] = ""  # it was refused with another model, or with none
        return updates


def _refused_for(notice: str | None) -> str:
    """The code of the error that the notice tells of, if it is a refusal."""
    match = re.search(r'data-refusal="(\w+)"', notice or "")
    return match[1] if match else ""
