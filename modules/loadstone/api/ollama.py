"""Ollama's routes for replies, and for the list of models."""

import hashlib
import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

import anyio
from fastapi import APIRouter
from fastapi import Request as HttpRequest
from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from starlette.responses import JSONResponse, Response

from loadstone.api.bodies import GenerationBody, described, read_body, refuse_constraints, thinking_fields
from loadstone.api.errors import ollama_error
from loadstone.api.models import modified
from loadstone.api.openai.bodies import ChatMessage, ToolBody
from loadstone.api.replies import Replies
from loadstone.api.sampling import OllamaSampling
from loadstone.api.wire import Json, Wire
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import ParsedDelta
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tools import Toolbox
from loadstone.message import Message
from loadstone.models.catalog.entry import ModelEntry
from loadstone.shared import SharedState
from loadstone.units import format_count

_VERSION = "0.9.0"  # of Ollama's API. Clients look at it before they use tools or thinking


class OllamaOptions(OllamaSampling):
    model_config = ConfigDict(extra="allow")
    num_ctx: int | None = None
    num_predict: int | None = None
    stop: list[str] | None = None
    seed: int | None = None


class OllamaBody(GenerationBody):
    UNSUPPORTED: ClassVar = {
        "images": ([],),
        "suffix": ("",),
        "template": ("",),
        "context": ([],),
        "logprobs": (False,),
    }

    stream: bool | None = True
    options: OllamaOptions | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None
    keep_alive: float | str | None = None

    def wanted_context(self) -> int | None:
        return self.options.num_ctx if self.options else None

    def unknown_fields(self) -> list[str]:
        extra = (self.options.model_extra if self.options else None) or {}
        refuse_constraints(extra, "options.")
        others = [f"options.{name}" for name, value in extra.items() if value is not None]
        return [*super().unknown_fields(), *others, *["keep_alive"] * (self.keep_alive is not None)]

    def request(self, prompt: list[Message] | str, tools: Sequence[ToolBody]) -> GenerationRequest:
        options = self.options or OllamaOptions()
        sampling = {name: getattr(options, name) for name in OllamaOptions.model_fields if name != "num_ctx"}
        most, stop = sampling.pop("num_predict"), tuple(sampling.pop("stop") or ())
        schema = {"type": "object"} if self.format == "json" else self.format if isinstance(self.format, dict) else None
        return GenerationRequest(
            messages=None if isinstance(prompt, str) else prompt,
            text=prompt if isinstance(prompt, str) else "",
            soft_prompt=self.mix(),
            sampling=sampling,
            max_tokens=most if most and most > 0 else None,
            stop=stop,
            tools=Toolbox(tuple(tool.as_function() for tool in tools)) if tools else None,
            schema=schema,
            **(thinking_fields(None, self.think) if isinstance(self.think, str) else thinking_fields(self.think, None)),
        )


class OllamaMessage(ChatMessage):
    content: str | None = ""
    images: Annotated[list[Any], Field(max_length=0)] | None = None


class OllamaChatBody(OllamaBody):
    messages: list[OllamaMessage] | None = None
    tools: list[ToolBody] | None = None


class OllamaGenerateBody(OllamaBody):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None


class OllamaShowBody(BaseModel):
    model: Annotated[str, Field(validation_alias=AliasChoices("model", "name"))]


class _OllamaWire(Wire):
    media_type = "application/x-ndjson"

    def __init__(self, *, is_chat: bool) -> None:
        self._is_chat, self._started = is_chat, time.perf_counter()

    def whole(self) -> Json:
        return self.shaped(self.choices[0].found) | self._figures()

    def part(self, index: int, found: ParsedDelta) -> list[str]:
        """A call comes whole, as its arguments are an object here."""
        is_empty = not (found.reasoning or found.answer or found.calls)
        return [] if is_empty else [json.dumps(self.shaped(found) | {"done": False}) + "\n"]

    def end(self, index: int) -> list[str]:
        return [json.dumps(self.shaped(ParsedDelta()) | self._figures()) + "\n"]

    def failure(self, error: LoadstoneError) -> list[str]:
        return [json.dumps(ollama_error(error)) + "\n"]

    def shaped(self, found: ParsedDelta) -> Json:
        common = {"model": self.model, "created_at": _stamp(time.time())}
        thinking = {"thinking": found.reasoning} if found.reasoning else {}
        if not self._is_chat:
            return common | {"response": found.answer} | thinking
        calls = [{"id": one.id, "function": {"name": one.name, "arguments": one.arguments}} for one in found.calls]
        message = {"role": "assistant", "content": found.answer, **thinking, **({"tool_calls": calls} if calls else {})}
        return {**common, "message": message}

    def _figures(self) -> Json:
        end, total = self.choices[0].ended, time.perf_counter() - self._started
        seconds = {"total": total, "prompt_eval": end.first_token_seconds, "eval": end.reply_seconds}
        seconds["load"] = max(0, total - end.first_token_seconds - end.reply_seconds)
        counts = {"prompt_eval_count": end.prompt_tokens, "eval_count": end.reply_tokens}
        durations = {f"{name}_duration": round(value * 1e9) for name, value in seconds.items()}
        return {"done": True, "done_reason": end.reason, **counts, **durations}


def ollama_routes(shared: SharedState, replies: Replies) -> APIRouter:
    router, limits, models = APIRouter(prefix="/api", tags=["Ollama"]), shared.settings.limits, shared.models

    async def respond(
        body: OllamaBody, prompt: list[Message] | str, tools: Sequence[ToolBody], is_chat: bool
    ) -> Response:
        body.model = await anyio.to_thread.run_sync(shared.selection.resolve, body.model)
        wire = _OllamaWire(is_chat=is_chat)
        if prompt:
            return await replies.respond(body, [body.request(prompt, tools)], wire)
        # A request with nothing to answer is how Ollama's clients load and unload.
        if unloads := body.keep_alive in (0, "0", "0s", "0m"):
            wire.model = body.model or ""
            if not body.model or any(model.name == body.model for model in models.residents):
                await anyio.to_thread.run_sync(shared.selection.unload, body.model)
        else:
            wire.model = await replies.with_model(body.model, lambda model: model.name, body.wanted_context())
        return JSONResponse(wire.shaped(ParsedDelta()) | {"done": True, "done_reason": "unload" if unloads else "load"})

    @router.post("/chat", **described(OllamaChatBody))
    async def chat(http: HttpRequest) -> Response:
        """A reply to a conversation."""
        body = await read_body(OllamaChatBody, http, limits)
        return await respond(body, [message.message() for message in body.messages or ()], body.tools or (), True)

    @router.post("/generate", **described(OllamaGenerateBody))
    async def generate(http: HttpRequest) -> Response:
        """A reply to one message or, with `raw`, a text carried on."""
        body = await read_body(OllamaGenerateBody, http, limits)
        if body.raw and body.system:
            raise LoadstoneError("A `raw` prompt takes no `system`. Put that in the prompt.")
        turns = [*([Message("system", body.system)] if body.system else []), Message("user", body.prompt or "")]
        return await respond(body, turns if body.prompt and not body.raw else body.prompt or "", (), False)

    @router.get("/tags")
    def tags() -> Json:
        """The models that can be loaded."""
        return {"models": [_listed(entry) for entry in shared.catalog.scan() if not entry.problem]}

    @router.get("/ps")
    def running() -> Json:
        """The models that are loaded."""
        found = [(shared.catalog.find(model.name), model.runtime.context_length) for model in models.residents]
        loaded = [(entry, length) for entry, length in found if entry and models.is_loaded(entry)]
        return {"models": [_listed(entry) | {"context_length": length} for entry, length in loaded]}

    @router.post("/show", **described(OllamaShowBody))
    async def show(http: HttpRequest) -> Json:
        """One model's details. It is not loaded for this."""
        entry = await anyio.to_thread.run_sync(
            shared.selection.entry_of, (await read_body(OllamaShowBody, http, limits)).model
        )
        (length,) = await anyio.to_thread.run_sync(shared.selection.context_lengths.of, [entry])
        parameters = {**entry.sampling_defaults, **({"num_ctx": length} if length else {})}
        listed, family = _listed(entry), entry.architecture or "unknown"
        facts = {"general.architecture": family, "general.parameter_count": entry.parameters}
        facts |= {f"{family}.context_length": length, f"{family}.block_count": entry.layers}
        facts |= {f"{family}.embedding_length": entry.shape.hidden_size}
        return {
            "modified_at": listed["modified_at"], "details": listed["details"], "template": "", "modelfile": "",
            "parameters": "\n".join(f"{name} {value}" for name, value in parameters.items()),
            "model_info": facts, "capabilities": ["completion", "tools"],
        }  # fmt: skip

    @router.get("/version")
    def version() -> dict[str, str]:
        """The version of Ollama whose API this follows."""
        return {"version": _VERSION}

    return router


def _listed(entry: ModelEntry) -> Json:
    family, changed = entry.architecture or "", modified(entry)
    details = {"format": entry.format, "family": family, "families": [family], "parent_model": ""}
    details |= {"parameter_size": format_count(entry.parameters or 0), "quantization_level": entry.precision or ""}
    digest = hashlib.sha256(ascii((entry.name, entry.size, changed)).encode()).hexdigest()
    names = {"name": entry.name, "model": entry.name}
    return {**names, "modified_at": _stamp(changed), "size": entry.size, "digest": digest, "details": details}


def _stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
