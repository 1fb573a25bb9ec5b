"""Counts every reply, from the UI and the API alike, for Prometheus."""

from collections.abc import Callable
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from loadstone.engine.events import End, Failure

T = TypeVar("T")

REGISTRY = CollectorRegistry()

_OPEN = Gauge("loadstone_open_replies", "Replies that are running or waiting.", registry=REGISTRY)
_REPLIES = Counter("loadstone_replies", "Replies that have ended.", ["model", "reason"], registry=REGISTRY)
_TOKENS = Counter(
    "loadstone_tokens", "Of prompts, of their cached part, and of replies.", ["model", "kind"], registry=REGISTRY
)
_WRITING = Counter("loadstone_reply_seconds", "From replies' first tokens to their last.", ["model"], registry=REGISTRY)
_WAITS = Histogram(
    "loadstone_first_token_seconds", "From a request to its first token.", ["model"], registry=REGISTRY,
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120),
)  # fmt: skip


def counting(listener: Callable[[T], None], model: str) -> Callable[[T], None]:
    label = model.encode(errors="replace").decode()
    _OPEN.inc()

    def listen(event: T) -> None:
        if isinstance(event, End | Failure):
            _OPEN.dec()
            _REPLIES.labels(label, event.reason if isinstance(event, End) else "failed").inc()
        if isinstance(event, End):
            for kind in ("prompt", "cached", "reply"):
                _TOKENS.labels(label, kind).inc(getattr(event, f"{kind}_tokens"))
            if event.reply_tokens:
                _WRITING.labels(label).inc(event.reply_seconds)
                _WAITS.labels(label).observe(event.first_token_seconds)
        listener(event)

    return listen
