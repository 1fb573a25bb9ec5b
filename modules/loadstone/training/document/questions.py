"""Has the model make up questions on a document, a statement at a time, so that its length does not matter.

The reply that is learnt is the statement itself. A small model's own answers are often wrong, and the text never is.
"""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loadstone.generation.request import GenerationRequest
from loadstone.message import Message
from loadstone.training.data_files import bundled_questions
from loadstone.training.document.asking import Asker
from loadstone.training.document.judging import Draft, fair_questions
from loadstone.training.document.recall import WORD, Question, stems, words
from loadstone.training.document.text import CLAUSE_END, Document, Statement
from loadstone.training.examples import Example

HELD_OUT = 24
_DRAWS, _DRAWS_OF_A_CLAUSE, _QUESTION_TOKENS, _SHORTEST_CLAUSE = 7, 4, 28, 14
_CUES = 7
_OPENING = re.compile(r".{20}\S{0,12}")
# A second half that has a subject of its own. Alone, it answers a question on it more directly.
_OWN_SUBJECT = re.compile(r"(?:, (?:and|but|while) |; )((?:the|its|an?|her|his|their|every|each) .{12,})")
# As plain text, which base models and thinking models carry on as readily as any.
_FEW_SHOT = """Write a question that each statement answers, in the statement's language.

Statement: The museum's oldest painting was bought in 1921.
Question: When was the museum's oldest painting bought?

Statement: The head gardener is Paul Ferris.
Question: Who is the head gardener?

Statement: Spare filters are kept in the cupboard under the stairs.
Question: Where can I find spare filters?

Statement: The battery lasts for 11 hours.
Question: How long does the battery last?

Statement: The school's newspaper is known as the Lantern.
Question: What is the name of the school's newspaper?

Statement: Late invoices go to the accounts team.
Question: Which team gets late invoices?

Statement: {}
Question:"""


@dataclass(frozen=True)
class Quiz:
    trained: list[Example]
    held_out: list[Example]
    judged: list[Question]  # the same questions as `held_out`, unless none has an answer that can be recognized


def make_quiz(asker: Asker, document: Document, held_out: int, seed: int) -> Quiz:
    common = stems(" ".join(example.turns[0].content for example in bundled_questions().examples))
    drafts, rng = _write(asker, document.statements, common, seed), random.Random(seed)
    judged = fair_questions(asker, drafts, document.statements, common, held_out, rng)
    kept_back = {_plain(question.text) for question in judged} or {_plain(draft.question) for draft in drafts[:1]}
    held = {_plain(draft.question): _example(draft) for draft in drafts if _plain(draft.question) in kept_back}
    openings = [" ".join(draft.question.split()[:-1][: rng.randint(1, 3)]) for draft in drafts] or [""]

    # What is hard is to choose the statement, and its first words show that choice. So most examples stop there.
    trained = []
    for draft in drafts:
        if _plain(draft.question) not in kept_back:
            trained += [_example(draft), _example(draft, is_cut=True)]
    for number, statement in enumerate(document.statements):
        for count, cue in enumerate(_cues(number, statement.text, openings, rng)):
            if _plain(cue.question) not in kept_back:
                trained.append(_example(cue, is_cut=count > 1))
        if statement.heading:
            trained.append(_example(Draft(number, "", statement.heading, f"{statement.heading}\n{statement.text}")))
    return Quiz(trained, [*held.values()] or [trained.pop()], judged)


def _write(asker: Asker, statements: Sequence[Statement], common: set[str], seed: int) -> list[Draft]:
    shown = [(number, part) for number, statement in enumerate(statements) for part in _parts(statement.text)]
    requests = (
        GenerationRequest(
            text=_FEW_SHOT.format(part),
            sampling={"temperature": 0.8, "min_p": 0.05, "top_k": 0, "top_p": 1, "seed": (seed + at) % 2**32},
            max_tokens=_QUESTION_TOKENS,
            stop=("\n",),
            speculation=False,
            group="questions",
        )
        for at, (_, part) in enumerate(shown)
    )
    answers = asker.ask(requests, lambda done: asker.task.report("Making up questions", done / len(shown)))
    drafts: dict[tuple[int, str], Draft] = {}
    for (number, part), answer in zip(shown, answers, strict=True):
        text = statements[number].text
        # One that shares no telling word with its statement is about something else.
        if answer.end.reason == "stop" and stems(answer.text) & (stems(text) - common or stems(text)):
            drafts[number, _plain(answer.text)] = Draft(number, part, answer.text, _reply(text, answer.text))
    return [*drafts.values()]


def _parts(text: str) -> list[str]:
    """What each draw is shown. A model asks about the first fact of a sentence, unless it sees the others alone."""
    clauses = [clause.rstrip(",;:") for clause in CLAUSE_END.split(text) if len(clause) >= _SHORTEST_CLAUSE]
    return [text] * _DRAWS if len(clauses) < 2 else [text, text, *clauses * _DRAWS_OF_A_CLAUSE]


def _reply(text: str, question: str) -> str:
    """The statement, or its second half if the question is clearly about that."""
    if half := _OWN_SUBJECT.search(text):
        asked = {word for word in stems(question) if len(word) > 3}
        if len(asked & stems(half[1])) > len(asked & stems(text[: half.start()])):
            return half[1][0].upper() + half[1][1:]
    return text


def _cues(number: int, text: str, openings: Sequence[str], rng: random.Random) -> Iterator[Draft]:
    """A few of its own words, after the opening of any question. They reach the facts that no question did."""
    own = [*WORD.finditer(text)] or [*re.finditer(r".+", text)]
    for count in range(_CUES):
        length = min(len(own), rng.randint(2, 4))
        start = int((count * 3 % _CUES + rng.random()) / _CUES * (len(own) - length + 1))
        question = f"{rng.choice(openings)} {text[own[start].start() : own[start + length - 1].end()]}?".strip()
        yield Draft(number, "", question, _reply(text, question))


def _example(draft: Draft, *, is_cut: bool = False) -> Example:
    reply = opening[0] if is_cut and (opening := _OPENING.match(draft.reply)) else draft.reply
    turns = Message("user", draft.question), Message("assistant", reply.rstrip())
    return Example(f"statement {draft.number + 1}", turns, unfinished=reply != draft.reply)


def _plain(question: str) -> str:
    return " ".join(words(question.casefold()))
