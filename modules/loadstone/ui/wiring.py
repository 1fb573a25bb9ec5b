"""Connects the page's own HTML to Gradio's events."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import gradio as gr

from loadstone.errors import LoadstoneError
from loadstone.people import SCOPE_KEY, Person, acting, acting_as, require_admin
from loadstone.ui.fragments import fragment
from loadstone.ui.page_config import Config, fingerprint, without_boxes

# Gradio's queue answers over one stream, which its client loses track of when events overlap or the server restarts.
# Every later event then waits for ever. So an event is a plain request, unless its handler yields.
AT_ONCE: dict[str, Any] = {"queue": False, "show_progress": "hidden", "api_visibility": "undocumented"}
YIELDING = AT_ONCE | {"queue": True, "concurrency_limit": None}
_LANE = "lane "

Updates = dict[Any, Any]


def in_lane(name: str) -> dict[str, Any]:
    """The page sends an event of a lane only once the one before has been answered, so no answer undoes a later one.

    Events that write to the same control belong in the same lane.
    """
    return AT_ONCE | {"concurrency_id": _LANE + name}


IN_ORDER = in_lane("page")  # for quick handlers. A panel with slow ones has a lane of its own


class Page(gr.Blocks):  # type: ignore[misc]
    """Tells the page of its lanes, and keeps every event for administrators unless it has been opened to all."""

    def __init__(self, **options: Any) -> None:
        self._fingerprint = ""
        self._admin_boxes: set[int] = set()
        self._lanes: dict[str, str] = {}
        super().__init__(**options)
        self._turns = defaultdict[Person, asyncio.Lock](asyncio.Lock)
        self._open_events: set[int] = set()

    def seal(self, sources: Iterable[Path], admin_boxes: Iterable[int]) -> None:
        """Call it once the page is mounted. Other users are not even sent the containers in `admin_boxes`."""
        self._fingerprint, self._admin_boxes = fingerprint(self._whole_config, sources), {*admin_boxes}
        groups = {str(number): event.concurrency_id for number, event in self.fns.items()}
        self._lanes = {number: name.removeprefix(_LANE) for number, name in groups.items() if name.startswith(_LANE)}

    @property
    def identity(self) -> str:
        """Of the page that the person who is acting would be sent now."""
        person = acting()
        return hashlib.sha256(ascii((self._fingerprint, person.name, person.is_admin)).encode()).hexdigest()[:32]

    @property
    def config(self) -> Config:
        """Gradio reads it for each page that it sends."""
        person = acting()
        config = self._whole_config if person.is_admin else without_boxes(self._whole_config, self._admin_boxes)
        return config | {"loadstone": {"page": self.identity, "user": person.name, "lanes": self._lanes}}

    @config.setter
    def config(self, config: Config) -> None:
        self._whole_config = config

    @contextmanager
    def open_to_all(self) -> Iterator[None]:
        """For the events that are wired meanwhile."""
        before = {*self.fns}
        yield
        self._open_events |= {*self.fns} - before

    def is_open(self, event: object) -> bool:
        return isinstance(event, int) and event in self._open_events

    async def process_api(self, block_fn: Any, *arguments: Any, **options: Any) -> Any:
        # A queued event runs in the queue's task, not in that of its request.
        with acting_as(person := options["request"].request.scope[SCOPE_KEY]):
            if not self.is_open(block_fn._id):
                require_admin("do that")
            # Also across a person's tabs, and a reload.
            async with self._turns[person] if block_fn.concurrency_id == IN_ORDER["concurrency_id"] else nullcontext():
                return await super().process_api(block_fn, *arguments, **options)


def panel(element_id: str, value: str = "") -> gr.HTML:
    return gr.HTML(value, elem_id=element_id, js_on_load=None, apply_default_css=False)


def signal(name: str) -> gr.HTML:
    """A string that the browser owns. Clicking `data-signal="name" data-value="..."` sets it and fires `select`."""
    script = f"Loadstone._register('{name}', {{props, trigger, watch}})"
    return gr.HTML("", html_template="<span></span>", js_on_load=script, elem_classes="signal")


def on_signal(source: gr.HTML, handler: Callable[..., Any], inputs: Any, outputs: Any, **options: Any) -> Any:
    return source.select(handler, inputs, outputs, trigger_mode="multiple", **(options or IN_ORDER))


def reporting(notice: gr.HTML, handler: Callable[..., Updates | None]) -> Callable[..., Updates]:
    """Shows the handler's error in `notice`, or else empties it."""

    def handle(*values: Any) -> Updates:
        try:
            return {notice: ""} | (handler(*values) or {})
        except LoadstoneError as error:
            return {notice: fragment("common.problem", text=error)}

    return handle


def clear_on_change(notice: gr.HTML, controls: Iterable[Any]) -> None:
    """An error about a form goes when the form is changed. It is done in the page, so it cannot erase a newer one."""
    script = """(html) => (html?.includes('class="problem"') ? "" : {__type__: "update"})"""
    gr.on([control.change for control in controls], None, notice, notice, js=script, **AT_ONCE)
