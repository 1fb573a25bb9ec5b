"""Chooses how many threads write a token, by timing them.

llama.cpp's threads wait for each other hundreds of times a token. One that shares its core, or has a slow one, holds up
all the rest, and fewer threads are then faster.
"""

from collections.abc import Generator

_WINDOW, _TRIAL = 8, 4  # steps
_SLOWED, _CLEAR_GAIN = 1.6, 0.85
_FIRST_WAIT, _LONGEST_WAIT = 4, 64  # windows, before all the threads get another chance

Steps = Generator[int, float, float]  # yields a count, is sent the step's seconds, and returns the usual seconds


def choose_threads(most: int) -> Generator[int, float, None]:
    """Send it each step's seconds, and it answers with the count for the next."""
    counts = sorted({most, most * 3 // 4, most // 2, most // 4} - {0}, reverse=True)
    count, usual, wait, waited = most, 0.0, _FIRST_WAIT, 0
    while True:
        seconds = yield from _time(count, _WINDOW)
        waited += 1
        if seconds <= usual * _SLOWED and (count == most or waited < wait):
            usual = min(usual, seconds)
            continue
        before = count
        for other in counts:
            if other != before:
                trial = yield from _time(other, _TRIAL, hopeless=seconds * _SLOWED)
                if trial < seconds * (_CLEAR_GAIN if other < count else 1):
                    count, seconds = other, trial
                elif other < count:
                    break
        usual, waited, wait = seconds, 0, min(2 * wait, _LONGEST_WAIT) if count == before else _FIRST_WAIT


def _time(count: int, steps: int, hopeless: float = float("inf")) -> Steps:
    """The slowest step is left out, as any may be interrupted."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < steps and min(times) < hopeless):
        times.append((yield count))
    return (sum(times) - max(times)) / (len(times) - 1)
