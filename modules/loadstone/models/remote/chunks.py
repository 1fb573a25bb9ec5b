"""Reads another server's stream as the engine's own events."""

import json
import time
from typing import Any, Literal

from loadstone.engine.events import Delta, End, TokenScore
from loadstone.engine.request import Request
from loadstone.errors import RemoteError
from loadstone.models.catalog.entry import Served
from loadstone.models.catalog.remotes import words_of
from loadstone.models.remote.calls import CallWriter
from loadstone.models.remote.dialects import cannot

_REASONS = ("stop", "length", "tool_calls")


class Chunks:
    def __init__(self, served: Served, request: Request) -> None:
        self._served, self._request = served, request
        self._arrived = self._first = self._last = time.perf_counter()
        self._count = self._offset = self._scored = 0
        self._thinking = False
        self._calls, self._after_calls = CallWriter(), ""
        self._reason: str | None = None
        self._counts = 0, 0, 0

    def read(self, data: str) -> Delta | None:
        """`data` is one event's."""
        try:
            chunk = json.loads(data)
            if chunk.get("error"):
                raise RemoteError(f"The server {self._served.remote.name} failed: {words_of(data.encode())}.")
            if usage := chunk.get("usage"):
                cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                self._counts = int(usage["prompt_tokens"]), int(cached), int(usage["completion_tokens"])
            return self._delta(chunk["choices"][0]) if chunk.get("choices") else None
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
            raise RemoteError(
                f"The server {self._served.remote.name} sent something that is not OpenAI's format: {data[:120]!r}."
            ) from None

    def end(self, *, cancelled: bool = False) -> End:
        if not cancelled and self._reason not in _REASONS:
            why = f"ended the reply for '{self._reason}'" if self._reason else "broke off before the reply's end"
            raise RemoteError(f"The server {self._served.remote.name} {why}. See its log.")
        if not cancelled and self._request.logprobs is not None and self._count and not self._scored:
            raise cannot(self._served, "logprobs")
        reason: Literal["stop", "length", "cancelled"] = "length" if self._reason == "length" else "stop"
        prompt, cached, written = self._counts
        return End(
            "cancelled" if cancelled else reason, prompt, cached, written or self._count, self._first - self._arrived,
            self._last - self._first, self._request.sampling.seed or 0,
        )  # fmt: skip

    def _delta(self, choice: dict[str, Any]) -> Delta | None:
        self._reason = choice.get("finish_reason") or self._reason
        part = choice.get("delta") or {}
        thought = "" + (part.get("reasoning_content") or part.get("reasoning") or "")
        text = self._with_calls("" + (part.get("content") or choice.get("text") or ""), part.get("tool_calls") or [])
        # Reasoning comes apart from the answer. A local model writes it between tags, and so it is shown.
        if thought and not self._thinking:
            thought, self._thinking = f"<think>{thought}", True
        if self._thinking and (text or self._reason == "stop"):
            text, self._thinking = f"</think>{text}", False
        scores = self._scores(choice.get("logprobs") or {}) if self._request.logprobs is not None else ()
        if not (thought or text or scores):
            return None
        self._last, self._count, self._scored = time.perf_counter(), self._count + 1, self._scored + len(scores)
        self._first = self._last if self._count == 1 else self._first
        return Delta((thought + text).encode(errors="replace").decode(), scores)

    def _with_calls(self, text: str, pieces: list[dict[str, Any]]) -> str:
        if self._calls.has_begun:  # it must not land inside a call
            text, self._after_calls = "", self._after_calls + text
        text += self._calls.push(pieces)
        if self._reason and self._calls.has_begun:
            text += self._calls.finish(is_whole=self._reason != "length") + self._after_calls
        return text

    def _scores(self, logprobs: dict[str, Any]) -> tuple[TokenScore, ...]:
        entries = logprobs.get("content") or [
            {
                "token": token,
                "logprob": own,
                "top_logprobs": [{"token": t, "logprob": p} for t, p in (top or {}).items()],
            }
            for token, own, top in zip(
                *(logprobs.get(key) or () for key in ("tokens", "token_logprobs", "top_logprobs")), strict=True
            )
        ]
        scores = []
        for entry in entries:
            others = tuple(map(_scored, (entry.get("top_logprobs") or [])[: self._request.logprobs]))
            scores.append(TokenScore(*_scored(entry), others, self._offset))
            self._offset += len(scores[-1].piece.decode(errors="ignore"))
        return tuple(scores)


def _scored(entry: dict[str, Any]) -> tuple[bytes, float]:
    piece = bytes(list(entry["bytes"])) if entry.get("bytes") else entry["token"].encode(errors="replace")
    return piece, max(-9999.0, float(entry["logprob"]))
