"""A batch of embedding rows, laid out as llama.cpp wants them for the model at hand."""

import ctypes
from collections.abc import Sequence

import llama_cpp as llama
import numpy as np

from loadstone.engine.runtime import Span

_MROPE_TYPES = (llama.LLAMA_ROPE_TYPE_MROPE, llama.LLAMA_ROPE_TYPE_IMROPE)
_MROPE_SECTIONS = 4  # time, height, width, and one that text leaves at 0


def is_mrope(model: llama.llama_model_p) -> bool:
    return llama.llama_model_rope_type(model) in _MROPE_TYPES


class EmbedsBatch:
    def __init__(self, model: llama.llama_model_p, size: int) -> None:
        architecture = metadata(model, "general.architecture")
        # The input of Qwen3-VL is wider than its embeddings: the rest is for an image's features, and is 0 for text.
        self._width, self._input_width = llama.llama_model_n_embd(model), llama.llama_model_n_embd_inp(model)
        self._scale = self._embeds_scale(model, architecture)
        # These abort the process when they are given rows.
        aborts = architecture == "graniteswitch" or (architecture in ("glm4", "glm4moe") and not is_mrope(model))
        self.hidden_size = 0 if aborts else self._width
        self.batch = llama.llama_batch_init(size, self._input_width, 1)
        # llama_batch_init makes room for one position a row, and M-RoPE reads four. Other models read only the first.
        self._positions = np.zeros(_MROPE_SECTIONS * size, np.int32)
        self.batch.pos = self._positions.ctypes.data_as(ctypes.POINTER(llama.llama_pos))

    def fill(self, spans: Sequence[Span]) -> None:
        """Writes the embeddings and their positions."""
        count, start = sum(len(span.content) for span in spans), 0
        inputs = np.ctypeslib.as_array(self.batch.embd, (count, self._input_width))
        sections = self._positions[: _MROPE_SECTIONS * count].reshape(_MROPE_SECTIONS, count)
        for span in spans:
            rows = slice(start, start := start + len(span.content))
            if span.is_picture:
                inputs[rows] = span.content
            else:
                inputs[rows, : self._width], inputs[rows, self._width :] = np.multiply(span.content, self._scale), 0
            if span.positions is None:
                sections[:-1, rows], sections[-1, rows] = span.position + np.arange(len(span.content)), 0
            else:
                sections[:, rows] = span.positions

    def _embeds_scale(self, model: llama.llama_model_p, architecture: str) -> float:
        """Rows come as transformers' embedding layer gives them, and llama.cpp does not always scale at that point."""
        if architecture in ("gemma", "gemma2"):
            return float(self._width**-0.5)
        if architecture == "minicpm3":
            return 1 / 12
        if self._input_width > self._width:  # Granite's vision models, where it scales the tokens alone
            return float(metadata(model, f"{architecture}.embedding_scale") or 0) or 1.0
        return 1.0


def metadata(model: llama.llama_model_p, key: str) -> str:
    value = ctypes.create_string_buffer(64)
    llama.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")
