"""How long after it is generated a reply's last token is on screen, in a 200-message chat and in an empty one.

The clock starts when the engine reports the reply's end, and stops after Chromium has drawn the frame that holds it.
"""

import tempfile
from contextlib import closing
from pathlib import Path

from playwright.sync_api import Page, expect

from benchmarks.report import print_machine, spread, verdict
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import ChatSettings
from scripts.harness import STARTER, Server, add_exchange, chromium, link_starter

MESSAGES, TOKENS, ROUNDS, TARGET_SECONDS = 200, 128, 7, 0.3
EARLIER_REPLY = """Here is **step {number}**, with a formula, $x^{{{number}}} + \\frac{{1}}{{2}}$, and a list:

- Measure the first thing, and write it down.
- Compare it with the `second` thing.

```python
def step_{number}(values):
    return sum(value * {number} for value in values)
```"""
WATCH_FOR_THE_END = """() => {
  window.drawn = new Promise((resolve) => {
    const observer = new MutationObserver(() => {
      if (!document.querySelector("#live article[data-status=done]")) return;
      observer.disconnect();
      requestAnimationFrame(() => setTimeout(() => resolve(Date.now() / 1000)));
    });
    observer.observe(document.getElementById("live"), { childList: true, subtree: true });
  });
}"""


def make_chat(store: ChatStore, title: str, messages: int) -> str:
    chat = store.create(title, ChatSettings(sampling={"temperature": 0}, max_tokens=TOKENS))
    for number in range(messages // 2):
        reply = add_exchange(store, chat.id, f"What is step {number}?")
        store.save_reply(reply, EARLIER_REPLY.format(number=number), "done", {})
    return chat.id


def one_reply(page: Page, store: ChatStore, chat_id: str) -> tuple[float, float]:
    """The last token's delay in seconds, and the reply's tokens a second."""
    page.evaluate(WATCH_FOR_THE_END)
    page.fill("#draft textarea", "Now write a long story about a lighthouse keeper.")
    page.click("#send")
    drawn = page.evaluate("window.drawn")
    (reply,) = store.thread(chat_id, 1)
    expect(page.locator("#history .last")).to_have_attribute("data-id", str(reply.id))
    return drawn - reply.details["ended"], reply.details["tokens_per_second"]


def main(home: Path) -> int:
    print_machine()
    link_starter(home / "models")
    expect.set_options(timeout=60_000)
    delays = {}
    with (
        Server(home, f"--model={STARTER}") as server,
        closing(ChatStore(home / "data" / "chats.db")) as store,
        chromium() as browser,
    ):
        for count in (0, MESSAGES):
            chat_id, page = make_chat(store, f"{count} messages", count), browser.new_page()
            page.goto(server.url)
            expect(page.locator(".chat-item.current")).to_contain_text(f"{count} messages")
            delays[count], speeds = zip(*(one_reply(page, store, chat_id) for _ in range(ROUNDS)), strict=True)
            print(f"{count:3} earlier messages: {spread(delays[count], 3)} s, at {spread(speeds)} tokens/s")
            page.close()
    worst = max(delays[MESSAGES])
    return verdict(f"At worst {worst:.3f} s, against a target of {TARGET_SECONDS} s", worst <= TARGET_SECONDS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch)))
