"""Tokens a second on a GGUF: alone, in a long chat, in the browser, with speculation, and eight at once."""

import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

from playwright.sync_api import expect

from benchmarks.engine import peers
from benchmarks.engine.bare import Bare
from benchmarks.engine.files import Subject
from benchmarks.engine.peers import Endpoint
from benchmarks.engine.timing import as_chat, by_turns, judge, stream
from benchmarks.report import spread, verdict
from loadstone.chat.store.chats import ChatStore
from loadstone.chat.store.records import ChatSettings
from loadstone.hardware import peak_memory
from loadstone.units import MIB
from scripts.harness import chromium

STORY = "Write a long story about a lighthouse keeper."
FREE_TEXTS = (STORY, "Explain in detail how bread is made.", "Give me advice for a long walk in the mountains.")
TEXT = (
    "The harbour town wakes early. Before dawn the fishing boats leave the quay, and the bakers light their ovens. By "
    "seven the market square is full of stalls that sell bread, cheese, apples and fresh herring. Children walk to "
    "school along the sea wall, where gulls wait for crumbs. At noon the ferry arrives from the islands with visitors, "
    "parcels and the weekly newspaper. In the afternoon the wind usually rises, so the sailing club moves its lessons "
    "into the sheltered bay. When the sun sets, the boats return, the nets are hung up to dry, and the old lighthouse "
    "begins to turn."
)
MISSPELT = TEXT.replace("market", "markit").replace("arrives", "arives").replace("sheltered", "shelterd")
CODE = """def summarize(orders):
    total = 0
    largest = None
    for order in orders:
        price = order["quantity"] * order["unit_price"]
        if order["country"] != "home":
            price = price + order["shipping"]
        if largest is None or price > largest:
            largest = price
        total = total + price
    average = total / len(orders) if orders else 0
    return {"total": total, "largest": largest, "average": average}
"""
# Each with the start of its reply, as so small a model may chat instead, and the target.
GIVEN_TEXTS = {
    "quoting": (f"Repeat this text word for word.\n\n{TEXT}", "The harbour", 1.8),
    "editing prose": (f"Rewrite this text with its spelling corrected.\n\n{MISSPELT}", "The harbour", 1.4),
    "editing code": (f"Rename the variable price to cost.\n\n```python\n{CODE}```", "```python\ndef", 1.4),
}
WORDS = [word for word in TEXT.split() if word.isalpha() and word.islower() and len(word) < 6]  # a token each
OPENINGS = [
    f"Once upon a time, a {who} lived" for who in ("king", "fox", "girl", "cook", "bear", "poet", "cat", "monk")
]
WATCH = """() => {
  window.watched = new Promise((resolve) => {
    const live = document.getElementById("live");
    let first = null;
    const drawn = (then) => requestAnimationFrame(() => setTimeout(() => then(performance.now() / 1000)));
    const observer = new MutationObserver(() => {
      if (first === null && live.querySelector(".body")?.textContent) first = new Promise(drawn);
      if (!live.querySelector("article[data-status=done]")) return;
      observer.disconnect();
      drawn(async (last) => resolve(last - (await first)));
    });
    observer.observe(live, { childList: true, subtree: true });
  });
}"""


def unseen_text(tokens: int) -> str:
    return " ".join(random.choices(WORDS, k=tokens))


def plain_speed(endpoint: Endpoint, tokens: int, **more: object) -> float:
    reply = stream(endpoint, as_chat(STORY), tokens, **more)
    if reply.tokens != tokens:
        raise RuntimeError(f"{endpoint} wrote {reply.tokens} tokens, not {tokens}.")
    return reply.speed


@contextmanager
def both(subject: Subject, *flags: str) -> Iterator[tuple[Endpoint, Endpoint]]:
    """Loadstone and llama-server."""
    with peers.loadstone(subject.gguf.parent) as server, peers.llama_server(subject.gguf, *flags) as theirs:
        yield peers.loaded(server, subject.gguf.name, context_length=peers.CONTEXT), theirs


def reply(subject: Subject) -> int:
    """One reply with speculation off, and the memory that it takes."""
    with both(subject) as (own, theirs), closing(Bare(subject.gguf)) as bare:
        variants = {
            "the bare loop": partial(bare.speed, [as_chat(STORY)], subject.tokens),
            "Loadstone": partial(plain_speed, own, subject.tokens, speculation=False),
            "llama-server": partial(plain_speed, theirs, subject.tokens),
        }
        figures = by_turns(variants, 11, "tokens/s")
        worker, server = (peak_memory(one.pid) for one in (own, theirs))
    memory = f"  Peak memory: the worker {worker / MIB:.0f} MiB, llama-server {server / MIB:.0f} MiB"
    return (
        judge(figures, "Loadstone", "the bare loop", least=0.95)
        | judge(figures, "Loadstone", "llama-server", least=1)
        | verdict(f"{memory}, at most 100 MB more", worker <= server + 100e6)
    )


def long_chat(subject: Subject) -> int:
    """Reading 2,000 new tokens, a reply deep in them, and a short chat's reply with those in the cache."""
    never_end = {"logit_bias": {"0": -100, "1": -100, "2": -100}, "speculation": False}
    tokens, prompts = subject.tokens // 2, dict[Endpoint, str]()

    def reading(endpoint: Endpoint) -> float:
        prompts[endpoint] = f"{unseen_text(2000)}\n{STORY}"
        return 2012 / stream(endpoint, prompts[endpoint], 1).wait

    def deep(endpoint: Endpoint) -> float:
        return stream(endpoint, prompts[endpoint], tokens, **never_end).speed

    with both(subject) as (own, theirs), peers.loadstone(subject.gguf.parent) as other:
        named, missed = {"Loadstone": own, "llama-server": theirs}, 0
        for title, measure, rounds in (("reading", reading, subject.rounds // 2), ("deep", deep, 7)):
            figures = by_turns(
                {f"{name}, {title}": partial(measure, one) for name, one in named.items()}, rounds, "tokens/s"
            )
            missed |= judge(figures, f"Loadstone, {title}", f"llama-server, {title}", least=1)
        fresh = peers.loaded(other, subject.gguf.name, context_length=peers.CONTEXT)
        variants = {"beside idle chats": own, "in an empty cache": fresh}
        speeds = {name: partial(plain_speed, one, tokens, speculation=False) for name, one in variants.items()}
        return missed | judge(by_turns(speeds, 7, "tokens/s"), *variants, least=0.95)


def browser(subject: Subject) -> int:
    """The same reply in Chromium, from the frame with its first text to the frame with its last."""
    with peers.loadstone(subject.gguf.parent) as server, chromium() as running:
        own, page = peers.loaded(server, subject.gguf.name, speculation="off"), running.new_page()

        def watched() -> float:
            with closing(ChatStore(server.home / "data" / "chats.db")) as store:
                chat = store.create("Timed", ChatSettings(sampling={"temperature": 0}, max_tokens=2 * subject.tokens))
                page.add_init_script("sessionStorage.clear()")
                page.goto(server.url)
                expect(page.locator(".chat-item.current")).to_be_visible(timeout=60_000)
                page.fill("#draft textarea", STORY)
                page.wait_for_timeout(1500)
                page.evaluate(WATCH)
                page.click("#send")
                seconds = page.evaluate("window.watched")
                page.goto("about:blank")
                page.wait_for_timeout(500)
                return float((store.thread(chat.id)[-1].details["reply_tokens"] - 1) / seconds)

        over_http = lambda: stream(own, as_chat(STORY), 2 * subject.tokens).speed  # noqa: E731
        figures = by_turns({"in Chromium": watched, "over HTTP": over_http}, 11, "tokens/s")
    return judge(figures, "in Chromium", "over HTTP", least=0.85)


def speculation(subject: Subject) -> int:
    """Drafting from the context, against llama-server as it comes and in its n-gram mode; and on free text."""
    if not subject.writes_sense:
        print("  Random weights neither quote nor write free text.")
        return 0
    missed = 0
    with both(subject) as (own, plain), peers.llama_server(subject.gguf, "--spec-type", "ngram-simple") as ngrams:
        for name, (message, opening, target) in GIVEN_TEXTS.items():
            prompt = as_chat(message) + opening
            print(f"  It writes: {(first := stream(own, prompt, 256, store=False)).text[:90]!r}, {first.tokens} tokens")
            # With nothing stored, no round can draft from an earlier one.
            variants = {name: own, "llama-server": plain, "its n-gram mode": ngrams}
            speed = partial(lambda text, endpoint: stream(endpoint, text, 256, store=False).speed, prompt)
            figures = by_turns({title: partial(speed, one) for title, one in variants.items()}, 5, "tokens/s")
            missed |= judge(figures, name, "llama-server", least=target)
            missed |= judge(figures, name, "its n-gram mode", least=1)

        def free_text(guessing: bool) -> float:
            options = {"speculation": guessing, "temperature": 0.7, "min_p": 0.05, "seed": 1}
            return statistics.harmonic_mean([stream(own, as_chat(text), 96, **options).speed for text in FREE_TEXTS])

        texts = {"free text, on": partial(free_text, True), "free text, off": partial(free_text, False)}
        return missed | judge(by_turns(texts, 5, "tokens/s"), *texts, least=0.97)


def streams(subject: Subject) -> int:
    """Eight replies at once, from the first request to the last token."""
    tokens = subject.tokens // 2

    def summed(endpoint: Endpoint, **more: object) -> float:
        with ThreadPoolExecutor(len(OPENINGS)) as pool:
            replies = list(pool.map(lambda prompt: stream(endpoint, prompt, tokens, **more), OPENINGS))
        return sum(one.tokens for one in replies) / (max(one.last for one in replies) - min(x.sent for x in replies))

    with both(subject) as (own, theirs), closing(Bare(subject.gguf)) as bare:
        variants = {
            "Loadstone": partial(summed, own, speculation=False),
            "llama-server": partial(summed, theirs),
            "the bare loop, 8 in a batch": partial(bare.speed, OPENINGS, tokens),
        }
        figures = by_turns(variants, 7, "tokens/s")
    ceiling = [a / b for a, b in zip(figures["Loadstone"], figures["the bare loop, 8 in a batch"], strict=True)]
    print(f"  Loadstone / the bare loop: {spread(ceiling, 2)}")
    return judge(figures, "Loadstone", "llama-server", least=1.1)
