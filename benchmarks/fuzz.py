"""Mutates good files at random, and gives them to the parsers that are ours. The argument is the seconds for each.

A parser may read a file or refuse it. Any other exception, or more than 2 seconds, is a finding.
"""

import base64
import io
import json
import logging
import random
import sys
import tempfile
import time
import traceback
import zipfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from PIL import Image, PngImagePlugin

from benchmarks.report import verdict
from loadstone.chat.cards import read_character
from loadstone.chat.exporters.chats import as_markdown
from loadstone.chat.importers.chats import import_chats
from loadstone.chat.store.chats import ChatStore
from loadstone.errors import LoadstoneError
from loadstone.formats.archives import zipped
from loadstone.models.catalog.scan import Catalog
from loadstone.settings import Limits
from loadstone.softprompts.reading import read_bytes
from loadstone.ui.transcript import message_html
from scripts.harness import ROOT

DATA = ROOT / "tests" / "data"
ODD_VALUES: list[Any] = [
    None,
    True,
    0,
    -1,
    2**70,
    1e999,
    "",
    "\0",
    "\ud800",
    "{{user}}",
    [],
    [[]],
    [None],
    {},
    {"a": 1},
]
ODD_BYTES = [b"\0", b"\xff" * 4, b"\xff" * 8, b"\0\0\0\x80", b"\xff\xff\xff\x7f", b"\1\0\0\0\1\0\0\0", b"(", b"9" * 9]
CARD = {
    "spec": "chara_card_v2",
    "data": {
        "name": "Ada", "description": "{{char}} counts.", "first_mes": "Hi", "alternate_greetings": ["Ho"],
        "mes_example": "<START>", "character_book": {"entries": [{"keys": ["a"], "content": "b", "enabled": True}]},
    },
}  # fmt: skip
LOGS = [
    json.loads(next((DATA / "stored").glob("*export*.json")).read_text("utf-8")),
    {"internal": [["a", "b"]], "visible": [["a", "b"]], "metadata": {"user_0": {"timestamp": "Jan 01, 2024 10:00"}}},
    [{"role": "system", "content": "a"}, {"role": "user", "content": [{"type": "text", "text": "b"}]}],
]
draw = random.Random(0)


def mutated(data: bytes) -> bytes:
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(max(1, min(len(data), draw.choice((256, 2**20)))))
        junk = draw.choice([*ODD_BYTES, draw.randbytes(1), draw.randbytes(1), data[draw.randrange(at + 1) :][:16], b""])
        data = data[:at] + junk + data[at + draw.choice((len(junk), len(junk), len(junk), 0, 7)) :]
    return data


def reshaped(value: Any) -> Any:
    """With one part of it replaced, or left out."""
    if not (value and isinstance(value, dict | list)) or draw.random() < 0.1:
        return draw.choice(ODD_VALUES)
    copy, key = value.copy(), draw.choice([*value] if isinstance(value, dict) else range(len(value)))
    if draw.random() < 0.1:
        del copy[key]
    else:
        copy[key] = reshaped(value[key])
    return copy


def as_json(value: Any) -> bytes:
    return json.dumps(reshaped(value)).encode() if draw.random() < 0.8 else mutated(json.dumps(value).encode())


def gguf_header(home: Path) -> Callable[[], object]:
    writer = gguf.GGUFWriter(path := home / "a.gguf", "llama")
    writer.add_context_length(64)
    writer.add_block_count(1)
    writer.add_embedding_length(32)
    writer.add_head_count(2)
    writer.add_token_list(["a", "b"])
    writer.add_token_scores([0.0, 1.0])
    writer.add_eos_token_id(1)
    for name in ("token_embd", "blk.0.attn_q"):
        writer.add_tensor(f"{name}.weight", np.ones((2, 32), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    good = path.read_bytes()

    def attempt() -> None:
        path.write_bytes(mutated(good))
        if problem := next((entry.problem for entry in Catalog((home,)).scan()), "It is not listed."):
            raise LoadstoneError(problem)

    return attempt


def soft_prompt(_: Path) -> Callable[[], object]:
    with zipfile.ZipFile(DATA / "softprompts" / "kobold-fp32.zip") as archive:
        kobold = {name: archive.read(name) for name in archive.namelist()}
    peft = {path.name: path.read_bytes() for path in (DATA / "softprompts" / "peft").glob("adapter_*")}

    def attempt() -> object:
        name = draw.choice([*(files := draw.choice((kobold, peft)))])
        inner = as_json(json.loads(files[name])) if name.endswith(".json") else mutated(files[name])
        return read_bytes(
            "a", "a.zip", zipped(files | {name: inner}) if draw.random() < 0.7 else mutated(zipped(files)), Limits()
        )

    return attempt


def card(_: Path) -> Callable[[], object]:
    def attempt() -> object:
        name, data = draw.choice(("a.json", "a.yaml", "a.png")), as_json(CARD)
        if name == "a.png":
            (info := PngImagePlugin.PngInfo()).add_text(
                "chara", base64.b64encode(data).decode(), zip=draw.random() < 0.5
            )
            Image.new("RGB", (4, 4)).save(written := io.BytesIO(), "PNG", pnginfo=info)
            data = mutated(written.getvalue()) if draw.random() < 0.5 else written.getvalue()
        return read_character(name, data, []).system_text(["a"])

    return attempt


def chat_log(_: Path) -> Callable[[], object]:
    def attempt() -> None:
        """What is taken in must also be fit to show."""
        with closing(ChatStore(Path(":memory:"))) as store:
            if problems := import_chats(store, {"a.json": as_json(draw.choice(LOGS))}).problems:
                raise LoadstoneError(problems[0])
            for chat in store.recent(-1):
                as_markdown(chat, thread := store.thread(chat.id))
                for message in thread:
                    message_html(message), message.for_model

    return attempt


def main() -> int:
    logging.disable(logging.WARNING)
    findings = Counter[str]()
    for parser in (gguf_header, soft_prompt, card, chat_log):
        with tempfile.TemporaryDirectory() as home:
            attempt, outcomes = parser(Path(home)), Counter[str]()
            deadline = time.monotonic() + float(sys.argv[1] if sys.argv[1:] else 60)
            while (started := time.monotonic()) < deadline:
                try:
                    attempt()
                    outcomes["read"] += 1
                except LoadstoneError:
                    outcomes["refused"] += 1
                except Exception as error:
                    frames = [one for one in traceback.extract_tb(error.__traceback__) if "loadstone" in one.filename]
                    where = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
                    findings[f"{parser.__name__}: {type(error).__name__} at {where}"] += 1
                if time.monotonic() - started > 2:
                    findings[f"{parser.__name__}: slow"] += 1
        print(f"{parser.__name__}: {outcomes['read']:,} read, {outcomes['refused']:,} refused")
    for finding, number in findings.most_common():
        print(f"{number:>6}  {finding}")
    return verdict("No crash and no hang", not findings)


if __name__ == "__main__":
    sys.exit(main())
