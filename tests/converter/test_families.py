"""Today's families on llama.cpp, from a folder under `auto`, against transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import openai
import pytest
from transformers import AutoModelForCausalLM

from loadstone.converter.job import TESTED_TYPES
from loadstone.formats import model_types
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.install.llama_source import source_dir
from tests.support import embedding_families
from tests.support.adapters import IDS, with_lora, with_lora_everywhere, with_prefix
from tests.support.client import prompt_logprobs
from tests.support.data import TINY_LLAMA, copy_model, mean_difference, read_json
from tests.support.described_gguf import assert_cache_is_as_planned
from tests.support.families import FAMILIES, SOFT_PROMPT_TOKENS, random_family
from tests.support.reuse import assert_reads_little_again
from tests.support.soft_prompts import write_kobold

NO_DEEP_PREFIX = dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "lfm2", "granitemoehybrid"), "recurrent state")
NO_DEEP_PREFIX |= dict.fromkeys(("gemma4_text", "glm4_moe"), "Try a PyTorch loader")


@pytest.mark.parametrize("family", FAMILIES)
def test_alone_with_a_soft_prompt_and_with_a_lora(server, families, family):
    expected = read_json(copy_model(server.models / family, families[family]) / "expected.json")
    ids, wanted = expected["prompt_ids"], expected["prompt_logprobs"]
    info = server.load(family)
    assert info["runtime"] == "ggml", info["reason"]
    repacked = (server.home / "data" / "cache" / "repacked").glob("*.gguf")
    assert_cache_is_as_planned(families[family], max(repacked, key=lambda path: path.stat().st_mtime_ns))
    assert mean_difference(prompt_logprobs(server, ids), wanted) < 0.005

    write_kobold(server.home / "softprompts" / f"{family}.zip", np.load(families.root / f"{family}.npy"))
    found = prompt_logprobs(server, ids[SOFT_PROMPT_TOKENS:], soft_prompt=family)
    assert mean_difference(found, wanted[SOFT_PROMPT_TOKENS:]) < 0.005
    assert_reads_little_again(server, family)

    assert_deep_prefix_matches_or_is_refused(server, family, families[family])
    assert_lora_matches(server, family, families[family])


def assert_deep_prefix_matches_or_is_refused(server, name, folder):
    if name in NO_DEEP_PREFIX:
        with_prefix(AutoModelForCausalLM.from_pretrained(TINY_LLAMA), server.home / "softprompts" / "deep")
        with pytest.raises(openai.BadRequestError, match=NO_DEEP_PREFIX[name]):
            prompt_logprobs(server, IDS, soft_prompt="deep")
        return
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")
    wanted = with_prefix(model, server.home / "softprompts" / f"{name}-deep")
    assert mean_difference(prompt_logprobs(server, IDS, soft_prompt=f"{name}-deep"), wanted) < 0.005


def assert_lora_matches(server, name, folder):
    plain, lora = prompt_logprobs(server, IDS), name.replace(".", "-")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")
    wanted = with_lora_everywhere(model, server.home / "loras" / lora)
    assert server.load(name, lora=lora)["runtime"] == "ggml"
    assert mean_difference(prompt_logprobs(server, IDS), wanted) < min(0.01, mean_difference(plain, wanted) / 10)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma4_text", {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}),
        ("granitemoehybrid", {"num_local_experts": 4}),
    ],
)
def test_a_lora_where_the_family_has_experts_too(server, family, settings):
    folder = random_family(server.models / f"{family}-moe", family, **settings)
    server.load(folder.name)
    assert_lora_matches(server, folder.name, folder)


def test_a_lora_on_a_gguf_whose_projections_are_joined(server, tmp_path):
    shutil.copy(embedding_families.GGUFS / "qwen35.gguf", server.models)
    assert "blk.0.attn_qkv_gate.weight" in read_gguf_header(server.models / "qwen35.gguf").tensors
    server.load("qwen35.gguf")
    assert_lora_matches(server, "qwen35.gguf", embedding_families.build(tmp_path, "qwen3_5_text"))


def test_the_families_that_count_as_tested_are():
    assert set(FAMILIES) == TESTED_TYPES


def test_the_table_lists_the_architectures_of_the_pinned_converter():
    listed = json.loads(Path(model_types.__file__).with_suffix(".json").read_text())["converter"]
    source = (source_dir() / "conversion" / "__init__.py").read_text().partition("MMPROJ_MODEL_MAP")[0]
    assert listed == sorted({line.split('"')[1] for line in source.splitlines() if '": "' in line})


def test_another_family_moves_to_torch_for_a_lora(server):
    folder = random_family(server.models / "olmo", "olmo")
    wanted = with_lora(folder, server.home / "loras" / "olmo")
    assert server.load("olmo")["runtime"] == "ggml"
    assert "A PEFT LoRA cannot be converted" in server.load("olmo", lora="olmo")["reason"]
    assert mean_difference(prompt_logprobs(server, IDS), wanted) < 0.005
