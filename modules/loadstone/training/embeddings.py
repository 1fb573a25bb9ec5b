"""A model's embedding table, read from its files with no model running."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from loadstone.errors import LoadError
from loadstone.formats.gguf_header import read_gguf_header
from loadstone.formats.tensors import TensorInfo
from loadstone.formats.weights import WeightReader
from loadstone.models.loaders.base import LoadContext
from loadstone.models.loaders.gguf_source import prepare_gguf, tokenizer_source
from loadstone.runtimes.configs import TokenizerSource
from loadstone.runtimes.opening import open_tokenizer
from loadstone.softprompts.soft_prompt import FloatArray

_TABLE = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|tokens_embed|emb|embeddings?)\.weight"
)
_GGUF_TABLE = "token_embd.weight"
_CHUNK = 8192


@dataclass(frozen=True)
class TableSource:
    """Where a model's embedding table is stored. A child process opens it."""

    model: str
    tokenizer: TokenizerSource
    scaled: bool  # Gemma multiplies its embeddings by the root of hidden_size
    gguf_parts: tuple[Path, ...] = ()
    tensor: tuple[str, TensorInfo] | None = None


def table_source(context: LoadContext) -> TableSource:
    entry, scaled = context.entry, "gemma" in (context.entry.architecture or "").lower()
    if entry.kind == "gguf":
        parts = entry.files if entry.format == "gguf" else (prepare_gguf(context),)
        return TableSource(entry.name, tokenizer_source(context), scaled, parts)
    tables = [item for item in context.checkpoint.plain.items() if _TABLE.search(item[0]) and len(item[1].shape) == 2]
    if not tables:
        raise LoadError(f"{entry.name} keeps its embeddings under a name that is not known. Try a GGUF of it.")
    return TableSource(
        entry.name, tokenizer_source(context), scaled, tensor=max(tables, key=lambda item: item[1].shape)
    )


class EmbeddingTable:
    """Embeds tokens as the model's first layer gets them, a few at a time: all of them in float32 take gigabytes."""

    def __init__(self, source: TableSource) -> None:
        self._kind: gguf.GGMLQuantizationType | None = None
        if source.tensor:
            self._stored = WeightReader(dict([source.tensor])).read(source.tensor[0])
        else:
            self._stored, self._kind = _gguf_table(source)
        self._scale = 1.0
        self.hidden_size = self.embed(np.arange(1)).shape[1]
        self._scale = self.hidden_size**0.5 if source.scaled else 1.0
        tokenizer = open_tokenizer(source.tokenizer)
        # Tables are padded past the vocabulary. Those ids have no piece.
        self.pieces = {token: piece for token in range(len(self._stored)) if (piece := tokenizer.piece(token))}

    def embed(self, tokens: NDArray[np.intp]) -> FloatArray:
        stored = self._stored[tokens]
        values = stored if self._kind is None else gguf.dequantize(stored, self._kind)
        return np.asarray(values, np.float32) * np.float32(self._scale)


def chunks(tokens: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    return (tokens[start : start + _CHUNK] for start in range(0, len(tokens), _CHUNK))


def _gguf_table(source: TableSource) -> tuple[NDArray[Any], gguf.GGMLQuantizationType]:
    """gguf's own reader takes seconds over a large vocabulary."""
    for path in source.gguf_parts:
        header = read_gguf_header(path)
        if (tensor := header.tensors.get(_GGUF_TABLE)) and tensor.kind in gguf.GGMLQuantizationType.__members__:
            kind = gguf.GGMLQuantizationType[tensor.kind]
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
            return np.memmap(path, np.uint8, "r", header.data_start + tensor.offset, shape), kind
    raise LoadError(f"{source.model} has no embedding table that can be read. Try another copy of the model.")
