"""The Chat tab."""

import json
from collections.abc import Callable

import gradio as gr

from loadstone.chat.contenders import Contender
from loadstone.chat.conversations import Conversations
from loadstone.chat.importing import import_chats
from loadstone.chat.records import Chat, ChatSettings
from loadstone.errors import LoadstoneError
from loadstone.people import acting
from loadstone.shared import SharedState
from loadstone.ui.attachments import attached
from loadstone.ui.chat_actions import ChatActions
from loadstone.ui.chat_settings import SettingsPanel
from loadstone.ui.chat_view import LIST_STEP, Window, history_html, list_html
from loadstone.ui.controls import on_commit
from loadstone.ui.extension_panels import build_side_panels
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads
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
        self._order, self._files, self._contenders = signal("act"), signal("files"), signal("contenders")
        self._list, self._history, self._live = signal("list"), signal("history"), signal("live")  # the page draws them

    def wire(self, changed: gr.HTML) -> None:
        chat, settings = self._chat, self._settings
        use, ended, upload, imported = map(signal, ("use", "ended", "import-chats", "imported"))
        viewing = {chat, self._listed, self._window}
        inputs = {*viewing, self._draft, self._order, self._files, self._contenders, use, imported, *settings.inputs}
        outputs = {chat, self._window, self._files, self._contenders, self._notice, self._draft, *settings.outputs}
        outputs |= {self._list, self._history, self._live}

        def use_soft_prompt(values: Updates) -> Updates:
            """In a new chat, on the model that it was made for."""
            shared, current = self._shared, self._shared.models.current
            own = shared.workbench.own_model(shared.soft_prompts.get(values[use]))
            if own and not (current and current.name == own):
                shared.load_in_background(own)
            return settings.show(ChatSettings(soft_prompt=values[use]), unsaved=True) | {chat: ""}

        def show_imported(values: Updates) -> Updates:
            first, notice = json.loads(values[imported])
            return (self._open(values | {chat: first}) | {chat: first} if first else {}) | {self._notice: notice}

        def cast(values: Updates) -> Updates:
            """A character that is chosen for an empty chat opens it."""
            if values[chat] or not values[settings.character]:
                return settings.save(values, values[chat])
            return self._act(values | {self._order: json.dumps({"do": "greet", "id": values[settings.character]})})

        for source, action in {chat: self._open, self._order: self._act, use: use_soft_prompt}.items():
            on_signal(source, self._then_show(action), inputs, outputs)
        for source in (ended, self._listed, self._window):
            on_signal(source, self._view, viewing, outputs)
        # Not in order, as a large file would hold up every other event.
        importing = on_signal(upload, self._import, upload, imported, **AT_ONCE)
        importing.then(self._then_show(show_imported), inputs, outputs, **IN_ORDER)
        on_commit("cast", [settings.character], self._then_show(cast), inputs, outputs)
        gr.on([self._draft.submit, self._send.click], self._then_show(self._submit), inputs, outputs, **IN_ORDER)
        self._draft.change(None, self._draft, js="(text) => Loadstone._keepDraft(text)", **AT_ONCE)
        self._stop.click(lambda chat_id: self._chats.stop(chat_id), chat, **AT_ONCE)
        on_commit("switch", [self._model], self._switch, self._model, {self._model, self._notice})
        on_signal(changed, self._refresh, {chat, *settings.inputs}, {self._model, *settings.outputs})
        settings.wire(chat, self._notice)

    @property
    def _chats(self) -> Conversations:
        return self._shared.chats

    def _then_show(self, action: Callable[[Updates], Updates]) -> Callable[[Updates], Updates]:
        def handler(values: Updates) -> Updates:
            try:
                updates = action(values)
            except LoadstoneError as error:
                return self._view(values) | {self._notice: fragment("common.problem", text=error)}
            return self._view(values | updates) | {self._notice: ""} | updates

        return handler

    def _find(self, wanted: str) -> Chat | None:
        store = self._chats.store
        return next(iter(store.recent(1)), None) if wanted == _LATEST else store.find(wanted)

    def _open(self, values: Updates) -> Updates:
        wanted = values[self._chat]
        chat = self._find(wanted)
        found = chat.id if chat else ""
        moved = {} if found == wanted else {self._chat: found}
        return self._settings.show(chat.settings if chat else ChatSettings()) | moved | {self._window: ""}

    def _act(self, values: Updates) -> Updates:
        order, updates = json.loads(values[self._order]), Updates()

        def changes() -> dict[str, object]:
            updates.update(self._settings.saved(values))
            return self._settings.changes(values)

        if (name := order.pop("do")).startswith("_"):
            raise LoadstoneError(f"There is no action named {name}.")
        outcome = getattr(ChatActions(self._shared, values[self._chat], changes), name)(**order)
        if outcome.open is not None:
            updates |= self._open(values | {self._chat: outcome.open}) | {self._chat: outcome.open}
        return (
            updates | {self._notice: outcome.notice} | ({self._window: str(outcome.window)} if outcome.window else {})
        )

    def _submit(self, values: Updates) -> Updates:
        files = attached(self._uploads, json.loads(values[self._files] or "[]"))
        if not ((text := values[self._draft] or "").strip() or files):
            return {}
        known = None if values[self._chat] in ("", _LATEST) else values[self._chat]
        contenders = [Contender(**one) for one in json.loads(values[self._contenders] or "[]")]
        chat_id = self._chats.send(known, text, self._settings.changes(values), files, contenders)
        emptied = dict.fromkeys((self._draft, self._files, self._contenders, self._window), "")
        return self._settings.saved(values) | emptied | ({} if known else {self._chat: chat_id})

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
            (self._shared.load_in_background if acting().is_admin else self._shared.models.choose_resident)(name or "")
        except LoadstoneError as error:
            current = self._shared.models.current
            return {self._model: current and current.name, self._notice: fragment("common.problem", text=error)}
        return {self._notice: ""}

    def _refresh(self, values: Updates) -> Updates:
        models, chat = self._shared.models, self._find(values[self._chat])
        settings = self._settings.refresh(values, chat.settings if chat else ChatSettings())
        switcher = {"choices": self._shared.choosable_models()}
        if models.loading:  # it keeps showing what was just chosen
            return settings | {self._model: gr.update(**switcher)}
        current = models.current
        return settings | {self._model: gr.update(value=current and current.name, **switcher)}
