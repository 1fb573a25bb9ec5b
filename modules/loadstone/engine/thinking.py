"""Follows a reply in and out of its reasoning, and ends that when its budget is spent."""

from collections import deque

from loadstone.engine.request import Thinking, ThinkingBlock
from loadstone.engine.tokenizers.base import Tokenizer


class ThinkingWatch:
    def __init__(self, thinking: Thinking, tokenizer: Tokenizer) -> None:
        self._thinking, self._tokenizer = thinking, tokenizer
        self._block = thinking.opened  # the one that the reply is in
        self._possible = () if thinking.opened else thinking.blocks  # those that it may yet enter
        self._recent = b""
        self.spent = 0  # tokens of reasoning
        self._forced: deque[int] = deque()

    @property
    def is_open(self) -> bool:
        return self._block is not None

    def forced_token(self, *, must_end: bool = False) -> int | None:
        """The next token of the text that ends the reasoning, if the model has no more say in that."""
        budget = self._thinking.budget
        if self._block and not self._forced and (must_end or (budget is not None and self.spent >= budget)):
            self._forced += self._tokenizer.split_inside(self._block.ending)
        return self._forced.popleft() if self._forced else None

    def accept(self, token: int) -> None:
        if not (self._block or self._possible):
            return
        self._recent += self._tokenizer.piece(token)
        if self._block is None:
            self._enter()
            return
        self.spent += 1
        closing = self._block.closing.encode()
        _, found, rest = self._recent.partition(closing)
        self._recent = rest if found else self._recent[-len(closing) :]
        if found:
            self._block, self._possible = None, self._thinking.later_blocks

    def _enter(self) -> None:
        self._recent = text = self._recent.lstrip()
        entered: list[ThinkingBlock] = [one for one in self._possible if text.startswith(one.opening.encode())]
        self._possible = tuple(one for one in self._possible if one.opening.encode().startswith(text))
        if entered:
            self._block, self._possible, self._recent = entered[0], (), b""
