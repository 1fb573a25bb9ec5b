"""Builds the Gradio app, and mounts it beside the API."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from starlette.responses import StreamingResponse

from loadstone.shared import SharedState
from loadstone.ui.chat_tab import ChatTab
from loadstone.ui.fragments import fragment
from loadstone.ui.markdown import code_styles
from loadstone.ui.models_tab import ModelsTab
from loadstone.ui.status import Status
from loadstone.ui.studio_tab import StudioTab
from loadstone.ui.transcript import live_events
from loadstone.ui.transfers import Uploads, add_transfer_routes
from loadstone.ui.wiring import Page, panel, signal

_STATIC = Path(__file__).parent / "static"


def mount_ui(app: FastAPI, shared: SharedState) -> None:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    status, uploads = Status(shared), Uploads(shared.settings.limits.upload_bytes)
    add_transfer_routes(app, shared, uploads)

    @app.get("/ui/status")
    def report(tab: str = "chat") -> dict[str, Any]:
        uploads.prune()
        return status.report(tab)

    @app.get("/ui/replies/{message_id}")
    async def follow(message_id: int) -> StreamingResponse:
        events = live_events(shared.chats, min(abs(message_id), 2**62))
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    with Page(title="Loadstone", analytics_enabled=False, fill_width=True) as page:
        panel("masthead", fragment("common.masthead"))
        with gr.Tabs(elem_id="tabs"):
            with gr.Tab("Chat", elem_id="chat-tab", render_children=True):
                chat = ChatTab(shared)
            with gr.Tab("Models", elem_id="models-tab", render_children=True):
                models = ModelsTab(shared)
            with gr.Tab("Soft prompts", elem_id="studio-tab", render_children=True):
                studio = StudioTab(shared, uploads)
        changed = signal("changed")
        for tab in (chat, models, studio):
            tab.wire(changed)
        page.load(None, js="() => Loadstone.start()")

    # In the head, because Gradio rewrites the selectors of the CSS that it is given.
    styles = "\n".join([*(path.read_text("utf-8") for path in sorted(_STATIC.glob("*.css"))), code_styles()])
    gr.mount_gradio_app(
        app,
        page,
        path="/",
        theme=_theme(),
        head=f"<style>{styles}</style><script>{(_STATIC / 'app.js').read_text('utf-8')}</script>",
        favicon_path=str(_STATIC / "icon.svg"),
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        max_file_size=1,  # uploads take a route of our own, because Gradio would serve them
    )
    # Gradio looks at its empty queue a thousand times a second, which stalls the model's threads each time.
    # Only the workbench's long jobs use it.
    page._queue.sleep_when_free, page._queue.progress_update_sleep_when_free = 0.25, 1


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
