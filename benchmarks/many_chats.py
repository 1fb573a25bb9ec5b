"""Start-up, opening, search and streaming in Chromium, with 10,000 chats and one of 2,000 messages against 100 of 20.

Half of the chats are in a project. Each clock stops after the frame that shows the result. The two sizes take turns,
a round at a time.
"""

import json
import pydoc_data.topics
import random
import re
import statistics
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from playwright.sync_api import Browser, Page

from benchmarks.report import print_machine, spread, verdict
from loadstone.chat.importers.chats import import_chats
from loadstone.chat.store.chats import ChatStore
from scripts.harness import STARTER, Server, chromium, link_starter

SIZES = {"small": (100, 20), "large": (10_000, 2_000)}  # chats of 20 messages, and the newest chat's messages
ROUNDS, TARGET = 5, 2
CONTEXT, TOKENS = 512, 64  # both chats overflow it, so the model has as much to read in each
QUERIES = {
    "one letter": "t",
    "a common word": "the",
    "half a word": "objec",
    "a rare word": "zebrafish",
    "Japanese": "東京",
}
WORDS = re.findall(r"[a-z]+", " ".join(pydoc_data.topics.topics.values()).lower())  # English, at its own frequencies
TIMED = """async ([action, goal]) => {
  const started = performance.now();
  eval(action);
  while (!eval(goal)) await new Promise((resolve) => setTimeout(resolve, 5));
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return (performance.now() - started) / 1000;
}"""


def make_chat(number: int, messages: int) -> dict[str, object]:
    draw = random.Random(number)
    texts = [" ".join(draw.choices(WORDS, k=60 if at % 2 else 12)) for at in range(messages)]
    if number % 4 == 3:  # with no spaces
        texts = ["".join(chr(0x4E00 + zlib.crc32(word.encode()) % 3000) for word in text.split()) for text in texts]
    texts[1] += " zebrafish 私は東京に住む" * (number == 50)
    texts[-1] += f" end{number}."
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


def fill(home: Path, count: int, longest: int) -> None:
    link_starter(home / "models")
    (home / "data").mkdir()
    with closing(ChatStore(home / "data" / "chats.db")) as store:
        chats = [make_chat(number, 20) for number in range(1, count + (longest > 20))] + [make_chat(0, longest)]
        newest = import_chats(store, {"chats.json": json.dumps(chats).encode()}).keys[-1]
        project_id = store.projects.create("Half of them").id
        with store.database.transaction() as db:
            db.execute("UPDATE chats SET project_id = ? WHERE rowid % 2 AND id != ?", (project_id, newest))
        store.change_settings(
            newest, {"max_tokens": TOKENS, "sampling": {"temperature": 0}, "reply_start": "Once upon"}
        )


def timed(page: Page, action: str, goal: str) -> float:
    page.wait_for_timeout(500)
    return float(page.evaluate(TIMED, [action, goal]))


def one_round(home: Path, browser: Browser) -> Iterator[tuple[str, float]]:
    started = time.perf_counter()
    with Server(home, "--no-spare-worker") as server, browser.new_page() as page:
        page.goto(server.url)
        page.wait_for_selector("#history .last")
        yield "Start-up, to the newest chat on screen", time.perf_counter() - started

        shows_newest = "document.querySelector('#history').textContent.includes('end0.')"
        project, newest = (f"document.querySelector('{item} .chat-title')" for item in (".project", "h2 + .chat-item"))
        yield "Opening the project", timed(page, f"{project}.click()", "document.querySelector('#project-page time')")
        yield "Opening the newest chat", timed(page, f"{newest}.click()", shows_newest)

        for label, query in QUERIES.items():
            typed = f"Object.assign(window['chat-search'], {{value: '{query}'}}).dispatchEvent(new Event('input'))"
            yield f"Search for {label}", timed(page, typed, "document.querySelector('.hit')")
            page.fill("#chat-search", "")

        server.load(STARTER, context_length=CONTEXT)
        for label in ("the first reply", "the next"):
            page.fill("#draft textarea", "Write a long story about a lighthouse keeper.")
            page.wait_for_timeout(2000)
            sent = "document.querySelector('#send').click()"
            yield f"Streaming {label}", timed(page, sent, "document.querySelector('#live [data-status=done]')")
            page.wait_for_selector("#history .last")
        server.unload()
    with closing(ChatStore(home / "data" / "chats.db")) as store, store.tree(store.recent(1)[0].id) as tree:
        added = tree.path(tree.head, 4)
        assert [one.details["reply_tokens"] for one in added[1::2]] == [TOKENS] * 2
        tree.move_head(added[0].parent_id)


def main(scratch: Path) -> int:
    print_machine()
    for size, (count, longest) in SIZES.items():
        fill(scratch / size, count, longest)
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with chromium() as browser:
        for size in [*SIZES] * ROUNDS:
            for label, taken in one_round(scratch / size, browser):
                seconds[label][size].append(taken)
    ratios = []
    for label, times in seconds.items():
        ratios.append(statistics.median(times["large"]) / statistics.median(times["small"]))
        print(f"{label:40} {spread(times['small'], 3)} s   {spread(times['large'], 3)} s   {ratios[-1]:.2f} times")
    return verdict(f"At worst {max(ratios):.2f} times as long, against a target of {TARGET}", max(ratios) <= TARGET)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        raise SystemExit(main(Path(folder)))
