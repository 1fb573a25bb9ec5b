"""Chooses how many threads take a step, by timing them.

A runtime's threads wait for each other hundreds of times a token. One that shares its core, or has a slow one, holds up
all the rest, and fewer threads are then faster.
"""

from collections.abc import Callable, Generator

from loadstone.engine.tuning.measured import Measured

_WINDOW, _TRIAL = 8, 4  # steps
_SLOWED, _CLEAR_GAIN = 1.6, 0.85
_FIRST_WAIT, _LONGEST_WAIT = 4, 64  # windows, before all the threads get another chance

Steps = Generator[int, float, float]  # yields a count, is sent the step's seconds, and returns the usual seconds


_PROMPTS = 0  # in the place of a step's size


class Threads:
    """Prompts and each number of replies have their own count, as more tokens make better use of more threads."""

    def __init__(self, most: int, use: Callable[[int], None], measured: Measured) -> None:
        self._most, self._use, self._measured = most, use, measured
        self._choosers: dict[int, Generator[int, float, None]] = {}
        self._counts: dict[int, int] = {}
        self._in_use = most
        self._for_replies = min(most, max(1, measured.get("reply_threads", int) or most))
        self._size: int | None = None

    def before_step(self, tokens: int, *, replies: int, is_prompt: bool) -> None:
        self._size = size = _PROMPTS if is_prompt else tokens
        # Steps with drafts come in too many sizes to compare. A prompt's steps are long, so fewer threads are tried on
        # them only where replies have gained by that.
        is_timed = self._for_replies < self._most if is_prompt else tokens <= replies
        if not is_timed:
            self._size = None
        elif size not in self._choosers:
            self._choosers[size] = choose_threads(
                self._most, self._most if is_prompt else self._for_replies, self._note
            )
            self._counts[size] = next(self._choosers[size])
        if (count := self._for_replies if self._size is None else self._counts[size]) != self._in_use:
            self._use(count)
            self._in_use = count

    def after_step(self, tokens: int, seconds: float) -> None:
        if self._size is not None:
            self._counts[self._size] = self._choosers[self._size].send(seconds / tokens)

    def remember(self) -> None:
        if self._for_replies != (self._measured.get("reply_threads", int) or self._most):
            self._measured.set("reply_threads", self._for_replies)

    def _note(self, count: int) -> None:
        if self._size != _PROMPTS:
            self._for_replies = count


def choose_threads(most: int, count: int, on_choice: Callable[[int], None]) -> Generator[int, float, None]:
    """Send it each step's seconds, and it answers with the count for the next."""
    counts = sorted({most, most * 3 // 4, most // 2, most // 4} - {0}, reverse=True)
    usual, wait, waited = 0.0, _FIRST_WAIT, 0
    while True:
        seconds = yield from _time(count, _WINDOW)
        waited += 1
        if seconds <= usual * _SLOWED and (count == most or waited < wait):
            usual = min(usual, seconds)
            continue
        before = count
        for other in counts:
            if other != before:
                trial = yield from _time(other, _TRIAL, hopeless=seconds * (1 if other < count else _SLOWED))
                if other < count and trial < seconds * _CLEAR_GAIN:  # or has what slowed the others just ended?
                    seconds = min(seconds, (yield from _time(count, _TRIAL)))
                if trial < seconds * (_CLEAR_GAIN if other < count else 1):
                    count, seconds = other, trial
                elif other < count:
                    break
        on_choice(count)
        usual, waited, wait = seconds, 0, min(2 * wait, _LONGEST_WAIT) if count == before else _FIRST_WAIT


def _time(count: int, steps: int, hopeless: float = float("inf")) -> Steps:
    """The slowest step is left out, as any may be interrupted."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < steps and min(times) < hopeless):
        times.append((yield count))
    return (sum(times) - max(times)) / (len(times) - 1)
