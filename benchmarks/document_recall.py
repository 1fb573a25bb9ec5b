"""Trains a document into a deep prefix, then asks llama.cpp questions on it that the training is not given.

    python -m benchmarks.document_recall [DOCUMENT QUESTIONS] [flags for `softprompt train`]

QUESTIONS is JSONL, with a `question` and what its right `answer_has`. The default is data/observatory.txt.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.report import print_machine, verdict
from benchmarks.soft_prompt_runs import DATA, UNSEEN
from loadstone.units import format_bytes
from scripts.harness import STARTER, Server, command, command_environment, link_starter

MOST_SECONDS, SHORT_DOCUMENT, LEAST_SHARE, LEAST_KEPT = 600, 3000, 0.8, 5 / 6  # a short one, in characters
EARLIER_TURNS = (
    {"role": "system", "content": "You are a helpful assistant."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hello! How can I help you today?"},
    {"role": "user", "content": "What is the capital of Spain?"},
    {"role": "assistant", "content": "The capital of Spain is Madrid."},
)


def train(home: Path, document: Path, flags: Sequence[str]) -> tuple[float, int]:
    """The whole command's seconds, and the most memory that its processes held together."""
    words = command(home, "softprompt", "train", "document", f"--model={STARTER}", f"--document={document}", *flags)
    started, most = time.perf_counter(), 0
    with subprocess.Popen(words, env=command_environment()) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                own = psutil.Process(process.pid)
                most = max(most, sum(one.memory_info().rss for one in (own, *own.children(recursive=True))))
            time.sleep(0.5)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.perf_counter() - started, most


def count_right(server: Server, label: str, patterns: Mapping[str, str], prefix: str | None, *before: Any) -> int:
    def is_right(question: str) -> bool:
        reply = server.client.chat.completions.create(
            model="",
            messages=[*before, {"role": "user", "content": question}],
            max_tokens=64,
            temperature=0,
            extra_body={"soft_prompt": prefix},
        )
        return bool(re.search(rf"\b({patterns[question]})", reply.choices[0].message.content or "", re.IGNORECASE))

    first, *others = patterns
    right = int(is_right(first))  # alone, so that the others find what comes before them in the cache
    with ThreadPoolExecutor(8) as pool:
        right += sum(pool.map(is_right, others))
    print(f"{label:44} {right} of {len(patterns)}")
    return right


def main(home: Path, document: Path, questions: Path, flags: Sequence[str]) -> int:
    print_machine()
    link_starter(home / "models")
    text, records = document.read_text("utf-8").strip(), map(json.loads, questions.read_text("utf-8").splitlines())
    own = {record["question"]: re.escape(record["answer_has"]) for record in records}
    general = {question: fact for question, fact in UNSEEN.items() if fact}
    seconds, memory = train(home, document, flags)
    print(f"\nTrained in {seconds:.0f} s, in at most {format_bytes(memory)}.")
    with Server(home) as server:
        server.load(STARTER, loader="llama.cpp", context_length=8192)
        whole = count_right(server, "The whole text", own, None, {"role": "system", "content": text})
        prefix = count_right(server, "The prefix", own, "document")
        count_right(server, "The prefix, as a chat's third message", own, "document", *EARLIER_TURNS)
        count_right(server, "Nothing", own, None)
        known = count_right(server, "General questions, with nothing", general, None)
        kept = count_right(server, "General questions, with the prefix", general, "document")
    missed = verdict(
        f"{prefix} right against the text's {whole}; target {LEAST_SHARE:.0%}", prefix >= LEAST_SHARE * whole
    )
    missed |= verdict(f"{kept} of {known} general answers kept; target five in six", kept >= LEAST_KEPT * known)
    if len(text) < SHORT_DOCUMENT:
        missed |= verdict(f"{seconds:.0f} s, against a target of {MOST_SECONDS}", seconds < MOST_SECONDS)
    return missed


if __name__ == "__main__":
    paths = [Path(word) for word in sys.argv[1:] if not word.startswith("-")]
    chosen, its_questions = paths or (DATA / "observatory.txt", DATA / "observatory.jsonl")
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(Path(scratch), chosen, its_questions, sys.argv[1 + len(paths) :]))
