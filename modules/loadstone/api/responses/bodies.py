"""A request of the Responses protocol."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from loadstone.api.bodies import thinking_fields, toolbox
from loadstone.api.openai.bodies import ResponseFormat, SampledBody
from loadstone.api.responses.items import Item, messages_of
from loadstone.api.responses.store import Block, ResponseStore, items_in
from loadstone.api.responses.tools import Offered, ResponsesTool, flat_name, offered
from loadstone.errors import LoadstoneError
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tools import Toolbox


class TextFormat(ResponseFormat):
    model_config = ConfigDict(extra="allow")  # its name and the like, which the response repeats


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None
    summary: str | None = None


class ResponsesChoice(ResponsesTool):
    mode: Literal["auto", "required"] = "auto"  # among `allowed_tools`


class ResponsesBody(SampledBody):
    WITHOUT_EFFECT: ClassVar = SampledBody.WITHOUT_EFFECT | {
        "client_metadata", "max_tool_calls", "prompt_cache_options", "prompt_cache_retention",
    }  # fmt: skip
    UNSUPPORTED: ClassVar = {"background": (False,), "conversation": (), "prompt": (), "messages": ()}

    input: str | list[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    metadata: dict[str, Any] | None = None
    include: list[str] | None = None
    max_output_tokens: int | None = None
    truncation: Literal["auto", "disabled"] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    n: Literal[1] | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ResponsesChoice | None = None
    parallel_tool_calls: bool | None = None

    _items: list[Item] = PrivateAttr([])

    def recall(self, store: ResponseStore) -> tuple[Block, ...]:
        """Puts the conversation together, before anything else is asked of this. Returns what is to be kept of it."""
        earlier = store.get(self.previous_response_id).blocks if self.previous_response_id else ()
        given = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input or []
        new = store.resolved(given)
        self._items = [*items_in(earlier), *new]
        if self.store is False:
            return ()
        store.check_room(blocks := (*earlier, Block.of(new)))
        return blocks

    @cached_property
    def functions(self) -> dict[str, Offered]:
        """By the names that the model knows."""
        return {one.function.name: one for one in offered(self._tools())}

    def includes(self, what: str) -> bool:
        return what in (self.include or ())

    def unknown_fields(self) -> list[str]:
        """Codex offers a web search with every request, so a hosted tool is no reason to refuse."""
        hosted = sorted({f"tools.{tool.type}" for tool in self._tools() if tool.is_hosted})
        verbosity = ["text.verbosity"] if self.text and self.text.verbosity not in (None, "medium") else []
        return [*super().unknown_fields(), *hosted, *verbosity]

    def answer_schema(self) -> dict[str, Any] | None:
        if not (wanted := self.text and self.text.format) or wanted.type == "text":
            return super().answer_schema()
        if wanted.type == "json_schema" and wanted.schema_ is None:
            raise LoadstoneError("`text.format` of the type json_schema needs its `schema`.")
        return {"type": "object"} if wanted.schema_ is None else wanted.schema_

    def requests(self) -> list[GenerationRequest]:
        if not (messages := messages_of(self.instructions, self._items)):
            raise LoadstoneError("`input` is missing. Give a text, or a list of messages.")
        has_scores = self.top_logprobs or self.includes("message.output_text.logprobs")
        request = self._request(
            messages=messages,
            max_tokens=self.max_output_tokens,
            logprobs=(self.top_logprobs or 0) if has_scores else None,
            tools=self._toolbox(),
            fit=self.truncation == "auto",
            **thinking_fields(None, self.reasoning.effort if self.reasoning else None),
        )
        return [request]

    def _tools(self) -> Sequence[ResponsesTool]:
        added = (tool for item in self._items if item.kind == "additional_tools" for tool in item.tools or ())
        return [*(self.tools or ()), *added]

    def _toolbox(self) -> Toolbox | None:
        functions, choice = [one.function for one in offered(self._tools())], self.tool_choice or "auto"
        parallel = self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return toolbox(functions, choice, parallel=parallel)
        if choice.type == "allowed_tools":
            allowed = {flat_name(tool.namespace, tool.name or "") for tool in choice.tools or ()}
            return toolbox([one for one in functions if one.name in allowed], choice.mode, parallel=parallel)
        if choice.is_hosted or not choice.name:
            raise LoadstoneError(
                f"`tool_choice` asks for {choice.type[:64]}. Give the `name` of a function or a custom tool: "
                "Loadstone has no tools of other types."
            )
        return toolbox(functions, "required", flat_name(choice.namespace, choice.name), parallel=parallel)
