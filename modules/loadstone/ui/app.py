"""Builds the Gradio app, and mounts it beside the API."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gradio as gr
from fastapi import FastAPI, Request
from pydantic import BaseModel
from starlette.middleware import Middleware

from loadstone.people import SESSION_KEY, require_admin
from loadstone.shared import SharedState
from loadstone.ui.characters_tab import CharactersTab
from loadstone.ui.chat_routes import chat_routes
from loadstone.ui.chat_tab import ChatTab
from loadstone.ui.extension_panels import (
    build_tabs,
    head_html,
    in_the_page,
    keep_panels_current,
    panel_ids,
    takes_uploads,
)
from loadstone.ui.fragments import fragment
from loadstone.ui.gates import AdminGate, StaleGate
from loadstone.ui.lab_results import lab_routes
from loadstone.ui.lab_tab import LabTab
from loadstone.ui.live_page import LivePage
from loadstone.ui.markdown import code_styles
from loadstone.ui.model_routes import model_routes
from loadstone.ui.models_tab import ModelsTab
from loadstone.ui.notebook_routes import notebook_routes
from loadstone.ui.settings_routes import settings_routes
from loadstone.ui.status import Status
from loadstone.ui.studio_tab import StudioTab
from loadstone.ui.tool_routes import tool_routes
from loadstone.ui.transfers import Uploads, add_transfer_routes
from loadstone.ui.wiring import AT_ONCE, Page, on_signal, panel, signal

if TYPE_CHECKING:
    from loadstone.api.auth.accounts import Accounts

_STATIC = Path(__file__).parent / "static"


class _Switch(BaseModel):
    name: str
    on: bool


def mount_ui(app: FastAPI, shared: SharedState, accounts: "Accounts") -> None:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    status, uploads = Status(shared), Uploads(shared.settings.limits.upload_bytes)
    add_transfer_routes(app, shared, uploads)

    @app.get("/ui/status")
    def report(request: Request, tab: str = "chat") -> dict[str, Any]:
        uploads.prune()
        return status.report(tab) | {"has_session": SESSION_KEY in request.scope}

    @app.post("/ui/dismissed/{key}")
    def dismiss(key: str) -> None:
        status.dismiss(key)

    app.include_router(chat_routes(shared, uploads))
    app.include_router(notebook_routes(shared))
    app.include_router(lab_routes(shared))
    app.include_router(tool_routes(shared))
    app.include_router(model_routes(shared))
    app.include_router(settings_routes(shared, accounts))

    @app.post("/ui/extensions")
    async def switch_extension(switch: _Switch) -> None:
        require_admin("switch an extension on or off")
        await live.change(partial(shared.switch_extension, switch.name, on=switch.on))

    live = LivePage(app, partial(_mount_page, shared, uploads), partial(in_the_page, shared.extensions))
    # Last, and so behind the guard, which says who is asking.
    app.user_middleware += [Middleware(StaleGate, live=live), Middleware(AdminGate, live=live)]


def _mount_page(shared: SharedState, uploads: Uploads, app: FastAPI) -> Page:
    """It runs again whenever an extension's panel comes or goes, so nothing that must last is made here."""
    first_tab = "notebook" if shared.settings.flags.get("notebook") else "chat"

    page = Page(title="Loadstone", analytics_enabled=False, fill_width=True)
    with page:
        panel("masthead", fragment("common.masthead"))
        panel("overlays", fragment("sheets.overlays"))
        with gr.Tabs(elem_id="tabs"):
            with _tab("Chat", "chat"):
                chat = ChatTab(shared, uploads)
            with _tab("Models", "models"):
                models = ModelsTab(shared)
            with _tab("Soft prompts", "studio"):
                studio = StudioTab(shared, uploads)
            with _tab("Lab", "lab"):
                lab = LabTab(shared, uploads)
            with _tab("Notebook", "notebook"):
                panel("notebook-holder", fragment("notebook.page"))
            with _tab("Characters", "characters"):
                characters = CharactersTab(shared, uploads)
            with _tab("Extensions", "extensions"):
                panel("extension-list-holder", fragment("extensions.page"))
            with _tab("Settings", "settings"):
                panel("settings-holder", fragment("settings.page"))
            build_tabs(shared.extensions)
        with page.open_to_all():
            chat.wire(signal("chat-outdated"))
            characters.wire(signal("characters-outdated"))
        models.wire()
        for name, tab in (("studio", studio), ("lab", lab)):
            tab.wire(signal(f"{name}-outdated"))
        cancelled = signal("cancel-job")
        on_signal(cancelled, shared.jobs.cancel, cancelled, None, **AT_ONCE)
        keep_panels_current(page)
        page.load(None, js=f"() => Loadstone._start('{first_tab}')")

    # In the head, because Gradio rewrites the selectors of the CSS that it is given.
    styles = "\n".join([*(path.read_text("utf-8") for path in sorted(_STATIC.glob("*.css"))), code_styles()])
    scripts = "\n".join(path.read_text("utf-8") for path in sorted(_STATIC.glob("*.js")))  # they share one scope
    gr.mount_gradio_app(
        app,
        page,
        path="/",
        theme=_theme(),
        head=f"<style>{styles}</style><script>(() => {{{scripts}}})()</script>{head_html(shared.extensions)}",
        favicon_path=str(_STATIC / "icon.svg"),
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        # Our uploads take a route of their own, because Gradio would serve them.
        max_file_size=shared.settings.limits.request_bytes if takes_uploads(page) else 1,
    )
    page.seal(_sources(shared), panel_ids(page))
    # Gradio looks at its empty queue a thousand times a second, which stalls the model's threads each time.
    # Only the workbench's long jobs, and extensions' panels, use it.
    page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.25, 1
    return page


def _sources(shared: SharedState) -> list[Path]:
    """The code that decides what the page's events and requests mean."""
    ours = [path for pattern in ("*.py", "templates/*.html") for path in _STATIC.parent.glob(pattern)]
    scripts = [one.script.folder / "script.py" for one in shared.extensions.enabled if one.started]
    return [*sorted(ours), *scripts]


def _tab(label: str, name: str) -> gr.Tab:
    return gr.Tab(label, id=name, elem_id=f"{name}-tab", render_children=True)


def _theme() -> gr.themes.Base:
    # Served by Gradio itself. Its semibold file lacks most letters.
    fonts = partial(gr.themes.LocalFont, weights=(400, 700))
    return gr.themes.Base(
        primary_hue="teal",
        neutral_hue="zinc",
        radius_size="lg",
        font=[fonts("IBM Plex Sans"), "system-ui", "sans-serif"],
        font_mono=[fonts("IBM Plex Mono"), "ui-monospace", "monospace"],
    ).set(
        body_background_fill_dark="*neutral_900",
        body_text_color_subdued="*neutral_500",
        body_text_color_subdued_dark="*neutral_400",
        background_fill_primary_dark="*neutral_900",
        background_fill_secondary_dark="*neutral_950",
        block_background_fill="transparent",
        block_background_fill_dark="transparent",
        block_border_width="0px",
        block_padding="0px",
        block_title_text_color="*body_text_color",
        block_title_text_color_dark="*body_text_color",
        button_large_text_size="*text_md",
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_dark="*primary_700",
        button_primary_background_fill_hover="*primary_800",
        button_primary_background_fill_hover_dark="*primary_600",
        form_gap_width="14px",
        input_background_fill="*background_fill_primary",
        input_background_fill_dark="*neutral_800",
        input_border_color_focus="*primary_600",
        input_border_color_focus_dark="*primary_600",
        input_border_width="1px",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
    )
