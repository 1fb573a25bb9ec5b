"""llama-server's requests."""

import re
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, StrictInt

from loadstone.api.openai.bodies import MOST_PROMPTS, MaxTokens, SampledBody
from loadstone.errors import LoadstoneError
from loadstone.generation.infill import Infill
from loadstone.generation.request import GenerationRequest
from loadstone.generation.templates import as_text
from loadstone.models.model import Model

_BAN = -100.0
_TOKEN_ID = re.compile(r"[0-9]{1,10}")

Prompt = str | list[int | str]  # a list is one prompt, of token ids and of texts between them


def tokens_of(model: Model, text: str, *, add_special: bool) -> tuple[int, ...]:
    """Without `add_special`, BOS comes only if the text spells it."""
    tokens, bos = model.encode(text), model.tokenizer.automatic_bos
    if add_special or bos is None:
        return tokens
    (spelling,) = model.pieces((bos,))
    return tokens if spelling and text.encode().startswith(spelling) else tokens[1:]


def _as_biases(value: object) -> object:
    """From pairs or from an object, whose keys are ids if they are digits. False bans a token."""
    if isinstance(value, dict):
        value = [[int(key) if _TOKEN_ID.fullmatch(key) else key, bias] for key, bias in value.items()]
    if not (isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value)):
        raise LoadstoneError("`logit_bias` must be a list of pairs, each a token's id or a text, and then its bias.")
    return [[token, _BAN if bias is False else bias] for token, bias in value]


def _as_prompts(value: object) -> list[Prompt]:
    is_several = isinstance(value, list) and value and not any(type(item) is int for item in value)
    return [*map(_as_prompt, value if is_several and isinstance(value, list) else [value])]


def _as_prompt(value: object) -> Prompt:
    if isinstance(value, dict):
        if value.get("multimodal_data"):
            raise LoadstoneError("`multimodal_data` is not taken here. Send pictures to /v1/chat/completions.")
        value = value.get("prompt_string")
    if isinstance(value, str) or (isinstance(value, list) and all(type(item) in (int, str) for item in value)):
        return value
    raise LoadstoneError("`prompt` must be a text, a list of token ids and texts, or a list of such prompts.")


class NativeBody(SampledBody):
    WITHOUT_EFFECT: ClassVar = SampledBody.WITHOUT_EFFECT | {"cache_prompt", "id_slot"}
    UNSUPPORTED: ClassVar = {"post_sampling_probs": (False,), "lora": ([],)}

    max_tokens: MaxTokens = None
    logit_bias: Annotated[list[tuple[StrictInt | str, float]], BeforeValidator(_as_biases)] | None = None  # type: ignore[assignment]
    n: Annotated[int | None, Field(ge=1, le=128, validation_alias=AliasChoices("n_cmpl", "n"))] = None
    n_probs: int | None = None
    return_tokens: bool | None = None
    response_fields: list[str] | None = None

    @property
    def has_texts_to_tokenize(self) -> bool:
        return any(isinstance(token, str) for token, _ in self.logit_bias or ())

    def tokenize(self, model: Model) -> None:
        """Puts token ids in the place of those texts. A text's bias goes to each of its tokens."""
        self.model = model.name
        self.logit_bias = [(one, bias) for token, bias in self.logit_bias or () for one in _ids(model, token)]

    def unknown_fields(self) -> list[str]:
        """SillyTavern also lists the tokens that it bans in text-generation-webui's way."""
        extra = self.model_extra or {}
        banned = {str(token) for token, bias in self.logit_bias or () if bias == _BAN}
        if isinstance(listed := extra.get("custom_token_bans"), str) and {*_TOKEN_ID.findall(listed)} <= banned:
            del extra["custom_token_bans"]
        return super().unknown_fields()

    def _continuing(self, text: Any, infill: Infill | None = None) -> GenerationRequest:
        # A token's id comes with its score.
        scores = self.n_probs or (0 if self.return_tokens else None)
        return self._request(text=text, infill=infill, max_tokens=self.max_tokens, logprobs=scores)


class NativeCompletionBody(NativeBody):
    prompt: Annotated[
        list[Prompt],
        Field(max_length=MOST_PROMPTS),
        BeforeValidator(_as_prompts, json_schema_input_type=Prompt | list[Prompt]),
    ]

    @property
    def has_texts_to_tokenize(self) -> bool:
        parts = (part for prompt in self.prompt if isinstance(prompt, list) for part in prompt)
        return super().has_texts_to_tokenize or any(isinstance(part, str) for part in parts)

    def tokenize(self, model: Model) -> None:
        super().tokenize(model)
        for prompt in self.prompt:
            if isinstance(prompt, list):
                prompt[:] = [one for at, part in enumerate(prompt) for one in _ids(model, part, add_special=at == 0)]

    def requests(self) -> list[GenerationRequest]:
        return [*map(self._continuing, self.prompt)]


class ExtraFile(BaseModel):
    filename: str = ""
    text: str


class InfillBody(NativeBody):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] | None = None
    prompt: str | None = None  # goes after the prefix

    def requests(self) -> list[GenerationRequest]:
        files = tuple((one.filename, one.text) for one in self.input_extra or ())
        return [self._continuing(self.input_prefix + (self.prompt or ""), Infill(self.input_suffix, files))]


class TokenizeBody(BaseModel):
    model: str | None = None
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def tokens(self, model: Model) -> list[Any]:
        text = self.content if self.parse_special else as_text(self.content, model.tokenizer.control_tokens.keys())
        tokens = tokens_of(model, text, add_special=self.add_special)
        if not self.with_pieces:
            return list(tokens)
        return [{"id": one, "piece": _spelt(piece)} for one, piece in zip(tokens, model.pieces(tokens), strict=True)]


class DetokenizeBody(BaseModel):
    model: str | None = None
    tokens: list[StrictInt]


def _ids(model: Model, part: int | str, *, add_special: bool = False) -> tuple[int, ...]:
    return tokens_of(model, part, add_special=add_special) if isinstance(part, str) else (part,)


def _spelt(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
