"""Ollama's requests for a reply."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict

from loadstone.api.bodies import GenerationBody, refuse_constraints, thinking_fields
from loadstone.api.content import Content, ContentReader, carried_on
from loadstone.api.ollama.keep_alive import KeepAlive
from loadstone.api.openai.bodies import ChatMessage, ToolBody
from loadstone.api.sampling import OllamaSampling
from loadstone.errors import LoadstoneError
from loadstone.generation.infill import Infill
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tools import Toolbox
from loadstone.message import Message
from loadstone.people import acting


class OllamaOptions(OllamaSampling):
    model_config = ConfigDict(extra="allow")
    num_ctx: int | None = None
    num_predict: int | None = None
    stop: list[str] | None = None
    seed: int | None = None


class OllamaBody(GenerationBody):
    UNSUPPORTED: ClassVar = {
        "images": ([],), "suffix": ("",), "template": ("",), "context": ([],), "logprobs": (False,),
    }  # fmt: skip

    stream: bool | None = True
    options: OllamaOptions | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None
    keep_alive: KeepAlive = None

    def wanted_context(self) -> int | None:
        return self.options.num_ctx if self.options else None

    def wanted_stay(self) -> float | None:
        return self.keep_alive

    def unknown_fields(self) -> list[str]:
        extra = (self.options.model_extra if self.options else None) or {}
        refuse_constraints(extra, "options.")
        others = [f"options.{name}" for name, value in extra.items() if value is not None]
        is_denied = self.keep_alive is not None and not acting().is_admin
        return [*super().unknown_fields(), *others, *(["keep_alive"] if is_denied else [])]

    def _request(self, **own: Any) -> GenerationRequest:
        options = self.options or OllamaOptions()
        sampling = {name: getattr(options, name) for name in OllamaOptions.model_fields if name != "num_ctx"}
        most, stop = sampling.pop("num_predict"), tuple(sampling.pop("stop") or ())
        schema = {"type": "object"} if self.format == "json" else self.format if isinstance(self.format, dict) else None
        return GenerationRequest(
            soft_prompt=self.mix(),
            sampling=sampling,
            max_tokens=most if most and most > 0 else None,
            stop=stop,
            schema=schema,
            **(thinking_fields(None, self.think) if isinstance(self.think, str) else thinking_fields(self.think, None)),
            **own,
        )


class OllamaMessage(ChatMessage):
    content: str | None = ""
    images: list[str] | None = None

    def whole_content(self) -> Content:
        return _with_pictures(self.content, self.images or ())


class OllamaChatBody(OllamaBody):
    messages: list[OllamaMessage] | None = None
    tools: list[ToolBody] | None = None

    def requests(self) -> list[GenerationRequest]:
        reader = ContentReader()
        messages = [message.message(reader) for message in self.messages or ()]
        tools = Toolbox(tuple(tool.function.as_function() for tool in self.tools)) if self.tools else None
        return [self._request(**carried_on(messages), tools=tools)]


class OllamaGenerateBody(OllamaBody):
    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    suffix: str | None = None
    raw: bool | None = None

    def requests(self) -> list[GenerationRequest]:
        if self.raw or self.suffix:
            if self.system or self.images:
                raise LoadstoneError("A prompt that is `raw`, or has a `suffix`, takes no `system` and no `images`.")
            return [self._request(text=self.prompt or "", infill=Infill(self.suffix) if self.suffix else None)]
        turn = ContentReader().message("user", _with_pictures(self.prompt, self.images or ()))
        return [self._request(messages=[Message("system", self.system), turn] if self.system else [turn])]


def _with_pictures(text: str | None, images: Sequence[str]) -> Content:
    """Ollama puts them before the text."""
    pictures = [{"type": "image_url", "image_url": data} for data in images]
    return [*pictures, {"type": "text", "text": text or ""}] if pictures else text
