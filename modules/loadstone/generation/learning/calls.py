"""Learns how a model writes its calls."""

import re
from dataclasses import replace
from functools import partial

from loadstone.generation.dialects.dialect import (
    HERMES,
    ID,
    KEY,
    NAME,
    NUMBER,
    CallFormat,
    Dialect,
    Literals,
    Tags,
)
from loadstone.generation.dialects.known import unwritten_format
from loadstone.generation.learning.probe import (
    ANSWER,
    FIRST,
    FUNCTIONS,
    KEYS,
    RESULT,
    RESULTS,
    SECOND,
    THOUGHT,
    VALUES,
    Probe,
)
from loadstone.generation.parser import ReplyParser
from loadstone.generation.templates import short_id
from loadstone.generation.tools import Toolbox
from loadstone.message import Part, Reasoning, Text

_SAMPLES: dict[str, object] = {"integer": 7, "number": 7.5, "boolean": True, "null": None, "array": [], "object": {}}
_LITERAL = re.compile(
    rf'(?s)(?P<head>.*)(?P<bracket>[{{(])\s*(?P<key_quote>"?){KEYS[0]}(?P=key_quote)(?P<assign>\s*[:=]\s*)'
    rf"(?P<quote>\S+?){VALUES[0]}(?P=quote)(?P<comma>, ?).*?{VALUES[1]}(?P=quote)\s*[}})]"
)


def call_format(probe: Probe, dialect: Dialect) -> CallFormat:
    is_listed = FIRST.name in probe.whole([], {}, is_prompt=True)
    form = _written_calls(probe, dialect) if "tool_calls" in probe.source else None
    if form is None and is_listed:
        form = unwritten_format(probe.source, probe.tokens)
    if form is None:
        return HERMES
    call: Part = FIRST if form.is_written else Text(ANSWER)
    return replace(form, is_listed=is_listed, has_results=RESULT in probe.reply(call, then=RESULTS))


def _written_calls(probe: Probe, dialect: Dialect) -> CallFormat | None:
    one = probe.at_start(dialect, FIRST)
    if FIRST.name not in one.partition(KEYS[0])[0] or VALUES[1] not in one:
        return None
    syntax, head = _syntax(probe, one)
    if syntax is None:
        return None
    value_end = syntax.closing.replace(KEY, KEYS[1]) if isinstance(syntax, Tags) else syntax.quote
    arguments = re.escape(one[len(head) : one.index(VALUES[1])] + VALUES[1] + value_end)
    arguments += "" if isinstance(syntax, Tags) else r"\s*[})]"

    def heads(text: str) -> list[str]:
        """All around the calls' arguments."""
        return [*map(partial(_with_slots, probe), re.split(arguments, text))]

    two, ending = heads(probe.at_start(dialect, FIRST, SECOND)), heads(one)[-1]
    closing = probe.common(two[1], ending) if two[2:] else ""
    ending = _within_turn(probe, ending.removeprefix(closing))
    if not two[2:]:
        closing, ending = ending, ""
        probe.adopt(one_call_each=True)
    reasoned = probe.reply(Reasoning(THOUGHT), FIRST).partition(THOUGHT)[2]
    answered = probe.reply(Text(ANSWER), FIRST).partition(ANSWER)[2]
    after_reasoning = heads(reasoned.removeprefix(dialect.reasoning_closing))[0]
    others = [text for text in heads(answered)[:1] if NAME in text and not (probe.turn_end and probe.turn_end in text)]
    if head.count(FIRST.name) > 1:  # a header names the function too, and the prompt may have begun that
        others.append(_with_slots(probe, head[head.index(FIRST.name) :]))
    form = CallFormat(
        head=_with_slots(probe, head),
        arguments=syntax,
        closing=closing,
        ending=ending,
        head_after_reasoning=after_reasoning if NAME in after_reasoning else "",
        head_after_call=two[1].removeprefix(closing) if two[2:] else "",
        other_heads=tuple(others),
    )
    found = ReplyParser(replace(dialect, calls=form), Toolbox(FUNCTIONS)).finish(one).calls
    return form if [(call.name, call.arguments) for call in found] == [(FIRST.name, FIRST.arguments)] else None


def _syntax(probe: Probe, call: str) -> tuple[Literals | Tags | None, str]:
    """Of the arguments, and the text before them."""
    if match := _LITERAL.match(call):
        backwards = probe.reply(replace(FIRST, arguments=dict(reversed(FIRST.arguments.items()))))
        brackets, sorts = "{}" if match["bracket"] == "{" else "()", backwards == probe.reply(FIRST)
        return Literals(brackets, match["key_quote"], match["assign"], match["comma"], match["quote"], sorts), match[
            "head"
        ]
    pattern = "(?s)(.*?){}(.+?){}(.+){}.+?{}".format(*(part for pair in FIRST.arguments.items() for part in pair))
    if not (match := re.match(pattern, call.partition(VALUES[1])[0] + VALUES[1])):
        return None, ""
    before, middle, between = match[1], match[2], match[3].replace(KEYS[0], KEY)
    opening = probe.common(before.rpartition(FIRST.name)[2], between, at_end=True).lstrip(">")
    closing = between.removesuffix(opening)
    if not (opening.strip() and closing.strip()):
        return None, ""
    middles = [("string", middle), *((kind, _middle(probe, middle, value)) for kind, value in _SAMPLES.items())]
    return Tags(opening, tuple(middles), closing, has_cdata="CDATA[" in probe.source), before.removesuffix(opening)


def _middle(probe: Probe, for_strings: str, value: object) -> str:
    """What comes between a key and such a value. It differs by the name of a type, if at all."""
    text = probe.reply(replace(FIRST, arguments={KEYS[0]: value})).partition(KEYS[0])[2]
    match = re.match(r"\w+".join(map(re.escape, re.split(r"\w+", for_strings))), text)
    return match[0] if match else for_strings


def _with_slots(probe: Probe, text: str) -> str:
    for call in (FIRST, SECOND):
        text = text.replace(call.name, NAME).replace(short_id(call.id), ID)
    return "".join(NUMBER if atom in ("0", "1", "2") else atom for atom in probe.atoms(text))


def _within_turn(probe: Probe, text: str) -> str:
    """Less the turn's end: what it shares with an answer's, or else a last control token."""
    if probe.turn_end and probe.turn_end in text:
        return text.partition(probe.turn_end)[0]
    if shared := probe.common(text.rstrip(), probe.turn_end, at_end=True):
        return text.rstrip().removesuffix(shared)
    last = "".join(probe.atoms(text.rstrip())[-1:])
    is_end = last in probe.template.tokenizer.control_tokens and bool(probe.after_answer)
    return text.rstrip().removesuffix(last) if is_end else text
