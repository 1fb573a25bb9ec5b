"""A batch of embedding rows, laid out as llama.cpp wants them for the model at hand."""

import ctypes
from collections.abc import Sequence

import llama_cpp as llama
import numpy as np

from loadstone.engine.runtime import Span

_MROPE_TYPES = (llama.LLAMA_ROPE_TYPE_MROPE, llama.LLAMA_ROPE_TYPE_IMROPE)
_MROPE_SECTIONS = 4  # time, height, width, and one that text leaves at 0


class EmbedsBatch:
    def __init__(self, model: llama.llama_model_p, size: int) -> None:
        architecture = _metadata(model, "general.architecture")
        is_mrope = llama.llama_model_rope_type(model) in _MROPE_TYPES
        # The input of Qwen3-VL is wider than its embeddings: the rest is for an image's features, and is 0 for text.
        self._width, self._input_width = llama.llama_model_n_embd(model), llama.llama_model_n_embd_inp(model)
        self._scale = self._embeds_scale(model, architecture)
        # These abort the process when they are given rows.
        aborts = architecture == "graniteswitch" or (architecture in ("glm4", "glm4moe") and not is_mrope)
        self.hidden_size = 0 if aborts else self._width
        self.batch = llama.llama_batch_init(size, self._input_width, 1)
        # llama_batch_init makes room for one position a row, and M-RoPE reads four. Other models read only the first.
        self._positions = np.zeros(_MROPE_SECTIONS * size, np.int32)
        self.batch.pos = self._positions.ctypes.data_as(ctypes.POINTER(llama.llama_pos))

    def fill(self, spans: Sequence[Span]) -> None:
        """Writes the embeddings and their positions."""
        embeds = np.concatenate([span.content for span in spans])
        inputs = np.ctypeslib.as_array(self.batch.embd, (len(embeds), self._input_width))
        inputs[:, : self._width], inputs[:, self._width :] = embeds * self._scale, 0
        sections = self._positions[: _MROPE_SECTIONS * len(embeds)].reshape(_MROPE_SECTIONS, len(embeds))
        sections[:-1] = np.concatenate([span.position + np.arange(len(span.content)) for span in spans])
        sections[-1] = 0

    def _embeds_scale(self, model: llama.llama_model_p, architecture: str) -> float:
        """Rows come as transformers' embedding layer gives them, and llama.cpp does not always scale at that point."""
        if architecture in ("gemma", "gemma2"):
            return float(self._width**-0.5)
        if architecture == "minicpm3":
            return 1 / 12
        if self._input_width > self._width:  # Granite's vision models, where it scales the tokens alone
            return float(_metadata(model, f"{architecture}.embedding_scale") or 0) or 1.0
        return 1.0


def _metadata(model: llama.llama_model_p, key: str) -> str:
    value = ctypes.create_string_buffer(64)
    llama.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")
