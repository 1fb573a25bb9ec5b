"""Learns all that is needed to chat with a model from what its template puts between the parts of a reply."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from loadstone.engine.tokenizers.base import REASONING_TAGS, TokenizerInfo
from loadstone.generation.dialects.dialect import (
    TAG,
    Dialect,
)
from loadstone.generation.dialects.known import UNWRITTEN_BLOCKS, completed
from loadstone.generation.dialects.switches import Switches
from loadstone.generation.learning.calls import call_format
from loadstone.generation.learning.probe import (
    ANSWER,
    FIRST,
    RESULT,
    RESULTS,
    THOUGHT,
    VALUES,
    Probe,
)
from loadstone.generation.templates import Template, spelt_in
from loadstone.generation.tools import RESPONSE_TAGS
from loadstone.message import Message, Text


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
        tokens = _no_text(self.template.tokenizer)
        found = spelt_in("\0".join(self.dialect.marks(with_calls=with_calls)), tokens) - REASONING_TAGS
        return tuple(sorted(found))

    def ends(self, *, with_calls: bool) -> frozenset[str]:
        """The control tokens at which a reply is over."""
        inside = replace(self.dialect, answer_closings=()).marks(with_calls=with_calls)
        return self.turn_ends - spelt_in("\0".join(inside), self.turn_ends)


def learn(template: Template) -> ChatFormat:
    """Raises if the template cannot be run at all. What it refuses to write is taken to be unknown to its model."""
    probe = Probe(template)
    dialect = _with_answer(probe, _reasoning(probe))
    dialect = completed(replace(dialect, calls=call_format(probe, dialect)))
    tags = {tag for text in dialect.marks(with_calls=True) for tag in TAG.findall(text)}
    marks = {*_no_text(template.tokenizer), *probe.seen, *tags, *REASONING_TAGS, *RESPONSE_TAGS}
    return ChatFormat(probe.template, dialect, probe.switches, frozenset(marks), _turn_ends(probe, dialect))


def _no_text(tokenizer: TokenizerInfo) -> list[str]:
    """The control tokens, and those that look like them: llama.cpp makes ordinary added tokens of Harmony's."""
    return [*tokenizer.control_tokens, *(one for one in tokenizer.added_tokens if "<|" in one or "|>" in one)]


def _reasoning(probe: Probe) -> Dialect:
    before, _, after = probe.thought.partition(THOUGHT)
    between = re.split(f"{ANSWER}|{FIRST.name}", after)[0]
    closing = between[: probe.after_first_tag(between)]
    # The opening is what other replies lack. Some templates open reasoning in the prompt, or in every reply.
    earlier, prompt = probe.reply(Text(ANSWER), then=[Message("user", "More")]), probe.reply()
    others = filter(None, (prompt, probe.reply(thinks=False), probe.reply(Text(ANSWER)), earlier))
    lacking = [before.removeprefix(probe.common(before, other)) for other in others]
    lacking.append(prompt.removeprefix(before) if prompt.startswith(before) else "")
    if tags := [tag for tag in TAG.findall(before) if before.rstrip().endswith(tag)]:
        lacking = [*filter(str.strip, lacking)] or [before[before.rindex(tags[-1]) :]]
    opening = next(filter(str.strip, lacking), "")
    if not (opening.strip() and TAG.search(closing)):
        known = next((tag for tag in UNWRITTEN_BLOCKS if tag in probe.source), "")
        return Dialect(known, UNWRITTEN_BLOCKS.get(known, ""))
    return Dialect(opening, closing, answer_after_reasoning=between.removeprefix(closing) if ANSWER in after else "")


def _with_answer(probe: Probe, dialect: Dialect) -> Dialect:
    opening, written, after = probe.at_start(dialect, Text(ANSWER)).partition(ANSWER)
    # Text before an answer is its mark only if the prompt runs into it. A template may word the two differently.
    is_continuous = probe.reply(Text(ANSWER), thinks=False).startswith(probe.reply(thinks=False).rstrip())
    opening = opening if written and (is_continuous or TAG.fullmatch(opening)) else ""
    if ANSWER not in probe.thought:
        dialect = replace(dialect, answer_after_reasoning=opening)
    dialect = replace(dialect, answer_opening=opening)
    closing = probe.common(after, probe.reply(Text(ANSWER), FIRST).partition(ANSWER)[2].partition(FIRST.name)[0])
    if not (dialect.answer_openings and TAG.match(after)):
        return dialect
    return replace(dialect, answer_closings=tuple(dict.fromkeys(filter(TAG.match, (after.strip(), closing)))))


def _turn_ends(probe: Probe, dialect: Dialect) -> frozenset[str]:
    inside = "\0".join(replace(dialect, answer_closings=()).marks(with_calls=True))

    def first_outside(tokens: Iterable[str]) -> list[str]:
        return [token for token in tokens if token not in inside][:1]

    ends = first_outside(probe.after_answer) or probe.after_answer[:1]
    if dialect.calls.is_written:
        for text in (probe.reply(FIRST), probe.reply(FIRST, then=RESULTS)):
            ends += first_outside(probe.controls_in(text.partition(VALUES[1])[2].partition(RESULT)[0]))
    return frozenset(ends)
