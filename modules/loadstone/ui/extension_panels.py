"""What extensions add to the page: panels, tabs, styles and scripts."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from html import escape
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from typing import Any

import gradio as gr

from loadstone.errors import LoadstoneError
from loadstone.extension import Refusal
from loadstone.extension.classic import hook_of
from loadstone.extension.enabled import Enabled
from loadstone.extension.host import Extensions
from loadstone.files import read_text
from loadstone.ui.fragments import fragment
from loadstone.ui.wiring import in_lane, on_signal, signal

_UPLOADING = ("file", "uploadbutton", "image", "imageeditor", "audio", "video", "multimodaltextbox", "gallery")


def build_side_panels(extensions: Extensions) -> None:
    for one in extensions.enabled:
        if _builders(one) and not one.params.get("is_tab"):
            with gr.Accordion(one.title, open=False, elem_classes="extension-panel") as box:
                _build(one)
            _mark_fields(box)


def build_tabs(extensions: Extensions) -> None:
    for one in extensions.enabled:
        if _builders(one) and one.params.get("is_tab"):
            with gr.Tab(one.title, elem_classes="extension-tab", render_children=True) as box:
                _build(one)
            _mark_fields(box)


def keep_panels_current(page: gr.Blocks) -> None:
    """Gradio reads a value that is a function as the page opens. Another tab may change it later."""
    outdated = signal("panels")
    for component in page.blocks.values():
        if loading := getattr(component, "load_event_to_attach", None):
            read, _, inputs = loading
            on_signal(outdated, read, inputs, component, **in_lane("panels") | {"api_visibility": "private"})


def panel_ids(page: gr.Blocks) -> list[int]:
    """Of the containers that hold the extensions' components."""
    ours = {"extension-panel", "extension-tab"}
    return [number for number, block in page.blocks.items() if ours & {*(getattr(block, "elem_classes", None) or ())}]


def takes_uploads(page: gr.Blocks) -> bool:
    """Our own uploads take another route, so any such component is an extension's."""
    return any(block.get_block_name() in _UPLOADING for block in page.blocks.values())


def head_html(extensions: Extensions) -> str:
    html = ""
    for one in (one for one in extensions.enabled if one.is_on):
        with one.attempt("its styles or script for the page"):
            css, js = (_page_text(one, f"page.{kind}", f"custom_{kind}") for kind in ("css", "js"))
            arguments = json.dumps([one.name, css, js]).replace("<", "\\u003c")
            html += f"<script>Loadstone._addExtension(...{arguments})</script>"
    return html


def in_the_page(extensions: Extensions) -> list[Enabled]:
    """Those that are on, and have a panel, styles or a script."""

    def has_text(one: Enabled, kind: str) -> bool:
        return (one.script.folder / f"page.{kind}").is_file() or bool(hook_of(one, f"custom_{kind}"))

    on = (one for one in extensions.enabled if one.is_on)
    return [one for one in on if _builders(one) or has_text(one, "css") or has_text(one, "js")]


def _builders(one: Enabled) -> list[Callable[[], object]]:
    return [*one.api.hooks.panels, *filter(None, [hook_of(one, "ui")])] if one.is_on else []


def _build(one: Enabled) -> None:
    page = gr.context.get_blocks_context()
    our_events, our_blocks = set(page.fns), set(page.blocks)
    with one.attempt("its panel"):
        for build in _builders(one):
            build()
    for component in (block for key, block in page.blocks.items() if key not in our_blocks):
        if loading := getattr(component, "load_event_to_attach", None):
            component.load_event_to_attach = (_guarded(one, loading[0]), *loading[1:])
    for event in (event for key, event in page.fns.items() if key not in our_events and event.fn):
        event.fn = _guarded(one, event.fn)
        event.api_visibility = "private"  # or Gradio would list it for every user, with its inputs' values
    if one.problem:
        gr.HTML(fragment("common.problem", text=one.problem))


def _guarded(one: Enabled, handler: Callable[..., Any]) -> Callable[..., Any]:
    """Gradio tells a handler's kind from the function, so the wrapper must be of the same kind."""

    @contextmanager
    def guard() -> Iterator[None]:
        try:
            with one.guarded("its panel"):
                try:
                    yield
                except gr.Error as error:
                    raise Refusal(error.message) from None
        except LoadstoneError as error:
            raise gr.Error(escape(str(error)), print_exception=False) from None

    def plain(*arguments: Any) -> Any:
        with guard():
            return handler(*arguments)

    def yielding(*arguments: Any) -> Any:
        with guard():
            yield from handler(*arguments)

    async def awaiting(*arguments: Any) -> Any:
        with guard():
            return await handler(*arguments)

    async def streaming(*arguments: Any) -> Any:
        with guard():
            async for update in handler(*arguments):
                yield update

    kinds = {isgeneratorfunction: yielding, iscoroutinefunction: awaiting, isasyncgenfunction: streaming}
    return wraps(handler)(next((wrapper for is_kind, wrapper in kinds.items() if is_kind(handler)), plain))


def _mark_fields(box: gr.blocks.BlockContext) -> None:
    """So that they look like ours."""
    for child in box.children:
        if isinstance(child, gr.components.FormComponent):
            child.elem_classes = [*(child.elem_classes or ()), "field"]
        elif isinstance(child, gr.blocks.BlockContext):
            _mark_fields(child)


def _page_text(one: Enabled, file: str, classic: str) -> str:
    path, hook = one.script.folder / file, hook_of(one, classic)
    return "\n".join([read_text(path) if path.is_file() else "", (hook and hook()) or ""]).strip()
