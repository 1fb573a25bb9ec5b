"""Tokens a second on a GGUF: alone, in the browser, with speculation, and eight at once."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from playwright.sync_api import expect

from benchmarks.engine import peers
from benchmarks.engine.bare import Bare
from benchmarks.engine.files import Subject
from benchmarks.engine.peers import Endpoint
from benchmarks.engine.timing import as_chat, by_turns, fastest, judge, stream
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
GIVEN_TEXTS = {
    "quoting": f"Repeat this text word for word.\n\n{TEXT}",
    "rewriting": f"Rewrite this text with its spelling corrected.\n\n{MISSPELT}",
}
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


def plain_speed(endpoint: Endpoint, tokens: int, **more: object) -> float:
    reply = stream(endpoint, as_chat(STORY), tokens, **more)
    if reply.tokens != tokens:
        raise RuntimeError(f"{endpoint} wrote {reply.tokens} tokens, not {tokens}.")
    return reply.speed


def _peers(stack: ExitStack, subject: Subject, slots: int) -> dict[str, Endpoint]:
    return {
        "Ollama": stack.enter_context(peers.ollama([subject.gguf], slots))[0],
        "llama-server": stack.enter_context(peers.llama_server(subject.gguf, slots)),
        "llama_cpp.server": stack.enter_context(peers.python_server(subject.gguf)),
    }


def reply(subject: Subject) -> int:
    """Reply speed with speculation off, and the memory that it takes."""
    with ExitStack() as stack:
        own = peers.loaded(stack.enter_context(peers.loadstone(subject.gguf.parent)), subject.gguf.name)
        others, bare = _peers(stack, subject, 1), stack.enter_context(closing(Bare(subject.gguf)))
        variants = {
            "the bare loop": partial(bare.speed, [as_chat(STORY)], subject.tokens),
            "Loadstone": partial(plain_speed, own, subject.tokens, speculation=False),
        } | {name: partial(plain_speed, endpoint, subject.tokens) for name, endpoint in others.items()}
        figures = by_turns(variants, 9, "tokens/s")
        worker, server = (peak_memory(one.pid) for one in (own, others["llama-server"]))
    memory = (
        f"  Peak memory: the worker {worker / MIB:.0f} MiB, llama-server {server / MIB:.0f} MiB, at most 100 MB more"
    )
    return (
        judge(figures, "Loadstone", "the bare loop", least=0.95)
        # Every peer runs llama.cpp's kernels, so the bare loop's own lead over the fastest is the ceiling.
        | judge(figures, "Loadstone", fastest(figures, [*others]), least=1.2)
        | verdict(memory, worker <= server + 100e6)
    )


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
    """Guessing from the context: on a given text, and on free text."""
    if not subject.writes_sense:
        print("  Random weights neither quote nor write free text.")
        return 0
    missed = 0
    with peers.loadstone(subject.gguf.parent) as server, closing(Bare(subject.gguf)) as bare:
        own = peers.loaded(server, subject.gguf.name)
        for name, message in GIVEN_TEXTS.items():
            prompt = as_chat(message)
            print(f"  It writes: {(first := stream(own, prompt, 128)).text[:90]!r}, {first.tokens} tokens")
            variants = {
                name: partial(lambda text: stream(own, text, 128).speed, prompt),
                "the bare loop": partial(bare.speed, [prompt], first.tokens),
            }
            # On a CPU a check of 4 tokens costs about 2.4 steps, so only long runs pay, and a rewrite has few.
            missed |= judge(by_turns(variants, 7, "tokens/s"), name, "the bare loop", least=1.4)

        def free_text(guessing: bool) -> float:
            options = {"speculation": guessing, "temperature": 0.7, "min_p": 0.05, "seed": 1}
            return statistics.harmonic_mean([stream(own, as_chat(text), 96, **options).speed for text in FREE_TEXTS])

        variants = {"free text, on": partial(free_text, True), "free text, off": partial(free_text, False)}
        return missed | judge(by_turns(variants, 9, "tokens/s"), "free text, on", "free text, off", least=0.97)


def streams(subject: Subject) -> int:
    """Eight replies at once, from the first request to the last token."""
    tokens = subject.tokens // 2

    def summed(endpoint: Endpoint, **more: object) -> float:
        with ThreadPoolExecutor(len(OPENINGS)) as pool:
            replies = list(pool.map(lambda prompt: stream(endpoint, prompt, tokens, **more), OPENINGS))
        return sum(one.tokens for one in replies) / (max(one.last for one in replies) - min(x.sent for x in replies))

    with ExitStack() as stack:
        own = peers.loaded(stack.enter_context(peers.loadstone(subject.gguf.parent)), subject.gguf.name)
        others, bare = _peers(stack, subject, len(OPENINGS)), stack.enter_context(closing(Bare(subject.gguf)))
        variants = {
            "one stream": partial(plain_speed, own, subject.tokens, speculation=False),
            "Loadstone": partial(summed, own, speculation=False),
            "the bare loop, 8 in a batch": partial(bare.speed, OPENINGS, tokens),
        } | {name: partial(summed, endpoint) for name, endpoint in others.items()}
        figures = by_turns(variants, 5, "tokens/s")
    ceiling = [a / b for a, b in zip(figures["Loadstone"], figures["the bare loop, 8 in a batch"], strict=True)]
    print(f"  Loadstone / the bare loop: {spread(ceiling, 2)}")
    # At 4 bits, two cores are limited by arithmetic, and even the bare loop's batch gains little.
    return judge(figures, "Loadstone", "one stream", least=2) | judge(
        figures, "Loadstone", fastest(figures, [*others]), least=1
    )
