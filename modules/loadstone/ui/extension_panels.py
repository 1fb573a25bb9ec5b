"""What extensions add to the page: panels, tabs, styles and scripts; and the list of them in the Extensions tab."""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import gradio as gr

from loadstone.extensions.classic import PAGE_HOOKS, REPLY_HOOKS, hook_of
from loadstone.extensions.enabled import Enabled
from loadstone.extensions.host import Extensions, extension_folders
from loadstone.files import read_text
from loadstone.shared import SharedState
from loadstone.ui.fragments import fragment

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


def list_html(shared: SharedState) -> str:
    enabled, installer = shared.extensions.enabled, shared.installer
    statuses = {package.name: installer.status(package) for package in installer.packages}
    rows = [
        (one, _about(one.script.folder), _parts(one), [(name, statuses[name.lower()]) for name in _packages(one)])
        for one in enabled
    ]
    folders = extension_folders(shared.settings)
    others = {name: _about(folder) for name, folder in folders.items() if all(one.name != name for one in enabled)}
    return fragment("extensions.list", rows=rows, others=others, settings=shared.settings)


def _packages(one: Enabled) -> list[str]:
    return [name for name, _, _ in one.api.hooks.packages] if one.started else []


def _builders(one: Enabled) -> list[Callable[[], object]]:
    return [*one.api.hooks.panels, *filter(None, [hook_of(one, "ui")])] if one.is_on else []


def _build(one: Enabled) -> None:
    with one.attempt("its panel"):
        for build in _builders(one):
            build()
    if one.problem:
        gr.HTML(fragment("common.problem", text=one.problem))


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


def _parts(one: Enabled) -> list[str]:
    hooks = one.api.hooks
    return [
        *(name for name in ("input", "messages", "prompt", "logits", "output") if getattr(hooks, name)),
        *(name for name in (*REPLY_HOOKS, *PAGE_HOOKS) if hook_of(one, name)),
        *["panel"] * bool(hooks.panels),
        *(f"{method} /extensions/{one.name}/{path}" for method, path in hooks.routes),
        *(f"tool {name}" for name in hooks.tools),
        *(f"loader {name}" for name in hooks.loaders),
    ]


def _about(folder: Path) -> str:
    """The start of its docstring, which is read without running it."""
    with suppress(OSError, SyntaxError, ValueError):
        return (ast.get_docstring(ast.parse((folder / "script.py").read_bytes())) or "").split("\n\n")[0]
    return ""
