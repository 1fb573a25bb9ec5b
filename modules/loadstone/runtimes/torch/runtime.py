"""Any transformers decoder, on CUDA, ROCm, MPS or the CPU."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import numpy as np
import torch
import transformers
from transformers import DynamicCache

from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.pictures import PictureEncoder
from loadstone.engine.runtime import BLIND, CPU_STEP, GPU_STEP, Adapter, FloatArray, RuntimeFacts, Snapshot, Span
from loadstone.errors import LoadError
from loadstone.runtimes.configs import TorchConfig
from loadstone.runtimes.torch.cache_copies import (
    CacheCopy,
    cache_bytes,
    is_recurrent,
    largest_checkpoint_bytes,
    shortest_window,
)
from loadstone.runtimes.torch.control_vectors import ResidualStream
from loadstone.runtimes.torch.embeds import MixedInput
from loadstone.runtimes.torch.fusing import fuse_small_steps
from loadstone.runtimes.torch.kv_prefixes import Layers, cache_layers, layers_of, prefix_of, shape_of
from loadstone.runtimes.torch.loading import choose_device, load_model
from loadstone.runtimes.torch.longrope import LongRope
from loadstone.runtimes.torch.lora import Lora
from loadstone.runtimes.torch.modules import cache_argument
from loadstone.runtimes.torch.picture_inputs import is_bidirectional, picture_arguments
from loadstone.runtimes.torch.pool import Pool, can_pool
from loadstone.runtimes.torch.products import tune_products
from loadstone.runtimes.torch.snapshot_files import read_snapshot, write_snapshot
from loadstone.tasks import Report

_POOLED_SEQUENCES = 32
_NO_PREFIX = {
    "recurrent": "Some of its layers keep a recurrent state, and no keys and values.",
    "longrope": "With LongRoPE, it computes its cache again when a text grows long.",
    "uneven": "Its layers do not all keep keys and values of one shape.",
}


class TorchRuntime:
    """Common architectures run in a `Pool`. The others run span by span, with transformers' own caches."""

    _sequences = 8
    _mode = torch.inference_mode

    def __init__(self, config: TorchConfig, report: Report) -> None:
        torch.set_num_threads(config.threads)
        self._device, device_name, device_notes = choose_device(config, config.placement.main)
        report("Reading the weights", None)
        self._dtype = getattr(torch, config.cpu_dtype if self._device.type == "cpu" else config.dtype)
        self._model, model_notes = self._load(config, report)
        if not config.custom:  # an extension's model may have layers of its own, which must run as they are
            if self._device.type == "cpu":
                tune_products(self._model, self._dtype, config.measurements)
            fuse_small_steps(self._model)
        self._lora: Lora | None = None
        self._stream = ResidualStream(self._model, self._device)
        self._accepts = inspect.signature(self._model.forward).parameters
        self._cache_argument = cache_argument(self._model)
        self._caches: dict[int, Any] = {}
        self._lengths: dict[int, int] = {}
        self._one_at_a_time = False
        self.meanwhile: Callable[[], None] = lambda: None
        rope = getattr(self._model.config.get_text_config(), "rope_parameters", None) or {}
        is_long = rope.get("rope_type") == "longrope"
        self._longrope = LongRope(rope["original_max_position_embeddings"]) if is_long else None
        self._pool = self._make_pool(config) if self._can_pool(config) else None
        if self._pool:
            self._pool.meanwhile = lambda: self.meanwhile()
        if config.cache_ranges and not self._pool:
            kind = self._model.config.model_type
            raise LoadError(f"A model of the type {kind} keeps a cache of its own. Switch cache_8bit off.")
        # Shows a model that cannot run before it is called loaded.
        self._input = MixedInput(self._model, self._device)
        with self._input.watching():
            (logits,) = self.run([Span(0, 0, [0], 1)])
        self._recurrent = not self._pool and is_recurrent(self._caches[0])
        self._window = None if self._pool else shortest_window(self._caches[0])
        # What LongRoPE has read depends on how long the text became, so no copy of it is kept.
        forgets = self._recurrent or (self._window is not None and self._window <= config.context_length)
        checkpoint_bytes = (
            largest_checkpoint_bytes(self._caches[0], config.context_length) if forgets and not is_long else 0
        )
        layers = self._cached_layers(0)
        kv_shape = (
            None if is_long else shape_of(layers, getattr(self._model.config.get_text_config(), "num_hidden_layers", 0))
        )
        self._cache_like = [layer[0].new_empty(0) for layer in layers]  # each layer's device and type
        self.truncate(0, 0)
        self._one_at_a_time = self._recurrent and self._forgets_before_a_span()
        sees = bool(config.vision) and not (config.zero and config.zero.rank)  # the first rank encodes for all
        blind_notes = self._open_encoder(config, report) if sees else ()
        self.facts = RuntimeFacts(
            device=device_name + config.beside,
            context_length=config.context_length,
            sequences=max(self._sequences, _POOLED_SEQUENCES if self._pool else 0),
            checkpoint_bytes=checkpoint_bytes,
            verifies_drafts=not (self._one_at_a_time or is_long) and rope.get("rope_type") != "dynamic",
            overlaps=bool(self._pool and self._pool.graphs is not None),
            takes_back=0 if forgets else None,
            threads=config.threads if self._device.type == "cpu" and not config.scratch else 0,
            build=f"PyTorch {torch.__version__}, transformers {transformers.__version__}, {self._dtype}",
            swaps=not is_long,
            step_tokens=CPU_STEP if self._device.type == "cpu" else GPU_STEP,
            vocab_size=logits.shape[1],
            hidden_size=getattr(table := self._model.get_input_embeddings(), "embedding_dim", 0)
            or table.weight.shape[1],
            notes=device_notes + model_notes + blind_notes,
            sees=sees and not blind_notes,
            residual_shape=self._stream.shape,
            kv_shape=kv_shape,
            why_no_prefix=_NO_PREFIX["recurrent" if self._recurrent else "longrope" if is_long else "uneven"],
        )

    def run(self, spans: Sequence[Span]) -> list[FloatArray]:
        with self._mode():
            return self._pool.run(spans) if self._pool else [self._run(span) for span in spans]

    def truncate(self, sequence: int, length: int) -> int:
        if self._pool:
            return self._pool.truncate(sequence, length)
        if length and self.can_truncate(sequence, length):
            try:
                with self._mode():
                    self._caches[sequence].crop(length - self._lengths[sequence])
            except (AttributeError, RuntimeError):  # a cache of a model's own may have no way back
                pass
            else:
                self._lengths[sequence] = length
                return length
        self._caches.pop(sequence, None)
        return 0

    def copy(self, source: int, target: int) -> None:
        if self._pool:
            self._pool.copy(source, target)
            return
        with self._mode():
            self._caches[target], self._lengths[target] = self._copy_cache(source, target), self._lengths[source]
        if self._longrope:
            self._longrope.copy(source, target)

    def snapshot_bytes(self, sequence: int) -> int:
        return self._pool.snapshot_bytes(sequence) if self._pool else cache_bytes(self._caches[sequence])

    def snapshot(self, sequence: int) -> Snapshot:
        with self._mode():
            if self._pool:
                return self._pool.snapshot(sequence)
            return CacheCopy(self._caches[sequence], self._lengths[sequence], partial=False)

    def restore(self, sequence: int, snapshot: Any) -> bool:
        with self._mode():
            if self._pool:
                return self._pool.restore(sequence, snapshot)
            self._caches[sequence], self._lengths[sequence] = snapshot.restored(), snapshot.length
        return True

    def write_bytes(self, snapshot: Any, file: IO[bytes]) -> None:
        write_snapshot(snapshot, file)

    def from_bytes(self, data: bytes) -> Snapshot:
        with self._mode():
            snapshot: Snapshot = read_snapshot(data)
        return snapshot

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def can_truncate(self, sequence: int, length: int) -> bool:
        held = self._lengths[sequence]
        if self._recurrent or (self._window is not None and held >= self._window):
            return False
        return not self._longrope or self._longrope.can_cut(held, length)

    def checkpoint(self, sequence: int) -> CacheCopy:
        with self._mode():
            return CacheCopy(self._caches[sequence], self._lengths[sequence], partial=True)

    def roll_back(self, sequence: int, length: int, checkpoint: CacheCopy) -> bool:
        with self._mode():
            self._caches[sequence], self._lengths[sequence] = checkpoint.restored(self._caches[sequence]), length
        return True

    def get_prefix(self, sequence: int, length: int) -> KvPrefix:
        return prefix_of(self._cached_layers(sequence))

    def set_prefix(self, sequence: int, prefix: KvPrefix) -> None:
        with self._mode():
            if self._pool:
                self._pool.set_layers(sequence, layers_of(prefix))
                return
            cache = DynamicCache(config=self._model.config)
            for number, (layer, like) in enumerate(zip(layers_of(prefix), self._cache_like, strict=True)):
                cache.update(*(part.to(like) for part in layer), number)
        self._caches[sequence], self._lengths[sequence] = cache, len(prefix)

    def steer(self, directions: FloatArray | None) -> None:
        with self._mode():
            if self._stream.steer(directions) and self._pool and self._pool.graphs:
                self._pool.graphs.forget()

    def layer_outputs(self, texts: Sequence[Sequence[int]]) -> list[FloatArray]:
        found = []
        for tokens in texts:  # with no logits wanted, no CUDA graph stands in for the layers
            found.append(self._stream.outputs_during(partial(self.run, [Span(0, 0, tokens, 0)]))[:-1])
            self.truncate(0, 0)
        return found

    def _cached_layers(self, sequence: int) -> Layers:
        with self._mode():
            return self._pool.get_layers(sequence) if self._pool else cache_layers(self._caches[sequence])

    def set_adapter(self, adapter: Adapter | None) -> None:
        lora = Lora(self._model, adapter, self._device, self._dtype) if adapter else None
        if self._lora:
            self._lora.detach()
        if lora:
            lora.attach()
        self._lora = lora
        if self._pool and self._pool.graphs:
            self._pool.graphs.forget()

    def _open_encoder(self, config: TorchConfig, report: Report) -> tuple[str, ...]:
        """A model whose encoder cannot be built still writes text. Returns the note that says so."""
        from loadstone.runtimes.torch.pictures import TorchEncoder  # which imports much more of transformers

        report("Reading the picture encoder", None)
        try:
            self.pictures: PictureEncoder = TorchEncoder(config, self._model, self._device, self._dtype)
        except (LoadError, OSError, ValueError, KeyError, AttributeError, ImportError) as why:
            return (f"{BLIND}Its processor or encoder does not load: {' '.join(str(why).split())[:300]}",)
        return ()

    def _can_pool(self, config: TorchConfig) -> bool:
        if (
            config.custom
            or not can_pool(self._model)
            or (config.vision and is_bidirectional(self._model.config.get_text_config()))
        ):
            return False
        # A pool keeps the whole context for a sliding window too. The plan for a vision model does not allow for that.
        is_wrapped = config.checkpoint.config.get("model_type") != self._model.config.model_type
        return not (is_wrapped and shortest_window(DynamicCache(config=self._model.config)))

    def _make_pool(self, config: TorchConfig) -> Pool | None:
        # A graph replays kernels alone: no moves between devices, and no choice of experts made on the CPU.
        plain = not (config.scratch or config.placement.blocks or config.bitsandbytes or config.checkpoint.method)
        dense = not any("expert" in name for name, _ in self._model.named_parameters())
        graphs = self._device.type == "cuda" and plain and dense
        arguments = self._model, self._forward, self._device, self._dtype, config.context_length
        return Pool(*arguments, graphs=graphs, cache_ranges=config.cache_ranges)

    def _load(self, config: TorchConfig, report: Report) -> tuple[Any, tuple[str, ...]]:
        return load_model(config, self._device, self._dtype, report)

    def _forward(self, **inputs: Any) -> Any:
        return self._model(**inputs)

    def _copy_cache(self, source: int, target: int) -> Any:
        return copy.deepcopy(self._caches[source])

    def _forgets_before_a_span(self) -> bool:
        """Some recurrent models, such as Mamba, carry their state on only when given a single token."""

        def last_logits(*parts: list[int]) -> FloatArray:
            results: list[FloatArray] = [self.run([Span(0, part[0], part, 1)])[0] for part in parts]
            self.truncate(0, 0)
            return results[-1]

        opening = list(range(12))
        whole = last_logits([*opening, 12, 13])
        in_a_span, singly = (np.abs(last_logits(opening, *rest) - whole).mean() for rest in ([[12, 13]], [[12], [13]]))
        return bool(in_a_span > 3 * singly + 1e-5)

    def _run(self, span: Span) -> FloatArray:
        count = len(span.content)
        if self._one_at_a_time and span.position and count > 1:
            singles = (span.part(at, at + 1, 1) for at in range(count))
            every: FloatArray = np.concatenate([self._run(single) for single in singles])
            return every[count - span.logits :]
        start, contents = span.position, [span.content]
        if self._longrope and (whole := self._longrope.record(span)):
            start, contents, self._caches[span.sequence] = 0, whole, None
        parts: list[Any] = [torch.tensor(part) if isinstance(part, np.ndarray) else part for part in contents]
        extras: dict[str, Any] = {self._cache_argument: self._caches.get(span.sequence), "use_cache": True}
        if "logits_to_keep" in self._accepts:
            extras["logits_to_keep"] = max(1, span.logits)  # 0 would mean all
        if "position_ids" in self._accepts:
            extras["position_ids"] = torch.arange(start, span.position + count, device=self._device)[None]
        with ExitStack() as held:
            if span.is_picture or span.positions is not None:
                like = torch.empty(0, dtype=self._dtype, device=self._device)
                extras |= held.enter_context(picture_arguments(self._model, span, extras[self._cache_argument], like))
                parts = [part[:, : self.facts.hidden_size] if span.is_picture else part for part in parts]
            output = self._forward(**held.enter_context(self._input.arguments(parts)), **extras, return_dict=True)
        self._caches[span.sequence] = output[self._cache_argument]
        self._lengths[span.sequence] = span.position + count
        logits: FloatArray = output.logits[0, output.logits.shape[1] - span.logits :].float().cpu().numpy()
        return logits
