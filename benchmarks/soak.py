"""32 clients for 10 minutes, with cancels, disconnects and model switches. Give another number of minutes to change it.

Each client has a prompt and a forced token of its own. The tokens' log-probabilities depend on all of the prompt, so
they show whether a reply was computed from another client's text.
"""

import asyncio
import json
import pydoc_data.topics
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import httpx2
import psutil

from benchmarks.report import print_machine, verdict
from loadstone.units import MIB
from scripts.harness import ROOT, Server

CLIENTS, TOKENS, TOLERANCE = 32, 24, 0.2
MODELS = {"llama-fp16": "llama.cpp", "llama-gptq-4bit-g32": "llama.cpp", "gpt2-fp16": "fp32"}
TEXT = " ".join(pydoc_data.topics.topics["class"].split())
Reference = dict[tuple[str, int], tuple[str, list[float]]]


def request_of(client: int) -> dict[str, Any]:
    prompt = TEXT[:40] + TEXT[client * 60 : client * 60 + 60 + client]  # the same start, which they share in the cache
    return {"prompt": prompt, "max_tokens": TOKENS, "logit_bias": {300 + client: 100}, "logprobs": 0, "temperature": 0}


def distance(scores: list[float], wanted: list[float]) -> float:
    return max(abs(one - other) for one, other in zip(scores, wanted, strict=False))


def references(server: Server) -> Reference:
    """Also prints how often the check notices a reply that was computed from the next client's prompt."""
    found, noticed = {}, 0

    def answer(body: dict[str, Any]) -> tuple[str, list[float]]:
        (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
        return choice["text"], choice["logprobs"]["token_logprobs"]

    for name, loader in MODELS.items():
        server.load(name, loader=loader, threads=1)
        for client in range(CLIENTS):
            found[name, client] = answer(request_of(client))
            mixed_up = answer(request_of(client) | {"prompt": request_of(client + 1)["prompt"]})
            noticed += distance(mixed_up[1], found[name, client][1]) > TOLERANCE
    print(f"Of {len(found)} prompts that were mixed up on purpose, {noticed} were noticed.")
    return found


async def ask(http: httpx2.AsyncClient, client: int, wanted: Reference, draw: random.Random) -> str:
    """How it ended."""
    way = draw.choices(["whole", "stream", "cancel", "disconnect"], [4, 4, 1, 1])[0]
    body = request_of(client) | {
        "stream": way != "whole",
        "model": draw.choice([*MODELS]) if draw.random() < 0.003 else "",
    }
    answers = []
    try:
        async with asyncio.timeout(draw.uniform(0, 0.3) if way == "disconnect" else 120):
            async with http.stream("POST", "/v1/completions", json=body) as response:
                async for line in response.aiter_lines():
                    if (data := line.removeprefix("data: ")) not in ("", "[DONE]"):
                        answers.append(json.loads(data))
                        if way == "cancel":
                            break
    except TimeoutError:
        return "disconnected" if way == "disconnect" else "FAULT: no end in 120 s"
    except httpx2.HTTPError as error:
        return f"FAULT: {type(error).__name__}"
    if error_body := answers[-1].get("error"):
        if error_body["code"] in ("cancelled", "no_model_loaded"):
            return f"error: {error_body['code']}"
        return f"FAULT: {error_body['code']}, {error_body['message']}"
    choices = [answer["choices"][0] for answer in answers]
    text, scores = wanted[answers[0]["model"], client]
    own = [score for choice in choices if choice["logprobs"] for score in choice["logprobs"]["token_logprobs"]]
    written = "".join(choice["text"] for choice in choices)
    if distance(own, scores) > TOLERANCE or not (text.startswith(written) if way == "cancel" else text == written):
        return "FAULT: another text"
    return "cancelled" if way == "cancel" else "answered"


async def run(server: Server, wanted: Reference, seconds: float) -> tuple[Counter[str], list[tuple[int, int, int]]]:
    outcomes, samples, deadline = Counter[str](), [], time.monotonic() + seconds
    process = psutil.Process(server.process.pid)
    async with httpx2.AsyncClient(base_url=server.url, timeout=None, trust_env=False) as http:

        async def client(number: int) -> None:
            draw = random.Random(number)
            while time.monotonic() < deadline:
                outcomes[await ask(http, number, wanted, draw)] += 1
                await asyncio.sleep(draw.uniform(0, 0.4))

        async def administrator() -> None:
            draw = random.Random(-1)
            while time.monotonic() < deadline:
                await asyncio.sleep(5)
                if draw.random() < 0.2:
                    (await http.post("/v1/internal/model/unload")).raise_for_status()
                (
                    await http.post("/v1/internal/model/load", json={"model_name": draw.choice([*MODELS])})
                ).raise_for_status()
                outcomes["(switches)"] += 1
                samples.append((process.memory_info().rss // MIB, process.num_fds(), process.num_threads()))

        await asyncio.gather(administrator(), *map(client, range(CLIENTS)))
    return outcomes, samples


def main() -> int:
    print_machine()
    flags = f"--model-dir={ROOT / 'tests' / 'data' / 'checkpoints'}", "--limit=loaded_models=2"
    with tempfile.TemporaryDirectory() as home, Server(Path(home), *flags) as server:
        wanted = references(server)
        outcomes, samples = asyncio.run(run(server, wanted, 60 * float(sys.argv[1] if sys.argv[1:] else 10)))
        time.sleep(2)
        if "loadstone_open_replies 0.0" not in server.http.get("/metrics").text:
            outcomes["FAULT: a reply was left open"] += 1
        for last_line in re.findall(r"^Traceback.*\n(?: .*\n)*(.*)", server.log.read_text(), re.MULTILINE):
            outcomes[f"FAULT: the log has {last_line}"] += 1
    print(*(f"{count:>8,}  {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    fifth, ratios = max(1, len(samples) // 5), []
    for at, name in enumerate(("Server's RAM, MiB", "Open files", "Threads")):
        early, late = (
            statistics.median(one[at] for one in part) for part in (samples[fifth : 2 * fifth], samples[-fifth:])
        )
        ratios.append(late / early)
        print(f"{name}: {early:.0f} in the second fifth, {late:.0f} in the last")
    sound = not any("FAULT" in outcome for outcome in outcomes)
    return verdict("Every request ended well", sound) | verdict("Flat within 10%", max(ratios[:2]) <= 1.1)


if __name__ == "__main__":
    sys.exit(main())
