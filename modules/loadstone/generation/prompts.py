"""From a generation request to the engine's: the template, the tools' format, the tokens and the soft prompt."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from loadstone.engine.request import Request, Segment
from loadstone.engine.soft_input import SoftInput
from loadstone.engine.tokenizers.base import LITERAL_MARK, REASONING_TAGS, TokenizerInfo
from loadstone.errors import LoadstoneError
from loadstone.generation.beginnings import Beginning, begun, with_reasoning_apart
from loadstone.generation.boundaries import with_boundaries
from loadstone.generation.dialects.dialect import HERMES, Dialect
from loadstone.generation.fitting import fit_chat, fit_text, prompt_budget
from loadstone.generation.forwarding import forwarded_chat, forwarded_text, readable
from loadstone.generation.infill import infill_prompt
from loadstone.generation.learning.chat_format import ChatFormat, learn
from loadstone.generation.picture_prompts import check_all_shown, pictures_in, segments_of, with_labels
from loadstone.generation.request import GenerationRequest
from loadstone.generation.sandbox import TemplateError, TemplateRefusalError, TemplateSandbox
from loadstone.generation.steering import grammar_for, thinking_for
from loadstone.generation.templates import Template, as_text, as_text_throughout, plain_stops, without_marks
from loadstone.generation.tools import spelt_out, stop_strings
from loadstone.message import Image, Message
from loadstone.models.model import Model
from loadstone.settings import Settings
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.mixing import Mix, names_in, soft_input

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
    beginning: Beginning = field(default_factory=Beginning)
    dialect: Dialect = field(default_factory=Dialect)  # in which the reply is expected
    controls: tuple[str, ...] = ()  # the tokens among its marks that are no text
    thinking: Mapping[str, object] = field(default_factory=dict)  # those of its settings that bear on this model
    dropped: int = 0  # the oldest messages, or a text's first tokens, that did not fit


class Prompter:
    def __init__(self, settings: Settings, soft_prompts: SoftPromptLibrary) -> None:
        self.sandbox = TemplateSandbox(settings.limits)
        self._soft_prompts, self._verbose = soft_prompts, settings.verbose
        self._formats = WeakKeyDictionary[Model, dict[str | None, ChatFormat]]()  # by the template
        self._ends = WeakKeyDictionary[Model, frozenset[int]]()  # of free text

    def chat_format(self, model: Model, *, with_tools: bool = False) -> ChatFormat:
        """It takes up to some thirty renderings to learn, the first time."""
        tokenizer, known = model.tokenizer, self._formats.setdefault(model, {})
        source = (tokenizer.tool_template if with_tools else None) or tokenizer.chat_template
        if source not in known:
            known[source] = learn(Template(self.sandbox, replace(tokenizer, chat_template=source)))
        return known[source]

    def prompt(self, model: Model, request: GenerationRequest) -> Prompt:
        request, embeds = _with_model_defaults(model, request), request.soft_prompt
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
            cache_folder=request.cache_folder,
        )
        if request.messages is None:
            return self._text_prompt(model, request, base)
        if any(message.images for message in request.messages):
            model.check_sees()
        chat = self.chat_format(model, with_tools=_has_tools(request, request.messages))
        build = partial(self._chat_prompt, model, chat, request, base)
        if request.fit:
            budget = prompt_budget(model.runtime.context_length, request.max_tokens)
            prompt, dropped = fit_chat(request.messages, build, budget, request.dropped_before)
        else:
            prompt, dropped = build(request.messages), 0
        pictures, mark = pictures_in(request.messages), chat.template.conventions.picture_mark
        bounded = with_boundaries(
            model, prompt.request, prompt.text, [*map(with_labels, request.messages)], dropped,
            lambda text: sum(map(len, segments_of(model, text, pictures, mark))),
        )  # fmt: skip
        return _steered(model, chat, request, replace(prompt, request=bounded, dropped=dropped))

    def prompt_embeds(self, model: Model, mix: Mix) -> SoftInput | None:
        if mix and not model.capabilities.soft_prompts:
            raise model.cannot("soft prompts", "Choose none, or use a local model.")
        prompts = {name: self._soft_prompts.get(name) for name in names_in(mix)}
        return soft_input(mix, prompts, model.name, model.runtime)

    def warnings(self, model: Model, mix: Mix) -> list[str]:
        return [warning for name in names_in(mix) if (warning := self._soft_prompts.get(name).warning(model.name))]

    def reworded(self, model: Model, prompt: Prompt, text: str, messages: Sequence[Message]) -> Prompt:
        """With another text, in which the marks that `messages` spell are still read as plain text."""
        chat, pictures, messages = self.chat_format(model), pictures_in(messages), [*map(with_labels, messages)]
        marked, marks = text, chat.marks | {*prompt.controls}
        for message, plain in zip(messages, without_marks(messages, marks), strict=True):
            marked = marked.replace(message.content.strip(), plain.content.strip())
        segments = self._segments(model, chat, marked, pictures)
        return replace(prompt, request=prompt.request.with_tokens(*segments), text=text)

    def close(self) -> None:
        self.sandbox.close()

    def _text_prompt(self, model: Model, request: GenerationRequest, base: Request) -> Prompt:
        text, dropped = request.text, 0
        base = replace(base, grammar=grammar_for(request, Dialect(), {}, "answer"))
        tokens: tuple[int, ...]
        if not isinstance(text, str):
            tokens, text = tuple(text), ""
        elif not model.capabilities.tokenizer:
            return Prompt(replace(base, source=forwarded_text(request, text), grammar=None), text)
        elif request.infill:
            base = replace(base, end_tokens=self._end_tokens(model))
            return Prompt(infill_prompt(model, text, request.infill, base), text)
        elif request.fit:
            budget = prompt_budget(model.runtime.context_length, request.max_tokens) - base.length
            tokens, dropped = fit_text(model, text, budget)
        else:
            tokens = self._encode(model, text)
        has_embeds = any(isinstance(one, np.ndarray) for one in base.prompt)  # a deep prefix gives no logits
        if request.text == "" and not (tokens or has_embeds):  # a document starts after the end of the last one
            named = model.tokenizer.named_tokens
            tokens = model.encode(named.get("bos_token") or named.get("eos_token", ""))
        return Prompt(replace(base.with_tokens(tokens), end_tokens=self._end_tokens(model)), text, dropped=dropped)

    def _chat_prompt(
        self, model: Model, chat: ChatFormat, request: GenerationRequest, base: Request, messages: Sequence[Message]
    ) -> Prompt:
        """Tools are in the template's own format, if it has one that takes these messages, or else in Hermes's."""
        messages = model.load_plan.modelfile.around(messages)
        if _has_tools(request, messages) and chat.dialect.calls is not HERMES:
            with suppress(TemplateRefusalError):
                return self._rendered(model, chat, request, base, messages)
            chat = self.chat_format(model)  # a template that is only for tools cannot do without them
            chat = replace(chat, dialect=replace(chat.dialect, calls=HERMES))
        return self._rendered(model, chat, request, base, messages)

    def _rendered(
        self, model: Model, chat: ChatFormat, request: GenerationRequest, base: Request, messages: Sequence[Message]
    ) -> Prompt:
        tokenizer, dialect = chat.template.tokenizer, chat.dialect
        tools = [function.described for function in request.tools.functions] if request.tools else []
        if not model.capabilities.tokenizer:
            if request.beginning:
                raise model.cannot("the beginning of a reply to carry on from")
            source = forwarded_chat(request, messages)
            return Prompt(replace(base, source=source), readable(source))
        if tokens := _far_too_long(model, messages):  # it cannot run, so the template is spared it
            return Prompt(base.with_tokens(tokens), "")
        tools, pictures = as_text_throughout(tools, chat.marks), pictures_in(messages)
        messages = without_marks([with_reasoning_apart(with_labels(message)) for message in messages], chat.marks)
        variables = dict(chat.switches.variables(request.thinking, request.reasoning_effort, request.thinking_budget))
        if tools and dialect.calls.is_listed:
            variables["tools"] = [{"type": "function", "function": tool} for tool in tools]
        text = chat.template.prompt(spelt_out(messages, tools, dialect.calls), variables)
        check_all_shown(model, text, pictures)
        is_plain = tokenizer.chat_template is None
        has_space = is_plain or tokenizer.adds_first_space or chat.template.conventions.space_before_reply
        # Whoever begins a reply may begin a call. An earlier reply may have quoted anything.
        marks = chat.marks if request.continues else tokenizer.control_tokens.keys()
        plain = partial(as_text, marks=marks - REASONING_TAGS)
        text, beginning = begun(text, request.beginning, dialect, plain, has_space=has_space)
        rendered = replace(
            base.with_tokens(*self._segments(model, chat, text, pictures)),
            stop=base.stop + (plain_stops(tokenizer) if is_plain else ()),
            starts_text=has_space and not request.beginning,
        )
        return Prompt(rendered, text.replace(LITERAL_MARK, ""), beginning, dialect)

    def _segments(
        self, model: Model, chat: ChatFormat, text: str, pictures: Mapping[str, Image]
    ) -> tuple[Segment, ...]:
        self._log(text)
        return segments_of(model, text, pictures, chat.template.conventions.picture_mark)

    def _encode(self, model: Model, text: str) -> tuple[int, ...]:
        self._log(text)
        return model.encode(text, model.most_counted)

    def _log(self, text: str) -> None:
        if self._verbose:
            log.info("Prompt:\n%s", text.replace(LITERAL_MARK, ""))

    def _end_tokens(self, model: Model) -> frozenset[int]:
        if model not in self._ends:
            self._ends[model] = end_tokens(self.sandbox, model.tokenizer)
        return self._ends[model]


def _with_model_defaults(model: Model, request: GenerationRequest) -> GenerationRequest:
    own, seed = model.load_plan.modelfile, request.sampling.get("seed")
    return replace(
        request,
        sampling={**request.sampling, "seed": own.seed if seed is None else seed},
        max_tokens=own.max_tokens if request.max_tokens is None else request.max_tokens,
        stop=request.stop or own.stop,
    )


def _has_tools(request: GenerationRequest, messages: Sequence[Message]) -> bool:
    return bool(request.tools) or any(message.is_tool_turn for message in messages)


def _steered(model: Model, chat: ChatFormat, request: GenerationRequest, prompt: Prompt) -> Prompt:
    """With what ends the reply, keeps it to its schema and its budget, and lets its marks be read."""
    if prompt.request.source:  # that is the other server's work
        return prompt
    tokenizer, tools, dialect, place = model.tokenizer, request.tools, prompt.dialect, prompt.beginning.place
    chat, asked = replace(chat, dialect=dialect), request
    if request.thinking is False and not chat.switches.off and dialect.reasoning_opening:
        request = replace(request, thinking_budget=0)  # the template has no switch, so the engine is it
    controls = chat.controls(with_calls=bool(tools))
    shown = {
        text: tokenizer.control_tokens[text] for text in tokenizer.control_tokens.keys() & {*controls, *REASONING_TAGS}
    }
    grammar = grammar_for(request, dialect, shown, place)
    own_stops = [text for text in model.load_plan.modelfile.stop if text not in shown]  # control tokens are no text
    is_free = grammar is None or bool(grammar.triggers or grammar.first_triggers)
    steered = replace(
        prompt.request,
        grammar=grammar,
        thinking=thinking_for(request, dialect, place, prompt.beginning.mark),
        shown_tokens=frozenset(shown.values()),
        end_tokens=_ends(chat, with_calls=bool(tools)) | _known(tokenizer, (*_STARTS_OF_TURN, *own_stops)),
        stop=prompt.request.stop + (stop_strings(dialect, tools) if tools and is_free else ()),
    )
    thinking = {
        "thinking": asked.thinking if chat.thinks else None,
        "reasoning_effort": request.reasoning_effort if chat.switches.efforts else None,
        "thinking_budget": asked.thinking_budget,
    }
    thinking = {name: value for name, value in thinking.items() if value is not None}
    return replace(prompt, request=steered, controls=controls, thinking=thinking)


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
    """Those that a model's configs may have forgotten. Free text needs no template that works."""
    with suppress(TemplateError):
        return _ends(learn(Template(sandbox, tokenizer)))
    return _known(tokenizer, _ENDS_OF_TURN)


def _ends(chat: ChatFormat, *, with_calls: bool = False) -> frozenset[int]:
    return _known(chat.template.tokenizer, [*_ENDS_OF_TURN, *chat.ends(with_calls=with_calls)])


def _known(tokenizer: TokenizerInfo, spellings: Sequence[str]) -> frozenset[int]:
    control = tokenizer.control_tokens
    return frozenset(control[spelling] for spelling in spellings if spelling in control)
