"""Tells a GGUF that embeds or reranks, and how it does that."""

from collections.abc import Collection, Mapping
from typing import Any

from gguf import PoolingType

from loadstone.formats.gguf_header import read_gguf_header
from loadstone.formats.sentence_transformers import EncoderTask, Recipe
from loadstone.models.catalog.entry import ModelEntry

_ENCODERS = {"bert", "nomic-bert", "nomic-bert-moe", "jina-bert-v2", "jina-bert-v3", "modern-bert", "neo-bert",
             "eurobert", "gemma-embedding"}  # fmt: skip
_POOLINGS = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}


def gguf_task(architecture: str, own: Mapping[str, Any], tensors: Collection[str]) -> EncoderTask | None:
    """`own` is the metadata, without the architecture's name before its keys."""
    pooling = own.get("pooling_type")
    is_pooled = isinstance(pooling, int) and pooling in _POOLINGS
    # Most rerankers state no pooling, and are known by their head.
    has_head = "cls.weight" in tensors or "cls.output.weight" in tensors
    if pooling == PoolingType.RANK or (architecture in _ENCODERS and has_head and not is_pooled):
        return "rerank"
    return "embed" if is_pooled or architecture in _ENCODERS else None


def gguf_recipe(entry: ModelEntry) -> Recipe:
    metadata = read_gguf_header(entry.path).metadata
    if entry.task == "rerank":
        template = str(metadata.get("tokenizer.chat_template.rerank", ""))
        note = "llama.cpp does not tell this model where the query ends, so it ranks worse than its own folder does."
        has_types = metadata.get("tokenizer.ggml.model") == "bert" and entry.architecture == "bert"
        return Recipe("rerank", has_own_head=True, pair_template=template, notes=(note,) if has_types else ())
    stated = metadata.get(f"{entry.architecture}.pooling_type")
    if isinstance(stated, int) and stated in _POOLINGS:
        return Recipe("embed", (_POOLINGS[PoolingType(stated)],))
    return Recipe("embed", notes=("The file does not say how it is pooled, so the mean of its tokens is taken.",))
