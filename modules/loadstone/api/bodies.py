"""The API's request bodies, and how they are read."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError

from loadstone.chat.templates import Turn
from loadstone.engine.messages import BREAKERS, SAMPLING_RANGES
from loadstone.errors import LoadstoneError
from loadstone.files import decode_text
from loadstone.settings import Limits, limit_hint
from loadstone.softprompts.mixing import Mix, Part

# OpenAI fields that do not bear on the reply.
_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier",
                   "prompt_cache_key"}  # fmt: skip
# Fields whose promise cannot be kept, with the values that promise nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
    "best_of": (1,),
}


def _as_parts(value: object) -> list[object]:
    """A name stands for an object with that name, and either for a list of one."""
    items = value if isinstance(value, list) else [] if value in (None, "") else [value]
    return [{"name": item} if isinstance(item, str) else item for item in items]


class LoadBody(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())
    model_name: str
    args: dict[str, Any] | None = None


class UnloadBody(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())
    model_name: str | None = None
    all: bool = False


class StreamOptions(BaseModel):
    include_progress: bool | None = None
    include_usage: bool | None = None


class SoftPromptPart(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str
    strength: float = 1.0
    blend_with: str | None = None
    blend: float | None = None

    def part(self) -> Part:
        if self.blend is not None and not self.blend_with:
            raise LoadstoneError("`blend` needs `blend_with`: the name of the other soft prompt.")
        return Part(self.name, self.strength, self.blend_with or "", 0.5 if self.blend is None else self.blend)


class GenerationBody(BaseModel):
    model_config = ConfigDict(extra="allow")
    model: str | None = None
    soft_prompt: Annotated[list[SoftPromptPart], BeforeValidator(_as_parts)] = []
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    speculation: bool | None = None
    logit_bias: dict[int, float] | None = None
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_sequence_breakers: str | list[str] | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    mirostat_mode: Annotated[int | None, Field(validation_alias=AliasChoices("mirostat_mode", "mirostat"))] = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None

    def sampling(self) -> dict[str, Any]:
        chosen = {name: getattr(self, name) for name in (*SAMPLING_RANGES, BREAKERS)}
        top_k = 0 if self.top_k == -1 else self.top_k  # vLLM's way to switch it off
        return chosen | {"top_k": top_k, "seed": self.seed, "logit_bias": tuple((self.logit_bias or {}).items())}

    def mix(self) -> Mix:
        return tuple(part.part() for part in self.soft_prompt)

    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def unknown_fields(self) -> list[str]:
        """Clients send other servers' extensions, so these are reported, not refused."""
        extra = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        for name, harmless in _UNSUPPORTED.items():
            if name in extra and extra[name] not in harmless:
                raise LoadstoneError(f"Loadstone does not support `{name}`. Leave it out.")
        return sorted(extra.keys() - _WITHOUT_EFFECT - _UNSUPPORTED.keys())


class CompletionBody(GenerationBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = 16
    echo: bool | None = None
    logprobs: int | None = None

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[Any] | None = None

    def turn(self) -> Turn:
        if self.tool_calls:
            raise LoadstoneError("Loadstone does not support `tool_calls` in messages. Leave them out.")
        if self.content is None and self.role != "assistant":
            raise LoadstoneError(f"A {self.role} message needs `content`.")
        parts = self.content if isinstance(self.content, list) else [{"type": "text", "text": self.content or ""}]
        for part in parts:
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise LoadstoneError(f"Only text can be read, not a content part of type '{part.get('type')}'.")
        return Turn("system" if self.role == "developer" else self.role, "\n".join(part["text"] for part in parts))


class ChatBody(GenerationBody):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None


Body = TypeVar("Body", bound=BaseModel)


def parse_body(kind: type[Body], data: bytes, limits: Limits) -> Body:
    too_deep = LoadstoneError(f"The JSON is nested more than {limits.json_depth} deep. {limit_hint('json_depth')}")
    try:
        value = json.loads(decode_text(data, "The request") or "{}")
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise LoadstoneError(f"The request is not valid JSON: {error}.") from None
    level: list[Any] = [value]
    for _ in range(limits.json_depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        try:
            "".join(item for item in level if isinstance(item, str)).encode()
        except UnicodeEncodeError:
            raise LoadstoneError("The request has half of a surrogate pair in it, which is not text.") from None
        level = [part for item in containers for part in ([*item, *item.values()] if isinstance(item, dict) else item)]
    if containers:
        raise too_deep
    if not isinstance(value, dict):
        raise LoadstoneError("The request must be a JSON object.")
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        # Pydantic adds the names of a union's members to the path.
        path = [str(part) for part in first["loc"] if part != "str" and "[" not in str(part)]
        raise LoadstoneError(f"`{'.'.join(path)}`: {first['msg']}.") from None
