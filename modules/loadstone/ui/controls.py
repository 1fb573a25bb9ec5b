"""Form controls that several tabs use."""

from abc import ABCMeta
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gradio as gr
from gradio.component_meta import ComponentMeta

from loadstone.chat.store.chats import ChatStore
from loadstone.errors import LoadstoneError
from loadstone.options import Option
from loadstone.ui.wiring import IN_ORDER, signal

_FIELD: dict[str, Any] = {"interactive": True, "elem_classes": "field"}
_LISTED_CHATS = 500


def on_commit(
    name: str, controls: Iterable[Any], handler: Callable[..., Any], inputs: Any, outputs: Any, **options: Any
) -> Any:
    """Calls `handler` when a person has changed one of the controls, whether by mouse, keyboard or touch.

    Use it in place of Gradio's events: `select` and `release` miss the keyboard, `input` fires when a list is only
    tabbed through, and `change` fires when a handler sets the value. A handler that refuses the change must return
    the value in force to the control. `name` names a new signal, which static/controls.js sends.
    """
    for control in controls:
        kind = ["multiple-choice"] if getattr(control, "multiselect", False) else []
        control.elem_classes = [*(control.elem_classes or ()), *kind, f"commits-{name}"]
    return signal(name).select(handler, inputs, outputs, trigger_mode="always_last", **(options or IN_ORDER))


class _WithoutStubFile(ComponentMeta):  # type: ignore[misc]
    """Gradio's own metaclass writes a .pyi file beside the source of every subclass."""

    def __new__(cls, name: str, bases: tuple[type, ...], attributes: dict[str, Any]) -> Any:
        return ABCMeta.__new__(cls, name, bases, attributes)


class _Slider(gr.Slider, metaclass=_WithoutStubFile):  # type: ignore[misc]
    """Its ends are a convenience: a model's own default may lie past them, and whatever takes the value checks it."""

    is_template = True  # so that the page draws it as Gradio's own

    def preprocess(self, payload: float | None) -> float | None:
        return payload


def slider(label: str, lowest: float, highest: float, step: float, value: float, **more: Any) -> gr.Slider:
    classes = ["field", "field-slider"]
    return _Slider(lowest, highest, value, step=step, label=label, buttons=[], elem_classes=classes, **more)


def text_box(label: str, element_id: str | None = None, *, max_lines: int = 1, **more: Any) -> gr.Textbox:
    return gr.Textbox(label=label, max_lines=max_lines, elem_id=element_id, **_FIELD, **more)


def fixed_list(label: str, element_id: str, choices: Sequence[Any], **more: Any) -> gr.Dropdown:
    return gr.Dropdown(choices, label=label, filterable=False, elem_id=element_id, **_FIELD, **more)


def name_list(label: str, element_id: str, names: Sequence[str] = (), **more: Any) -> gr.Dropdown:
    """It takes custom values, because a tab that outlives the server knows choices that the new one never offered."""
    return gr.Dropdown([*names], label=label, allow_custom_value=True, elem_id=element_id, **_FIELD, **more)


def chat_choices(store: ChatStore) -> list[tuple[str, str]]:
    return [(chat.title, chat.id) for chat in store.recent(_LISTED_CHATS)]


def or_none(names: list[str]) -> list[tuple[str, str]]:
    return [("None", ""), *((name, name) for name in names)]


def digits(number: int | None) -> str:
    return "" if number is None else str(number)


def whole_number(text: str | None, label: str, lowest: int) -> int | None:
    typed = (text or "").strip().replace(",", "")
    if not typed:
        return None
    if not (typed.isdecimal() and len(typed) <= 15 and int(typed) >= lowest):  # what JavaScript holds exactly
        raise LoadstoneError(
            f"{label} must be a whole number from {lowest} up, of at most 15 digits, or empty. '{text}' is not."
        )
    return int(typed)


def option_control(option: Option, prefix: str, *, named: bool = False) -> Any:
    """A form's control for an option. A `named` one chooses from a list of names, which the caller fills."""
    element_id = f"{prefix}-{option.name}"
    if named:
        return name_list(option.label, element_id, value="", info=option.help)
    if option.choices:
        return fixed_list(option.label, element_id, [*option.choices], info=option.help)
    return text_box(option.label, element_id, placeholder="Default", info=option.help)


def option_value(option: Option, typed: str | None) -> object:
    """What an option's control holds, as a value to parse. A blank box and a list's default are both None."""
    text = (typed or "").strip()
    if not text or text in option.choices[:1]:
        return None
    try:
        if option.is_fractional:
            return float(text.replace(",", "."))
        return int(text.replace(",", "")) if option.bounds else text
    except ValueError:
        return text  # the option itself says what it wants
