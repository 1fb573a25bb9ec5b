"""Trains the built-in example, then asks whether the style holds on unseen questions, and what it costs."""

import re
import statistics
import tempfile
from pathlib import Path

from benchmarks.reply_speed import over_http
from benchmarks.report import print_machine, spread, verdict
from benchmarks.soft_prompt_runs import UNSEEN, timed_training
from scripts.harness import STARTER, Server, link_starter

MOST_SECONDS, LEAST_IN_STYLE, LEAST_SPEED, ROUNDS = 180, 0.9, 0.97, 40
IN_STYLE = re.compile(r"Arr\b.*\b(matey|be|ye|yer)\b", re.DOTALL)  # it opens as a pirate would, and goes on so


def ask_all(server: Server, soft_prompt: str | None) -> tuple[float, int]:
    """Prints how the replies went. Returns the share that is in the style, and how many facts are right."""
    replies = {
        question: server.client.chat.completions.create(
            model="", messages=[{"role": "user", "content": question}], max_tokens=40, temperature=0,
            extra_body={"soft_prompt": soft_prompt},
        ).choices[0].message.content or ""
        for question in UNSEEN
    }  # fmt: skip
    styled = sum(bool(IN_STYLE.match(reply)) for reply in replies.values())
    right = [bool(re.search(fact, replies[question], re.IGNORECASE)) for question, fact in UNSEEN.items() if fact]
    label = f"{server.info()['runtime']}, {'with' if soft_prompt else 'without'} it"
    print(f"{label:18} {styled} of {len(replies)} in the style; {sum(right)} of {len(right)} facts right")
    return styled / len(replies), sum(right)


def speed_ratio(server: Server) -> float:
    """Pairs of replies, in either order by turns. The median of their ratios resists a slow spell of the machine."""
    pairs = []
    for number in range(ROUNDS + 1):
        pairs.append({name: over_http(server, name) for name in ((None, "pirate") if number % 2 else ("pirate", None))})
    del pairs[0]  # it warms up
    for name in (None, "pirate"):
        print(f"{'With' if name else 'Without':8} {spread([pair[name] for pair in pairs])} tokens/s")
    return statistics.median(pair["pirate"] / pair[None] for pair in pairs)


def main(home: Path) -> int:
    print_machine()
    link_starter(home / "models")
    seconds = timed_training(home, "pirate", "--example")
    missed = verdict(f"Trained in {seconds:.0f} s, against a target of {MOST_SECONDS}", seconds < MOST_SECONDS)
    with Server(home) as server:
        server.load(STARTER, loader="fp32")
        on_torch = ask_all(server, "pirate")
        server.load(STARTER, loader="llama.cpp")
        on_ggml, plain = ask_all(server, "pirate"), ask_all(server, None)
        styled, right = map(min, on_torch, on_ggml)
        missed |= verdict("The style holds on both runtimes", styled - plain[0] >= LEAST_IN_STYLE)
        missed |= verdict("It costs at most one right answer", right >= plain[1] - 1)
        ratio = speed_ratio(server)
    return missed | verdict(f"{ratio:.3f} of the speed without it, against {LEAST_SPEED}", ratio >= LEAST_SPEED)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch)))
