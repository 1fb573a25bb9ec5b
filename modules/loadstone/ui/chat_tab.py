"""The Chat tab."""

from collections.abc import Callable

import gradio as gr

from loadstone.chat.records import Chat, ChatSettings
from loadstone.errors import LoadstoneError
from loadstone.shared import SharedState
from loadstone.ui.chat_settings import SettingsPanel
from loadstone.ui.fragments import fragment
from loadstone.ui.transcript import history_html
from loadstone.ui.wiring import AT_ONCE, IN_ORDER, Updates, on_signal, panel, signal

_LIST_STEP = 100
_LATEST = "latest"  # what a tab with no chat of its own asks for


class ChatTab:
    def __init__(self, shared: SharedState) -> None:
        self._shared, self._chats = shared, shared.chats
        with gr.Row(elem_id="chat-layout"):
            with gr.Column(elem_id="chat-sidebar", scale=0, min_width=0):
                self._list = panel("chat-list")
            with gr.Column(elem_id="chat-main", min_width=0):
                with gr.Row(elem_id="chat-bar"):
                    panel("sidebar-button", fragment("chat.drawer_button", drawer="chats", label="Chats"))
                    self._model = gr.Dropdown(
                        [], label="Model", container=False, allow_custom_value=True, elem_id="model-switcher"
                    )
                    panel("settings-button", fragment("chat.drawer_button", drawer="settings", label="Chat settings"))
                panel("model-line-holder", '<div id="model-line" role="status"></div>')
                with gr.Column(elem_id="transcript"):
                    self._history = panel("history")
                    self._live = gr.HTML(
                        "",
                        html_template="<div></div>",
                        js_on_load="Loadstone.showLive(element, props, watch)",
                        apply_default_css=False,
                        elem_id="live",
                    )
                self._notice = panel("chat-notice")
                with gr.Row(elem_id="composer"):
                    self._draft = gr.Textbox(
                        label="Message", placeholder="Write a message", container=False, max_lines=8, elem_id="draft"
                    )
                    self._send = gr.Button("Send", variant="primary", scale=0, min_width=76, elem_id="send")
                    self._stop = gr.Button("Stop", scale=0, min_width=76, elem_id="stop")
            with gr.Column(elem_id="chat-settings", scale=0, min_width=0):
                self._settings = SettingsPanel(shared)
        self._chat, self._listed = signal("chat"), signal("listed")

    def wire(self, changed: gr.HTML) -> None:
        chat, settings = self._chat, self._settings
        deleted, version, again, ended = (signal(name) for name in ("delete", "version", "regenerate", "ended"))
        use = signal("use")
        inputs = {chat, self._listed, self._draft, deleted, version, use, *settings.inputs}
        outputs = {chat, self._list, self._history, self._live, self._notice, self._draft, *settings.outputs}

        def delete(values: Updates) -> Updates:
            self._chats.delete(values[deleted])
            return self._open(values) if values[deleted] == values[chat] else {}

        def show_version(values: Updates) -> Updates:
            self._chats.show_version(values[chat], int(values[version]))
            return {}

        def use_soft_prompt(values: Updates) -> Updates:
            """In a new chat, on the model that it was made for."""
            shared, current = self._shared, self._shared.models.current
            own = shared.workbench.own_model(shared.soft_prompts.get(values[use]))
            if own and not (current and current.name == own):
                shared.load_in_background(own)
            return settings.show(ChatSettings(soft_prompt=values[use]), unsaved=True) | {chat: ""}

        actions = {chat: self._open, deleted: delete, version: show_version, again: self._again, use: use_soft_prompt}
        for source, action in actions.items():
            on_signal(source, self._then_show(action), inputs, outputs)
        for source in (ended, self._listed):
            on_signal(source, self._view, {chat, self._listed}, outputs)
        gr.on([self._draft.submit, self._send.click], self._then_show(self._submit), inputs, outputs, **IN_ORDER)
        self._draft.change(None, self._draft, js="(text) => Loadstone.keepDraft(text)", **AT_ONCE)
        self._stop.click(self._chats.stop, chat, **AT_ONCE)
        gr.on([self._model.select], self._switch, self._model, self._notice, **IN_ORDER)
        on_signal(changed, self._refresh, {chat, *settings.inputs}, {self._model, *settings.outputs})
        settings.wire(chat, self._notice)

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
        return self._settings.show(chat.settings if chat else ChatSettings()) | (
            {} if found == wanted else {self._chat: found}
        )

    def _submit(self, values: Updates) -> Updates:
        if not (values[self._draft] or "").strip():
            return {}
        known = None if values[self._chat] in ("", _LATEST) else values[self._chat]
        chat_id = self._chats.send(known, values[self._draft], self._settings.changes(values))
        return self._settings.saved(values) | {self._draft: ""} | ({} if known else {self._chat: chat_id})

    def _again(self, values: Updates) -> Updates:
        self._chats.regenerate(values[self._chat], self._settings.changes(values))
        return self._settings.saved(values)

    def _view(self, values: Updates) -> Updates:
        store, count = self._chats.store, int(values[self._listed] or _LIST_STEP)
        chat = store.find(values[self._chat])
        messages = [self._chats.as_it_stands(message) for message in store.thread(chat.id)] if chat else []
        live = messages.pop() if messages and messages[-1].status == "streaming" else None
        chats = store.recent(count + 1)
        more = count + _LIST_STEP if len(chats) > count else None
        return {
            self._list: fragment("chat.list", chats=chats[:count], current=chat and chat.id, more=more),
            self._history: history_html(messages, writing=live is not None) or fragment("chat.welcome"),
            self._live: str(live.id) if live else "",
        }

    def _switch(self, name: str) -> str:
        try:
            self._shared.load_in_background(name or "")
        except LoadstoneError as error:
            return fragment("common.problem", text=error)
        return ""

    def _refresh(self, values: Updates) -> Updates:
        models, chat = self._shared.models, self._find(values[self._chat])
        settings = self._settings.refresh(values, chat.settings if chat else ChatSettings())
        switcher = {"choices": [entry.name for entry in self._shared.catalog.scan() if not entry.problem]}
        if models.loading:  # it keeps showing what was just chosen
            return settings | {self._model: gr.update(**switcher)}
        current = models.current
        return settings | {self._model: gr.update(value=current and current.name, **switcher)}
