"""Picks the made-up questions that a prefix can fairly be judged by, and finds what a right reply to each must say.

A prefix quotes its statement whatever the question, so a muddled question would count for it and against the plain
text. Only those are kept that the model answers when it is shown the passage.
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from loadstone.generation.request import GenerationRequest
from loadstone.message import Message
from loadstone.training.document.asking import Asker
from loadstone.training.document.recall import Question, stem, stems, words
from loadstone.training.document.text import Statement

_CANDIDATES = 2  # for each question that is wanted
_NEIGHBOURS, _ANSWER_TOKENS = 1, 32
_MOST_USES_OF_A_KEY, _MOST_KEYS = 2, 3  # statements that have it; words


@dataclass(frozen=True)
class Draft:
    number: int  # of its statement
    source: str  # the part of the statement that it was written for
    question: str
    reply: str


def fair_questions(
    asker: Asker,
    drafts: Sequence[Draft],
    statements: Sequence[Statement],
    common: set[str],
    count: int,
    rng: random.Random,
) -> list[Question]:
    uses = Counter(one for statement in statements for one in stems(statement.text))
    # Neither a word that is not in the document, nor the answer itself, should be in a question.
    keyed = {
        draft: keys
        for draft in rng.sample(drafts, len(drafts))
        if stems(draft.question) - common <= uses.keys() and (keys := _keys(draft, uses, common))
    }
    turns, ranked = Counter[int](), list[tuple[int, int, Draft]]()
    for draft in keyed:
        turns[draft.number] += 1
        ranked.append((turns[draft.number], len(ranked), draft))
    candidates = [draft for turn, _, draft in sorted(ranked)[: _CANDIDATES * count] if turn <= 2]
    answers = asker.ask(
        (_with_passage(draft, statements) for draft in candidates),
        lambda done: asker.task.report("Trying the questions", done / len(candidates)),
    )
    found: dict[int, Question] = {}
    for draft, answer in zip(candidates, answers, strict=True):
        question = Question(draft.question, statements[draft.number].text, keyed[draft])
        if question.is_answered_by(answer.text):
            found.setdefault(draft.number, question)
    return [*found.values()][:count]


def _keys(draft: Draft, uses: Counter[str], common: set[str]) -> list[str]:
    """The telling words of its source that it leaves out: names and numbers, if there are any."""
    asked, own = stems(draft.question), words(draft.source)
    rare = [
        (at, word) for at, word in enumerate(own) if stem(word) not in asked and uses[stem(word)] <= _MOST_USES_OF_A_KEY
    ]
    names = [word for at, word in rare if word[0].isdigit() or (at and word[0].isupper())]
    keys = names or [word for _, word in rare if stem(word) not in common and (len(word) > 3 or not word.isascii())]
    return [*dict.fromkeys(keys)] if len(keys) <= _MOST_KEYS else []


def _with_passage(draft: Draft, statements: Sequence[Statement]) -> GenerationRequest:
    near = statements[max(0, draft.number - _NEIGHBOURS) : draft.number + _NEIGHBOURS + 1]
    return GenerationRequest(
        messages=[Message("system", " ".join(one.text for one in near)), Message("user", draft.question)],
        sampling={"temperature": 0},
        max_tokens=_ANSWER_TOKENS,
        thinking=False,
        group="questions",
    )
