"""GGUFs of real models' shapes, with true headers and holes for weights, and what llama.cpp allocates for a GGUF."""

import math
import os
import re

import gguf
import numpy as np

from loadstone.models.catalog.folders import describe_weights
from loadstone.models.catalog.gguf_files import describe_gguf
from loadstone.models.memory.cache import ggml_caches
from loadstone.runtimes.configs import LlamaCppConfig

LOG_ROUNDING = 0.015 * 2**20  # llama.cpp gives each of up to three figures to a hundredth of a MiB


def write_hollow(path, architecture, values, shapes):
    """Matrices are Q4_0, but for narrow ones."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    for key, value in values.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    size = 0
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType["Q4_0" if shape[1:] and shape[-1] >= 32 else "F32"]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        own = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(
            name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight", shape, np.float32, own, kind
        )
        size += own + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + size + 32)
    return path


def _common(layers, width, heads, vocabulary):
    return {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": width,
        "vocab_size": vocabulary,
        "attention.head_count": heads,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }


def write_gemma4(path, *, layers=48, width=3840, inner=15360, heads=16, key_heads=(8, 1), period=6, **more):
    """The defaults are Gemma 4 12B's. `key_heads` are those of a sliding layer, and of a full one."""
    sliding, per_layer = [(at + 1) % period != 0 for at in range(layers)], more.get("per_layer", 0)
    values = _common(layers, width, heads, 262144) | {
        "feed_forward_length": inner,
        "embedding_length_per_layer_input": per_layer,
        "attention.head_count_kv": [key_heads[not slides] for slides in sliding],
        "attention.sliding_window": more.get("window", 1024),
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": more.get("shared", 0),
        **{f"attention.{part}_length": 512 for part in ("key", "value")},
        **{f"attention.{part}_length_swa": 256 for part in ("key", "value")},
    }
    shapes = {"token_embd": (262144, width), "output_norm": (width,), "rope_freqs": (256,)}
    if per_layer:
        shapes |= {"per_layer_token_embd": (262144, layers * per_layer), "per_layer_proj_norm": (per_layer,)}
        shapes["per_layer_model_proj"] = (layers * per_layer, width)
    for at, slides in enumerate(sliding):
        head = 256 if slides else 512
        block = dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (width,))
        block |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (head,))
        block |= dict.fromkeys(("attn_k", "attn_v"), (key_heads[not slides] * head, width))
        block |= {"attn_q": (heads * head, width), "attn_output": (width, heads * head), "ffn_down": (width, inner)}
        block |= dict.fromkeys(("ffn_gate", "ffn_up"), (inner, width))
        if per_layer:
            block |= {"inp_gate": (per_layer, width), "proj": (width, per_layer), "post_norm": (width,)}
        shapes |= {f"blk.{at}.{name}": shape for name, shape in block.items()}
    return write_hollow(path, "gemma4", values, shapes)


def write_gemma4_e2b(path):
    shape = {"layers": 35, "width": 1536, "inner": 6144, "heads": 8, "key_heads": (1, 1), "period": 5}
    return write_gemma4(path, **shape, window=512, shared=20, per_layer=256)


def write_qwen3_moe(path, *, used=8):
    """Qwen3 30B-A3B."""
    values = _common(48, 2048, 32, 151936) | {"feed_forward_length": 6144, "expert_feed_forward_length": 768}
    values |= {"expert_count": 128, "expert_used_count": used, "attention.head_count_kv": 4}
    values |= {"attention.key_length": 128, "attention.value_length": 128}
    block = {"attn_norm": (2048,), "ffn_norm": (2048,), "attn_q_norm": (128,), "attn_k_norm": (128,),
             "attn_q": (4096, 2048), "attn_k": (512, 2048), "attn_v": (512, 2048), "attn_output": (2048, 4096),
             "ffn_gate_inp": (128, 2048), "ffn_gate_exps": (128, 768, 2048), "ffn_up_exps": (128, 768, 2048),
             "ffn_down_exps": (128, 2048, 768)}  # fmt: skip
    shapes = {"token_embd": (151936, 2048), "output": (151936, 2048), "output_norm": (2048,)}
    shapes |= {f"blk.{at}.{name}": shape for at in range(48) for name, shape in block.items()}
    return write_hollow(path, "qwen3moe", values, shapes)


def write_qwen35(path):
    """Qwen3.5 9B, a hybrid."""
    values = _common(32, 4096, 16, 248320) | {"feed_forward_length": 12288, "attention.head_count_kv": 4}
    values |= {"attention.key_length": 256, "attention.value_length": 256, "full_attention_interval": 4}
    values |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    ssm = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": 32, "inner_size": 4096}
    values |= {f"ssm.{key}": value for key, value in ssm.items()}
    block = {"attn_norm": (4096,), "post_attention_norm": (4096,), "ffn_gate": (12288, 4096), "ffn_up": (12288, 4096),
             "ffn_down": (4096, 12288)}  # fmt: skip
    full = {"attn_q": (8192, 4096), "attn_k": (1024, 4096), "attn_v": (1024, 4096), "attn_output": (4096, 4096),
            "attn_q_norm": (256,), "attn_k_norm": (256,)}  # fmt: skip
    recurrent = {"attn_qkv": (8192, 4096), "attn_gate": (4096, 4096), "ssm_conv1d": (8192, 4), "ssm_dt.bias": (32,),
                 "ssm_a": (32,), "ssm_beta": (32, 4096), "ssm_alpha": (32, 4096), "ssm_norm": (128,),
                 "ssm_out": (4096, 4096)}  # fmt: skip
    shapes = {"token_embd": (248320, 4096), "output": (248320, 4096), "output_norm": (4096,)}
    for at in range(32):
        shapes |= {f"blk.{at}.{name}": one for name, one in (block | (full if at % 4 == 3 else recurrent)).items()}
    return write_hollow(path, "qwen35", values, shapes)


def write_glm_flash(path):
    """GLM-4.7-Flash, which has latent attention, and a last block that only drafts tokens."""
    values = _common(48, 2048, 20, 154880) | {"feed_forward_length": 10240, "expert_feed_forward_length": 1536}
    values |= {"expert_count": 64, "expert_used_count": 4, "expert_shared_count": 1, "leading_dense_block_count": 1}
    values |= {"nextn_predict_layers": 1, "rope.dimension_count": 64}
    attention = {"head_count_kv": 1, "q_lora_rank": 768, "kv_lora_rank": 512, "key_length": 576, "value_length": 512,
                 "key_length_mla": 256, "value_length_mla": 256}  # fmt: skip
    values |= {f"attention.{key}": value for key, value in attention.items()}
    block = {"attn_norm": (2048,), "ffn_norm": (2048,), "attn_q_a_norm": (768,), "attn_kv_a_norm": (512,),
             "attn_q_a": (768, 2048), "attn_q_b": (5120, 768), "attn_kv_a_mqa": (576, 2048),
             "attn_k_b": (20, 512, 192), "attn_v_b": (20, 256, 512), "attn_output": (2048, 5120)}  # fmt: skip
    dense = {"ffn_gate": (10240, 2048), "ffn_up": (10240, 2048), "ffn_down": (2048, 10240)}
    sparse = {"ffn_gate_inp": (64, 2048)}
    for part, shape in {"gate": (1536, 2048), "up": (1536, 2048), "down": (2048, 1536)}.items():
        sparse |= {f"ffn_{part}_exps": (64, *shape), f"ffn_{part}_shexp": shape}
    shapes = {"token_embd": (154880, 2048), "output": (154880, 2048), "output_norm": (2048,)}
    shapes |= {f"blk.{at}.{name}": one for at in range(48) for name, one in (block | (sparse if at else dense)).items()}
    shapes |= {"blk.47.nextn.eh_proj": (2048, 4096), "blk.47.nextn.enorm": (2048,), "blk.47.nextn.hnorm": (2048,)}
    return write_hollow(path, "deepseek2", values, shapes)


def llama_cpp_log(config):
    """What llama.cpp says as it sets a config up, with no memory behind it."""
    import llama_cpp as llama

    from loadstone.runtimes.llama_cpp.params import context_params, model_params

    lines = []
    listener = llama.llama_log_callback(lambda _, text, __: lines.append(text.decode(errors="replace")))
    llama.llama_log_set(listener, None)
    try:
        params = model_params(config)
        params.no_alloc, params.load_mode = True, llama.LLAMA_LOAD_MODE_NONE
        model = llama.llama_model_load_from_file(os.fsencode(config.path), params)
        context = model and llama.llama_init_from_model(model, context_params(config))
        assert context, "".join(lines[-5:])
        llama.llama_free(context)
        llama.llama_model_free(model)
    finally:
        llama.llama_log_set(llama.llama_log_callback(0), None)
    return "".join(lines)


def allocated_cache(config):
    """The bytes of keys, values and recurrent states, by llama.cpp's own figures."""
    sizes = re.findall(r"size = +([\d.]+) MiB \( *\d+ cells", llama_cpp_log(config))
    return sum(map(float, sizes)) * 2**20


def assert_cache_is_as_planned(folder, converted):
    """From the folder alone, and from the GGUF that was made of it, in the largest layout and the smallest."""
    layers = describe_weights("", folder, ["model.safetensors"]).converted_cache
    assert describe_gguf("", converted).cache == layers
    caches = ggml_caches(layers, "auto", "f16")
    for cache in (caches[0], caches[-1]):
        layout = {"swa_full": cache.swa_full, "sequences": cache.sequences}
        allocated = allocated_cache(LlamaCppConfig(converted, None, 2048, 1, 0, "CPU", False, **layout))
        assert abs(sum(cache.sizes(2048, False)) - allocated) <= LOG_ROUNDING
