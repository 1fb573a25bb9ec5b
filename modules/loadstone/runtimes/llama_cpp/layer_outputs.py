"""Reads each layer's output while llama.cpp computes it."""

import ctypes
from collections.abc import Sequence

import llama_cpp as llama
import numpy as np

from loadstone.engine.runtime import FloatArray
from loadstone.errors import LoadstoneError
from loadstone.runtimes.llama_cpp.params import ggml_function

_NAME = b"l_out-"  # and the layer's number


def layer_outputs(
    model: llama.llama_model_p, settings: llama.llama_context_params, texts: Sequence[Sequence[int]]
) -> list[FloatArray]:
    """In a context of its own, as only a new one can be given a callback, which slows every step."""
    name_of = ggml_function("ggml_get_name", ctypes.c_char_p, ctypes.c_void_p)
    size_of = ggml_function("ggml_nbytes", ctypes.c_size_t, ctypes.c_void_p)
    fetch = ggml_function("ggml_backend_tensor_get", None, *[ctypes.c_void_p] * 2, *[ctypes.c_size_t] * 2)
    layers, width = llama.llama_model_n_layer(model), llama.llama_model_n_embd(model)
    seen: dict[bytes, FloatArray] = {}

    @llama.ggml_backend_sched_eval_callback
    def watch(tensor: int, is_asking: bool, _: object) -> bool:
        if is_asking:
            return bool(name_of(tensor).startswith(_NAME) and name_of(tensor).removeprefix(_NAME).isdigit())
        seen[name_of(tensor)] = values = np.empty(size_of(tensor) // 4, np.float32)
        fetch(tensor, values.ctypes.data, 0, values.nbytes)
        return True

    def read(tokens: Sequence[int]) -> FloatArray:
        seen.clear()
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        ids = (llama.llama_token * len(tokens))(*tokens)  # the batch holds only its address
        failed = llama.llama_decode(context, llama.llama_batch_get_one(ids, len(ids)))
        # The last layer is computed only for the tokens whose logits are wanted.
        found = [seen.get(b"%s%d" % (_NAME, layer), ()) for layer in range(layers - 1)]
        if failed or any(len(one) != len(tokens) * width for one in found):
            raise LoadstoneError("llama.cpp does not show this model's layers. Load it with a PyTorch loader.")
        return np.stack(found).reshape(layers - 1, len(tokens), width)

    settings.n_ctx = settings.n_batch = settings.n_ubatch = max(map(len, texts))
    settings.n_seq_max = settings.n_outputs_max = 1
    settings.cb_eval = watch
    if not (context := llama.llama_init_from_model(model, settings)):
        raise LoadstoneError("llama.cpp has no memory for a second, short context. Lower gpu_layers.")
    try:
        return [*map(read, texts)]
    finally:
        llama.llama_free(context)
