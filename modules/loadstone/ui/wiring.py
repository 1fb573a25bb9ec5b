"""Connects the page's own HTML to Gradio's events."""

from collections.abc import Callable
from typing import Any

import gradio as gr

# Handlers are quick, and one queue keeps their answers in the order in which they were asked for.
IN_ORDER: dict[str, Any] = {
    "concurrency_id": "page",
    "concurrency_limit": 1,
    "show_progress": "hidden",
    "api_visibility": "undocumented",
}
# For what must not wait behind anything, or may itself take long.
AT_ONCE: dict[str, Any] = {"concurrency_limit": None, "show_progress": "hidden", "api_visibility": "undocumented"}

Updates = dict[Any, Any]


def panel(element_id: str, value: str = "") -> gr.HTML:
    return gr.HTML(value, elem_id=element_id, js_on_load=None, apply_default_css=False)


def signal(name: str) -> gr.HTML:
    """A string that the browser owns. Clicking `data-signal="name" data-value="..."` sets it and fires `select`."""
    script = f"Loadstone.register('{name}', {{props, trigger, watch}})"
    return gr.HTML("", html_template="<span></span>", js_on_load=script, elem_classes="signal")


def on_signal(source: gr.HTML, handler: Callable[..., Any], inputs: Any, outputs: Any, **options: Any) -> Any:
    return source.select(handler, inputs, outputs, trigger_mode="multiple", **(options or IN_ORDER))
