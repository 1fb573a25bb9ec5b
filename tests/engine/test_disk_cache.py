"""The prefix cache on disk, from one worker to the next, over a runtime whose next token is a hash of all it holds."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.engine import prefix_cache
from loadstone.engine.disk.folders import PrefixFolders
from loadstone.engine.disk.store import DiskCache, PrefixStore
from loadstone.engine.events import Delta
from loadstone.engine.request import Request
from loadstone.engine.runtime import Adapter
from loadstone.engine.sampling import Sampling
from loadstone.engine.sequence import Sequence
from tests.engine.test_scheduler import (
    CONTEXT,
    REQUESTS,
    RUNTIMES,
    ForgetfulRuntime,
    HashingRuntime,
    Letters,
    alone,
    scheduler_of,
    vector,
)  # fmt: skip

TEXT = (0, 1, 2, 3) * 30


@pytest.fixture(autouse=True, scope="module")
def _short_texts_count():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefix_cache, "_FEWEST_TO_SAVE", 40)
        patch.setattr(prefix_cache, "_FEWEST_GAINED", 16)
        yield


class Worker:
    def __init__(self, folders, runtime=None, model="a", build="1", adapter=None):
        self.folders, runtime = folders, runtime or HashingRuntime(3, swaps=True)
        store = PrefixStore(DiskCache(folders, model, 10**6), runtime, build)
        store.use_adapter(adapter)
        self.scheduler = scheduler_of(runtime, swap_bytes=400, store=store)

    def cached(self, request=TEXT, chat="chat", **changes):
        """Whatever came from the cache, the reply must be the one that it has alone."""
        request = Request((request,), Sampling(temperature=0), 5) if isinstance(request, tuple) else request
        request, events = replace(request, **changes), []
        request = replace(request, cache_folder=self.folders.folder(request.owner, chat))
        self.scheduler.add(Sequence(request, Letters(), CONTEXT, events.append))
        while self.scheduler.busy:
            self.scheduler.step()
        assert "".join(one.text for one in events if isinstance(one, Delta) and not one.echo) == alone(request)
        return events[-1].cached_tokens

    def save(self):
        list(self.scheduler.saving(0))


@pytest.fixture
def folders(tmp_path):
    """With one text in it."""
    worker = Worker(made := PrefixFolders(tmp_path, 10**6))
    worker.cached()
    worker.save()
    return made


def files(folders):
    return sorted(path for path in folders.root.rglob("*") if path.is_file() and path.stat().st_size)


@settings(max_examples=60)
@given(st.lists(st.tuples(REQUESTS, st.sampled_from("xy"), st.booleans()), max_size=8), RUNTIMES)
def test_each_request_gets_its_own_reply_whatever_was_saved(plan, runtime):
    with tempfile.TemporaryDirectory() as root:
        worker = Worker(folders := PrefixFolders(Path(root), 10**6), runtime())
        for request, chat, restarts in plan:
            assert worker.cached(request, chat) < request.length
            if restarts:
                worker.save()
                worker = Worker(folders, runtime())


def test_it_serves_only_the_same_person_model_build_adapter_and_control_vector(folders):
    assert Worker(folders).cached(chat="another") == len(TEXT) - 1
    assert Worker(folders).cached(owner="bob") == 0
    assert Worker(folders).cached(control_vector=vector(1)) == 0
    for other in ({"model": "b"}, {"build": "2"}, {"adapter": Adapter("x", Path(), 1.0, "print")}):
        assert Worker(folders, **other).cached() == 0
    assert [path.stat().st_mode & 0o77 for path in files(folders)] == [0]


def test_a_model_that_cannot_go_back_has_its_checkpoints_saved_too(tmp_path):
    def worker():
        return Worker(PrefixFolders(tmp_path, 10**6), ForgetfulRuntime(3, swaps=True))

    (first := worker()).cached(boundaries=(60,))
    first.save()
    assert [worker().cached(text) for text in (TEXT, TEXT[:62] + (1,) * 30, TEXT[:50])] == [len(TEXT) - 6, 60, 0]


def test_a_damaged_file_is_only_a_miss(folders):
    (path,) = files(folders)
    whole, found = path.read_bytes(), set()
    flipped = (whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(0, len(whole), 3))
    for damaged in (b"", whole[:-30], whole[100:], *flipped):
        path.write_bytes(damaged)
        found.add(Worker(folders).cached())
    assert found == {0, len(TEXT) - 1}  # a zip has bytes that mean nothing, such as its dates


def test_a_later_turn_takes_the_place_of_an_earlier_one_and_the_same_turn_is_not_written_again(folders):
    before, worker = files(folders), Worker(folders)
    worker.cached()
    worker.save()
    assert files(folders) == before
    worker.cached(TEXT + (1,) * 30)
    worker.save()
    assert (len(files(folders)), files(folders) == before) == (1, False)


def test_what_a_worker_holds_of_an_erased_chat_is_never_written_even_if_the_chat_goes_on(folders):
    worker = Worker(folders)
    worker.cached((3,) * 100)
    folders.erase_chat("chat")
    worker.cached((1, 2))
    worker.save()
    assert files(folders) == []
    assert Worker(folders).cached() == 0


def test_a_chat_that_is_erased_while_it_is_being_written_leaves_nothing(tmp_path):
    runtime, folders = HashingRuntime(3, swaps=True), PrefixFolders(tmp_path, 10**6)
    runtime.write_bytes = lambda *_: (folders.folder("", "chat") / "kept").unlink()  # as far as Windows would get
    (worker := Worker(folders, runtime)).cached()
    worker.save()
    assert files(folders) == []


def test_it_keeps_to_its_limit_and_drops_what_was_used_longest_ago(folders):
    (first,) = files(folders)
    os.utime(first, (first.stat().st_atime, first.stat().st_mtime - 60))
    limited = replace(folders, most_bytes=2 * first.stat().st_size + 50)
    for letter in (1, 2):
        (worker := Worker(limited)).cached((letter,) * 120, chat=str(letter))
        worker.save()
    assert [Worker(limited).cached(text) for text in (TEXT, (1,) * 120, (2,) * 120)] == [0, 119, 119]
    os.utime(files(limited)[0], (0, 0))
    limited.make_room()
    assert len(files(limited)) == 1
    replace(folders, most_bytes=0).make_room()
    assert files(folders) == []
