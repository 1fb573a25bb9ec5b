"""Asks a document's held-out questions with what was trained, and with the plain text that it stands in for."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.soft_input import SoftInput
from loadstone.generation.prompts import count_tokens
from loadstone.generation.request import GenerationRequest
from loadstone.message import Message
from loadstone.training.document.asking import Asker
from loadstone.training.document.recall import ContextResult, Question

_REPLY_TOKENS = 64
_ROOM = 2 * _REPLY_TOKENS  # for the template, a question and its reply


def with_trained(asker: Asker, questions: Sequence[Question], label: str, prefix: SoftInput | None) -> ContextResult:
    """A LoRA has no `prefix`: it is in the model."""
    if isinstance(prefix, KvPrefix):  # a model is checked at its first prefix, which is not to be timed
        asker.ask([GenerationRequest(text=".", soft_prompt=KvPrefix(prefix.values[:8]), max_tokens=1)])
    return _examine(asker, questions, label, 0 if prefix is None else len(prefix), prefix=prefix)


def with_baselines(asker: Asker, questions: Sequence[Question], text: str, slots: int) -> list[ContextResult]:
    model, whole = asker.model, "The whole text"
    tokens, context = count_tokens(model, text), model.runtime.context_length
    opening = []
    if 0 < slots < tokens:  # first, or it would find all of itself in the cache
        start = text[: _longest_start(asker, text, slots)]
        opening = [_examine(asker, questions, f"Its first {slots:,} tokens", slots, text=start)]
    if tokens + _ROOM > context:
        full = ContextResult(whole, tokens, 0, [], [], f"It does not fit in the context of {context:,} tokens.")
    else:
        full = _examine(asker, questions, whole, tokens, text=text)
    return [full, *opening, _examine(asker, questions, "Nothing", 0)]


def _longest_start(asker: Asker, text: str, tokens: int) -> int:
    return (
        bisect_right(range(min(len(text), 16 * tokens)), tokens, key=lambda end: count_tokens(asker.model, text[:end]))
        - 1
    )


def _examine(
    asker: Asker,
    questions: Sequence[Question],
    label: str,
    tokens: int,
    text: str = "",
    prefix: SoftInput | None = None,
) -> ContextResult:
    system = [Message("system", text)] if text else []
    base = GenerationRequest(
        soft_prompt=prefix, sampling={"temperature": 0}, max_tokens=_REPLY_TOKENS, thinking=False, group="recall"
    )
    answers = asker.ask(
        (replace(base, messages=[*system, Message("user", question.text)]) for question in questions),
        lambda done: asker.task.report(f"Asking the held-out questions: {label.lower()}", done / len(questions)),
    )
    replies = [answer.text + "…" * (answer.end.reason == "length") for answer in answers]
    right = [question.is_answered_by(reply) for question, reply in zip(questions, replies, strict=True)]
    return ContextResult(label, tokens, answers[0].end.first_token_seconds, replies, right)
