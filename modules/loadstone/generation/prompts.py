"""Builds the engine's requests, for the UI and the API alike."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from loadstone.engine.request import Request
from loadstone.engine.runtime import FloatArray
from loadstone.engine.tokenizers.base import LITERAL_MARK, TokenizerInfo
from loadstone.errors import LoadstoneError
from loadstone.generation.reasoning import opened_by
from loadstone.generation.sandbox import TemplateSandbox
from loadstone.generation.templates import Turn, as_plain_text, closing_token, plain_stops, render_chat
from loadstone.models.model import Model
from loadstone.models.plan import RemoteConfig
from loadstone.models.remote.dialects import cannot
from loadstone.settings import Settings
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.mixing import Mix, mixed_embeds, names_in

log = logging.getLogger(__name__)

_ENDS_OF_TURN = (
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end_of_turn|>", "<|endoftext|>", "<|end_of_text|>",
)  # fmt: skip
# In a chat, a model that opens the next turn has ended its own.
_STARTS_OF_TURN = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "<|user|>")


@dataclass(frozen=True)
class Prompt:
    request: Request
    text: str  # as the model reads it; for a remote server, the messages that it is sent
    opening: str = ""  # the tag with which the template has opened the reply's reasoning


class Prompter:
    """`base` holds all of a request but its prompt."""

    def __init__(self, settings: Settings, soft_prompts: SoftPromptLibrary) -> None:
        self.sandbox = TemplateSandbox(settings.limits)
        self._soft_prompts, self._verbose = soft_prompts, settings.verbose
        self._ends: WeakKeyDictionary[Model, frozenset[int]] = WeakKeyDictionary()

    def prompt_embeds(self, model: Model, mix: Mix) -> FloatArray | None:
        if mix and isinstance(runtime_config := model.load_plan.runtime_config, RemoteConfig):
            raise cannot(runtime_config.served, "soft prompts", "Choose none, or use a local model.")
        prompts = {name: self._soft_prompts.get(name) for name in names_in(mix)}
        for prompt in prompts.values():
            prompt.check_fits(model.name, model.runtime.hidden_size)
        return mixed_embeds(mix, prompts, model.name, model.runtime.context_length)

    def warnings(self, model: Model, mix: Mix) -> list[str]:
        return [warning for name in names_in(mix) if (warning := self._soft_prompts.get(name).warning(model.name))]

    def chat(self, model: Model, turns: Sequence[Turn], base: Request) -> Request:
        return self.chat_prompt(model, turns, base).request

    def chat_prompt(
        self, model: Model, turns: Sequence[Turn], base: Request, beginning: str = "", thinking: bool | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> Prompt:  # fmt: skip
        """The model carries on from `beginning`, as if it had written that."""
        if isinstance(runtime_config := model.load_plan.runtime_config, RemoteConfig):
            if beginning:
                raise cannot(runtime_config.served, "the beginning of a reply to carry on from")
            text = json.dumps([vars(turn) for turn in turns], indent=2, ensure_ascii=False)
            return Prompt(replace(base, source=tuple((turn.role, turn.content) for turn in turns)), text)
        if tokens := _far_too_long(model, turns):  # it cannot run, so the template is spared it
            return Prompt(replace(base, tokens=tokens), "")
        tokenizer = model.tokenizer
        plain = tokenizer.chat_template is None
        text = render_chat(self.sandbox, tokenizer, turns, thinking, tools)
        has_space = plain or tokenizer.adds_first_space
        opening = opened_by(text)
        if opening and beginning.lstrip().startswith(opening.strip()):
            text, opening = text.removesuffix(opening), ""
        if beginning:
            text += " " * (has_space and not (text[-1:].isspace() or beginning[0].isspace()))
            text += as_plain_text(tokenizer, beginning)
        request = replace(
            base,
            tokens=self._encode(model, text),
            stop=base.stop + (plain_stops(tokenizer) if plain else ()),
            end_tokens=self._end_tokens(model) | _known(tokenizer, _STARTS_OF_TURN),
            starts_text=has_space and not beginning,
        )
        return Prompt(request, text.replace(LITERAL_MARK, ""), opening)

    def extended(self, model: Model, prompt: Prompt, text: str) -> Prompt:
        """With the first words of the reply, which may spell control tokens."""
        anchor = model.encode("\n")  # or they would be read as the start of a text
        tokens = prompt.request.tokens + model.encode(f"\n{text}")[len(anchor) :]
        return Prompt(replace(prompt.request, tokens=tokens), prompt.text + text, prompt.opening)

    def reworded(self, model: Model, prompt: Prompt, text: str, turns: Sequence[Turn]) -> Prompt:
        """With another text, in which the control tokens that `turns` spell are still read as plain text."""
        marked = text
        for turn in turns:
            marked = marked.replace(turn.content.strip(), as_plain_text(model.tokenizer, turn.content.strip()))
        return Prompt(replace(prompt.request, tokens=self._encode(model, marked)), text, prompt.opening)

    def completion(self, model: Model, prompt: str | Sequence[int], base: Request) -> Request:
        if isinstance(model.load_plan.runtime_config, RemoteConfig):
            return replace(base, source=prompt) if isinstance(prompt, str) else replace(base, tokens=tuple(prompt))
        tokens = self._encode(model, prompt) if isinstance(prompt, str) else tuple(prompt)
        if (
            prompt == "" and not tokens and base.prompt_embeds is None
        ):  # a document starts after the end of the last one
            named = model.tokenizer.named_tokens
            tokens = model.encode(named.get("bos_token") or named.get("eos_token", ""))
        return replace(base, tokens=tokens, end_tokens=self._end_tokens(model))

    def close(self) -> None:
        self.sandbox.close()

    def _encode(self, model: Model, text: str) -> tuple[int, ...]:
        if self._verbose:
            log.info("Prompt:\n%s", text.replace(LITERAL_MARK, ""))
        return model.encode(text, model.most_counted)

    def _end_tokens(self, model: Model) -> frozenset[int]:
        if model not in self._ends:
            self._ends[model] = end_tokens(self.sandbox, model.tokenizer)
        return self._ends[model]


def _far_too_long(model: Model, turns: Sequence[Turn]) -> tuple[int, ...]:
    """The first tokens of a message that has more than `most_counted`. Of a reply, a template may drop the most."""
    most = model.most_counted
    long = (turn.content for turn in turns if turn.role != "assistant" and len(turn.content) > 4 * most)
    return next((tokens for text in long if len(tokens := model.encode(text, most)) > most), ())


def can_count(model: Model | None) -> bool:
    return bool(model and not model.failure and model.load_plan.runtime != "remote")


def count_tokens(model: Model | None, text: str) -> int:
    """An estimate, unless `can_count`. A text that is far past the context is judged by its start."""
    if model and can_count(model):
        with suppress(LoadstoneError):  # it has just been unloaded
            tokens = model.encode(start := text[: 8 * model.most_counted])
            count = len(tokens) - (tokens[:1] == (model.tokenizer.automatic_bos,))
            return count * len(text) // len(start) if start else 0
    return -(-len(text.encode(errors="replace")) // 4)


def end_tokens(sandbox: TemplateSandbox, tokenizer: TokenizerInfo) -> frozenset[int]:
    """Those that a model's configs may have forgotten."""
    closing = closing_token(sandbox, tokenizer)
    return _known(tokenizer, _ENDS_OF_TURN) | (set() if closing is None else {closing})


def _known(tokenizer: TokenizerInfo, spellings: Sequence[str]) -> frozenset[int]:
    control = tokenizer.control_tokens
    return frozenset(control[spelling] for spelling in spellings if spelling in control)
