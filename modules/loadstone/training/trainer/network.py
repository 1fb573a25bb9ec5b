"""A frozen transformers model with a prefix before its input: logits with a gradient, and sampled replies.

A prefix is embeddings, which may be none, or a deep one.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache

from loadstone.engine.sampler import Sampler
from loadstone.engine.sampling import Sampling
from loadstone.errors import LoadstoneError
from loadstone.runtimes.torch.embeds import MixedInput, Part
from loadstone.runtimes.torch.kv_prefixes import cache_layers, prefix_of, shape_of
from loadstone.runtimes.torch.modules import cache_argument
from loadstone.training.packing import SHARED, Tokens, groups, pack
from loadstone.training.samples import Sample
from loadstone.training.trainer.deep import cache_of, is_deep

_WRITING_PLACES = 3072
_COMMON_TOKENS = slice(300, 5000)  # past the bytes and control tokens, and before the rare words
_KEPT_CHOICES = 256
_KEPT_VECTORS = 24  # of hidden_size, that a layer keeps for each place
# Limits that models count in places of the input, where a pack needs them counted in positions.
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "max_position_embeddings")


@dataclass
class Written:
    """A reply, with the model's likeliest choices at each of its tokens."""

    tokens: list[int] = field(default_factory=list)
    choices: list[torch.Tensor] = field(default_factory=list)
    logprobs: list[torch.Tensor] = field(default_factory=list)


class Network:
    def __init__(self, model: Any, pass_tokens: int) -> None:
        self._model = model.eval().requires_grad_(False)
        self._accepts = inspect.signature(model.forward).parameters
        self._table = model.get_input_embeddings()
        self.device, self.dtype = self._table.weight.device, self._table.weight.dtype
        size, self.hidden_size = self._table.weight.shape
        self.common_tokens = range(size)[_COMMON_TOKENS] or range(size)
        self.pass_tokens = pass_tokens
        lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
        self._layers = max(lists, key=lambda layers: sum(1 for _ in layers.modules()))
        config = model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        limits = [*(getattr(config, name, None) for name in _WINDOWS), rope.get("original_max_position_embeddings")]
        self._longest_pack = min((x for x in limits if isinstance(x, int) and x > 0), default=2**31)
        self._layer_count = getattr(config, "num_hidden_layers", 0)
        self._input = MixedInput(model, self.device)
        with self._input.watching(), torch.no_grad():
            self._forward([[0]], [0], [SHARED], [0], None, keep_cache=False)
        if not self._reads_packs():
            self._longest_pack = 0

    @property
    def packs(self) -> bool:
        return self._longest_pack > 0

    def embed(self, tokens: Tokens) -> torch.Tensor:
        """The tokens' embeddings, as the model's first layer gets them: Gemma's are scaled here."""
        return self._input.embed(tokens)

    @torch.no_grad()
    def cache_after(self, tokens: Tokens) -> torch.Tensor:
        """The deep prefix that stands for these tokens."""

        def cached(some: Tokens, cache: object) -> Any:
            return self._forward([some], range(len(some)), [SHARED], [0], cache, keep_cache=True)[1]

        if not shape_of(cache_layers(cached([0], None)), self._layer_count):
            raise LoadstoneError(
                "This model cannot take a deep prefix: its layers do not all keep keys and values of one shape. "
                "Set kind to shallow or lora."
            )
        # The model's own cache would drop what has left a sliding window.
        return torch.tensor(prefix_of(cache_layers(cached(tokens, DynamicCache()))).values, device=self.device)

    def backward_bytes(self, places: int) -> int:
        """Roughly what the layers keep for the backward pass."""
        return int(places * len(self._layers) * _KEPT_VECTORS * self.hidden_size * self.dtype.itemsize)

    def recompute_layers(self) -> None:
        """Keep only each layer's input instead. transformers' own switch for this also turns dropout on."""
        for layer in self._layers:
            layer.forward = partial(_checkpointed, layer.forward)

    def passes(
        self, prefix: torch.Tensor, samples: Sequence[Sample], gap: int = 0
    ) -> Iterator[tuple[Sequence[Sample], torch.Tensor]]:
        """A few samples at a time, with the logits for their scored tokens. `gap` positions follow the prefix."""
        inputs = [sample.tokens[:-1] for sample in samples]
        most = self.pass_tokens + (len(prefix) if is_deep(prefix) else 0)  # its slots are only looked at
        gap = min(gap, max(0, self._longest_pack - len(prefix) - max(map(len, inputs), default=0)))
        for group in groups(inputs, len(prefix), min(most, self._longest_pack)):
            some = [samples[index] for index in group]
            wanted = [[at - 1 for at in sample.scored] for sample in some]
            yield some, self._logits(prefix, [inputs[index] for index in group], wanted, gap)

    @torch.no_grad()
    def write(
        self,
        prefix: torch.Tensor,
        prompts: Sequence[Tokens],
        samplings: Sequence[Sampling],
        most_tokens: int,
        ends: frozenset[int],
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> list[Written]:
        replies = [Written() for _ in prompts]
        samplers = [Sampler(sampling, prompt) for sampling, prompt in zip(samplings, prompts, strict=True)]
        for group in groups(prompts, len(prefix), min(_WRITING_PLACES, self._longest_pack), most_tokens):
            laid = pack([prompts[index] for index in group], len(prefix))
            inputs, cache, cached = self._opening(prefix, laid.tokens, grows=True)
            positions, wanted = laid.positions[cached:], [places[-1] - cached for places in laid.places]
            owners, writing = list(laid.owners), list(group)
            for count in range(most_tokens):
                logits, cache = self._forward(inputs, positions, owners, wanted, cache, keep_cache=True)
                best = logits.log_softmax(-1).topk(min(_KEPT_CHOICES, logits.shape[1]))
                for index, scores, choices, logprobs in zip(
                    writing, logits.cpu().numpy(), best.indices.cpu(), best.values.cpu(), strict=True
                ):
                    replies[index].tokens.append(samplers[index].sample(scores))
                    replies[index].choices.append(choices)
                    replies[index].logprobs.append(logprobs)
                on_progress((group.start + len(group) * (count + 1) / most_tokens) / len(prompts))
                if not (writing := [index for index in writing if replies[index].tokens[-1] not in ends]):
                    break
                inputs = [[replies[index].tokens[-1] for index in writing]]
                positions = [len(prefix) + len(prompts[index]) + count for index in writing]
                owners += [index - group.start for index in writing]
                wanted = list(range(len(writing)))
        return replies

    def _logits(
        self, prefix: torch.Tensor, sequences: Sequence[Tokens], wanted: Sequence[Tokens], gap: int = 0
    ) -> torch.Tensor:
        laid = pack(sequences, len(prefix))
        inputs, cache, cached = self._opening(prefix, laid.tokens, grows=False)
        places = [own[at] - cached for own, indexes in zip(laid.places, wanted, strict=True) for at in indexes]
        positions = [at + gap if at >= len(prefix) else at for at in laid.positions[cached:]]
        return self._forward(inputs, positions, laid.owners, places, cache, keep_cache=False)[0]

    def _opening(self, prefix: torch.Tensor, tokens: Tokens, *, grows: bool) -> tuple[list[Part], object, int]:
        """A first pass's input, its cache, and how many places are in that."""
        if is_deep(prefix):
            return [tokens], cache_of(prefix, self.dtype, grows=grows), len(prefix)
        return [prefix, tokens], None, 0

    def _forward(
        self, parts: list[Part], positions: Tokens, owners: Tokens, wanted: Tokens, cache: object, keep_cache: bool
    ) -> tuple[torch.Tensor, object]:
        """The logits at the `wanted` places, and the cache. `owners` covers the cached places and the new ones."""
        kept = torch.tensor(wanted, device=self.device)
        extras: dict[str, Any] = {"use_cache": keep_cache}
        if keep_cache or cache is not None:
            extras[cache_argument(self._model)] = cache
        if "position_ids" in self._accepts:
            extras["position_ids"] = torch.tensor([positions], device=self.device)
        if max(owners) > 0:
            extras["attention_mask"] = self._mask(owners, len(positions))
        if "logits_to_keep" in self._accepts:
            extras["logits_to_keep"] = kept
        with self._input.arguments(parts) as inputs:
            output = self._model(**inputs, **extras, return_dict=True)
        logits = output.logits[0] if "logits_to_keep" in extras else output.logits[0, kept]
        return logits.float(), output[cache_argument(self._model)] if keep_cache else None

    def _mask(self, owners: Tokens, new: int) -> torch.Tensor:
        owner, place = torch.tensor(owners, device=self.device), torch.arange(len(owners), device=self.device)
        seen = (place <= place[-new:, None]) & ((owner == SHARED) | (owner == owner[-new:, None]))
        mask = torch.zeros(seen.shape, dtype=self.dtype, device=self.device)
        return mask.masked_fill_(~seen, torch.finfo(self.dtype).min)[None, None]

    @torch.no_grad()
    def _reads_packs(self) -> bool:
        """Recurrent models, and those that take their positions from the mask, read a pack as one text."""
        opening, other, own = [11, 12], list(range(20, 28)), [31, 32, 33]
        none, last = self.embed([]), [2, 3, 4]
        alone = self._logits(none, [opening + own], [last])
        in_one_text = self._logits(none, [opening + other + own], [[at + len(other) for at in last]])
        try:
            packed = self._logits(none, [opening + other, opening + own], [[], last])
        except Exception:  # a model may refuse a mask of four dimensions in any way
            return False
        # Rounding, which is coarse in 16 bits, is told from a leak by how much a real leak would change.
        allowed = 0.001 if self.dtype == torch.float32 else 0.1
        return bool((packed - alone).std() <= allowed * (in_one_text - alone).std())


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, **options)
