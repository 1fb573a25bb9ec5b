"""The Chat tab."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gradio as gr

from loadstone.chat.conversations import Conversations
from loadstone.chat.importers.chats import import_chats
from loadstone.chat.store.database import StorageError
from loadstone.chat.store.records import Chat, ChatSettings
from loadstone.chat.variants import Variant
from loadstone.errors import BusyError, LoadstoneError
from loadstone.people import acting
from loadstone.shared import SharedState
from loadstone.ui.chat_actions import ChatActions
from loadstone.ui.chat_settings import SettingsPanel
from loadstone.ui.chat_view import LIST_STEP, Window, history_html, list_html
from loadstone.ui.controls import on_commit
from loadstone.ui.extension_panels import build_side_panels
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads
from loadstone.ui.unsaved import news
from loadstone.ui.wiring import AT_ONCE, IN_ORDER, Updates, on_signal, panel, signal

_LATEST = "latest"  # what a tab with no chat of its own asks for


class ChatTab:
    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared, self._uploads = shared, uploads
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
        self._opened, self._edit_taken = signal("opened"), signal("edit-taken")  # for composer.js and editor.js

    def wire(self, changed: gr.HTML) -> None:
        chat, settings, notice = self._chat, self._settings, self._notice
        use, ended, upload, imported = map(signal, ("use", "ended", "import-chats", "imported"))
        viewing = {chat, self._listed, self._window}
        inputs = {*viewing, self._order, use, imported, *settings.inputs}
        drawn = {self._list, self._history, self._live}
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

        def show_imported(values: Updates) -> Updates:
            first, said = json.loads(values[imported])
            return (self._open(values, first) if first else {}) | {notice: said}

        def cast(values: Updates) -> Updates:
            """A character that is chosen for an empty chat opens it."""
            if values[chat] or values[settings.character] not in self._shared.characters.all():
                return settings.save(values)
            return self._act(values | {self._order: json.dumps({"do": "greet", "id": values[settings.character]})})

        def end(values: Updates) -> Updates:
            return self._view(values) | ({notice: ""} if _refused_for(values[notice]) == BusyError.code else {})

        on_signal(chat, self._then_show(lambda values: self._open(values, values[chat])), inputs, outputs)
        on_signal(self._order, self._then_show(self._act), inputs, outputs)
        on_signal(use, self._then_show(use_soft_prompt), inputs, outputs)
        on_signal(ended, end, {*viewing, notice}, {*drawn, notice})
        for source in (self._listed, self._window):
            on_signal(source, self._view, viewing, drawn)
        # Not in order, as a large file would hold up every other event.
        importing = on_signal(upload, self._import, upload, imported, **AT_ONCE)
        importing.then(self._then_show(show_imported), inputs, outputs, **IN_ORDER)
        on_commit("cast", [settings.character], self._then_show(cast), inputs, outputs)
        self._wire_sending(inputs, outputs)
        on_commit("switch", [self._model], self._switch, self._model, {self._model, notice})
        refreshed = {self._model, notice}
        on_signal(changed, self._refresh, {chat, *refreshed, *settings.inputs}, refreshed | settings.outputs)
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

    def _find(self, wanted: str) -> Chat | None:
        store = self._chats.store
        return next(iter(store.recent(1)), None) if wanted == _LATEST else store.find(wanted)

    def _open(self, values: Updates, wanted: str, *, carried: str | None = None) -> Updates:
        """`carried` is a chat whose draft goes into the one that is opened."""
        self._settings.save(values)  # a change may still be on its way
        chat = self._find(wanted)
        found = chat.id if chat else ""
        if wanted and not chat:
            carried = wanted  # it has been deleted in another tab
        updates = self._settings.show(found, chat.settings if chat else ChatSettings())
        return updates | self._now_in(found, carried=carried)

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
        if known and not store.find(known):
            said = "That chat has been deleted. Your message is now in a new chat, and has not been sent."
            return self._open(values, known) | {self._notice: fragment("common.problem", text=said)}
        variants = [Variant(**one) for one in json.loads(values[self._variants] or "[]")]
        chat_id = self._chats.send(known or None, text, self._settings.changes(values, known), files, variants)
        with suppress(StorageError):  # the message has been taken, and they expire by themselves
            store.draft_files.remove(one["id"] for one in listed)
        updates = self._settings.saved(values, known, chat_id) | {self._variants: ""}
        return updates | self._now_in(chat_id, carried=known, sent=True)

    def _import(self, upload: str) -> str:
        try:
            outcome = import_chats(self._chats.store, self._uploads.get(upload, last_use=True))
        except LoadstoneError as error:
            return json.dumps(["", fragment("common.problem", text=error)])
        notice = fragment("common.imported", result=outcome, noun="chat")
        return json.dumps([next(iter(outcome.keys), ""), notice])

    def _view(self, values: Updates) -> Updates:
        chat = self._chats.store.find(values[self._chat])
        history, live = history_html(self._shared, chat, Window.parse(values[self._window]))
        listed = list_html(self._shared, chat.id if chat else "", int(values[self._listed] or LIST_STEP))
        return {self._list: listed, self._history: history, self._live: live}

    def _switch(self, name: str) -> Updates:
        try:
            switch = self._shared.load_in_background if acting().is_admin else self._shared.selection.choose_resident
            switch(name or "")
        except LoadstoneError as error:
            current = self._shared.selection.current
            return {self._model: current and current.name, self._notice: fragment("chat.refusal", error=error)}
        return {self._model: name, self._notice: ""}

    def _refresh(self, values: Updates) -> Updates:
        models, chat = self._shared.selection, self._find(values[self._chat])
        settings = self._settings.refresh(values, chat.settings if chat else ChatSettings())
        switcher = {"choices": models.choosable()}
        if self._shared.models.loading and values[self._model]:  # it keeps showing what was just chosen
            return settings | {self._model: gr.update(**switcher)}
        name = models.current.name if models.current else None
        updates = settings | {self._model: gr.update(value=name, **switcher)}
        if name and name != values[self._model] and _refused_for(values[self._notice]):
            updates[self._notice] = ""  # it was refused with another model, or with none
        return updates


def _refused_for(notice: str | None) -> str:
    """The code of the error that the notice tells of, if it is a refusal."""
    match = re.search(r'data-refusal="(\w+)"', notice or "")
    return match[1] if match else ""
