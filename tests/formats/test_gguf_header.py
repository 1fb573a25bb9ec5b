"""Stepping over a GGUF's vocabulary. tests/models/test_catalog.py damages the rest of the header."""

import random
import struct

import gguf
import pytest

from loadstone.errors import BadFileError
from loadstone.formats.gguf_header import SkippedArray, read_gguf_header
from tests.support.models import finish_gguf


def test_a_vocabulary_is_skipped_exactly_and_a_damaged_one_is_refused(tmp_path):
    draw, path = random.Random(0), tmp_path / "m.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["é" * draw.choice((1, 3, 200)) for _ in range(2000)] + ["middle", "last"])
    writer.add_chat_template("after it")
    data = finish_gguf(writer, path).read_bytes()
    metadata = read_gguf_header(path).metadata
    assert (metadata["tokenizer.ggml.tokens"], metadata["tokenizer.chat_template"]) == (SkippedArray(2002), "after it")

    damaged = [data[: draw.randrange(100, data.index(b"last"))] for _ in range(20)]
    for word in (b"middle", b"last"):
        at = data.index(word)
        damaged += [data[: at - 8] + struct.pack("<Q", length) + data[at:] for length in (len(data), 2**64 - 1)]
    for one in damaged:
        path.write_bytes(one)
        with pytest.raises(BadFileError, match=r"m\.gguf"):
            read_gguf_header(path)
