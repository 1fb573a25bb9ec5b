"""The Characters tab: the list on one side, and one character's form on the other."""

import json
from dataclasses import replace

import gradio as gr

from loadstone.chat.cards import thumbnail
from loadstone.chat.characters import Character
from loadstone.errors import LoadstoneError
from loadstone.people import acting
from loadstone.shared import SharedState
from loadstone.ui.controls import name_list, on_commit, or_none, text_box
from loadstone.ui.fragments import fragment
from loadstone.ui.transfers import Uploads
from loadstone.ui.unsaved import UnsavedEdits
from loadstone.ui.wiring import IN_ORDER, Updates, on_signal, panel, reporting, signal

_NEW = Character("")


class CharactersTab:
    def __init__(self, shared: SharedState, uploads: Uploads) -> None:
        self._shared, self._characters, self._uploads = shared, shared.characters, uploads
        with gr.Row(elem_id="characters-layout", elem_classes="cards"):
            with gr.Column(min_width=320), gr.Column(elem_classes="card"):
                self._list, self._list_notice = panel("character-list"), panel("character-list-notice")
                self._list.js_on_load = "Loadstone._watchCharacters(watch)"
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
                panel("character-unsaved", fragment("characters.unsaved"))
                self._save = gr.Button("Save", variant="primary", elem_id="save-character", elem_classes="action")
        self._chosen, self._picture = signal("character"), signal("character-picture")
        self._picture.elem_id = "character-picture"
        self._fields = [*self._texts.values(), self._soft_prompt, self._picture]
        self._shown = signal("shown-character")  # unlike `_chosen`, it changes only when the form does

    def wire(self, changed: gr.HTML) -> None:
        self._unsaved = UnsavedEdits("character", self._fields)  # here, as the tab is drawn only when first shown
        chosen, shown = self._chosen, self._shown
        order, cards, upload, reopen = map(signal, ("character-act", "import-cards", "new-picture", "reopen-character"))
        outputs = {shown, *self._fields, self._list, self._list_notice, self._heading, self._notice}
        outputs.add(self._unsaved.signal)

        def add(values: Updates) -> Updates:
            outcome = self._characters.import_files(self._uploads.get(values[cards], last_use=True))
            notice = {self._list_notice: fragment("common.imported", result=outcome, noun="character")}
            return (self._show(outcome.keys[0]) if outcome.keys else {}) | notice

        def draw(values: Updates) -> Updates:
            ((name, data), *_) = self._uploads.get(values[upload], last_use=True).items()
            return self._edited(values, {self._picture: thumbnail(name, data)})

        def redraw_heading(key: str, picture: str) -> str:
            return self._heading_html(key, replace(self._stored(key), picture=picture))

        in_list, in_form = self._list_notice, self._notice
        on_signal(chosen, reporting(in_list, lambda values: self._show(values[chosen])), {chosen}, outputs)
        on_signal(reopen, lambda key: self._show(key if key in self._characters.all() else ""), reopen, outputs)
        on_signal(cards, reporting(in_list, add), {cards}, outputs)
        on_signal(upload, reporting(in_form, draw), {upload, shown}, outputs)
        act = reporting(in_form, lambda values: self._do(values, **json.loads(values[order])))
        on_signal(order, act, {order, shown}, outputs)
        on_signal(changed, self._refresh, shown, {self._list, self._soft_prompt})
        on_commit("their-soft-prompt", [self._soft_prompt], self._choose, {shown, self._soft_prompt}, outputs)
        self._picture.change(
            redraw_heading, [shown, self._picture], self._heading, trigger_mode="always_last", **IN_ORDER
        )
        self._save.click(reporting(in_form, self._store), {shown, *self._fields}, outputs, **IN_ORDER)
        self._unsaved.wire()

    def _do(self, values: Updates, do: str, text: str = "") -> Updates:
        key = values[self._shown]
        if do == "drop_picture":
            return self._edited(values, {self._picture: ""})
        if do == "discard":
            return self._show(key, discard=True)
        if do == "share":
            self._characters.share(key, self._characters.is_own(key))
            return self._refresh(key) | {self._heading: self._heading_html(key, self._stored(key))}
        if do == "restore":
            return self._show(self._characters.restore(text))
        said = f"{self._characters.get(key).name} was deleted."
        order = {"do": "restore", "text": self._characters.remove(key)}
        return self._show("") | {
            self._list_notice: fragment("common.undo", text=said, order=order, signal="character-act")
        }

    def _choose(self, values: Updates) -> Updates:
        name = values[self._soft_prompt] or ""
        try:
            if name:
                self._shared.soft_prompts.get(name)
        except LoadstoneError as error:
            back = {self._soft_prompt: self._stored(values[self._shown]).soft_prompt}
            return self._edited(values, back) | {self._notice: fragment("common.problem", text=error)}
        return self._edited(values, {self._soft_prompt: name})

    def _store(self, values: Updates) -> Updates:
        old_key, texts = values[self._shown], {name: (values[box] or "").strip() for name, box in self._texts.items()}
        old = self._stored(old_key)
        greetings = [text for text in (texts.pop("greeting"), *old.greetings[1:]) if text]
        if soft_prompt := values[self._soft_prompt] or "":
            self._shared.soft_prompts.get(soft_prompt)
        changes: Updates = {**texts, "greetings": greetings, "soft_prompt": soft_prompt}
        character = replace(old, **changes, picture=values[self._picture])
        if old_key and not self._characters.may_change(old_key):
            key = self._characters.add(character.name, lambda free: replace(character, name=free))
            said = f"Saved as {self._stored(key).name}, a copy of your own. The shared one is as it was."
            updates = self._unsaved.saved(old_key, values, key) | {self._texts["name"]: self._stored(key).name}
            return self._around(key, self._stored(key)) | updates | {self._notice: fragment("common.remark", text=said)}
        key = self._characters.save(character, old_key or None)
        # The fields stay as they are, as more may have been typed since.
        updates = self._around(key, character) | self._unsaved.saved(old_key, values, key)
        return updates | {self._notice: fragment("common.remark", text="Saved.")}

    def _stored(self, key: str) -> Character:
        return self._characters.all().get(key, _NEW)

    def _edited(self, values: Updates, changes: Updates) -> Updates:
        return changes | self._unsaved.edited(values[self._shown], changes) | {self._notice: ""}

    def _show(self, key: str, *, discard: bool = False) -> Updates:
        character = self._characters.get(key) if key else _NEW
        texts = vars(character) | {"greeting": next(iter(character.greetings), "")}
        fields: Updates = {box: texts[name] for name, box in self._texts.items()}
        fields |= {self._soft_prompt: character.soft_prompt, self._picture: character.picture}
        updates = fields | self._around(key, character) | self._unsaved.shown(key, fields, discard=discard)
        updates[self._soft_prompt] |= {"value": character.soft_prompt}
        return updates

    def _around(self, key: str, character: Character) -> Updates:
        """All of the tab but the form's fields."""
        heading = self._heading_html(key, character)
        return self._refresh(key) | {self._shown: key, self._heading: heading, self._notice: "", self._list_notice: ""}

    def _refresh(self, key: str) -> Updates:
        characters = self._characters
        listed = {"all": characters.all(), "own": characters.own_keys(), "problems": characters.problems()}
        return {
            self._list: fragment("characters.list", chosen=key, **listed),
            self._soft_prompt: gr.update(choices=or_none(self._shared.soft_prompts.names())),
        }

    def _heading_html(self, key: str, character: Character) -> str:
        is_own, is_admin = self._characters.is_own(key), acting().is_admin
        return fragment("characters.heading", key=key, character=character, is_own=is_own, is_admin=is_admin)


def _field(label: str, lines: int, placeholder: str = "") -> gr.Textbox:
    most = lines + 2 if lines > 1 else 1
    element_id = "character-" + label.lower().replace(" ", "-")
    return text_box(label, element_id, lines=lines, max_lines=most, placeholder=placeholder, autoscroll=False)
