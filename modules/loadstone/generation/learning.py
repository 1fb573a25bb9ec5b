"""Learns a model's dialect by having its template write some replies, and seeing what comes between their parts."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from loadstone.engine.tokenizers.base import REASONING_TAGS
from loadstone.generation.dialects.dialect import (
    HERMES,
    ID,
    KEY,
    NAME,
    NUMBER,
    TAG,
    CallFormat,
    Dialect,
    Literals,
    Tags,
)
from loadstone.generation.dialects.known import UNWRITTEN_BLOCKS, completed, unwritten_format
from loadstone.generation.dialects.switches import Switches, Variables, learn_switches
from loadstone.generation.parser import ReplyParser
from loadstone.generation.sandbox import TemplateRefusalError
from loadstone.generation.templates import Template, short_id, spelt_in
from loadstone.generation.tools import RESPONSE_TAGS, Function, Toolbox
from loadstone.message import Message, Part, Reasoning, Text, ToolCall, ToolResult

# The parts of the replies. No template has these words in it.
_QUESTION, _THOUGHT, _ANSWER, _RESULT = "ProbeQuestion", "ProbeThought", "ProbeAnswer", "ProbeResult"
_KEYS, _VALUES = ("probe_key_a", "probe_key_b"), ("ProbeValueA", "ProbeValueB")
_FIRST = ToolCall("first", "probe_function_one", dict(zip(_KEYS, _VALUES, strict=True)))
_SECOND = replace(_FIRST, id="second", name="probe_function_two")
_PARAMETERS = {"properties": {key: {"type": "string", "description": ""} for key in _KEYS}, "required": []}
_FUNCTIONS = tuple(Function(call.name, "A probe.", _PARAMETERS) for call in (_FIRST, _SECOND))
_TOOLS = {"tools": [{"type": "function", "function": function.described} for function in _FUNCTIONS]}
_SAMPLES: dict[str, object] = {"integer": 7, "number": 7.5, "boolean": True, "null": None, "array": [], "object": {}}
_LITERAL = re.compile(
    rf'(?s)(?P<head>.*)(?P<bracket>[{{(])\s*(?P<key_quote>"?){_KEYS[0]}(?P=key_quote)(?P<assign>\s*[:=]\s*)'
    rf"(?P<quote>\S+?){_VALUES[0]}(?P=quote)(?P<comma>, ?).*?{_VALUES[1]}(?P=quote)\s*[}})]"
)


@dataclass(frozen=True)
class ChatFormat:
    """All that is learnt from one template."""

    template: Template
    dialect: Dialect
    switches: Switches
    marks: frozenset[str]  # what a message's text must not turn into
    turn_ends: frozenset[str]  # the control tokens that follow a reply, unless they are among its marks

    @property
    def thinks(self) -> bool:
        return bool(self.switches.off or self.dialect.reasoning_opening)

    def controls(self, *, with_calls: bool) -> tuple[str, ...]:
        """The tokens in its marks that are no text. The parser is shown them, and the user is not."""
        tokenizer = self.template.tokenizer
        # llama.cpp makes ordinary added tokens of some, such as Harmony's.
        tokens = [*tokenizer.control_tokens, *(one for one in tokenizer.added_tokens if "<|" in one or "|>" in one)]
        found = spelt_in("\0".join(self.dialect.marks(with_calls=with_calls)), tokens) - REASONING_TAGS
        return tuple(sorted(found))

    def ends(self, *, with_calls: bool) -> frozenset[str]:
        """The control tokens at which a reply is over."""
        inside = replace(self.dialect, answer_closings=()).marks(with_calls=with_calls)
        return self.turn_ends - spelt_in("\0".join(inside), self.turn_ends)


def learn(template: Template) -> ChatFormat:
    """Raises if the template cannot be run at all. What it refuses to write is taken to be unknown to its model."""
    return _Learner(template).chat_format()


class _Learner:
    def __init__(self, template: Template) -> None:
        self._template, tokenizer = template, template.tokenizer
        self._source = tokenizer.chat_template or ""
        self._tokens = {
            *tokenizer.control_tokens,
            *(one for one in tokenizer.added_tokens if re.search(r"[^\w\s]", one)),
        }
        self._seen: set[str] = spelt_in(self._source, self._tokens)  # the tokens that the template has, or has written
        self._rendered: dict[str, str] = {}
        self._tools: Variables = {}
        if "tools" in self._source and self._whole([], _TOOLS, is_prompt=True):
            self._tools = _TOOLS
        self._switches = learn_switches(self._source, lambda values: self._whole([], values, is_prompt=True))

    def chat_format(self) -> ChatFormat:
        self._choose_conventions()
        dialect = self._with_answer(self._reasoning())
        dialect = completed(replace(dialect, calls=self._calls(dialect)))
        is_tag = {tag for text in dialect.marks(with_calls=True) for tag in TAG.findall(text)}
        marks = {*self._template.tokenizer.control_tokens, *self._seen, *is_tag, *REASONING_TAGS, *RESPONSE_TAGS}
        return ChatFormat(self._template, dialect, self._switches, frozenset(marks), self._turn_ends(dialect))

    # Having the template write.

    def _whole(self, later: Sequence[Message], variables: Variables, *, is_prompt: bool = False) -> str:
        """The text of a question and the `later` messages. Empty if the template refuses them."""
        variables = {**self._tools, **variables, "add_generation_prompt": is_prompt}
        if self._source and (key := repr((later, variables, self._template.conventions))) not in self._rendered:
            self._rendered[key] = ""
            with suppress(TemplateRefusalError):
                self._rendered[key] = self._template.apply([Message("user", _QUESTION), *later], variables)
            self._seen |= spelt_in(self._rendered[key], self._tokens)
        return self._rendered[key] if self._source else ""

    def _reply(self, *parts: Part, thinks: bool = True, then: Sequence[Message] = ()) -> str:
        """All that follows the question. With no parts, the prompt for a reply."""
        reply = [Message("assistant", parts=parts)] if parts else []
        variables = self._switches.on if thinks else self._switches.off
        text = self._whole([*reply, *then], variables, is_prompt=not parts or bool(then))
        return text.partition(_QUESTION)[2]

    def _choose_conventions(self) -> None:
        def choose(holds: Callable[[], bool], **change: bool) -> None:
            """Makes the change if something holds with it, and not without."""
            usual = self._template
            if not holds():
                self._adopt(**change)
                self._template = self._template if holds() else usual

        if "tool_calls" in self._source:
            choose(lambda: bool(self._reply(_FIRST)), always_has_reasoning=True)
            choose(lambda: _VALUES[0] in (text := self._reply(_FIRST)) and "{'" not in text, arguments_as_text=True)
            choose(lambda: _FIRST.name in self._reply(_FIRST), ids_name_functions=True)
            choose(lambda: _FIRST.name in self._reply(Text(_ANSWER), _FIRST), calls_apart=True)
            if f"functions.{_FIRST.name}:0" in self._reply(_FIRST):  # Kimi's results are matched to that
                self._adopt(ids_name_functions=True)
        if "thinking" in self._source:
            choose(lambda: bool(self._thought) and not re.search("[\"']type", self._thought), reasoning_in_blocks=True)

    def _adopt(self, **conventions: bool) -> None:
        self._template = replace(self._template, conventions=replace(self._template.conventions, **conventions))

    # Comparing what it wrote. Texts are cut only between tags, words and signs.

    def _atoms(self, text: str) -> list[str]:
        tokens = sorted(spelt_in(text, self._seen), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, tokens), TAG.pattern, r"\w+", r"(?s:.)"]), text)

    def _common(self, *texts: str, at_end: bool = False) -> str:
        step, common = -1 if at_end else 1, list[str]()
        for atoms in zip(*(self._atoms(text)[::step] for text in texts), strict=False):
            if len({*atoms}) > 1:
                break
            common.append(atoms[0])
        return "".join(common[::step])

    def _after_first_tag(self, text: str) -> int:
        atoms = self._atoms(text)
        at = next((at for at, atom in enumerate(atoms) if atom in self._seen or TAG.fullmatch(atom)), len(atoms))
        return len("".join(atoms[: at + 1]))

    # Reasoning and answer.

    @property
    def _thought(self) -> str:
        """A reply with reasoning. Some templates keep that only before a call."""
        replies = (self._reply(Reasoning(_THOUGHT), last) for last in (Text(_ANSWER), _FIRST))
        return next((text for text in replies if _THOUGHT in text), "")

    def _reasoning(self) -> Dialect:
        before, _, after = self._thought.partition(_THOUGHT)
        between = re.split(f"{_ANSWER}|{_FIRST.name}", after)[0]
        closing = between[: self._after_first_tag(between)]
        # The opening is what other replies lack. Some templates open reasoning in the prompt, or in every reply.
        earlier, prompt = self._reply(Text(_ANSWER), then=[Message("user", "More")]), self._reply()
        others = filter(None, (prompt, self._reply(thinks=False), self._reply(Text(_ANSWER)), earlier))
        lacking = [before.removeprefix(self._common(before, other)) for other in others]
        lacking.append(prompt.removeprefix(before) if prompt.startswith(before) else "")
        if tags := [tag for tag in TAG.findall(before) if before.rstrip().endswith(tag)]:
            lacking = [*filter(str.strip, lacking)] or [before[before.rindex(tags[-1]) :]]
        opening = next(filter(str.strip, lacking), "")
        if not (opening.strip() and TAG.search(closing)):
            known = next((tag for tag in UNWRITTEN_BLOCKS if tag in self._source), "")
            return Dialect(known, UNWRITTEN_BLOCKS.get(known, ""))
        return Dialect(
            opening, closing, answer_after_reasoning=between.removeprefix(closing) if _ANSWER in after else ""
        )

    def _at_start(self, dialect: Dialect, *parts: Part) -> str:
        """What the model itself writes of a reply with no reasoning."""
        text, prompt = self._reply(*parts, thinks=False), self._reply(thinks=False)
        opening, closing = dialect.reasoning_opening.strip(), dialect.reasoning_closing.strip()
        is_ready = text.startswith(prompt) and not prompt.rstrip().endswith(opening)
        if not text.startswith(prompt):  # it has more, such as an empty block or a last instruction
            text = text.removeprefix(self._common(text, prompt))
            first = "".join(self._atoms(text)[:1])
            text = text.removeprefix(first) if first in self._seen and prompt.endswith(first) else text
        else:
            text = text.removeprefix(prompt)
        if opening and text.lstrip().startswith(opening):
            text, is_ready = text.lstrip().removeprefix(opening), False
        return (
            text.lstrip().removeprefix(closing)
            if closing and not is_ready and text.lstrip().startswith(closing)
            else text
        )

    def _with_answer(self, dialect: Dialect) -> Dialect:
        opening, written, after = self._at_start(dialect, Text(_ANSWER)).partition(_ANSWER)
        # Text before an answer is its mark only if the prompt runs into it. A template may word the two differently.
        is_continuous = self._reply(Text(_ANSWER), thinks=False).startswith(self._reply(thinks=False).rstrip())
        opening = opening if written and (is_continuous or TAG.fullmatch(opening)) else ""
        if _ANSWER not in self._thought:
            dialect = replace(dialect, answer_after_reasoning=opening)
        dialect = replace(dialect, answer_opening=opening)
        closing = self._common(after, self._between(_ANSWER, _FIRST.name, Text(_ANSWER), _FIRST))
        if not (dialect.answer_openings and TAG.match(after)):
            return dialect
        return replace(dialect, answer_closings=tuple(dict.fromkeys(filter(TAG.match, (after.strip(), closing)))))

    def _between(self, first: str, second: str, *parts: Part) -> str:
        return self._reply(*parts).partition(first)[2].partition(second)[0]

    # Calls.

    @cached_property
    def _results(self) -> list[Message]:
        return [Message("user", parts=[ToolResult(_FIRST.id, _RESULT)])]

    def _calls(self, dialect: Dialect) -> CallFormat:
        is_listed = _FIRST.name in self._whole([], {}, is_prompt=True)
        form = self._written_calls(dialect) if "tool_calls" in self._source else None
        if form is None and is_listed:
            form = unwritten_format(self._source, self._tokens)
        if form is None:
            return HERMES
        call: Part = _FIRST if form.is_written else Text(_ANSWER)
        return replace(form, is_listed=is_listed, has_results=_RESULT in self._reply(call, then=self._results))

    def _written_calls(self, dialect: Dialect) -> CallFormat | None:
        one = self._at_start(dialect, _FIRST)
        if _FIRST.name not in one.partition(_KEYS[0])[0] or _VALUES[1] not in one:
            return None
        syntax, head = self._syntax(one)
        if syntax is None:
            return None
        value_end = syntax.closing.replace(KEY, _KEYS[1]) if isinstance(syntax, Tags) else syntax.quote
        arguments = re.escape(one[len(head) : one.index(_VALUES[1])] + _VALUES[1] + value_end)
        arguments += "" if isinstance(syntax, Tags) else r"\s*[})]"

        def heads(text: str) -> list[str]:
            """All around the calls' arguments."""
            return [*map(self._with_slots, re.split(arguments, text))]

        two, ending = heads(self._at_start(dialect, _FIRST, _SECOND)), heads(one)[-1]
        closing = self._common(two[1], ending) if two[2:] else ""
        ending = self._within_turn(ending.removeprefix(closing))
        if not two[2:]:
            closing, ending = ending, ""
            self._adopt(one_call_each=True)
        reasoned = self._reply(Reasoning(_THOUGHT), _FIRST).partition(_THOUGHT)[2]
        answered = self._reply(Text(_ANSWER), _FIRST).partition(_ANSWER)[2]
        after_reasoning = heads(reasoned.removeprefix(dialect.reasoning_closing))[0]
        others = [
            text for text in heads(answered)[:1] if NAME in text and not (self._turn_end and self._turn_end in text)
        ]
        if head.count(_FIRST.name) > 1:  # a header names the function too, and the prompt may have begun that
            others.append(self._with_slots(head[head.index(_FIRST.name) :]))
        form = CallFormat(
            head=self._with_slots(head),
            arguments=syntax,
            closing=closing,
            ending=ending,
            head_after_reasoning=after_reasoning if NAME in after_reasoning else "",
            head_after_call=two[1].removeprefix(closing) if two[2:] else "",
            other_heads=tuple(others),
        )
        found = ReplyParser(replace(dialect, calls=form), Toolbox(_FUNCTIONS)).finish(one).calls
        return form if [(call.name, call.arguments) for call in found] == [(_FIRST.name, _FIRST.arguments)] else None

    def _syntax(self, call: str) -> tuple[Literals | Tags | None, str]:
        """Of the arguments, and the text before them."""
        if match := _LITERAL.match(call):
            backwards = self._reply(replace(_FIRST, arguments=dict(reversed(_FIRST.arguments.items()))))
            brackets, sorts = "{}" if match["bracket"] == "{" else "()", backwards == self._reply(_FIRST)
            return Literals(
                brackets, match["key_quote"], match["assign"], match["comma"], match["quote"], sorts
            ), match["head"]
        pattern = "(?s)(.*?){}(.+?){}(.+){}.+?{}".format(*(part for pair in _FIRST.arguments.items() for part in pair))
        if not (match := re.match(pattern, call.partition(_VALUES[1])[0] + _VALUES[1])):
            return None, ""
        before, middle, between = match[1], match[2], match[3].replace(_KEYS[0], KEY)
        opening = self._common(before.rpartition(_FIRST.name)[2], between, at_end=True).lstrip(">")
        closing = between.removesuffix(opening)
        if not (opening.strip() and closing.strip()):
            return None, ""
        middles = [("string", middle), *((kind, self._middle(middle, value)) for kind, value in _SAMPLES.items())]
        return Tags(opening, tuple(middles), closing, has_cdata="CDATA[" in self._source), before.removesuffix(opening)

    def _middle(self, for_strings: str, value: object) -> str:
        """What comes between a key and such a value. It differs by the name of a type, if at all."""
        text = self._reply(replace(_FIRST, arguments={_KEYS[0]: value})).partition(_KEYS[0])[2]
        match = re.match(r"\w+".join(map(re.escape, re.split(r"\w+", for_strings))), text)
        return match[0] if match else for_strings

    def _with_slots(self, text: str) -> str:
        for call in (_FIRST, _SECOND):
            text = text.replace(call.name, NAME).replace(short_id(call.id), ID)
        return "".join(NUMBER if atom in ("0", "1", "2") else atom for atom in self._atoms(text))

    def _within_turn(self, text: str) -> str:
        """Less the turn's end: what it shares with an answer's, or else a last control token."""
        if self._turn_end and self._turn_end in text:
            return text.partition(self._turn_end)[0]
        if shared := self._common(text.rstrip(), self._turn_end, at_end=True):
            return text.rstrip().removesuffix(shared)
        last = "".join(self._atoms(text.rstrip())[-1:])
        is_end = last in self._template.tokenizer.control_tokens and bool(self._after_answer)
        return text.rstrip().removesuffix(last) if is_end else text

    # The end of a turn.

    @property
    def _turn_end(self) -> str:
        return self._reply(Text(_ANSWER), thinks=False).partition(_ANSWER)[2].strip()

    @property
    def _after_answer(self) -> list[str]:
        return self._controls_in(self._turn_end)

    def _controls_in(self, text: str) -> list[str]:
        return [atom for atom in self._atoms(text) if atom in self._template.tokenizer.control_tokens]

    def _turn_ends(self, dialect: Dialect) -> frozenset[str]:
        inside = "\0".join(replace(dialect, answer_closings=()).marks(with_calls=True))

        def first_outside(tokens: Iterable[str]) -> list[str]:
            return [token for token in tokens if token not in inside][:1]

        ends = first_outside(self._after_answer) or self._after_answer[:1]
        if dialect.calls.is_written:
            for text in (self._reply(_FIRST), self._reply(_FIRST, then=self._results)):
                ends += first_outside(self._controls_in(text.partition(_VALUES[1])[2].partition(_RESULT)[0]))
        return frozenset(ends)
