"""Form controls that several tabs use."""

from typing import Any

import gradio as gr

from loadstone.loaders.options import Option


def slider(label: str, lowest: float, highest: float, step: float, value: float, **more: Any) -> gr.Slider:
    control = gr.Slider(lowest, highest, value, step=step, label=label, buttons=[], elem_classes="field", **more)
    # Its ends are a convenience: a model's own default may lie past them, and whatever takes the value checks it.
    # Not a subclass, because Gradio writes a stub file beside the source of each.
    control.preprocess = lambda payload: payload
    return control


def name_list(label: str, element_id: str, **more: Any) -> gr.Dropdown:
    """It takes custom values, because a tab that outlives the server knows choices that the new one never offered."""
    return gr.Dropdown(
        [], label=label, allow_custom_value=True, interactive=True, elem_id=element_id, elem_classes="field", **more
    )


def or_none(names: list[str]) -> list[tuple[str, str]]:
    return [("None", ""), *((name, name) for name in names)]


def option_control(option: Option, prefix: str, *, named: bool = False) -> Any:
    """A `named` option chooses from a list that changes."""
    element_id = f"{prefix}-{option.name}"
    if named:
        return name_list(option.label, element_id, value="", info=option.help)
    common: dict[str, Any] = {"label": option.label, "info": option.help, "interactive": True, "elem_classes": "field"}
    if option.choices:
        return gr.Dropdown(list(option.choices), filterable=False, elem_id=element_id, **common)
    return gr.Textbox(placeholder="Default", max_lines=1, elem_id=element_id, **common)


def option_value(option: Option, typed: str | None) -> object:
    text = (typed or "").strip()
    if not text or text in option.choices[:1]:
        return None
    try:
        if option.fractional:
            return float(text.replace(",", "."))
        return int(text.replace(",", "")) if option.bounds else text
    except ValueError:
        return text  # the option itself says what it wants
