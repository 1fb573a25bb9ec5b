"""The folder of soft prompts, and mixing them."""

import re
import shutil
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadstone.errors import LoadstoneError
from loadstone.files import safe_file_name
from loadstone.settings import Limits
from loadstone.softprompts.library import SoftPromptLibrary
from loadstone.softprompts.mixing import Part, mixed_embeds
from loadstone.softprompts.soft_prompt import SoftPrompt
from tests.support.client import HELLO, complete, error_of, prompt_logprobs
from tests.support.data import DATA, TINY_LLAMA, TOKENS, mean_difference
from tests.support.models import transformers_logprobs
from tests.support.soft_prompts import assert_rows_equal_their_tokens, embeddings, npy_bytes, write_kobold


@pytest.fixture
def library(tmp_path):
    return SoftPromptLibrary(tmp_path, Limits())


def test_every_file_gets_a_name_of_its_own(library, tmp_path):
    shutil.copytree(DATA / "softprompts" / "peft", tmp_path / "a")
    write_kobold(tmp_path / "a.ZIP", [[1.0]])
    (tmp_path / "a.npy").write_bytes(npy_bytes([[2.0]]))
    (tmp_path / "broken.zip").write_text("?")
    (tmp_path / "notes.json").write_text("{}")
    assert library.names() == ["a", "a.npy", "a/", "broken"]
    assert [library.get(name).prompt_embeds.shape for name in ("a", "a.npy", "a/")] == [(1, 1), (1, 1), (16, 128)]
    assert [entry.name for entry in library.entries() if entry.problem] == ["broken", "notes"]
    write_kobold(tmp_path / "a.ZIP", [[3.0]])
    assert library.get("a").prompt_embeds.tolist() == [[3]]


def test_nothing_is_written_over(library, tmp_path):
    before = write_kobold(tmp_path / "Mine.zip", [[1.0]]).read_bytes()
    with pytest.raises(LoadstoneError, match="already"):
        library.check_free("mine")
    assert library.add(SoftPrompt("mine", np.ones((1, 2), np.float32))) == "mine-2"
    good, bad = library.add_files({"Mine.npy": npy_bytes([[2.0]]), "Mine.zip": b"junk"})
    assert (good, "not a readable zip" in str(bad)) == ("Mine-3", True)
    assert (tmp_path / "Mine.zip").read_bytes() == before
    assert library.remove("Mine").read_bytes() == before
    assert library.names() == ["mine-2", "Mine-3"]


def test_a_folder_that_cannot_be_written_to_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LoadstoneError, match="choose another --softprompt-dir"):
        SoftPromptLibrary(tmp_path / "file", Limits()).add(SoftPrompt("a", np.ones((1, 1), np.float32)))


@given(st.text(st.characters(), max_size=300) | st.sampled_from(["../x", "a: b", "CON", "..", ".hidden", "C:\\x"]))
def test_any_name_is_saved_inside_the_folder_under_its_title(tmp_path_factory, name):
    library = SoftPromptLibrary(tmp_path_factory.mktemp("library"), Limits())
    saved = library.add(SoftPrompt(name, np.ones((1, 1), np.float32)))
    assert [path.name for path in library.folder.iterdir()] == [f"{safe_file_name(name)}.zip"]
    assert library.get(saved).title == name


@pytest.mark.parametrize(
    ("base", "model", "same"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M-Instruct-Q4_K_M.gguf", True),
        ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", True),
        ("Qwen/Qwen2.5-7B-Instruct", "x/Qwen2.5-7B-Instruct-GGUF/model-q8_0.gguf", True),
        ("/hub/models--org--Tiny/snapshots/abc", "org/tiny-4bit-128g", True),
        ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", False),
        ("meta-llama/Llama-2-7b-hf", "mistralai/Mistral-7B-v0.1", False),
        ("Generic 6B", "gpt2", False),
    ],
)
def test_another_base_model_is_told_from_another_copy(base, model, same):
    assert (SoftPrompt("a", np.ones((1, 1)), base_models=(base,)).warning(model) is None) == same


@pytest.mark.parametrize(
    ("mix", "rows"),
    [
        ([Part("short"), Part("long", 0.5)], [8, 1, 2]),
        ([Part("long", 1, "short", 0.25)], [1.5, 5]),
        ([Part("long", 2, "short", 1)], [16]),
        ([Part("long", 1, "short", 0)], [2, 4]),
        ([Part("long", 0), Part("short")], [8]),
        ([Part("long", 0)], None),
    ],
)
def test_stacks_blends_and_strengths(mix, rows):
    prompts = {"short": SoftPrompt("", np.float32([[8]])), "long": SoftPrompt("", np.float32([[2], [4]]))}
    found = mixed_embeds(tuple(mix), prompts, "model", 100)
    assert (None if found is None else found[:, 0].tolist()) == rows


def test_a_request_can_stack_blend_and_weigh(server):
    server.load("llama-fp16")
    table, noise = embeddings(TINY_LLAMA), np.random.default_rng(0).normal(size=(4, 128))
    parts = {
        "half": table[TOKENS[:4]] / 2,
        "above": table[TOKENS[4:8]] + 3 * noise,
        "below": table[TOKENS[4:8]] - noise,
    }
    for name, rows in parts.items():
        write_kobold(server.home / "softprompts" / f"{name}.zip", rows)
    mix = [{"name": "half", "strength": 2}, {"name": "above", "blend_with": "below", "blend": 0.75}]
    found = prompt_logprobs(server, TOKENS[8:40], soft_prompt=mix)
    assert mean_difference(found, transformers_logprobs(TINY_LLAMA, TOKENS[:40])[8:]) < 0.003
    usage = complete(server, [5, 6], soft_prompt=mix, max_tokens=1).usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (10, 8)


@pytest.mark.parametrize(
    ("soft_prompt", "words"),
    [
        ("narrow", "64 wide.*128 wide"),
        (["peft", "nan"], "NaN"),
        ({"name": "peft", "blend_with": "narrow"}, "64 wide.*128 wide"),
        ({"name": "peft", "strength": 3}, "from 0 to 2"),
        ({"name": "peft", "blend": 0.5}, "needs `blend_with`"),
        ({"name": "peft", "strenght": 1}, "strenght"),
        (["peft"] * 128, "2048 rows of peft fill the context"),
        (7, "soft_prompt"),
    ],
)
def test_what_cannot_work_is_refused_before_the_reply(server, soft_prompt, words):
    write_kobold(server.home / "softprompts" / "narrow.zip", [[0.5] * 64])
    write_kobold(server.home / "softprompts" / "nan.zip", [[np.nan] * 128])
    body = {"model": "llama-fp16", "messages": HELLO, "stream": True, "soft_prompt": soft_prompt}
    assert re.search(words, error_of(server.http.post("/v1/chat/completions", json=body)))


def test_a_plain_gguf_takes_rows_and_another_base_model_is_warned_of(server):
    def warning(model):
        body = {"model": model, "prompt": "Hi", "max_tokens": 1, "soft_prompt": "peft"}
        return unquote(server.http.post("/v1/completions", json=body).headers.get("X-Loadstone-Warning", ""))

    assert "peft was made for llama-fp16. With greeter" in warning("greeter")
    assert warning("llama.gguf") == ""
    assert_rows_equal_their_tokens(server, TINY_LLAMA, 0.003)


@pytest.mark.ui
def test_an_upload_has_a_limit_of_its_own(start_server):
    server = start_server("--limit=request_bytes=1KiB", "--limit=upload_bytes=8KiB")
    assert server.http.post("/ui/uploads", files={"file": ("a.npy", bytes(4096))}).status_code == 200
    assert "upload_bytes" in error_of(server.http.post("/ui/uploads", files={"file": ("a.npy", bytes(9000))}), 413)


def test_a_renamed_soft_prompt_answers_to_each_name_that_it_has_had(library, tmp_path):
    library.add(SoftPrompt("first", np.ones((2, 3), np.float32), title="first"))
    library.add(SoftPrompt("other", np.zeros((1, 3), np.float32)))
    assert (library.rename("first", "a/b"), library.rename("first", "Third")) == ("a-b", "Third")
    reopened = SoftPromptLibrary(tmp_path, Limits())
    found = [reopened.get(name) for name in ("first", "a-b", "Third")]
    assert (reopened.names(), {(one.name, one.title, len(one.prompt_embeds)) for one in found}) == (
        ["other", "Third"], {("Third", "Third", 2)},
    )  # fmt: skip
    for taken in ("third", "first", " "):
        with pytest.raises(LoadstoneError, match=r"already|Give"):
            library.rename("other", taken)
    assert library.add(SoftPrompt("first", np.ones((5, 3), np.float32))) == "first-2"  # or it would take its chats
    assert (library.rename("Third", "first"), library.get("Third").name) == ("first", "first")
    (tmp_path / "other.npy").write_bytes(npy_bytes([[2.0]]))
    with pytest.raises(LoadstoneError, match=r"other\.npy would then be called other"):
        library.rename("other", "new")
