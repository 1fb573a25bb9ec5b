"""Between a reply as it is stored, with its reasoning in common tags, and as its model writes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from loadstone.engine.tokenizers.base import REASONING_BLOCKS
from loadstone.generation.dialects.dialect import Dialect
from loadstone.generation.dialects.reply_marks import OPENING
from loadstone.generation.learning.chat_format import ChatFormat
from loadstone.generation.parser import ReplyParser, split_reasoning
from loadstone.message import Message, Reasoning

# Where a prompt leaves the reply: before all of it, inside its reasoning, past its reasoning, or inside its answer.
Place = Literal["start", "reasoning", "reasoned", "answer"]


@dataclass(frozen=True)
class Beginning:
    place: Place = "start"
    mark: str = ""  # with which the reasoning that is open was opened
    tag: str = ""  # if the template did that: what stands for it in the stored reply


def begun(
    prompt: str, beginning: str, dialect: Dialect, plain: Callable[[str], str], *, has_space: bool
) -> tuple[str, Beginning]:
    """The prompt, with the beginning of the reply as the model would have written it. `plain` makes text of marks."""
    end, parts = prompt.rstrip(), split_reasoning(beginning)
    mark = next((mark for mark in dialect.blocks if end.endswith(mark)), "")
    opened = prompt[len(end) - len(mark) :] if mark else ""
    tag = opened if mark in REASONING_BLOCKS else opened and OPENING
    if not beginning:
        # With thinking off, a template writes an empty block. Where answers have a mark, other parts end so too.
        is_past = not dialect.answer_openings and end.endswith(tuple(dialect.blocks.values()))
        return prompt, Beginning("reasoning" if mark else "reasoned" if is_past else "start", mark, tag)
    if parts.reasoning is not None:  # it takes the place of the template's own opening
        prompt, tag = prompt.removesuffix(opened), ""
    parts = split_reasoning(stored := tag + beginning)
    opening = next((one for one in REASONING_BLOCKS if stored.lstrip().startswith(one)), "")
    if dialect.has_own_tags and opening:
        thought, closed, answer = stored.lstrip().removeprefix(opening).partition(REASONING_BLOCKS[opening])
        text = ("" if tag else dialect.reasoning_opening) + plain(thought)
        text += dialect.reasoning_closing + dialect.answer_after_reasoning + plain(answer.lstrip()) if closed else ""
        opening = dialect.reasoning_opening.strip()
    else:
        text = (dialect.answer_opening if dialect.answer_opening.strip() and not opening else "") + plain(beginning)
        text = f" {text}" if has_space and not (prompt[-1:].isspace() or text[0].isspace()) else text
    return prompt + text, Beginning("reasoning", opening, tag) if parts.is_open else Beginning("answer", "", tag)


def answered(prompt: str, reply: str, dialect: Dialect, plain: Callable[[str], str], *, has_space: bool) -> str:
    """The prompt with a whole reply. Reasoning that the template opens, and the reply lacks, is closed at once."""
    closing = REASONING_BLOCKS.get(begun(prompt, "", dialect, plain, has_space=has_space)[1].tag.strip(), "")
    if closing and closing not in reply:
        reply = (
            closing + reply
            if dialect.has_own_tags
            else dialect.reasoning_closing + dialect.answer_after_reasoning + reply
        )
    return begun(prompt, reply, dialect, plain, has_space=has_space)[0]


def in_common_tags(text: str, chat: ChatFormat) -> str:
    """A reply that may have its model's own marks in it."""
    if not (chat.dialect.has_own_tags or chat.dialect.answer_openings):
        return text
    return ReplyParser(chat.dialect, controls=chat.controls(with_calls=False)).finish(text).text


def with_reasoning_apart(message: Message) -> Message:
    """Some clients send a reply back with its reasoning still in the text."""
    if message.role != "assistant" or message.reasoning:
        return message
    parts = split_reasoning(message.content)
    if parts.reasoning is None or parts.is_open:
        return message
    return Message("assistant", parts.answer, [Reasoning(parts.reasoning), *message.parts])
