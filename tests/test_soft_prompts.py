"""Reading KoboldAI zips. tests/test_contract.py checks what the runtimes make of them."""

import codecs
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadstone.errors import BadFileError
from loadstone.softprompts.kobold import read_kobold_zip
from tests.support.soft_prompts import npy_bytes, write_kobold

ROWS = [[0.5, -1.0, 2.0], [0.25, 0.0, 8.0]]
LIMIT = 2**20


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA, zipfile.ZIP_BZIP2])
@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), ("<f2", "C"), (">f4", "F"), ("<f8", "F")])
def test_a_zip_however_it_was_saved(tmp_path, compression, dtype, order):
    meta = codecs.BOM_UTF8 + '{"name": "Pirate",\r\n"author": "Zoë"}'.encode()
    path = write_kobold(tmp_path / "a.zip", npy_bytes(ROWS, dtype, order), meta, folder="in/", compression=compression)
    found = read_kobold_zip(path, LIMIT)
    assert (found.rows.tolist(), found.title, found.author) == (ROWS, "Pirate", "Zoë")


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (npy_bytes([[1.0], [np.nan]]), "NaN or infinite values, first in row 2"),
        (npy_bytes([1.0]), "two dimensions"),
        (npy_bytes([[{}]], object), "holds object values"),
        (npy_bytes(ROWS)[:-4], "cut short"),
        (b"text", "not a NumPy array"),
        (bytes(LIMIT + 1), "archive_member_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_named(tmp_path, tensor, words):
    with pytest.raises(BadFileError, match=rf"bad\.zip.*{words}"):
        read_kobold_zip(write_kobold(tmp_path / "bad.zip", tensor), LIMIT)


@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=4), st.booleans())
def test_a_damaged_zip_is_explained_or_read_right(tmp_path, at, junk, compressed):
    path = write_kobold(tmp_path / "a.zip", ROWS, "{}", compression=zipfile.ZIP_LZMA * compressed)
    data = path.read_bytes()
    at %= len(data)
    path.write_bytes(data[:at] + junk + data[at + len(junk) :])
    with suppress(BadFileError):
        assert read_kobold_zip(path, LIMIT).rows.tolist() == ROWS


def test_a_file_that_is_saved_again_is_read_again(shared):
    path = shared.settings.softprompt_dir / "Mine.ZIP"
    for rows in (ROWS, ROWS[:1]):
        write_kobold(path, rows)
        assert shared.soft_prompts.get("Mine").rows.tolist() == rows
