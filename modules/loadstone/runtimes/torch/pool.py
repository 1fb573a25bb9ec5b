"""Runs all of a step's spans in one forward pass, end to end, over one cache."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, DynamicCache

from loadstone.engine.runtime import FloatArray, Span
from loadstone.runtimes.configs import POOLED_TYPES
from loadstone.runtimes.torch.attention import Layout, SharedAttention
from loadstone.runtimes.torch.cells import Cells
from loadstone.runtimes.torch.graphs import Graphs
from loadstone.runtimes.torch.kv_prefixes import Layers
from loadstone.runtimes.torch.quantized_cache import CacheGrids, Grid

_ALONE_STEPS = 4


def can_pool(model: Any) -> bool:
    config = model.config
    rope = str(getattr(config, "rope_parameters", ""))
    return (
        type(model).__module__.startswith("transformers.")
        and config.model_type in POOLED_TYPES
        and not getattr(config, "use_bidirectional_attention", False)
        and not ("'dynamic'" in rope or "'longrope'" in rope)  # these turn by the longest text in the pass
    )


@dataclass
class PoolSnapshot:
    layers: dict[int, tuple[torch.Tensor, ...]]
    length: int
    nbytes: int


class Pool:
    def __init__(
        self, model: Any, forward: Callable[..., Any], device: torch.device, dtype: torch.dtype, context_length: int,
        *, graphs: bool, cache_ranges: Path | None = None,
    ) -> None:  # fmt: skip
        self._model, self._forward, self._device, self._dtype = model, forward, device, dtype
        self._size, self._cells = context_length, Cells(context_length)
        windows = [getattr(layer, "sliding_window", None) or 0 for layer in DynamicCache(config=model.config).layers]
        self._windows, self._alone = set(windows), deque[int | None](maxlen=_ALONE_STEPS)  # who took the last steps
        grids = CacheGrids(cache_ranges, len(windows)) if cache_ranges else None
        self._grids, self._attention = grids, SharedAttention(context_length, windows, grids)
        self.meanwhile: Callable[[], None] = lambda: None
        self.graphs = Graphs(self._pass) if graphs else None
        # A draft model in the same process has a cache of its own.
        AttentionInterface.register(name := f"loadstone_{id(self)}", self._attention)
        model.config._attn_implementation = name

    def run(self, spans: Sequence[Span]) -> list[FloatArray]:
        self._gather_if_alone(spans)
        results, finite = self._run(spans, exact=False) if spans else ([], True)
        if finite:
            return results
        # One text that overflows must not spoil the others, whose masks do not hide its NaNs.
        for span in spans:
            self.truncate(span.sequence, span.position)
        for part in (part for layer in self._attention.layers.values() for part in layer):
            part.index_fill_(2, torch.from_numpy(self._cells.free).to(part.device), 0)
        return [self._run([span], exact=True)[0][0] for span in spans]

    def truncate(self, sequence: int, length: int) -> int:
        self._cells.truncate(sequence, length)
        return length

    def copy(self, source: int, target: int) -> None:
        self._cells.copy(source, target)

    def snapshot_bytes(self, sequence: int) -> int:
        whole = sum(part.nbytes for layer in self._attention.layers.values() for part in layer)
        return int(whole // self._size * len(self._cells.of(sequence)))

    def snapshot(self, sequence: int) -> PoolSnapshot:
        cells = torch.from_numpy(self._cells.of(sequence))
        layers = {
            number: tuple(part.index_select(2, cells.to(part.device)).cpu() for part in layer)
            for number, layer in self._attention.layers.items()
        }
        return PoolSnapshot(layers, len(cells), self.snapshot_bytes(sequence))

    def restore(self, sequence: int, snapshot: PoolSnapshot) -> bool:
        cells = torch.from_numpy(self._cells.extend(sequence, snapshot.length))
        for number, layer in self._attention.layers.items():
            for part, saved in zip(layer, snapshot.layers[number], strict=True):
                part.index_copy_(2, cells.to(part.device), saved.to(part.device))
        return True

    def get_layers(self, sequence: int) -> Layers:
        layers = dict(sorted(self.snapshot(sequence).layers.items()))
        if not self._grids:
            return [*layers.values()]
        grids = (self._grids.of(number, torch.device("cpu")) for number in layers)
        return [[*map(Grid.values, own, layer)] for own, layer in zip(grids, layers.values(), strict=True)]

    def set_layers(self, sequence: int, layers: Layers) -> None:
        """Into an empty sequence."""
        stored = {}
        for number, layer in enumerate(layers):
            coded = map(Grid.codes, self._grids.of(number, torch.device("cpu")), layer) if self._grids else layer
            stored[number] = tuple(part.to(self._attention.layers[number][0].dtype) for part in coded)
        self.restore(sequence, PoolSnapshot(stored, layers[0][0].shape[2], 0))

    def _gather_if_alone(self, spans: Sequence[Span]) -> None:
        """A chat that others have come between would look past their cells, or copy its own, at every step."""
        self._alone.append(sequence := spans[0].sequence if len(spans) == 1 and spans[0].position else None)
        if sequence is None or self._alone.count(sequence) < _ALONE_STEPS or self._cells.is_in_one_piece(sequence):
            return
        old, new = map(torch.from_numpy, self._cells.gather(sequence))
        for part in (part for layer in self._attention.layers.values() for part in layer):
            part.index_copy_(2, new.to(part.device), part.index_select(2, old.to(part.device)))

    def _run(self, spans: Sequence[Span], *, exact: bool) -> tuple[list[FloatArray], bool]:
        """Also whether it met no NaN. One in the cache reaches every row, so a single row tells."""
        written = np.concatenate([self._cells.extend(span.sequence, len(span.content)) for span in spans])
        positions = np.concatenate([np.arange(span.position, span.position + len(span.content)) for span in spans])
        ends = accumulate(len(span.content) for span in spans)
        wanted = [at for span, end in zip(spans, ends, strict=True) for at in range(end - span.logits, end)]
        inputs = self._inputs(spans) | {"position_ids": self._tensor(positions)[None]}
        if len(wanted) < len(written):
            inputs["logits_to_keep"] = self._tensor(wanted or [0])
        graphs = self.graphs if not exact and self.graphs and self.graphs.takes(inputs) else None
        used = self._cells.used_by([span.sequence for span in spans])
        first, last = int(used[0]), int(used[-1])
        seen: Any = slice(first, last + 1)
        if graphs:
            seen = slice(0, min(self._size, graphs.padded(last + 1)))
        elif exact or last - first > 1.5 * len(used) + 64:  # a copy costs less than looking at the others' cells
            seen = used
        masks = {window: self._mask(spans, seen, window, padded=bool(graphs)) for window in self._windows}
        layout = Layout(self._tensor(written), seen if isinstance(seen, slice) else self._tensor(seen), masks)
        launched = (graphs.run if graphs else self._pass)(inputs, layout).float()
        self.meanwhile()
        logits = launched.cpu().numpy()
        results = np.split(logits[: len(wanted)], list(accumulate(span.logits for span in spans))[:-1])
        return results, not np.isnan(logits[:, 0]).any()

    def _pass(self, inputs: dict[str, torch.Tensor], layout: Layout) -> torch.Tensor:
        self._attention.layout = layout
        return self._forward(**inputs, use_cache=False, return_dict=True).logits[0]

    def _inputs(self, spans: Sequence[Span]) -> dict[str, torch.Tensor]:
        if not any(isinstance(span.content, np.ndarray) for span in spans):
            return {"input_ids": self._tensor([[token for span in spans for token in span.content]])}
        table = self._model.get_input_embeddings()
        parts = [
            self._tensor(span.content).to(self._dtype)
            if isinstance(span.content, np.ndarray)
            else table(self._tensor(span.content)).to(self._device)
            for span in spans
        ]
        return {"inputs_embeds": torch.cat(parts)[None]}

    def _mask(self, spans: Sequence[Span], seen: Any, window: int, *, padded: bool) -> torch.Tensor | None:
        visible = []
        for span in spans:
            positions, count = self._cells.positions(span.sequence)[seen], len(span.content)
            alone = len(spans) == count == 1 and len(positions) == span.position + 1
            if alone and not padded and not 0 < window <= span.position:
                return None
            asking = torch.arange(span.position, span.position + count, device=self._device, dtype=torch.int32)[:, None]
            there = self._tensor(positions)
            visible.append((there <= asking) & (there > asking - window) if window else there <= asking)
        hidden = ~torch.cat(visible)
        return torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)

    def _tensor(self, values: object) -> torch.Tensor:
        return torch.tensor(values, device=self._device)
