"""From a generation request to the engine's: the template, the tools' format, the tokens and the soft prompt."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from loadstone.engine.request import Grammar, Request
from loadstone.engine.runtime import FloatArray
from loadstone.engine.tokenizers.base import LITERAL_MARK, REASONING_BLOCKS, TokenizerInfo
from loadstone.errors import LoadstoneError
from loadstone.generation.boundaries import with_boundaries
from loadstone.generation.fitting import fit_chat, fit_text, prompt_budget
from loadstone.generation.parser import opened_by
from loadstone.generation.request import GenerationRequest
from loadstone.generation.sandbox import TemplateRefusalError, TemplateSandbox
from loadstone.generation.templates import as_plain_text, closing_token, plain_stops, render_chat
from loadstone.generation.tools import GENERIC, CallFormat, in_generic_format, own_format
from loadstone.message import Image, Message
from loadstone.models.model import Model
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
    form: CallFormat | None = None  # in which it has been told to call tools
    dropped: int = 0  # the oldest messages, or a text's first tokens, that did not fit


class Prompter:
    def __init__(self, settings: Settings, soft_prompts: SoftPromptLibrary) -> None:
        self.sandbox = TemplateSandbox(settings.limits)
        self._soft_prompts, self._verbose = soft_prompts, settings.verbose
        # Each takes a rendering or two of the model's template to find.
        self._ends = WeakKeyDictionary[Model, frozenset[int]]()
        self._forms = WeakKeyDictionary[Model, CallFormat]()

    def prompt(self, model: Model, request: GenerationRequest) -> Prompt:
        embeds = request.soft_prompt
        embeds = self.prompt_embeds(model, embeds) if isinstance(embeds, tuple) else embeds
        base = Request(
            prompt=() if embeds is None else (embeds,),
            sampling=model.sampling(**request.sampling),
            max_tokens=request.max_tokens,
            stop=request.stop,
            logprobs=request.logprobs,
            echo=request.echo,
            speculation=request.speculation,
            group=request.group,
        )
        if request.messages is None:
            return self._text_prompt(model, request, base)
        if any(isinstance(part, Image) for message in request.messages for part in message.parts):
            raise LoadstoneError(f"{model.name} is run for text alone. Leave the picture out.")
        build = partial(self._chat_prompt, model, request, base)
        if request.fit:
            budget = prompt_budget(model.runtime.context_length, request.max_tokens)
            prompt, dropped = fit_chat(request.messages, build, budget, request.dropped_before)
        else:
            prompt, dropped = build(request.messages), 0
        bounded = with_boundaries(model, prompt.request, prompt.text, request.messages, dropped)
        return self._constrained(model, request, replace(prompt, request=bounded, dropped=dropped))

    def prompt_embeds(self, model: Model, mix: Mix) -> FloatArray | None:
        if mix and not model.capabilities.soft_prompts:
            raise model.cannot("soft prompts", "Choose none, or use a local model.")
        prompts = {name: self._soft_prompts.get(name) for name in names_in(mix)}
        for prompt in prompts.values():
            prompt.check_fits(model.name, model.runtime.hidden_size)
        return mixed_embeds(mix, prompts, model.name, model.runtime.context_length)

    def warnings(self, model: Model, mix: Mix) -> list[str]:
        return [warning for name in names_in(mix) if (warning := self._soft_prompts.get(name).warning(model.name))]

    def reworded(self, model: Model, prompt: Prompt, text: str, messages: Sequence[Message]) -> Prompt:
        """With another text, in which the control tokens that `messages` spell are still read as plain text."""
        marked = text
        for content in (message.content.strip() for message in messages):
            marked = marked.replace(content, as_plain_text(model.tokenizer, content))
        return replace(prompt, request=prompt.request.with_tokens(self._encode(model, marked)), text=text)

    def close(self) -> None:
        self.sandbox.close()

    def _text_prompt(self, model: Model, request: GenerationRequest, base: Request) -> Prompt:
        text, dropped = request.text, 0
        base = replace(base, grammar=Grammar(source) if (source := request.grammar(GENERIC)) else None)
        tokens: tuple[int, ...]
        if not isinstance(text, str):
            tokens, text = tuple(text), ""
        elif not model.capabilities.tokenizer:
            return Prompt(replace(base, source=text), text)
        elif request.fit:
            budget = prompt_budget(model.runtime.context_length, request.max_tokens) - base.length
            tokens, dropped = fit_text(model, text, budget)
        else:
            tokens = self._encode(model, text)
        if request.text == "" and not tokens and not base.length:  # a document starts after the end of the last one
            named = model.tokenizer.named_tokens
            tokens = model.encode(named.get("bos_token") or named.get("eos_token", ""))
        return Prompt(replace(base.with_tokens(tokens), end_tokens=self._end_tokens(model)), text, dropped=dropped)

    def _chat_prompt(
        self, model: Model, request: GenerationRequest, base: Request, messages: Sequence[Message]
    ) -> Prompt:
        """Tools are in the template's own format, if it has one that takes these messages, or else the generic one."""
        functions = request.tools.functions if request.tools else ()
        if not (functions or any(message.is_tool_turn for message in messages)):
            return self._rendered(model, request, base, messages)
        if model not in self._forms:
            self._forms[model] = own_format(self.sandbox, model.tokenizer)
        if (form := self._forms[model]).is_native:
            with suppress(TemplateRefusalError):
                described = [function.described for function in functions]
                return replace(self._rendered(model, request, base, messages, described), form=form)
        return replace(self._rendered(model, request, base, in_generic_format(messages, functions)), form=GENERIC)

    def _rendered(
        self,
        model: Model,
        request: GenerationRequest,
        base: Request,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> Prompt:
        tokenizer, beginning = model.tokenizer, request.beginning
        if not model.capabilities.tokenizer:
            if beginning:
                raise model.cannot("the beginning of a reply to carry on from")
            source = tuple((message.role, message.content) for message in messages)
            sent = [{"role": role, "content": content} for role, content in source]
            return Prompt(replace(base, source=source), json.dumps(sent, indent=2, ensure_ascii=False))
        if tokens := _far_too_long(model, messages):  # it cannot run, so the template is spared it
            return Prompt(base.with_tokens(tokens), "")
        text = render_chat(self.sandbox, tokenizer, messages, request.thinking, tools)
        is_plain = tokenizer.chat_template is None
        has_space, opening = is_plain or tokenizer.adds_first_space, opened_by(text)
        if opening and beginning.lstrip().startswith(opening.strip()):
            text, opening = text.removesuffix(opening), ""
        if beginning and has_space and not (text[-1:].isspace() or beginning[0].isspace()):
            text += " "
        text += as_plain_text(tokenizer, beginning)
        rendered = replace(
            base.with_tokens(self._encode(model, text)),
            stop=base.stop + (plain_stops(tokenizer) if is_plain else ()),
            end_tokens=self._end_tokens(model) | _known(tokenizer, _STARTS_OF_TURN),
            starts_text=has_space and not beginning,
        )
        return Prompt(rendered, text.replace(LITERAL_MARK, ""), opening)

    def _constrained(self, model: Model, request: GenerationRequest, prompt: Prompt) -> Prompt:
        """With what keeps the reply to its schema, and lets its calls be read."""
        tools, form, is_local = request.tools, prompt.form or GENERIC, model.capabilities.logits
        source, end_of_reasoning = request.grammar(form), REASONING_BLOCKS.get(prompt.opening.strip(), "")
        grammar = Grammar(source, end_of_reasoning) if source else None
        if tools is None:
            return replace(prompt, request=replace(prompt.request, grammar=grammar), form=None)
        if tools.forced:
            prompt = _begun(model, prompt, form.opening) if is_local and not end_of_reasoning else prompt
        elif request.schema is not None:  # the reply is the answer, or else a call with nothing around it
            form = replace(form, opening="", closing="")
        elif source:  # strict tools, which the model may or may not call
            grammar = Grammar(source, form.marker, is_optional=True) if form.marker and is_local else None
        controls = model.tokenizer.control_tokens
        shown = frozenset(token for text, token in controls.items() if text and text in form.opening + form.closing)
        stop = prompt.request.stop + form.stops(tools.parallel)
        return replace(
            prompt, request=replace(prompt.request, grammar=grammar, shown_tokens=shown, stop=stop), form=form
        )

    def _encode(self, model: Model, text: str) -> tuple[int, ...]:
        if self._verbose:
            log.info("Prompt:\n%s", text.replace(LITERAL_MARK, ""))
        return model.encode(text, model.most_counted)

    def _end_tokens(self, model: Model) -> frozenset[int]:
        if model not in self._ends:
            self._ends[model] = end_tokens(self.sandbox, model.tokenizer)
        return self._ends[model]


def _begun(model: Model, prompt: Prompt, text: str) -> Prompt:
    """With the first words of the reply, which may spell control tokens."""
    anchor = model.encode("\n")  # or they would be read as the start of a text
    tokens = prompt.request.tokens + model.encode(f"\n{text}")[len(anchor) :]
    return replace(prompt, request=prompt.request.with_tokens(tokens), text=prompt.text + text)


def _far_too_long(model: Model, messages: Sequence[Message]) -> tuple[int, ...]:
    """The first tokens of a message that has more than `most_counted`. Of a reply, a template may drop the most."""
    most = model.most_counted
    long = (message.content for message in messages if message.role != "assistant" and len(message.content) > 4 * most)
    return next((tokens for text in long if len(tokens := model.encode(text, most)) > most), ())


def can_count(model: Model | None) -> bool:
    return bool(model and not model.failure and model.capabilities.tokenizer)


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
