"""Cuts a text into passages, and gives each a vector. It runs in the extension's own process."""

import re

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from .index import Embedded

LONGEST, SHORTEST, BATCH = 160, 24, 16  # tokens, tokens, passages
BREAKS = (r"\n\s*\n\s*$", r"[.?!。]\s+$|\n\s*$", r"\s$")  # the best first


class Embedder:
    def __init__(self, name: str) -> None:
        self._tokenizer, self._model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()

    @torch.inference_mode()
    def embed(self, text: str) -> Embedded:
        passages, vectors = self._passages(text), [np.empty((0, self._model.config.hidden_size), np.float32)]
        for at in range(0, len(passages), BATCH):
            batch = self._tokenizer(passages[at : at + BATCH], padding=True, return_tensors="pt")
            total = (self._model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
            vectors.append(torch.nn.functional.normalize(total.float()).numpy())
        return passages, np.concatenate(vectors)

    def _passages(self, text: str) -> list[str]:
        """A paragraph each, where that fits: one subject to a vector. Together they are the whole text."""
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = [0, *(start for start, _ in encoded["offset_mapping"][1:]), len(text)]
        passages, first, count = [], 0, len(starts) - 1
        while first < count:
            ends = range(first + SHORTEST, min(first + LONGEST, count - 1) + 1)
            paragraph, sentence, word = (
                [end for end in ends if re.search(pattern, text[starts[end - 1] : starts[end]])] for pattern in BREAKS
            )
            fits = [count] * (count - first <= LONGEST)
            end = (paragraph[:1] or fits or sentence[-1:] or word[-1:] or [first + LONGEST])[0]
            passages.append(text[starts[first] : starts[end]].strip())
            first = end
        return [passage for passage in passages if passage]
