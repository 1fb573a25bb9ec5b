"""llama.cpp's model and context parameters, made from a config. The memory plan counts on these values."""

import ctypes
import sys
from typing import Any

import llama_cpp as llama
from llama_cpp._ctypes_extensions import load_shared_library

from loadstone.engine.runtime import CPU_STEP, GPU_STEP, LONG_CPU_STEP
from loadstone.runtimes.configs import GGML_OUTPUTS, HEAD_TOKENS, LlamaCppConfig
from loadstone.runtimes.llama_cpp.libraries import device_list
from loadstone.runtimes.placement import GGUF_EXPERTS

_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
_CACHE_TYPES = {name: getattr(llama, f"GGML_TYPE_{name.upper()}") for name in ("f32", "f16", "q8_0", "q4_0")}
_ROPE_SCALINGS = {"linear": llama.LLAMA_ROPE_SCALING_TYPE_LINEAR, "yarn": llama.LLAMA_ROPE_SCALING_TYPE_YARN}


class _BufferOverride(ctypes.Structure):
    """llama_model_tensor_buft_override, which the binding lacks."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buft", ctypes.c_void_p))


def has_recurrent_state(model: llama.llama_model_p) -> bool:
    return bool(llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))


def model_params(config: LlamaCppConfig) -> llama.llama_model_params:
    """The result owns the arrays that it points to, so keep it for as long as the model."""
    params = llama.llama_model_default_params()
    params.n_gpu_layers, params.load_mtp = config.gpu_layers, config.head
    if config.gpu_layers:
        params.devices = device_list()
    if config.gpu_split:
        params.tensor_split = (ctypes.c_float * llama.llama_max_devices())(*config.gpu_split)
    if config.n_cpu_moe:
        params.tensor_buft_overrides = ctypes.cast(_experts_in_ram(config.n_cpu_moe), ctypes.c_void_p)
    if config.from_disk:
        params.use_extra_bufts = False  # those are rearranged copies, which cannot be read again from the file
    if config.copy_weights:
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE
    return params


def context_params(config: LlamaCppConfig) -> llama.llama_context_params:
    on_gpu = config.gpu_layers != 0
    params = llama.llama_context_default_params()
    params.n_ctx = config.context_length
    params.n_batch = params.n_ubatch = GPU_STEP if on_gpu else LONG_CPU_STEP if config.long_steps else CPU_STEP
    params.n_rs_seq = HEAD_TOKENS if config.head else 0  # copies of a recurrent state, to take a draft back
    params.n_outputs_max = GGML_OUTPUTS
    params.n_seq_max = min(config.sequences, config.context_length)
    params.flash_attn_type = _FLASH_ATTENTION[config.flash_attention]
    params.type_k = _CACHE_TYPES[config.cache_type]
    # Only flash attention reads quantized values.
    is_quantized = config.cache_type.startswith("q")
    params.type_v = _CACHE_TYPES["f16" if config.flash_attention == "off" and is_quantized else config.cache_type]
    params.kv_unified = True  # one pool, so that a single request can use all of the context
    params.swa_full = config.swa_full
    params.n_threads = params.n_threads_batch = config.threads
    params.offload_kqv = params.op_offload = on_gpu
    if scaling := config.rope_scaling:
        params.rope_scaling_type = _ROPE_SCALINGS[scaling.kind]
        params.rope_freq_scale, params.yarn_orig_ctx = 1 / scaling.factor, scaling.original
    return params


def ggml_function(name: str, result: Any, *arguments: Any) -> Any:
    # A wheel has several copies of ggml, so the one in use is reached through llama.cpp's own library. Windows cannot
    # do that, and has one copy.
    binding = llama.llama_cpp
    ggml = load_shared_library("ggml-base", binding._base_path) if sys.platform == "win32" else binding._lib
    return ctypes.CFUNCTYPE(result, *arguments)((name, ggml))


def _experts_in_ram(layers: int) -> ctypes.Array[_BufferOverride]:
    cpu_buffer_type = ggml_function("ggml_backend_cpu_buffer_type", ctypes.c_void_p)  # it is known by its address
    numbers = "|".join(map(str, range(layers)))
    pattern = rf"^blk\.({numbers}){GGUF_EXPERTS}"
    return (_BufferOverride * 2)(_BufferOverride(pattern.encode(), cpu_buffer_type()))  # an empty one ends the list
