"""Tiny random models of today's families: experts, hybrids and sliding windows."""

import json

import numpy as np

from tests.support import models

SOFT_PROMPT_TOKENS = 40
_SHAPE = {"num_hidden_layers": 4, "max_position_embeddings": 2048, "dtype": "float16", "noise": 0.06}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTA_NET = {
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
FAMILIES = {
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "gemma4_text": {
        "head_dim": 32,
        "global_head_dim": 64,
        "sliding_window": 16,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gpt_oss": {
        "head_dim": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 16,
        "max_position_embeddings": 131072,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 256,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "position_embedding_type": "nope",
        "attention_multiplier": 0.125,
    },
    "ministral3": {"head_dim": 32, "max_position_embeddings": 262144},
    "smollm3": {},
    "olmo3": {"sliding_window": 16},
    "glm4_moe": {
        "head_dim": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "first_k_dense_replace": 1,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
_SIGHT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_SIGHT = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
WRAPPERS = {
    "gemma3": ({"model_type": "gemma3_text", "head_dim": 32, "sliding_window": 16}, _SIGHT),
    "gemma4": ({"model_type": "gemma4_text", **FAMILIES["gemma4_text"], "num_hidden_layers": 4}, _SIGHT),
    "idefics3": ({"model_type": "llama"}, _SIGHT),
    "llava": ({"model_type": "llama"}, _SIGHT | {"model_type": "clip_vision_model"}),
    "mistral3": ({"model_type": "mistral", "head_dim": 32, "sliding_window": None}, _SIGHT | {"model_type": "pixtral"}),
    "qwen3_5": ({**FAMILIES["qwen3_5_text"], "num_hidden_layers": 4}, _QWEN_SIGHT),
    "qwen3_5_moe": ({**FAMILIES["qwen3_5_moe_text"], "num_hidden_layers": 4}, _QWEN_SIGHT),
    "smolvlm": ({"model_type": "llama"}, _SIGHT),
    # It has no class for its language model, and runs whole.
    "qwen3_vl": (
        {
            "head_dim": 16,
            "rope_parameters": {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True},
        },
        _QWEN_SIGHT | {"deepstack_visual_indexes": [0]},  # as in real ones, the last layer takes no picture's features
    ),
}


def random_vision_model(folder, kind, text=None, sight=None, settings=None):
    """Saves it, and returns it."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, sight = (text, sight) if text else WRAPPERS[kind]
    shape = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 2}
    text = shape | {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512} | text
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=dict(sight), pad_token_id=2)
    config.update(settings or dict.fromkeys(("image_token_id", "video_token_id", "audio_token_id"), 1))
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.06
    model.save_pretrained(folder)
    models.copy_tokenizer(folder)
    return model


def random_family(folder, model_type, **settings):
    return models.random_model(folder, model_type, **_SHAPE | FAMILIES.get(model_type, {}) | settings)


class Families(dict):
    """Each family's folder under `root`, built when it is first asked for. Tests do not change them.

    A folder's expected.json has `prompt_ids`, and transformers' `prompt_logprobs` of each id after the first.
    NAME.npy, beside the folder, has the embeddings of the first `SOFT_PROMPT_TOKENS` ids.
    """

    def __init__(self, root):
        self.root = root

    def __missing__(self, name):
        import torch
        from transformers import AutoModelForCausalLM

        folder = self[name] = random_family(self.root / name, name)
        ids = torch.randint(3, 512, (72,)).tolist()
        model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")
        expected = {"prompt_ids": ids, "prompt_logprobs": models.transformers_logprobs(model, ids)}
        (folder / "expected.json").write_text(json.dumps(expected))
        embeddings = model.get_input_embeddings()(torch.tensor(ids[:SOFT_PROMPT_TOKENS]))
        np.save(self.root / f"{name}.npy", embeddings.detach().numpy())
        return folder
