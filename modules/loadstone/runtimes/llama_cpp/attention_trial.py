"""Times a model with flash attention and without, in two small contexts of their own."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import llama_cpp as llama

from loadstone.runtimes.configs import LlamaCppConfig
from loadstone.runtimes.llama_cpp.params import context_params

_DEPTH, _STEP, _WRITTEN = 2048, 256, 8  # tokens
_READ_FOR_EACH_WRITTEN = 4  # in a turn that stands for all, of chats and documents alike
_MOST_SECONDS = 15  # to read, each way. In a slower model, attention is too small a part to matter


def time_attention(
    model: llama.llama_model_p, config: LlamaCppConfig, is_wanted_back: Callable[[], bool]
) -> dict[str, float] | None:
    """By the value of `flash_attention`, the seconds for a share of a turn. None if it has had to give way."""
    found = {}
    for switch in ("auto", "off"):
        params = context_params(replace(config, flash_attention=switch, head=False, sequences=1))
        params.n_ctx, params.n_batch, params.n_ubatch, params.n_outputs_max = _DEPTH + _STEP, _STEP, _STEP, 1
        params.abort_callback = llama.ggml_abort_callback(lambda _: is_wanted_back())
        if not (context := llama.llama_init_from_model(model, params)):
            return {}
        try:
            found[switch] = _turn_seconds(context, is_wanted_back)
        finally:
            llama.llama_free(context)
        if is_wanted_back():
            return None
        if found[switch] == math.inf:
            return {}
    return found


def _turn_seconds(context: llama.llama_context_p, is_wanted_back: Callable[[], bool]) -> float:
    def step(count: int) -> float:
        tokens, started = (llama.llama_token * count)(*(1 + at % 64 for at in range(count))), time.perf_counter()
        if is_wanted_back() or llama.llama_decode(context, llama.llama_batch_get_one(tokens, count)):
            return math.inf
        llama.llama_synchronize(context)
        return time.perf_counter() - started

    steps, reading = _DEPTH // _STEP, list[float]()
    while len(reading) < steps:
        reading.append(step(_STEP))
        if reading[-1] == math.inf or (reading[1:] and min(reading) * steps > _MOST_SECONDS):  # the first warms up
            return math.inf
    return _READ_FOR_EACH_WRITTEN * min(reading[-2:]) / _STEP + min(step(1) for _ in range(_WRITTEN))
