"""The Characters tab: the list on one side, and one character's form on the other."""

import json
from collections.abc import Callable
from dataclasses import replace

import gradio as gr

from loadstone.chat.cards import thumbnail
from loadstone.chat.characters import Character
from loadstone.errors import LoadstoneError
from loadstone.shared import SharedState
from loadstone.ui.controls import name_list, or_none
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads
from loadstone.ui.wiring import IN_ORDER, Updates, on_signal, panel, signal

_NEW = Character("")


class CharactersTab:
    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared, self._characters, self._uploads = shared, shared.characters, uploads
        with gr.Row(elem_id="characters-layout", elem_classes="cards"):
            with gr.Column(min_width=320), gr.Column(elem_classes="card"):
                self._list, self._list_notice = panel("character-list"), panel("character-list-notice")
            with gr.Column(min_width=320), gr.Column(elem_classes="card", elem_id="character-form"):
                self._heading = panel("character-heading", self._heading_html("", _NEW))
                self._texts = {
                    "name": _field("Name", 1),
                    "description": _field("Description", 6, "Who they are. {{char}} and {{user}} stand for the names."),
                    "greeting": _field("Greeting", 3, "Their first message"),
                    "example_dialogue": _field("Example dialogue", 4, "{{user}}: Hello!\n{{char}}: Well met."),
                }
                self._soft_prompt = name_list("Their soft prompt", "character-soft-prompt", value="")
                with gr.Accordion("More", open=False):
                    self._texts["user_name"] = _field("Your name", 1, "User")
                    self._texts["reminder"] = _field("Reminder", 2, "Added after your last message")
                self._notice = panel("character-notice")
                self._save = gr.Button("Save", variant="primary", elem_id="save-character", elem_classes="action")
        self._chosen, self._picture = signal("character"), signal("character-picture")

    def wire(self, changed: gr.HTML) -> None:
        chosen, order, cards, picture = self._chosen, *map(signal, ("character-act", "import-cards", "new-picture"))
        form = {chosen, self._picture, self._soft_prompt, *self._texts.values()}
        outputs = {*form, self._list, self._list_notice, self._heading, self._notice}

        def add(values: Updates) -> Updates:
            outcome = self._characters.import_files(self._uploads.get(values[cards], last_use=True))
            notice = {self._list_notice: fragment("common.imported", result=outcome, noun="character")}
            return (self._show(outcome.keys[0]) if outcome.keys else {}) | notice

        def draw(values: Updates) -> Updates:
            ((name, data), *_) = self._uploads.get(values[picture], last_use=True).items()
            return self._with_picture(values, thumbnail(name, data))

        in_list, in_form = self._list_notice, self._notice
        on_signal(chosen, _telling(in_list, lambda values: self._show(values[chosen])), {chosen}, outputs)
        on_signal(cards, _telling(in_list, add), {cards}, outputs)
        on_signal(picture, _telling(in_form, draw), {picture, chosen}, outputs)
        act = _telling(in_form, lambda values: self._do(values, **json.loads(values[order])))
        on_signal(order, act, {order, chosen}, outputs)
        on_signal(changed, self._refresh, chosen, {self._list, self._soft_prompt})
        self._save.click(_telling(in_form, self._store), form, outputs, **IN_ORDER)

    def _do(self, values: Updates, do: str, text: str = "") -> Updates:
        if do == "drop_picture":
            return self._with_picture(values, "")
        if do == "restore":
            return self._show(self._characters.restore(text))
        said = f"{self._characters.get(values[self._chosen]).name} was deleted."
        order = {"do": "restore", "text": self._characters.remove(values[self._chosen])}
        return self._show("") | {
            self._list_notice: fragment("common.undo", text=said, order=order, signal="character-act")
        }

    def _store(self, values: Updates) -> Updates:
        old, texts = self._stored(values), {name: (values[box] or "").strip() for name, box in self._texts.items()}
        greetings = [text for text in (texts.pop("greeting"), *old.greetings[1:]) if text]
        if soft_prompt := values[self._soft_prompt] or "":
            self._shared.soft_prompts.get(soft_prompt)
        changes: Updates = {
            **texts,
            "greetings": greetings,
            "soft_prompt": soft_prompt,
            "picture": values[self._picture],
        }
        key = self._characters.save(replace(old, **changes), values[self._chosen] or None)
        return self._show(key) | {self._notice: fragment("common.remark", text="Saved.")}

    def _stored(self, values: Updates) -> Character:
        return self._characters.all().get(values[self._chosen], _NEW)

    def _with_picture(self, values: Updates, picture: str) -> Updates:
        heading = self._heading_html(values[self._chosen], replace(self._stored(values), picture=picture))
        return {self._picture: picture, self._heading: heading, self._notice: ""}

    def _show(self, key: str) -> Updates:
        character = self._characters.get(key) if key else _NEW
        texts = vars(character) | {"greeting": next(iter(character.greetings), "")}
        updates: Updates = self._refresh(key) | {box: texts[name] for name, box in self._texts.items()}
        updates[self._soft_prompt] |= {"value": character.soft_prompt}
        return updates | {
            self._chosen: key, self._picture: character.picture, self._heading: self._heading_html(key, character),
            self._notice: "", self._list_notice: "",
        }  # fmt: skip

    def _refresh(self, key: str) -> Updates:
        characters = self._characters
        return {
            self._list: fragment("characters.list", all=characters.all(), chosen=key, problems=characters.problems()),
            self._soft_prompt: gr.update(choices=or_none(self._shared.soft_prompts.names())),
        }

    def _heading_html(self, key: str, character: Character) -> str:
        return fragment("characters.heading", key=key, character=character)


def _field(label: str, lines: int, placeholder: str = "") -> gr.Textbox:
    most = lines + 2 if lines > 1 else 1
    return gr.Textbox(
        label=label, lines=lines, max_lines=most, placeholder=placeholder, autoscroll=False, elem_classes="field"
    )


def _telling(notice: gr.HTML, action: Callable[[Updates], Updates]) -> Callable[[Updates], Updates]:
    def handler(values: Updates) -> Updates:
        try:
            return action(values)
        except LoadstoneError as error:
            return {notice: fragment("common.problem", text=error)}

    return handler
