"""OpenAI's requests, with the fields that vLLM and llama.cpp have added."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, StrictInt

from loadstone.api.bodies import GenerationBody, thinking_fields, toolbox
from loadstone.api.content import Content, ContentReader, carried_on
from loadstone.api.sampling import OpenAISampling
from loadstone.engine.sampling import PARAMETERS
from loadstone.errors import LoadstoneError
from loadstone.generation.infill import Infill
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tools import Function, Toolbox
from loadstone.message import Message, Reasoning, ToolCall

# As llama.cpp, vLLM and Qwen's service name it.
_BUDGET_NAMES = ("thinking_budget_tokens", "reasoning_budget_tokens", "thinking_token_budget", "thinking_budget")
MOST_PROMPTS = 65536  # far past any limit on replies, and still quick to refuse

# llama-server's clients may call it `n_predict`. They and LM Studio's send -1 for no limit.
MaxTokens = Annotated[
    int | None,
    Field(validation_alias=AliasChoices("max_tokens", "n_predict")),
    AfterValidator(lambda most: None if most == -1 else most),
]


class StreamOptions(BaseModel):
    include_progress: bool | None = None
    include_usage: bool | None = None


class NamedSchema(BaseModel):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp has it


class SampledBody(GenerationBody, OpenAISampling):
    WITHOUT_EFFECT: ClassVar = frozenset({
        "user", "metadata", "service_tier", "parallel_tool_calls", "safety_identifier", "prompt_cache_key",
    })  # fmt: skip
    UNSUPPORTED: ClassVar = {
        "functions": ([],), "function_call": ("none", "auto"), "modalities": (["text"],),
        "best_of": (1,),
    }  # fmt: skip

    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None  # GBNF
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    speculation: bool | None = None
    store: bool | None = None
    logit_bias: dict[int, float] | None = None
    ban_eos_token: bool | None = None
    ignore_eos: bool | None = None  # as llama.cpp and vLLM name that

    def sampling(self) -> dict[str, Any]:
        chosen = {name: getattr(self, name) for name in PARAMETERS}
        top_k = 0 if chosen["top_k"] == -1 else chosen["top_k"]  # vLLM's way to switch it off
        chosen["ban_eos_token"] = self.ban_eos_token or self.ignore_eos
        return chosen | {"top_k": top_k, "seed": self.seed, "logit_bias": tuple(dict(self.logit_bias or {}).items())}

    def _request(self, **own: Any) -> GenerationRequest:
        return GenerationRequest(
            soft_prompt=self.mix(),
            sampling=self.sampling(),
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            speculation=self.speculation is not False,
            may_be_stored=self.store is not False,
            schema=self.answer_schema(),
            gbnf=self.grammar or None,
            **own,
        )

    def answer_schema(self) -> dict[str, Any] | None:
        if (wanted := self.response_format) is None or wanted.type == "text":
            return self.json_schema
        if self.json_schema is not None:
            raise LoadstoneError("Give either `json_schema` or `response_format`, not both.")
        if wanted.type == "json_schema" and not (wanted.json_schema or wanted.schema_):
            raise LoadstoneError("`response_format` of the type json_schema needs `json_schema.schema`.")
        return wanted.json_schema.schema_ if wanted.json_schema else wanted.schema_ or {"type": "object"}


class CompletionBody(SampledBody):
    prompt: str | list[StrictInt] | Annotated[list[str] | list[list[StrictInt]], Field(max_length=MOST_PROMPTS)]
    max_tokens: MaxTokens = 16
    suffix: str | None = None
    echo: bool | None = None
    logprobs: int | None = None

    def requests(self) -> list[GenerationRequest]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: list[Any] = list(self.prompt) if several else [self.prompt]
        common = self._request(max_tokens=self.max_tokens, logprobs=self.logprobs, echo=bool(self.echo))
        infill = Infill(self.suffix) if self.suffix else None
        return [replace(common, text=prompt, infill=infill) for prompt in prompts]


class FunctionBody(BaseModel):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_function(self) -> Function:
        parameters = {key: value for key, value in (self.parameters or {}).items() if value is not None}
        return Function(self.name, self.description or "", parameters, bool(self.strict))


class ToolBody(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionBody


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[ToolBody]


class AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Invocation(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class CallBody(BaseModel):
    id: str | None = None
    function: Invocation

    def call(self) -> ToolCall:
        name, arguments = self.function.name, self.function.arguments or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            json.dumps(arguments, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            arguments = ""
        if not isinstance(arguments, dict):
            raise LoadstoneError(f"The arguments of the earlier call of {name} must be a JSON object.")
        return ToolCall(self.id or name, name, arguments)


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    reasoning: Annotated[
        str | None, Field(validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking"))
    ] = None
    tool_calls: list[CallBody] | None = None
    tool_call_id: Annotated[str | None, Field(validation_alias=AliasChoices("tool_call_id", "tool_name", "name"))] = (
        None
    )

    def whole_content(self) -> Content:
        return self.content

    def message(self, reader: ContentReader) -> Message:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise LoadstoneError(f"A {self.role} message needs `content`.")
        content = self.whole_content()
        if self.role == "tool":
            return reader.result(self.tool_call_id or "", content)
        if self.tool_calls and self.role != "assistant":
            raise LoadstoneError(f"A {self.role} message cannot have `tool_calls`.")
        if self.role == "assistant":
            reasoning = [Reasoning(self.reasoning)] if self.reasoning else []
            return reader.message("assistant", content, [*reasoning, *(one.call() for one in self.tool_calls or ())])
        return reader.message("system" if self.role == "developer" else self.role, content)


class ReasoningBody(BaseModel):
    """OpenRouter's."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: int | None = None


class TemplateBody(BaseModel):
    model_config = ConfigDict(extra="allow")
    enable_thinking: Annotated[bool | None, Field(validation_alias=AliasChoices("enable_thinking", "thinking"))] = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None


class ChatBody(SampledBody):
    UNSUPPORTED: ClassVar = SampledBody.UNSUPPORTED | {"suffix": ("",)}

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_tokens: MaxTokens = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[ToolBody] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolBody | AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningBody | None = None
    thinking_budget_tokens: Annotated[int | None, Field(validation_alias=AliasChoices(*_BUDGET_NAMES))] = None
    chat_template_kwargs: TemplateBody | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def thinking(self) -> dict[str, Any]:
        template, routed = self.chat_template_kwargs or TemplateBody(), self.reasoning or ReasoningBody()
        budgets = (self.thinking_budget_tokens, routed.max_tokens, template.thinking_budget)
        return thinking_fields(
            routed.enabled if template.enable_thinking is None else template.enable_thinking,
            self.reasoning_effort or routed.effort or template.reasoning_effort,
            next((budget for budget in budgets if budget is not None), None),
        )

    def unknown_fields(self) -> list[str]:
        others = ((self.chat_template_kwargs and self.chat_template_kwargs.model_extra) or {}).keys() - {"thinking"}
        return [*super().unknown_fields(), *(f"chat_template_kwargs.{name}" for name in sorted(others))]

    def _toolbox(self) -> Toolbox | None:
        choice, functions = self.tool_choice or "auto", [tool.function.as_function() for tool in self.tools or ()]
        parallel = self.parallel_tool_calls is not False
        if isinstance(choice, ToolBody):
            return toolbox(functions, "required", choice.function.name, parallel=parallel)
        if isinstance(choice, AllowedChoice):
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            choice, functions = choice.allowed_tools.mode, [one for one in functions if one.name in allowed]
        return toolbox(functions, choice, parallel=parallel)

    def _conversation(self) -> dict[str, Any]:
        reader, carries_on = ContentReader(), bool(self.continue_final_message)
        if self.add_generation_prompt == carries_on:
            raise LoadstoneError(
                "`add_generation_prompt` must be false with `continue_final_message`, and true without it. "
                "Leave it out."
            )
        messages = [message.message(reader) for message in self.messages]
        if not carries_on:
            return {"messages": messages}
        if "beginning" not in (conversation := carried_on(messages)):
            raise LoadstoneError(
                "`continue_final_message` needs the assistant's message at the end, after others and with no calls."
            )
        return conversation

    def requests(self) -> list[GenerationRequest]:
        if self.top_logprobs and not self.logprobs:
            raise LoadstoneError("`top_logprobs` needs `logprobs` to be true.")
        request = self._request(
            **self._conversation(),
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            tools=self._toolbox(),
            **self.thinking(),
        )
        return [request]
