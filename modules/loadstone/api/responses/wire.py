"""A response and its events. A whole response is put together by the same steps as a streamed one."""

import json
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from loadstone.api.errors import openai_error
from loadstone.api.openai.wire import logprob_entries
from loadstone.api.responses.bodies import ResponsesBody
from loadstone.api.responses.items import new_id, sealed
from loadstone.api.wire import Json, Wire
from loadstone.engine.events import End, TokenScore, Waiting
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import CallPiece, ParsedDelta
from loadstone.message import ToolCall

_QUIET_SECONDS = 10  # Codex gives up on a stream that has no events, and comments are none
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


@dataclass(frozen=True)
class _Form:
    """The names of a text that is streamed as the one part of an item."""

    item: str
    key: str  # of the item's list of parts
    part: str
    part_event: str
    text_event: str


_ANSWER = _Form("message", "content", "output_text", "content_part", "output_text")
_REASONING = _Form("reasoning", "content", "reasoning_text", "content_part", "reasoning_text")
_SUMMARY = _Form("reasoning", "summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")


@dataclass
class _Writing:
    form: _Form
    id: str
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        more = {"annotations": [], "logprobs": [*self.logprobs]} if self.form is _ANSWER else {}
        return {"type": self.form.part, "text": "".join(self.texts), **more}

    def item(self, status: str, parts: list[Json]) -> Json:
        own: Json = {"role": "assistant"} if self.form is _ANSWER else {"summary": []}
        return {"id": self.id, "type": self.form.item, "status": status, **own, self.form.key: parts}


class ResponsesWire(Wire):
    """A call is sent once it is whole: clients run every call that they are sent, even one that was never finished."""

    def __init__(self, body: ResponsesBody, keep: Callable[[Json], None]) -> None:
        self._body, self._keep = body, keep
        self._id, self._created = f"resp_{uuid.uuid4().hex}", int(time.time())
        # A client that asks for a summary shows only that, so the reasoning goes there.
        self._thought = _SUMMARY if body.reasoning and body.reasoning.summary not in (None, "none") else _REASONING
        self._output: list[Json] = []
        self._writing: _Writing | None = None
        self._scores: list[TokenScore] = []  # of tokens whose text has not come yet
        self._events: list[Json] = []
        self._sent, self._last_sent = 0, time.monotonic()

    def whole(self) -> Json:
        self._add(self.choices[0].found, self.choices[0].scores)
        return self._finish()

    def opening(self) -> list[str]:
        for kind in ("created", "in_progress"):
            self._emit(kind, response=self._response("in_progress"))
        return self._lines()

    def waiting(self, event: Waiting) -> list[str]:
        return self._lines()

    def part(self, index: int, found: ParsedDelta) -> list[str]:
        self._add(found, found.scores)
        return self._lines()

    def end(self, index: int) -> list[str]:
        response = self._finish()
        self._emit(response["status"], response=response)
        return self._lines()

    def failure(self, error: LoadstoneError) -> list[str]:
        self._close("incomplete")
        fault = {"code": _ERROR_CODES.get(error.status, "server_error")}
        fault["message"] = openai_error(error)["error"]["message"]
        self._emit("failed", response=self._response("failed") | {"error": fault})
        return self._lines()

    def _add(self, found: ParsedDelta, scores: Sequence[TokenScore]) -> None:
        self._scores += scores
        if found.reasoning:
            self._write(self._thought, found.reasoning)
        if found.answer:
            self._write(_ANSWER, found.answer)
        for call in found.calls:
            self._call(call)

    def _write(self, form: _Form, text: str) -> None:
        if (writing := self._writing) is None or writing.form is not form:
            self._close()
            self._writing = writing = _Writing(form, new_id(form.item))
            self._emit("output_item.added", output_index=len(self._output), item=writing.item("in_progress", []))
            self._emit(f"{form.part_event}.added", **self._place(writing), part=writing.part())
        scored = {}
        if form is _ANSWER:
            scored["logprobs"], self._scores = logprob_entries(self._scores), []
            writing.logprobs += scored["logprobs"]
        writing.texts.append(text)
        self._emit(f"{form.text_event}.delta", **self._place(writing), delta=text, **scored)

    def _close(self, status: str = "completed") -> None:
        if (writing := self._writing) is None:
            return
        form, part, self._writing = writing.form, writing.part(), None
        scored = {"logprobs": writing.logprobs} if form is _ANSWER else {}
        self._emit(f"{form.text_event}.done", **self._place(writing), text=part["text"], **scored)
        self._emit(f"{form.part_event}.done", **self._place(writing), part=part)
        item = writing.item(status, [part])
        if form is not _ANSWER and self._body.includes("reasoning.encrypted_content"):
            item["encrypted_content"] = sealed(part["text"])
        self._done(item)

    def _call(self, call: ToolCall) -> None:
        self._close()
        offered = self._body.functions[call.name]
        kind, key, event = "function_call", "arguments", "function_call_arguments"
        text = CallPiece.whole(call).arguments
        if offered.tool.type == "custom":
            kind, key, event = "custom_tool_call", "input", "custom_tool_call_input"
            texts = [value for value in call.arguments.values() if isinstance(value, str)]
            text = texts[0] if len(call.arguments) == len(texts) == 1 else text  # whatever the model has called it
        item = {"id": new_id(kind), "type": kind, "call_id": call.id, "name": offered.tool.name}
        item |= {"namespace": offered.namespace} if offered.namespace else {}
        place = {"item_id": item["id"], "output_index": len(self._output)}
        self._emit("output_item.added", output_index=len(self._output), item=item | {"status": "in_progress", key: ""})
        self._emit(f"{event}.delta", **place, delta=text)
        self._emit(f"{event}.done", **place, name=offered.tool.name, **{key: text})
        self._done(item | {"status": "completed", key: text})

    def _done(self, item: Json) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _finish(self) -> Json:
        """It is kept before the client hears of its end, and so before the client can ask for it."""
        end = self.choices[0].ended
        status = "incomplete" if end.reason == "length" else "completed"
        if not (self._output or self._writing):
            self._write(_ANSWER, "")
        self._close(status)
        response = self._response(status) | {"usage": _usage(end)}
        if status == "completed":
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._keep(response)
        return response

    def _response(self, status: str) -> Json:
        body, sampling = self._body, self.choices[0].generation.prompt.request.sampling
        repeated = body.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude_unset=True, include={*_DEFAULTS}
        )
        return {
            "id": self._id, "object": "response", "created_at": self._created, "model": self.model, "status": status,
            "output": [*self._output], "usage": None, "error": None, "incomplete_details": None, "completed_at": None,
            "temperature": sampling.temperature, "top_p": sampling.top_p, "background": False, **_DEFAULTS, **repeated,
        }  # fmt: skip

    def _place(self, writing: _Writing) -> Json:
        return {"item_id": writing.id, "output_index": len(self._output), f"{writing.form.key}_index": 0}

    def _emit(self, kind: str, **data: object) -> None:
        self._events.append({"type": f"response.{kind}", "sequence_number": self._sent, **data})
        self._sent += 1

    def _lines(self) -> list[str]:
        if not self._events and time.monotonic() - self._last_sent > _QUIET_SECONDS:
            self._emit("in_progress", response=self._response("in_progress"))
        events, self._events = self._events, []
        self._last_sent = time.monotonic() if events else self._last_sent
        return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]


# The fields of the request that the response repeats.
_DEFAULTS: Json = {
    "instructions": None, "previous_response_id": None, "store": True, "metadata": {}, "max_output_tokens": None,
    "truncation": "disabled", "top_logprobs": 0, "text": {"format": {"type": "text"}}, "reasoning": None, "tools": [],
    "tool_choice": "auto", "parallel_tool_calls": True,
}  # fmt: skip


def _usage(end: End) -> Json:
    return {
        "input_tokens": end.prompt_tokens,
        "input_tokens_details": {"cached_tokens": end.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": end.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
        "total_tokens": end.prompt_tokens + end.reply_tokens,
    }
