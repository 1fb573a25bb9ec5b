"""Where checkpoints are taken and which are kept, over a runtime that cannot truncate."""

from dataclasses import replace

import numpy as np
import pytest

from loadstone.engine.request import Request
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.state_checkpoints import RESERVED_CHECKPOINTS, StateCheckpoints
from loadstone.generation.boundaries import user_offsets
from loadstone.message import Message, ToolResult
from tests.engine.test_scheduler import CONTEXT, ForgetfulRuntime, Letters, finish, scheduler_of

SYSTEM = (0,) * 40


def chat(*messages, **more):
    """After SYSTEM. Each message is a letter and a length."""
    tokens = SYSTEM + tuple(letter for letter, length in messages for _ in range(length))
    return Request((tokens,), max_tokens=3, boundaries=(len(SYSTEM), len(tokens) - messages[-1][1]), **more)


def cached(scheduler, *requests):
    return [finish(scheduler, request).cached_tokens for request in requests]


def test_a_regenerate_an_edit_and_a_new_chat_each_find_their_checkpoint():
    first = chat((1, 30), (2, 20))
    later = first, chat((1, 30), (3, 20)), chat((2, 20)), chat((2, 20), owner="another")
    assert cached(Scheduler(ForgetfulRuntime(3)), first, *later) == [0, 84, 70, 40, 0]


def test_a_long_message_that_is_changed_near_its_end_is_not_read_again():
    first = chat((1, 80))
    edited = replace(first, prompt=((*first.tokens[:-20], *(2,) * 20),))
    assert cached(Scheduler(ForgetfulRuntime(3)), first, edited) == [0, 90]


def test_texts_with_no_boundaries_learn_where_they_fork_and_share_a_soft_prompt():
    texts = [Request((SYSTEM + (letter,) * 60,), max_tokens=1) for letter in (1, 2, 3)]
    assert cached(Scheduler(ForgetfulRuntime(3)), *texts) == [0, 0, 40]
    behind_rows = [Request((np.ones((20, 1), np.float32), (letter,) * 60), max_tokens=1) for letter in (1, 2)]
    assert cached(Scheduler(ForgetfulRuntime(3)), *behind_rows) == [0, 20]


def test_replies_to_one_prompt_share_most_of_its_reading():
    scheduler, ends = Scheduler(ForgetfulRuntime(3)), [[], [], []]
    for own in ends:
        scheduler.add(Sequence(Request(((0,) * 100,), max_tokens=3), Letters(), CONTEXT, own.append))
    while scheduler.busy:
        scheduler.step()
    assert min(own[-1].cached_tokens for own in ends[1:]) > 70


def test_a_parked_chat_can_still_be_edited():
    scheduler = scheduler_of(ForgetfulRuntime(3, swaps=True), swap_bytes=20_000)
    other = Request(((3,) * 150,), max_tokens=1)  # it leaves no room in the context
    assert cached(scheduler, chat((1, 50), (2, 20)), other, chat((1, 50), (3, 20))) == [0, 0, 90]


@pytest.mark.parametrize(("swap_bytes", "most"), [(0, RESERVED_CHECKPOINTS), (16_000, RESERVED_CHECKPOINTS + 8)])
def test_they_keep_to_their_memory_and_the_system_prompts_outlasts_a_long_chat(swap_bytes, most):
    runtime = ForgetfulRuntime(3, swaps=True)
    scheduler, counts = scheduler_of(runtime, swap_bytes=swap_bytes), []
    for turns in range(1, 8):
        finish(scheduler, chat(*((1 + turn % 2, 16) for turn in range(turns))))
        counts.append(len(runtime.checkpoints))
    assert most // 2 < max(counts) <= most
    assert cached(scheduler, chat((3, 20))) == [40]
    scheduler.forget()
    assert not runtime.checkpoints


def test_a_long_prompt_gets_some_on_the_way_only_where_there_is_room():
    def planned(spare_bytes):
        return StateCheckpoints(1000, spare_bytes).plan([0] * 9999, "", 0, 0, (100, 9900))

    assert planned(0) == [100, 9900, 9994]
    assert planned(8000) == [100, 2048, 4096, 6144, 8192, 9900, 9994]


def test_a_message_is_found_after_those_before_it_whatever_else_says_the_same():
    messages = [
        Message("system", "Say ok."), Message("user", " ok "), Message("assistant", "<think>Hm</think>Fine"),
        Message("user", "ok"), Message("user", parts=[ToolResult("1", "ok")]),
    ]  # fmt: skip
    assert user_offsets("S: Say ok. U: ok A: Fine U: ok T: ok A:", messages) == [14, 28]
