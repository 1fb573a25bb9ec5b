"""Builds the engine's requests, for the UI and the API alike."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from loadstone.chat.sandbox import TemplateSandbox
from loadstone.chat.templates import Turn, closing_token, plain_stops, render_chat
from loadstone.engine.messages import Request
from loadstone.engine.model import Model, RemoteRecipe
from loadstone.engine.remote.dialects import cannot
from loadstone.engine.runtime import Rows
from loadstone.engine.vocabulary import LITERAL_MARK, VocabularyFacts
from loadstone.settings import Settings
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.mixing import Mix, mixed_rows, names_in

log = logging.getLogger(__name__)

_ENDS_OF_TURN = (
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end_of_turn|>", "<|endoftext|>", "<|end_of_text|>",
)  # fmt: skip
# In a chat, a model that opens the next turn has ended its own.
_STARTS_OF_TURN = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "<|user|>")


class Prompter:
    """`base` holds all of a request but its prompt."""

    def __init__(self, settings: Settings, soft_prompts: SoftPromptLibrary) -> None:
        self.sandbox = TemplateSandbox(settings.limits)
        self._soft_prompts, self._verbose = soft_prompts, settings.verbose
        self._ends: WeakKeyDictionary[Model, frozenset[int]] = WeakKeyDictionary()

    def rows(self, model: Model, mix: Mix) -> Rows | None:
        if mix and isinstance(recipe := model.route.recipe, RemoteRecipe):
            raise cannot(recipe.served, "soft prompts", "Choose none, or use a local model.")
        prompts = {name: self._soft_prompts.get(name) for name in names_in(mix)}
        for prompt in prompts.values():
            prompt.check_fits(model.name, model.runtime.width)
        return mixed_rows(mix, prompts, model.name, model.runtime.context_length)

    def warnings(self, model: Model, mix: Mix) -> list[str]:
        return [warning for name in names_in(mix) if (warning := self._soft_prompts.get(name).warning(model.name))]

    def chat(self, model: Model, turns: Sequence[Turn], base: Request) -> Request:
        if isinstance(model.route.recipe, RemoteRecipe):
            return replace(base, source=tuple((turn.role, turn.content) for turn in turns))
        vocabulary = model.vocabulary
        plain = vocabulary.chat_template is None
        return replace(
            base,
            tokens=self._encode(model, render_chat(self.sandbox, vocabulary, turns)),
            stop=base.stop + (plain_stops(vocabulary) if plain else ()),
            end_tokens=self._end_tokens(model) | _known(vocabulary, _STARTS_OF_TURN),
            starts_text=plain or vocabulary.adds_first_space,
        )

    def completion(self, model: Model, prompt: str | Sequence[int], base: Request) -> Request:
        if isinstance(model.route.recipe, RemoteRecipe):
            return replace(base, source=prompt) if isinstance(prompt, str) else replace(base, tokens=tuple(prompt))
        tokens = self._encode(model, prompt) if isinstance(prompt, str) else tuple(prompt)
        if prompt == "" and not tokens and base.rows is None:  # a document starts after the end of the last one
            named = model.vocabulary.named_tokens
            tokens = model.encode(named.get("bos_token") or named.get("eos_token", ""))
        return replace(base, tokens=tokens, end_tokens=self._end_tokens(model))

    def close(self) -> None:
        self.sandbox.close()

    def _encode(self, model: Model, text: str) -> tuple[int, ...]:
        if self._verbose:
            log.info("Prompt:\n%s", text.replace(LITERAL_MARK, ""))
        return model.encode(text)

    def _end_tokens(self, model: Model) -> frozenset[int]:
        if model not in self._ends:
            self._ends[model] = end_tokens(self.sandbox, model.vocabulary)
        return self._ends[model]


def end_tokens(sandbox: TemplateSandbox, vocabulary: VocabularyFacts) -> frozenset[int]:
    """Those that a model's configs may have forgotten."""
    closing = closing_token(sandbox, vocabulary)
    return _known(vocabulary, _ENDS_OF_TURN) | (set() if closing is None else {closing})


def _known(vocabulary: VocabularyFacts, spellings: Sequence[str]) -> frozenset[int]:
    control = vocabulary.control_tokens
    return frozenset(control[spelling] for spelling in spellings if spelling in control)
