"""Tries the loaded libraries on a made-up model: that they compute, and whether integrated graphics beat the CPU."""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from loadstone.errors import LoadError

_VOCABULARY, _HEAD_SIZE, _PROMPT, _REPLY = 256, 64, 64, 32
_SMALL, _LARGE = (256, 1), (2048, 6)  # hidden size and layers. The larger, of 200 MB, is past any processor's cache
_TOLERANCE = 0.1  # of the logits' spread. Backends round differently, by about a tenth of that


def check_decode(folder: Path, threads: int, *, on_gpu: bool) -> None:
    path = _write_model(folder / "small.gguf", *_SMALL)
    with _context(path, threads, on_gpu=False) as context:
        expected = _turn(context, 1)
    if not (np.isfinite(expected).all() and expected.std() > 0):
        raise LoadError("It computes nonsense on this processor.")
    if on_gpu:
        with _context(path, threads, on_gpu=True) as context:
            if not np.abs(_turn(context, 1) - expected).mean() < _TOLERANCE * expected.std():
                raise LoadError("Its results on the GPU differ from those on the CPU. Update the GPU's driver.")


def time_turns(folder: Path, threads: int) -> tuple[float, float]:
    """The seconds for a short turn of a chat on the CPU, and on the GPU."""
    path, seconds = _write_model(folder / "large.gguf", *_LARGE), []
    for on_gpu in (False, True):
        with _context(path, threads, on_gpu=on_gpu) as context:
            _turn(context, 1)  # pages the weights in, and compiles the shaders
            started = time.perf_counter()
            _turn(context, _REPLY)
            seconds.append(time.perf_counter() - started)
    return seconds[0], seconds[1]


def _turn(context: llama.llama_context_p, reply_tokens: int) -> NDArray[np.float32]:
    llama.llama_memory_clear(llama.llama_get_memory(context), True)
    for tokens in (range(_PROMPT), *([token] for token in range(reply_tokens))):
        array = (llama.llama_token * len(tokens))(*tokens)
        if status := llama.llama_decode(context, llama.llama_batch_get_one(array, len(array))):
            raise LoadError(f"llama_decode returned {status}.")
        logits = llama.llama_get_logits_ith(context, -1)  # this waits for a GPU
    return np.array(logits[:_VOCABULARY], np.float32)


@contextmanager
def _context(path: Path, threads: int, *, on_gpu: bool) -> Iterator[llama.llama_context_p]:
    llama.llama_backend_init()
    model_params, params = llama.llama_model_default_params(), llama.llama_context_default_params()
    if not on_gpu:
        model_params.devices = ctypes.cast((ctypes.c_void_p * 1)(), ctypes.c_void_p)
    model_params.n_gpu_layers = -1 if on_gpu else 0
    params.n_ctx, params.n_threads, params.n_threads_batch = 256, threads, threads
    model = llama.llama_model_load_from_file(os.fsencode(path), model_params)
    if not (context := model and llama.llama_init_from_model(model, params)):
        raise LoadError(f"It cannot load a small model on the {'GPU' if on_gpu else 'CPU'}.")
    yield context
    llama.llama_free(context)
    llama.llama_model_free(model)


def _write_model(path: Path, hidden_size: int, layers: int) -> Path:
    writer, inner, random = gguf.GGUFWriter(path, "llama"), 4 * hidden_size, np.random.default_rng(0)
    writer.add_context_length(256)
    writer.add_embedding_length(hidden_size)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(layers)
    writer.add_head_count(hidden_size // _HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(_VOCABULARY)
    writer.add_tokenizer_model("none")
    matrices, norms = {"token_embd": (_VOCABULARY, hidden_size), "output": (_VOCABULARY, hidden_size)}, ["output_norm"]
    for layer in range(layers):
        matrices |= {f"blk.{layer}.attn_{part}": (hidden_size, hidden_size) for part in ("q", "k", "v", "output")}
        matrices |= {f"blk.{layer}.ffn_{part}": (inner, hidden_size) for part in ("gate", "up")}
        matrices[f"blk.{layer}.ffn_down"] = (hidden_size, inner)
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    kind = gguf.GGMLQuantizationType.Q4_0
    for name, (rows, columns) in matrices.items():
        some_rows = gguf.quantize(random.standard_normal((31, columns), np.float32) / columns**0.5, kind)
        writer.add_tensor(f"{name}.weight", np.resize(some_rows, (rows, some_rows.shape[1])), raw_dtype=kind)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(hidden_size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
