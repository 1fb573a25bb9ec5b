"""llama.cpp with nothing around it, as compiled for this machine."""

import time
from pathlib import Path

import numpy as np

from loadstone.hardware import usable_cores
from loadstone.runtimes.llama_cpp.binding import llama


class Bare:
    def __init__(self, path: Path) -> None:
        llama._logger.set_verbose(False)
        llama.llama_backend_init()
        options = llama.llama_model_default_params()
        options.n_gpu_layers = 0
        self._model = llama.llama_model_load_from_file(bytes(path), options)
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.kv_unified = 2048, 8, True
        settings.n_threads = settings.n_threads_batch = usable_cores()
        assert self._model is not None
        self._context = llama.llama_init_from_model(self._model, settings)
        self._vocabulary = llama.llama_model_get_vocab(self._model)
        self._batch = llama.llama_batch_init(2048, 0, 1)

    def speed(self, prompts: list[str], tokens: int) -> float:
        """Greedy tokens a second over all the prompts, from their first to their last."""
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        unread, lengths, times = [self._encode(prompt) for prompt in prompts], [0] * len(prompts), []
        shape, batch = (len(prompts), llama.llama_vocab_n_tokens(self._vocabulary)), self._batch
        for _ in range(tokens):
            batch.n_tokens = 0
            for number, own in enumerate(unread):
                for offset, token in enumerate(own):
                    at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                    batch.token[at], batch.pos[at], batch.n_seq_id[at] = token, lengths[number] + offset, 1
                    batch.seq_id[at][0], batch.logits[at] = number, offset == len(own) - 1
                lengths[number] += len(own)
            if status := llama.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}.")
            unread = [
                [int(row.argmax())] for row in np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)
            ]
            times.append(time.perf_counter())
        return len(prompts) * (tokens - 1) / (times[-1] - times[0])

    def close(self) -> None:
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)

    def _encode(self, text: str) -> list[int]:
        tokens, data = (llama.llama_token * 2048)(), text.encode()
        return list(tokens[: llama.llama_tokenize(self._vocabulary, data, len(data), tokens, 2048, False, True)])
