"""Turns a deep prefix, as transformers would cache it, into a llama.cpp sequence's state and back."""

from collections.abc import Sequence
from dataclasses import replace

import llama_cpp as llama
import numpy as np

from loadstone.engine.kv_prefix import KvPrefix, KvShape
from loadstone.runtimes.llama_cpp.embeds import is_mrope, metadata
from loadstone.runtimes.llama_cpp.kv_state import Cache, UnknownStateError, read_state, write_state
from loadstone.runtimes.llama_cpp.params import has_recurrent_state

# No check within llama.cpp can tell how transformers orders a key, so each of these has a test against PEFT.
# The conversion of the first interleaves the two halves of each key.
_INTERLEAVED = frozenset({"llama", "granite", "mistral3", "smollm3"})
_AS_THEY_ARE = frozenset(
    {"gemma2", "gemma3", "gpt-oss", "gpt2", "olmo2", "phi3", "qwen2", "qwen3", "qwen3moe", "qwen3vl"}
)
_SHORT_CONTEXT = "phi3.rope.scaling.original_context_length"


def why_no_prefix(model: llama.llama_model_p, context_length: int) -> str:
    if has_recurrent_state(model):
        return "Some of its layers keep a recurrent state, and no keys and values."
    if (architecture := metadata(model, "general.architecture")) not in _INTERLEAVED | _AS_THEY_ARE:
        return f"On llama.cpp, the order of {architecture}'s keys is not known. Try a PyTorch loader."
    if architecture == "phi3" and 0 < (short := int(metadata(model, _SHORT_CONTEXT) or 0)) < context_length:
        return f"In a long context, LongRoPE turns its keys another way. Load it with a context_length of {short}."
    return ""


class KvStates:
    """For a model that `why_no_prefix` has nothing against."""

    def __init__(self, model: llama.llama_model_p, windowed: Sequence[bool]) -> None:
        """`windowed` tells of each layer whether it has a sliding window."""
        architecture = metadata(model, "general.architecture")
        usual = llama.llama_model_n_embd(model) // llama.llama_model_n_head(model)
        head_dim = int(metadata(model, f"{architecture}.attention.key_length") or usual)
        self.shape = KvShape(llama.llama_model_n_layer(model), llama.llama_model_n_head_kv(model), head_dim)
        self._mrope, self._window = is_mrope(model), llama.llama_model_n_swa(model)
        self._windowed = windowed
        halves = np.arange(head_dim)
        self._order = halves.reshape(2, -1).T.flatten() if architecture in _INTERLEAVED else halves
        # Our conversion of Gemma makes up for another attention scale by scaling the queries and the keys.
        factor = metadata(model, f"{architecture}.rope.scaling.attn_factor") if "gemma" in architecture else ""
        self._key_scale = np.float32(factor or 1)
        self._sample: tuple[bytes, list[Cache]] | None = None

    def read(self, state: bytes, length: int) -> KvPrefix:
        """Of a text that is shorter than any window. It shows the form in which `write` is to work."""
        shape = self.shape
        self._sample = _, caches = read_state(state, shape.heads * shape.head_dim, mrope=self._mrope)
        values = np.empty((length, shape.layers, 2, shape.heads, shape.head_dim), np.float32)
        for one, layers in zip(caches, self._layers_of(caches), strict=True):
            if sorted(one.positions) != [*range(length)]:
                raise UnknownStateError
            for layer, keys, own in zip(layers, one.keys, one.values, strict=True):
                values[one.positions, layer, 0] = keys.reshape(length, shape.heads, -1)[..., np.argsort(self._order)]
                values[one.positions, layer, 1] = own.reshape(length, shape.heads, -1)
        values[:, :, 0] /= self._key_scale
        return KvPrefix(values)

    def write(self, prefix: KvPrefix) -> bytes:
        assert self._sample is not None
        (opening, samples), caches = self._sample, []
        for number, (sample, layers) in enumerate(zip(samples, self._layers_of(samples), strict=True)):
            # A small cache has room only for what its window can still see.
            positions = range(max(0, len(prefix) - self._window) if number else 0, len(prefix))
            kept = prefix.values[positions.start :]
            keys = [self._key_scale * kept[:, layer, 0][..., self._order].reshape(len(kept), -1) for layer in layers]
            values = [kept[:, layer, 1].reshape(len(kept), -1) for layer in layers]
            caches.append(replace(sample, positions=positions, keys=keys, values=values))
        return write_state(opening, caches, mrope=self._mrope)

    def _layers_of(self, caches: Sequence[Cache]) -> list[list[int]]:
        groups = [[*range(self.shape.layers)]]
        if caches[1:]:
            groups = [[at for at, own in enumerate(self._windowed) if own == kind] for kind in (False, True)]
        if [*map(len, groups)] != [one.form.layers for one in caches]:
            raise UnknownStateError
        return groups
