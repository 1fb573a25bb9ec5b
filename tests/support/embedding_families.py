"""Tiny models of the families that treat a soft prompt's rows in a way of their own.

The GGUFs in tests/data/gguf are these, as llama.cpp's converter writes them. To make them again:

    PYTHONPATH=modules python -m tests.support.embedding_families LLAMA_CPP_SOURCE
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.data import DATA, TINY_LLAMA, TOKENS, edit_json

GGUFS = DATA / "gguf"
WIDTH = 32
PROMPT = TOKENS[:24]
_SMALL = {"hidden_size": WIDTH, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
_PER_LAYER = {
    "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512, "head_dim": 16, "sliding_window": 64,
    "num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2,
}  # fmt: skip
FAMILIES = {
    "qwen3_5_text": {
        "head_dim": 32, "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5},
        "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2, "linear_key_head_dim": 16,
        "linear_value_head_dim": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    },
    "qwen3": {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "gemma4_text": _PER_LAYER | {"global_head_dim": 32},
    "gemma3n_text": _PER_LAYER | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "minicpm3": {
        "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8,
        "v_head_dim": 16, "dim_model_base": 256, "scale_emb": 12, "scale_depth": 1.4,
    },
    "falcon_h1": {
        "head_dim": 16, "embedding_multiplier": 5.0, "mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_head": 16,
        "mamba_d_state": 8, "mamba_chunk_size": 16,
    },
    "glm4": {"head_dim": 16},
}  # fmt: skip
# On text, Qwen3-VL computes what Qwen3 does. In llama.cpp its input is wider, with room for an image's features.
_AS_QWEN3_VL = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "rope_parameters": _MROPE,
    "vision_config": {"deepstack_visual_indexes": [0, 1]},
}
CONVERTED = {
    "qwen35": "qwen3_5_text",
    "qwen3vl": "qwen3",
    "gemma4": "gemma4_text",
    "minicpm3": "minicpm3",
    "glm4": "glm4",
}


def build(folder, family):
    return models.random_model(folder, family, dtype="float16", **_SMALL | FAMILIES[family])


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager").eval()


def some_rows(count=140):
    """More than one step's worth, and the embeddings of no tokens."""
    return np.sin(np.arange(count * WIDTH, dtype=np.float64) ** 2).reshape(count, WIDTH).astype(np.float32)


def logits_after(model, rows, tokens):
    """By transformers' own arguments. For per-layer embeddings a row counts as token 0, as it does in llama.cpp."""
    scale = getattr(model.config, "embedding_multiplier", 1)
    inputs = {"inputs_embeds": torch.cat([rows, model.get_input_embeddings()(torch.tensor(tokens)) * scale])[None]}
    if decoder := next((part for part in model.modules() if hasattr(part, "get_per_layer_inputs")), None):
        inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(torch.tensor([[0] * len(rows) + list(tokens)]))
    return model(**inputs).logits[0, len(rows) :]


@torch.no_grad()
def logprobs_after(model, rows):
    """Of each token of PROMPT but the first."""
    logprobs = logits_after(model, torch.tensor(rows), PROMPT).log_softmax(-1)
    return logprobs[range(len(PROMPT) - 1), PROMPT[1:]].tolist()


def convert(name, folder, target):
    import conversion
    import gguf

    if name == "qwen3vl":
        edit_json(folder / "config.json", **_AS_QWEN3_VL)
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    converter = conversion.get_model_class(architecture)
    converter.no_mtp = True
    converter.set_vocab = lambda self: models.add_byte_pairs(self.gguf_writer, TINY_LLAMA)
    converter(folder, gguf.LlamaFileType.MOSTLY_F16, target).write()


def main():
    expected = {}
    for name, family in CONVERTED.items():
        with tempfile.TemporaryDirectory() as scratch:
            model = load(folder := build(Path(scratch) / name, family))
            expected[name] = {
                "alone": models.transformers_logprobs(model, PROMPT),
                "after_rows": logprobs_after(model, some_rows()),
            }
            convert(name, folder, GGUFS / f"{name}.gguf")
    (GGUFS / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    # The converter needs the gguf package that comes with it, in place of the one that is imported by now.
    sys.path[:0] = [sys.argv[1], str(Path(sys.argv[1]) / "gguf-py")]
    for module in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[module]
    GGUFS.mkdir(exist_ok=True)
    main()
