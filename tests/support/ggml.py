"""llama.cpp in the test's own process, on a plan whose files have been converted."""

import gguf
import torch

from loadstone.engine.runtime import Span
from loadstone.runtimes.opening import open_runtime


def ggml_logprobs(route, tokens):
    assert route.runtime == "ggml", route.reason
    runtime, _ = open_runtime(route.runtime_config, lambda *_: None)
    runtime.set_adapter(route.adapter)
    parts = [tokens[start : start + 64] for start in range(0, len(tokens), 64)]
    logits = [torch.tensor(runtime.run([Span(0, 64 * at, part, len(part))])[0]) for at, part in enumerate(parts)]
    return torch.cat(logits)[:-1].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()


def tensors_of(route):
    """Each one's type and values."""
    assert route.runtime == "ggml", route.reason
    return {
        tensor.name: (tensor.tensor_type.name, gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(route.runtime_config.path).tensors
    }
