"""Anthropic's `/v1/messages`."""

import json
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from pydantic import BaseModel, Field
from starlette.responses import Response

from loadstone.api.bodies import GenerationBody, described, read_body, thinking_fields, toolbox
from loadstone.api.content import Content, ContentReader, carried_on
from loadstone.api.errors import anthropic_error
from loadstone.api.replies import Replies
from loadstone.api.wire import Json, Wire, joined_pieces
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import CallPiece, ParsedDelta
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tools import Function, Toolbox
from loadstone.message import Message, Reasoning, ToolCall
from loadstone.settings import Limits

# Claude Code opens its system prompt with this, for Anthropic's servers. Its values change with each request, so
# nothing after it would ever come from the prefix cache.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;)*\s*")


class AnthropicBlock(BaseModel):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    source: dict[str, Any] | str | None = None
    content: Content = None
    is_error: bool | None = None


class AnthropicMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[AnthropicBlock]

    def messages(self, reader: ContentReader) -> Iterator[Message]:
        blocks = [AnthropicBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        own = "tool_use" if self.role == "assistant" else "tool_result"
        parts = [vars(block) for block in blocks if block.type not in (own, "thinking", "redacted_thinking")]
        tool_blocks = [block for block in blocks if block.type == own]
        if self.role == "assistant":
            reasoning = [Reasoning(block.thinking) for block in blocks if block.thinking]
            calls = (ToolCall(block.id, block.name, block.input) for block in tool_blocks)
            yield reader.message("assistant", parts, [*reasoning, *calls])
            return
        for one in tool_blocks:
            yield reader.result(one.tool_use_id, one.content, "Error: " if one.is_error else "")
        if parts or not tool_blocks:
            yield reader.message(self.role, parts)


class AnthropicTool(BaseModel):
    type: Literal["custom"] | None = None  # the others run on Anthropic's own servers
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class AnthropicToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class AnthropicThinking(BaseModel):
    type: str
    budget_tokens: int | None = None


class AnthropicFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class AnthropicOutput(BaseModel):
    format: AnthropicFormat | None = None
    effort: str | None = None


class MessagesBody(GenerationBody):
    WITHOUT_EFFECT: ClassVar = frozenset({"metadata", "service_tier", "cache_control"})

    messages: Annotated[list[AnthropicMessage], Field(min_length=1)]
    system: Content = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: AnthropicThinking | None = None
    output_config: AnthropicOutput | None = None

    def requests(self) -> list[GenerationRequest]:
        reader = ContentReader()
        system = reader.message("system", self.system).content
        if header := _BILLING_HEADER.match(system):
            system = system[header.end() :]
        messages = [Message("system", system)] if system else []
        messages += [one for message in self.messages for one in message.messages(reader)]
        wanted = self.output_config and self.output_config.format
        request = GenerationRequest(
            **carried_on(messages),
            soft_prompt=self.mix(),
            sampling={"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k},
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences or ()),
            tools=self._toolbox(),
            schema=wanted.schema_ if wanted else None,
            **thinking_fields(
                self.thinking.type != "disabled" if self.thinking else None,
                self.output_config.effort if self.output_config else None,
                self.thinking.budget_tokens if self.thinking else None,
            ),
        )
        return [request]

    def _toolbox(self) -> Toolbox | None:
        choice = self.tool_choice or AnthropicToolChoice()
        functions = tuple(
            Function(t.name, t.description or "", t.input_schema or {}, bool(t.strict)) for t in self.tools or ()
        )
        mode = "required" if choice.type in ("any", "tool") else choice.type
        name = choice.name if choice.type == "tool" else None
        return toolbox(functions, mode, name, parallel=not choice.disable_parallel_tool_use)


class _MessagesWire(Wire):
    def __init__(self, stop_sequences: Sequence[str]) -> None:
        self._stop_sequences, self._id = stop_sequences, f"msg_{uuid.uuid4().hex}"
        self._index, self._open = -1, ""  # of the block that is being streamed: its type, or a call's id

    def whole(self) -> Json:
        return self._message([*_blocks(self.choices[0].found)], self._usage()) | self._stop()

    def opening(self) -> list[str]:
        usage = {"input_tokens": self.choices[0].generation.prompt.request.length, "output_tokens": 0}
        return [_event("message_start", message=self._message([], usage))]

    def part(self, index: int, found: ParsedDelta) -> list[str]:
        lines, pieces = [], joined_pieces(found.pieces)
        # The rest of a call comes before any text that follows it.
        going_on = [pieces.pop(0)] if pieces and pieces[0].id == self._open else []
        parts: list[Json | CallPiece] = [*going_on, *_blocks(replace(found, calls=[])), *pieces]
        for one in parts:
            if isinstance(one, CallPiece):
                key, delta = one.id, {"type": "input_json_delta", "partial_json": one.arguments}
                empty: Json = {"type": "tool_use", "id": one.id, "name": one.name, "input": {}}
            else:
                key = one["type"]
                delta, empty = {"type": f"{key}_delta", key: one[key]}, {**one, key: ""}
            if key != self._open:
                lines += self._close_block()
                self._index, self._open = self._index + 1, key
                lines.append(_event("content_block_start", index=self._index, content_block=empty))
            lines.append(_event("content_block_delta", index=self._index, delta=delta))
        return lines

    def end(self, index: int) -> list[str]:
        return [
            *self._close_block(),
            _event("message_delta", delta=self._stop(), usage=self._usage()),
            _event("message_stop"),
        ]

    def failure(self, error: LoadstoneError) -> list[str]:
        return [_event("error", error=anthropic_error(error)["error"])]

    def _close_block(self) -> list[str]:
        """Some clients send back only the reasoning that came with a signature, though an empty one will do."""
        signature = _event("content_block_delta", index=self._index, delta={"type": "signature_delta", "signature": ""})
        signed = [signature] if self._open == "thinking" else []
        return [*signed, _event("content_block_stop", index=self._index)] if self._open else []

    def _message(self, content: list[Json], usage: Json) -> Json:
        message = {"id": self._id, "type": "message", "role": "assistant", "model": self.model, "content": content}
        return message | {"stop_reason": None, "stop_sequence": None, "usage": usage}

    def _stop(self) -> Json:
        end = self.choices[0].ended
        if end.stop_string in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
        reason = "tool_use" if self.choices[0].ends_in_calls else "max_tokens" if end.reason == "length" else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        end = self.choices[0].ended
        inputs = {"input_tokens": end.prompt_tokens - end.cached_tokens, "cache_read_input_tokens": end.cached_tokens}
        return inputs | {"cache_creation_input_tokens": 0, "output_tokens": end.reply_tokens}


def anthropic_routes(replies: Replies, limits: Limits) -> APIRouter:
    router = APIRouter(tags=["Anthropic"])

    @router.post("/v1/messages", **described(MessagesBody))
    async def messages(http: HttpRequest) -> Response:
        """A reply to a conversation. If the last message is the assistant's, it is carried on."""
        body = await read_body(MessagesBody, http, limits)
        return await replies.respond(body, _MessagesWire(body.stop_sequences or ()))

    @router.post("/v1/messages/count_tokens", **described(MessagesBody))
    async def count_tokens(http: HttpRequest) -> dict[str, int]:
        """The length of the prompt that these messages and tools make."""
        body = await read_body(MessagesBody, http, limits)
        return {"input_tokens": await replies.count_tokens(body)}

    return router


def _blocks(found: ParsedDelta) -> Iterator[Json]:
    if found.reasoning:
        yield {"type": "thinking", "thinking": found.reasoning, "signature": ""}
    if found.answer:
        yield {"type": "text", "text": found.answer}
    for call in found.calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _event(kind: str, **data: object) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n"
