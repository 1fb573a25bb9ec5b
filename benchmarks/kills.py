"""Kills the server with SIGKILL 50 times: while it streams, saves, downloads, repacks and trains, by turns.

After each, a new server on the same folders is asked for all that the old one had acknowledged.
"""

import filecmp
import json
import random
import re
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import httpx2
import psutil

from benchmarks.report import print_machine, verdict
from scripts.harness import ROOT, Server
from scripts.page_events import fire

Check = Callable[[], str]  # after the restart. It returns what it found, or raises
# The tests' scripted models and stand-in for the hub.
models, hubs, client = (import_module(f"tests.support.{name}") for name in ("models", "hub", "client"))
draw = random.Random(0)


def meanwhile(work: Callable[[], object]) -> None:
    def until_killed() -> None:
        with suppress(httpx2.HTTPError):
            work()

    threading.Thread(target=until_killed, daemon=True).start()


def stored(server: Server) -> list[dict[str, Any]]:
    return [message for chat in server.http.get("/ui/export").json()["chats"] for message in chat["messages"]]


def job(server: Server, **order: object) -> str:
    return f"/v1/internal/jobs/{server.http.post('/v1/internal/jobs', json=order).raise_for_status().json()['id']}"


def streaming(server: Server) -> Check:
    server.load("endless", speculation="off")
    fire(server.http, "send", draft="Go on").raise_for_status()
    reply, seen = max(message["id"] for message in stored(server)), list[tuple[float, int]]()

    def watch() -> None:
        with server.http.stream("GET", f"/ui/replies/{reply}") as response:
            for line in response.iter_lines():
                if answer := json.loads(line.removeprefix("data: ") or "{}").get("answer"):
                    seen.append((time.monotonic(), len(re.findall("t[io]ck", "".join(answer)))))

    meanwhile(watch)
    client.wait_until(lambda: seen)
    time.sleep(draw.uniform(1.2, 2.5))
    killed = time.monotonic()

    def check() -> str:
        message = next(one for one in stored(server) if one["id"] == reply)
        kept = len(message["content"].split())
        lost = killed - next((when for when, words in seen if words > kept), killed)
        assert (message["status"], bool(kept)) == ("interrupted", True), "the reply was not kept as interrupted"
        assert lost <= 1, f"{lost:.2f} s of a reply were lost"
        return f"lost under {max(0.25, -(-lost // 0.25) * 0.25):g} s"

    return check


def saving(server: Server) -> Check:
    server.load("brief")
    sent, saved, mark = list[str](), list[int](), draw.getrandbits(32)

    def send() -> None:
        for number in count():
            fire(server.http, "send", draft=f"{mark} {number}").raise_for_status()
            sent.append(f"{mark} {number}")

    def save() -> None:
        for number in count():
            server.http.post("/ui/notebook/save", json={"text": f"{number} " + "x" * 9999}).raise_for_status()
            saved.append(number)

    meanwhile(send)
    meanwhile(save)
    client.wait_until(lambda: sent[1:] and saved)
    time.sleep(draw.uniform(0, 1))

    def check() -> str:
        assert {*sent} <= {message["content"] for message in stored(server)}, "a message was lost"
        assert int(server.http.get("/ui/notebook").json()["text"].split()[0]) >= saved[-1], "a save was lost"
        return "nothing lost"

    return check


def downloading(server: Server) -> Check:
    shutil.rmtree(folder := server.models / "org" / "large", ignore_errors=True)
    job(server, kind="download", repository="org/large")
    client.wait_until(lambda: any(path.stat().st_size > 10**6 for path in folder.rglob("*") if path.is_file()))
    time.sleep(draw.uniform(0, 0.2))

    def is_whole() -> bool:
        return filecmp.cmp(folder / "model.safetensors", server.models / "endless" / "model.safetensors", shallow=False)

    def check() -> str:
        status: str = server.http.get("/v1/models/org/large").json()["status"]
        assert status == "incomplete" or is_whole(), "half a download passed for a model"
        route = job(server, kind="download", repository="org/large")
        client.wait_until(lambda: server.http.get(route).json()["state"] == "done")
        assert is_whole(), "the resumed download differs"
        return f"{status}, and resumed"

    return check


def repacking(server: Server) -> Check:
    server.http.post("/v1/internal/model/unload", json={"all": True})
    shutil.rmtree(cache := server.home / "data" / "cache" / "repacked", ignore_errors=True)
    meanwhile(lambda: server.try_load("endless"))
    client.wait_until(lambda: [*cache.glob("*")])
    time.sleep(draw.uniform(0, 0.3))

    def check() -> str:
        assert client.say(server, model="endless", max_tokens=3) == " tick tock tick", "half a repack was run"
        assert not [*cache.glob(".*.tmp")], "half a repack was left behind"
        return "repacked again"

    return check


def training(server: Server) -> Check:
    text = "\n\n".join(f"Passage {number} says a little." * 20 for number in range(9))
    route = job(
        server, kind="train", name=f"run-{draw.getrandbits(32)}", model="tiny", data=text, options={"steps": 200}
    )
    client.wait_until(lambda: (server.http.get(route).json()["fraction"] or 0) > 0.1, 90)
    time.sleep(draw.uniform(0, 1))

    def check() -> str:
        listed = server.http.get("/v1/internal/soft-prompts").json()["data"]
        assert not any(one["problem"] for one in listed), "half a soft prompt was left"
        newest = server.http.get("/ui/status?tab=studio").json()["html"]["runs"].partition("Earlier runs")[0]
        assert "Resume" in newest or "Saved as" in newest, "the run was lost"
        return "can be resumed" if "Resume" in newest else "had ended"

    return check


def main() -> int:
    print_machine()
    outcomes, kills = Counter[str](), int(sys.argv[1]) if sys.argv[1:] else 50
    with tempfile.TemporaryDirectory() as name, hubs.running_hub((home := Path(name)) / "hub") as hub:
        server = Server(home, "--no-spare-worker", "--no-starter", environment=hub.environment)
        hub.publish(
            "org/large", models.scripted(server.models / "endless", [" tick", " tock"], endless=True, slow=True)
        )
        models.scripted(server.models / "brief", ["Hi"])
        shutil.copytree(ROOT / "tests" / "data" / "checkpoints" / "llama-fp16", server.models / "tiny")
        with server:
            for work in islice(cycle((streaming, saving, downloading, repacking, training)), kills):
                check = work(server)
                children = psutil.Process(server.process.pid).children(recursive=True)
                server.kill()
                try:
                    client.wait_until(lambda: not any(client.is_running(child.pid) for child in children), 5)  # noqa: B023
                except AssertionError:
                    outcomes[f"{work.__name__}: FAULT, a worker was orphaned"] += 1
                server.start()
                try:
                    outcomes[f"{work.__name__}: {check()}"] += 1
                except AssertionError as fault:
                    outcomes[f"{work.__name__}: FAULT, {fault}"] += 1
        outcomes += Counter({"FAULT, in the log": len(re.findall("Traceback|damaged", server.log.read_text()))})
    print(*(f"{number:>3}  {outcome}" for outcome, number in sorted(outcomes.items())), sep="\n")
    return verdict(f"{kills} kills without a loss", not any("FAULT" in outcome for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
