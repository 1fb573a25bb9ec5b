"""`loadstone chat`, through a pipe and on a terminal."""

import os
import select
import signal
import subprocess
from contextlib import closing

import pytest

from loadstone.chat.store.chats import ChatStore
from scripts.harness import command, command_environment
from tests.support import models
from tests.support.chats import texts
from tests.support.client import wait_until
from tests.support.models import GREETING


def words(home, zoo, *flags):
    return command(home, "chat", f"--model-dir={zoo}", "--no-install", "--no-spare-worker", *flags)


def test_piped_text_gets_the_reply_alone_with_nothing_that_steers_a_terminal(tmp_path, zoo):
    models.scripted(tmp_path / "models" / "loud", ["Red", "\x1b[31m"])
    (tmp_path / "notes.txt").write_text("Notes")
    flags = "--model=loud", f"--attach={tmp_path / 'notes.txt'}", "--system=Be brief."
    done = subprocess.run(
        words(tmp_path, zoo, *flags), input=b"a\r\nb\n", env=command_environment(), capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b"Red\\x1b[31m\n")
    with closing(ChatStore(tmp_path / "data" / "chats.db")) as store:
        (chat,) = store.recent(9)
        assert (chat.settings.system_prompt, store.thread(chat.id)[0].for_model) == (
            "Be brief.",
            "<file name='notes.txt'>\nNotes\n</file>\n\na\nb",
        )


def test_a_conversation_with_commands_and_ctrl_c(tmp_path, zoo):
    ours, theirs = pytest.importorskip("pty").openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    # A shell's background job ignores Ctrl+C, and so would its children.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process, seen = subprocess.Popen(words(tmp_path, zoo, "--model=endless"), env=command_environment(), **streams), []
    signal.signal(signal.SIGINT, inherited)

    def after(typed, wanted):
        seen.clear()
        os.write(ours, typed.encode())

        def has_come():
            if select.select([ours], [], [], 0)[0]:
                seen.append(os.read(ours, 65536).decode())
            return wanted in "".join(seen)

        wait_until(has_come, 90)

    try:
        after("", ">>> ")
        after("Go\n", "tick tock tick")
        process.send_signal(signal.SIGINT)
        after("", ">>> ")
        after("/nonsense\n", "no command /nonsense")
        after("/model greeter\n", "In use: greeter")
        after('"""a\nb"""\n', "tokens/s")
        after("/again\n", "tokens/s")
        os.write(ours, b"/quit\n")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    with closing(ChatStore(tmp_path / "data" / "chats.db")) as store:
        (chat,) = store.recent(9)
        _, stopped, _, last = store.thread(chat.id)
        assert (stopped.status, texts(store, chat.id)[2:], len(last.versions)) == ("stopped", ["a\nb", GREETING], 2)
