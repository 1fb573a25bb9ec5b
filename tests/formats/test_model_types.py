"""Configs are read as transformers reads them, without importing it."""

import json
from pathlib import Path

import pytest
import transformers
from transformers import CONFIG_MAPPING

from loadstone.formats import model_types
from loadstone.models.catalog.scan import Catalog
from tests.support.data import copy_model, edit_json

SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "max_position_embeddings")
# As their makers save them: the nested config has only what differs from the defaults.
SPARSE = {
    "gemma3": {"model_type": "gemma3", "text_config": {"hidden_size": 2560, "num_hidden_layers": 34}},
    "gemma3-pattern": {"model_type": "gemma3_text", "num_hidden_layers": 7, "sliding_window_pattern": 3},
    "gemma2": {"model_type": "gemma2", "num_hidden_layers": 5},
    "cohere2": {"model_type": "cohere2", "num_hidden_layers": 9, "num_key_value_heads": 8},
    "mistral3": {"model_type": "mistral3", "text_config": {"model_type": "mistral", "hidden_size": 5120}},
    "llava": {"model_type": "llava", "text_config": {"model_type": "llama", "num_key_value_heads": 8}},
    "qwen3_5": {"model_type": "qwen3_5", "text_config": {"num_hidden_layers": 6, "full_attention_interval": 3}},
    "gpt_oss": {"model_type": "gpt_oss", "num_hidden_layers": 3},
}


def test_the_table_is_of_the_installed_transformers():
    table = json.loads(Path(model_types.__file__).with_suffix(".json").read_text())
    assert table["transformers"] == transformers.__version__, "Run scripts/list_model_types.py"


@pytest.mark.parametrize("name", SPARSE)
def test_defaults_are_those_of_transformers(name):
    found = model_types.text_config(SPARSE[name])
    config = CONFIG_MAPPING[SPARSE[name]["model_type"]].from_dict(json.loads(json.dumps(SPARSE[name])))
    wanted = config.get_text_config().to_dict()
    for key in (*SIZES, "model_type", "layer_types", "sliding_window"):
        assert found.get(key) == wanted.get(key), key


def test_a_gemma_3_folder_has_its_whole_context(tmp_path):
    (copy_model(tmp_path / "gemma") / "config.json").write_text(json.dumps(SPARSE["gemma3"]))
    entry = Catalog([tmp_path]).get("gemma")
    assert (entry.context_length, entry.layers) == (131072, 34)


def test_a_model_that_nothing_runs_is_not_listed_as_ready(tmp_path):
    copy_model(tmp_path / "unknown", model_type="of-next-year")
    edit_json(copy_model(tmp_path / "own", model_type="own") / "config.json", auto_map={"AutoModelForCausalLM": "a.B"})
    assert "no text generator for the model_type 'of-next-year'" in Catalog([tmp_path]).get("unknown").problem
    assert "--trust-remote-code" in Catalog([tmp_path]).get("own").problem
    trusting = Catalog([tmp_path], trusts_code=True)
    assert trusting.get("own").problem is None
    trusting.has_added_loaders = lambda: True
    assert trusting.get("unknown").problem is None
