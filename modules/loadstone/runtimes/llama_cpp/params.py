"""llama.cpp's model and context parameters, made from a config. The memory plan counts on these values."""

import ctypes

import llama_cpp as llama

from loadstone.engine.runtime import CPU_STEP, GPU_STEP
from loadstone.runtimes.configs import LlamaCppConfig

_SEQUENCES = 32  # they share the context, and cost nothing else
_RECURRENT_SEQUENCES = 8  # each has a state of its own
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
_CACHE_TYPES = {"f16": llama.GGML_TYPE_F16, "q8_0": llama.GGML_TYPE_Q8_0, "q4_0": llama.GGML_TYPE_Q4_0}


def has_recurrent_state(model: llama.llama_model_p) -> bool:
    return bool(llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))


def model_params(config: LlamaCppConfig) -> llama.llama_model_params:
    """The result owns the arrays that it points to, so keep it for as long as the model."""
    params = llama.llama_model_default_params()
    params.n_gpu_layers = config.gpu_layers
    if config.gpu_split:
        params.tensor_split = (ctypes.c_float * llama.llama_max_devices())(*config.gpu_split)
    if config.from_disk:
        params.use_extra_bufts = False  # those are rearranged copies, which cannot be read again from the file
    if config.copy_weights:
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE
    return params


def context_params(config: LlamaCppConfig, model: llama.llama_model_p) -> llama.llama_context_params:
    on_gpu = config.gpu_layers != 0
    params = llama.llama_context_default_params()
    params.n_ctx = config.context_length
    params.n_batch = params.n_ubatch = GPU_STEP if on_gpu else CPU_STEP
    params.n_seq_max = _RECURRENT_SEQUENCES if has_recurrent_state(model) else min(_SEQUENCES, config.context_length)
    params.flash_attn_type = _FLASH_ATTENTION[config.flash_attention]
    params.type_k = _CACHE_TYPES[config.cache_type]
    # Only flash attention reads quantized values.
    params.type_v = _CACHE_TYPES["f16" if config.flash_attention == "off" else config.cache_type]
    params.kv_unified = True  # one pool, so that a single request can use all of the context
    params.swa_full = config.swa_full
    params.n_threads = params.n_threads_batch = config.threads
    params.offload_kqv = params.op_offload = on_gpu
    return params
