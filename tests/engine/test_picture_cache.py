"""The scheduler around a picture's encoding, with a runtime that only hashes what it reads."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from loadstone.engine.events import End, Failure
from loadstone.engine.pictures import PictureCache, PictureSegment, Tile
from loadstone.engine.request import Request
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.errors import BadFileError
from loadstone.message import Image
from tests.engine.test_scheduler import HashingRuntime, Letters


class Encoder:
    def __init__(self):
        self.asked, self.may_finish = [], threading.Event()
        self.may_finish.set()

    def encode(self, image, index):
        self.asked.append(image.data)
        self.may_finish.wait()
        if image.data == b"bad":
            raise BadFileError("No good.")
        return {index: np.full((10, 4), len(image.data), np.float32)}


def picture(data):
    return PictureSegment(Image(data), Tile(0, 10))


@pytest.fixture
def seeing():
    runtime = HashingRuntime(3)
    runtime.facts, runtime.pictures = replace(runtime.facts, sees=True, device="CPU"), Encoder()
    scheduler = Scheduler(runtime)

    def add(*prompt, owner=""):
        events = []
        scheduler.add(sequence := Sequence(Request(prompt, max_tokens=3, owner=owner), Letters(), 200, events.append))
        return sequence, events

    return scheduler, runtime.pictures, add


def finish(scheduler):
    while scheduler.busy:
        scheduler.step()


def test_a_picture_is_encoded_once_for_each_person_wherever_it_stands(seeing):
    scheduler, encoder, add = seeing
    for start, owner in (((1,), "ann"), ((2, 3), "ann"), ((1,), "bob")):
        add(start, picture(b"one"), (4,), picture(b"one"), (5,), owner=owner)
        finish(scheduler)
    assert encoder.asked == [b"one", b"one"]


def test_other_replies_and_a_cancel_do_not_wait_for_the_encoder(seeing):
    scheduler, encoder, add = seeing
    encoder.may_finish.clear()
    (slow, its_events), (plain, events) = add((1,), picture(b"one"), (2,)), add((3, 4))
    while not plain.done:
        scheduler.step()
    scheduler.cancel(slow)
    assert (events[-1].reason, its_events[-1].reason, encoder.asked) == ("length", "cancelled", [b"one"])
    encoder.may_finish.set()


def test_a_picture_that_fails_ends_its_own_reply_alone(seeing):
    scheduler, _, add = seeing
    (_, bad), (_, good) = add((1,), picture(b"bad"), (2,)), add((1,), picture(b"good"), (2,))
    finish(scheduler)
    assert (type(bad[-1]), type(good[-1])) == (Failure, End)


def test_the_least_recently_used_make_room():
    cache = PictureCache(encoder := Encoder(), in_background=False, most_bytes=2 * 10 * 4 * 4)
    for data in (b"a", b"b", b"a", b"c", b"a", b"b"):
        assert cache.embeds(picture(data), "") is not None
    assert encoder.asked == [b"a", b"b", b"c", b"b"]
