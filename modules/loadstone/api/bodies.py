"""The API's request bodies, and how they are read."""

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import anyio
from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from loadstone.api.validation import explained
from loadstone.errors import LoadstoneError
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tools import Function, Toolbox
from loadstone.models.loaders.options import ALL_OPTIONS
from loadstone.options import described_as
from loadstone.people import acting
from loadstone.settings import Limits, limit_hint
from loadstone.softprompts.mixing import Mix, Part

DESCRIBED: set[type[BaseModel]] = set()

# What any of today's servers takes to bound a reply's form, words or length, each with its values that ask for
# nothing. A client relies on these, so a route that does not have one refuses it. Blank values ask for nothing too.
_CONSTRAINTS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("grammar", "grammar_string", "grammar_lazy", "grammar_triggers", "ebnf", "regex"), ()),
    **dict.fromkeys(("json_schema", "format", "output_format", "output_config", "structured_outputs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"), ()),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "banned_strings", "custom_token_bans", "logit_bias"), ()),
    **dict.fromkeys(("stop", "stop_sequences", "stopping_strings", "stop_token_ids"), ()),
    **dict.fromkeys(("ignore_eos", "ban_eos_token", "min_tokens", "continue_final_message", "tools"), ()),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens"), (-1,)),
    **dict.fromkeys(("n_predict", "num_predict"), (-1,)),
    "add_generation_prompt": (True,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
}
# Front ends for many servers send one value under each server's name for it.
_SYNONYMS = {"stopping_strings": "stop", "grammar_string": "grammar", "typical": "typical_p", "sampler_seed": "seed"}
_SYNONYMS |= {"repeat_penalty": "repetition_penalty", "rep_pen": "repetition_penalty", "mirostat": "mirostat_mode"}
_SYNONYMS |= dict.fromkeys(("max_tokens", "max_new_tokens", "n_predict", "num_predict"), "max_tokens")


def refuse_constraints(extra: Mapping[str, object], prefix: str = "") -> None:
    """`extra` holds the fields that the route does not have."""
    for name, value in extra.items():
        asks = value or (name == "add_generation_prompt" and value is not None)
        if asks and name in _CONSTRAINTS and value not in _CONSTRAINTS[name]:
            raise LoadstoneError(
                f"`{prefix}{name}` would constrain the reply, and this route cannot honour it. Leave it out, or see "
                "/docs for the fields that it takes."
            )


def _as_parts(value: object) -> list[object]:
    """A name stands for an object with that name, and either for a list of one."""
    items = value if isinstance(value, list) else [] if value in (None, "") else [value]
    return [{"name": item} if isinstance(item, str) else item for item in items]


class LoadBody(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())
    model_name: str
    args: Annotated[dict[str, Any], described_as(ALL_OPTIONS)] | None = None


class UnloadBody(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())
    model_name: str | None = None
    all: bool = False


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
    """What every protocol's request for a reply has."""

    model_config = ConfigDict(extra="allow")
    WITHOUT_EFFECT: ClassVar[frozenset[str]] = frozenset()  # fields that do not bear on the reply
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {}  # each with the values that promise nothing

    model: str | None = None
    stream: bool | None = None
    soft_prompt: Annotated[
        list[SoftPromptPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[str | SoftPromptPart] | None)
    ] = []

    @abstractmethod
    def requests(self) -> list[GenerationRequest]:
        """They differ in their prompts alone. Pictures are decoded for this, so it is not for the event loop."""

    def mix(self) -> Mix:
        return tuple(part.part() for part in self.soft_prompt)

    def wanted_context(self) -> int | None:
        return None

    def wanted_stay(self) -> float | None:
        """For how many idle seconds the model should stay loaded."""
        return None

    def unknown_fields(self) -> list[str]:
        """Clients send other servers' extensions, so these are reported, not refused."""
        extra = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        for name in extra.keys() & _SYNONYMS.keys():
            if extra[name] == getattr(self, _SYNONYMS[name], None):
                del extra[name]
        refuse_constraints(extra)
        for name, harmless in self.UNSUPPORTED.items():
            if name in extra and extra[name] not in harmless:
                raise LoadstoneError(f"Loadstone does not support `{name}`. Leave it out.")
        return sorted(extra.keys() - self.WITHOUT_EFFECT - self.UNSUPPORTED.keys())


def thinking_fields(switch: bool | None, effort: str | None, budget: int | None = None) -> dict[str, Any]:
    """For a `GenerationRequest`. An effort of "none" turns thinking off, and a budget of -1 is no limit."""
    return {
        "thinking": False if switch is None and effort == "none" else switch,
        "reasoning_effort": None if effort in ("none", "default", "auto", "") else effort,
        "thinking_budget": None if budget == -1 else budget,
    }


def toolbox(functions: Sequence[Function], mode: str, name: str | None = None, *, parallel: bool) -> Toolbox | None:
    """`mode` is none, auto or required. Any of the functions may then be called, unless one has that `name`."""
    if not functions and mode == "required":
        raise LoadstoneError("`tool_choice` asks for a call, and there are no `tools`. Give some.")
    if not functions or mode == "none":
        return None
    forced = [one.name for one in functions] if name is None else [name]
    return Toolbox(tuple(functions), tuple(forced) if mode == "required" else (), parallel)


def described(kind: type[BaseModel]) -> dict[str, Any]:
    """For the OpenAPI page, which cannot see a body that is read by `read_body`."""
    DESCRIBED.add(kind)
    schema = {"$ref": f"#/components/schemas/{kind.__name__}"}
    return {"openapi_extra": {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}}


Body = TypeVar("Body", bound=BaseModel)


async def read_body(kind: type[Body], request: Request, limits: Limits) -> Body:
    """Whatever type the client says that it has, and within the limits."""
    data = await request.body()
    await pace(request, len(data))
    return await anyio.to_thread.run_sync(_parse, kind, data, limits)


async def pace(request: Request, size: int) -> None:
    """Before that many bytes are read for the acting person."""
    if seconds := request.app.state.body_pacer.delay(acting().name, size):
        await anyio.sleep(seconds)


def _parse(kind: type[Body], data: bytes, limits: Limits) -> Body:
    too_deep = LoadstoneError(f"The JSON is nested more than {limits.json_depth} deep. {limit_hint('json_depth')}")
    try:
        value = json.loads(data or b"{}")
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
        raise LoadstoneError(explained(error.errors(include_url=False), value)) from None
