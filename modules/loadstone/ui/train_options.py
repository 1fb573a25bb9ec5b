"""The training form's kind and options. Any number or choice may be a list, which makes a sweep."""

import re
from typing import Any

import gradio as gr

from loadstone.errors import LoadstoneError
from loadstone.options import Option
from loadstone.training.options import TRAINING_OPTIONS, options_for
from loadstone.ui.controls import fixed_list, option_control, option_value
from loadstone.ui.fragments import fragment
from loadstone.ui.wiring import Updates, panel, signal

_SEVERAL = "several"  # in the place of a kind
_KIND = next(option for option in TRAINING_OPTIONS if option.name == "kind")
_OTHERS = [option for option in TRAINING_OPTIONS if option is not _KIND]
_KINDS = [("Shallow", "shallow"), ("Deep", "deep"), ("LoRA", "lora")]


class TrainOptions:
    def __init__(self) -> None:
        self._choices = panel("train-kind-choices", fragment("training.kinds", chosen=_KIND.choices[0]))
        every = [kind for _, kind in _KINDS]
        self.kinds = fixed_list("Kinds to train", "train-kinds", _KINDS, value=every, multiselect=True, visible=False)
        with gr.Accordion("Options", open=False, elem_id="train-options"):
            panel("train-sweep-hint", fragment("training.sweep_hint"))
            with gr.Row(elem_classes="fields"):
                self._controls = {option.name: _control(option) for option in _OTHERS}
        self.kind, self.start_from = signal("train-kind"), self._controls["start_from"]
        self.editable = [one for one in self._controls.values() if one is not self.start_from]
        self.inputs = {self.kind, self.kinds, self.start_from, *self.editable}
        self.outputs = {self._choices, *self.inputs}

    def show(self, values: Updates, method: str) -> Updates:
        """Only the options that apply to the kind, and to what it learns from."""
        chosen, applying = self._chosen(values, method), self._applying(values, method)
        return {
            self._choices: fragment("training.kinds", chosen=chosen),
            self.kinds: gr.update(visible=chosen == _SEVERAL),
            **{control: gr.update(visible=name in applying) for name, control in self._controls.items()},
        }

    def read(self, values: Updates, method: str) -> dict[str, object]:
        """Those on show. What a hidden one holds is kept for when it is back."""
        if not (kinds := self._chosen_kinds(values, method)):
            raise LoadstoneError("Choose one kind to train, or more.")
        applying = self._applying(values, method)
        given = {one.name: _value(one, values[self._controls[one.name]]) for one in _OTHERS if one.name in applying}
        return given | {"kind": kinds}

    def start(self, values: Updates, method: str) -> str:
        """The soft prompt that a run would start from."""
        return values[self.start_from] or "" if "start_from" in self._applying(values, method) else ""

    def _chosen(self, values: Updates, method: str) -> str:
        return values[self.kind] or ("deep" if method == "document" else "shallow")

    def _chosen_kinds(self, values: Updates, method: str) -> list[str]:
        chosen = self._chosen(values, method)
        return list(values[self.kinds] or ()) if chosen == _SEVERAL else [chosen]

    def _applying(self, values: Updates, method: str) -> set[str]:
        kinds = self._chosen_kinds(values, method) or _KIND.choices
        return {name for kind in kinds for name in options_for(kind, method)}


def typed_numbers(option: Option, typed: str) -> list[object]:
    """Spaces set numbers apart. So do commas, but for one that marks thousands or decimals."""
    numbers: list[object] = []
    for word in filter(None, (word.strip(",") for word in re.split(r"[\s;]+", typed))):
        if option.is_fractional:
            is_one = re.fullmatch(r"\d+,\d+(e-?\d+)?", word, re.IGNORECASE)
        elif not (is_one := re.fullmatch(r"\d(,\d{3})+|\d{1,3}(,0\d\d)+", word)) and re.fullmatch(
            r"\d\d\d?(,\d{3})+", word
        ):
            raise LoadstoneError(
                f"{option.label}: {word} could be one number or several. "
                f"Write {word.replace(',', '')}, or {word.replace(',', ' ')}."
            )
        numbers += [option_value(option, one) for one in ([word] if is_one else word.split(",")) if one]
    return numbers


def _control(option: Option) -> Any:
    shown = option.name in options_for(_KIND.choices[0], "examples")
    if option.choices:
        # An empty list has no placeholder, so its help must say what it stands for.
        about = option.help if "Default" in option.help else f"{option.help} Default: {option.choices[0]}."
        control = fixed_list(
            option.label, f"train-{option.name}", option.choices, value=[], multiselect=True, info=about
        )
    else:
        control = option_control(option, "train", named=option.name == "start_from")
    control.visible = shown
    return control


def _value(option: Option, held: Any) -> object:
    if option.choices:
        return held or None
    return typed_numbers(option, held or "") or None if option.bounds else option_value(option, held)
