"""Each layer's cache, from a GGUF's metadata, as llama.cpp reads it."""

from collections.abc import Mapping
from typing import Any

from loadstone.models.catalog.entry import first_count
from loadstone.models.catalog.layer_cache import MOST_LAYERS, LayerCache, kda_state, ssm_state

# Where the file lists no pattern: one layer in so many sees everything. In other architectures llama.cpp ignores a
# window, as it does Mistral's and Phi-3's. One that is missing here is planned too large, never too small.
_PERIODS = {
    "afmoe": 4, "cohere2": 4, "cohere2moe": 4, "exaone-moe": 4, "exaone4": 4, "gemma2": 2, "gemma3": 6, "gemma3n": 5,
    "gpt-oss": 2, "laguna": 4, "llama4": 4, "mellum": 4, "olmo2": 4, "plamo3": 8, "smallthinker": 4,
}  # fmt: skip
_FULL_LAYER_FIRST = {"cohere2moe", "laguna", "smallthinker"}
_DEFAULT_WINDOWS = {"exaone-moe": 128, "gemma2": 4096, "llama4": 8192}
_INTERVAL_HYBRIDS = {"qwen3next": 4, "qwen35": 4, "qwen35moe": 4, "minimax-01": 8}
_ONLY_RECURRENT = {"mamba", "mamba2", "rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7"}
_BOTH_IN_EVERY_LAYER = {"falcon-h1"}
_GEMMA3N_OWN_LAYERS = 20


def gguf_cache(metadata: Mapping[str, Any]) -> tuple[LayerCache, ...]:
    """It leaves out the last blocks that only draft tokens, which are planned apart."""
    header = _Header(metadata)
    count = header.count("block_count") - header.count("nextn_predict_layers")
    return tuple(header.layer(number) for number in range(min(count, MOST_LAYERS)))


class _Header:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._architecture = architecture = str(metadata.get("general.architecture"))
        self._own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}

    def count(self, key: str, layer: int | None = None) -> int:
        value = self._own.get(key)
        if isinstance(value, list) and layer is not None:
            value = value[layer] if layer < len(value) else 0
        return first_count({key: value}, key)

    def layer(self, number: int) -> LayerCache:
        stated = "attention.head_count_kv" in self._own
        heads = self.count("attention.head_count_kv" if stated else "attention.head_count", number)
        if self._is_recurrent(number, heads):
            return LayerCache(state=self._state())
        if self._reads_anothers_cache(number):
            return LayerCache()
        window = self._window(number)
        keys, values = (heads * self._head_size(part, window) for part in ("key", "value"))
        if self.count("attention.key_length_mla"):
            values = 0
        if heads:
            keys += self.count("attention.indexer.key_length")  # of sparse attention
        return LayerCache(keys, values, window, self._state() if self._architecture in _BOTH_IN_EVERY_LAYER else 0)

    def _head_size(self, part: str, window: int) -> int:
        in_window = self.count(f"attention.{part}_length_swa") if window else 0
        usual = self.count("embedding_length") // (self.count("attention.head_count") or 1)
        return in_window or self.count(f"attention.{part}_length") or usual

    def _window(self, number: int) -> int:
        architecture, pattern = self._architecture, "attention.sliding_window_pattern"
        stated = "attention.sliding_window" in self._own
        window = self.count("attention.sliding_window") if stated else _DEFAULT_WINDOWS.get(architecture, 0)
        if isinstance(self._own.get(pattern), list):
            return window if self.count(pattern, number) else 0
        if architecture not in _PERIODS:
            return 0
        period = self.count(pattern) or _PERIODS[architecture]
        return 0 if number % period == (0 if architecture in _FULL_LAYER_FIRST else period - 1) else window

    def _reads_anothers_cache(self, number: int) -> bool:
        if self._architecture == "gemma3n":
            return number >= _GEMMA3N_OWN_LAYERS
        if isinstance(self._own.get("attention.kv_source_map"), list):
            return self.count("attention.kv_source_map", number) != number
        return number >= self.count("block_count") - self.count("attention.shared_kv_layers")

    def _is_recurrent(self, number: int, heads: int) -> bool:
        if "attention.recurrent_layers" in self._own:
            return bool(self.count("attention.recurrent_layers", number))
        if interval := self.count("full_attention_interval") or _INTERVAL_HYBRIDS.get(self._architecture):
            return (number + 1) % interval != 0
        if self._architecture.startswith("nemotron_h"):  # its feed-forward parts are layers of their own
            return not heads and not self.count("feed_forward_length", number)
        return not heads or self._architecture in _ONLY_RECURRENT

    def _state(self) -> int:
        width, heads = self.count("embedding_length"), self.count("attention.head_count")
        if head_size := self.count("wkv.head_size"):
            return width * ((self.count("token_shift_count") or 2) + head_size)
        if length := self.count("shortconv.l_cache"):
            return width * (length - 1)
        if head_size := self.count("kda.head_dim"):
            return kda_state(self.count("ssm.conv_kernel"), heads, head_size)
        if self._architecture == "minimax-01":
            return heads * self._head_size("key", 0) ** 2
        sizes = (self.count(f"ssm.{key}") for key in ("conv_kernel", "inner_size", "state_size", "group_count"))
        return ssm_state(*sizes)
