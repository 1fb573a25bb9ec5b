"""From an encoder's inputs to their tokens: prompts, special tokens, pairs, and the limit on their length."""

import re
from collections.abc import Sequence

import numpy as np

from loadstone.engine.encoding.encoder import EncodeRequest, Frame, FramingTokenizer, Input, Tokens
from loadstone.engine.runtime import RuntimeFacts
from loadstone.errors import ContextOverflowError, LoadError, LoadstoneError
from loadstone.formats.sentence_transformers import Recipe

_LETTERS_FOR_A_TOKEN = 32  # so generous that a text's start of this length nearly always overflows the limit
_PLACES = re.compile(r"\{query\}|\{document\}")
_MARK = re.compile(r"<\|[^|<>]+\|>")


class ForeignTokensError(LoadstoneError):
    """Token ids that may be another tokenizer's. Any numbers would give a vector, and nothing would show it wrong."""


class InputReader:
    def __init__(self, tokenizer: FramingTokenizer, recipe: Recipe, facts: RuntimeFacts) -> None:
        self._tokenizer, self._recipe, self._vocab_size = tokenizer, recipe, facts.vocab_size
        self._limit, self._frame = facts.context_length, tokenizer.pair if recipe.task == "rerank" else tokenizer.single
        self._templates: Sequence[str] = ()
        if template := _rendered(recipe) if recipe.pair_jinja else recipe.pair_template:
            fixed, self._templates = _cut_at_marks(template)
            before, between, after = map(tuple, tokenizer.split(fixed))
            self._frame = Frame(before, between, after)
        if (room := self._limit - len(self._frame)) < 2:
            raise LoadError(f"A context of {self._limit} tokens has no room for a text. Raise context_length.")
        self._room = room

    def read(self, request: EncodeRequest, start: int, stop: int) -> tuple[list[Tokens], int]:
        """Those inputs of the request, and how many of them were truncated."""
        tokens, truncated, skipped = [], 0, self._unpooled(request.prompt)
        for number, (first, second) in enumerate(self._segments(request, request.inputs[start:stop]), start):
            if len(first) + len(second) > self._room and not request.only_count:
                if not request.truncate:
                    raise self._overflow(request, number, len(first) + len(second))
                first, second = _shortened(first, second, self._room)
                truncated += 1
            tokens.append(self._framed(first, second, skipped if isinstance(request.inputs[number], str) else 0))
            if not len(tokens[-1].ids):
                raise LoadstoneError(f"Input {number} is empty. Give it some text.")
        return tokens, truncated

    def _segments(self, request: EncodeRequest, inputs: Sequence[Input]) -> list[tuple[list[int], list[int]]]:
        """The tokens that go inside the frame, before its middle and after it."""
        if (query := request.query) is None:
            split = iter(self._split([request.prompt + one for one in inputs if isinstance(one, str)]))
            return [(next(split) if isinstance(one, str) else self._unframed(one), []) for one in inputs]
        if self._templates:
            firsts, seconds = (
                self._split([_filled(template, query, str(text)) for text in inputs], plain=True)
                for template in self._templates
            )
            return [*zip(firsts, seconds, strict=True)]
        first, *seconds = self._split([request.prompt + query, *map(str, inputs)])
        return [(first, second) for second in seconds]

    def _split(self, texts: Sequence[str], *, plain: bool = False) -> list[list[int]]:
        """A text that is far past the limit is not read to its end."""
        enough = self._limit * _LETTERS_FOR_A_TOKEN
        starts = self._tokenizer.split([text[:enough] for text in texts], plain=plain)
        return [
            ids if len(text) <= enough or len(ids) > 2 * self._limit else self._tokenizer.split([text], plain=plain)[0]
            for text, ids in zip(texts, starts, strict=True)
        ]

    def _framed(self, first: list[int], second: list[int], skipped: int) -> Tokens:
        frame = self._frame
        ids = np.array([*frame.before, *first, *frame.between, *second, *frame.after], np.int32)
        boundary = len(ids) if frame.first_keeps is None else len(frame.before) + len(first) + frame.first_keeps
        return Tokens(ids, boundary, min(skipped, len(ids) - 1))

    def _unframed(self, ids: tuple[int, ...]) -> list[int]:
        before, after = self._frame.before, self._frame.after
        end = len(ids) - len(after)
        if not (len(self._frame) and end >= len(before) and ids[: len(before)] == before and ids[end:] == after):
            wanted = [f"{verb} with {list(own)}" for verb, own in (("begin", before), ("end", after)) if own]
            own = f"Its own ids {' and '.join(wanted)}." if wanted else "It has no special tokens to know its own by."
            raise ForeignTokensError(f"These token ids may be another tokenizer's, and not this model's. {own}")
        if wrong := [token for token in ids if not 0 <= token < self._vocab_size]:
            raise LoadstoneError(f"The model has no token {wrong[0]}: its ids are 0 to {self._vocab_size - 1}.")
        return list(ids[len(before) : end])

    def _unpooled(self, prompt: str) -> int:
        if self._recipe.pools_prompt or not prompt:
            return 0
        return len(self._frame.before) + len(self._tokenizer.split([prompt])[0])

    def _overflow(self, request: EncodeRequest, number: int, length: int) -> ContextOverflowError:
        count = f"more than {2 * self._limit:,}" if length > 2 * self._limit else f"{length + len(self._frame):,}"
        what = f"Input {number} has" if request.query is None else f"Document {number} and the query have"
        return ContextOverflowError(
            f"{what} {count} tokens, and the model reads up to {self._limit:,}. Split the text, or set `truncate` to "
            "true to leave out its end."
        )


def batches(lengths: Sequence[int], most_tokens: int, most_inputs: int, *, pads: bool) -> list[list[int]]:
    """The inputs' numbers, in batches of much the same length. One that is past `most_tokens` is alone."""
    found, used = list[list[int]](), 0
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        more = lengths[found[-1][0] if pads and found else number]
        if found and len(found[-1]) < most_inputs and used + more <= most_tokens:
            found[-1].append(number)
            used += more
        else:
            found.append([number])
            used = lengths[number]
    return found


def _shortened(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """The longer one loses its end, until the two are as long."""
    if len(first) > len(second):
        second = second[: room // 2]
        return first[: room - len(second)], second
    first = first[: room // 2]
    return first, second[: room - len(first)]


def _filled(template: str, query: str, document: str) -> str:
    return _PLACES.sub(lambda place: query if place[0] == "{query}" else document, template)


def _cut_at_marks(template: str) -> tuple[list[str], list[str]]:
    """Its three fixed parts, and the two between them that hold the texts.

    A cut at a special token changes no token. The texts can then be read as plain text, and truncated.
    """
    places = [*_PLACES.finditer(template)]
    if sorted(place[0] for place in places) != ["{document}", "{query}"]:
        raise LoadError("Its template for reranking must hold the query and the document once each. Try another copy.")
    first, second = places
    spans = (0, first.start()), (first.end(), second.start()), (second.end(), len(template))
    before, between, after = ([*_MARK.finditer(template, *span)] for span in spans)
    start, end = before[-1].end() if before else 0, after[0].start() if after else second.end()
    left, right = (between[0].start(), between[-1].end()) if between else (end, end)
    return [template[:start], template[left:right], template[end:]], [template[start:left], template[right:end]]


def _rendered(recipe: Recipe) -> str:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    messages = [{"role": "system", "content": recipe.default_prompt}] if recipe.default_prompt else []
    messages += [{"role": role, "content": f"{{{role}}}"} for role in ("query", "document")]
    try:
        template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(recipe.pair_jinja)
        return template.render(messages=messages, **recipe.jinja_options)
    except Exception as error:  # a template can raise anything
        raise LoadError(f"Its template for reranking fails ({str(error)[:200]}). Try a GGUF of it.") from None
