"""RWKV's raw checkpoints, through the `rwkv` package."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from rwkv.model import RWKV

from loadstone.engine.runtime import Adapter, FloatArray, RuntimeFacts, Span
from loadstone.errors import LoadError
from loadstone.formats.weights import load_torch_file
from loadstone.runtimes.configs import RwkvConfig

_SEQUENCES, _STEP = 8, 128


@dataclass(frozen=True)
class _State:
    parts: list[tuple[torch.Tensor, torch.device]]  # each in RAM, with the device that it came from
    nbytes: int


class RwkvRuntime:
    def __init__(self, config: RwkvConfig) -> None:
        torch.set_num_threads(config.threads)
        if "cuda" in config.strategy and not torch.cuda.is_available():
            raise LoadError(
                f"PyTorch finds no GPU for the strategy '{config.strategy}'. Set rwkv_strategy to cpu fp32."
            )
        stored = load_torch_file(config.path)
        self._first_norm = [stored[f"blocks.0.ln0.{part}"].float().clone() for part in ("weight", "bias")]
        del stored
        # Version 7's class adds the suffix whether or not it is there.
        self._model = RWKV(
            str(config.path.with_suffix("") if config.version == 7 else config.path),
            config.strategy,
        )
        self._table = (self._model.z if config.version == 7 else self._model.w)["emb.weight"]
        self._states: dict[int, Any] = {}
        size, width = self._table.shape
        step = min(_STEP, size)
        self.facts = RuntimeFacts(config.device, config.context_length, _SEQUENCES, step, size, width, swaps=True)
        self.run([Span(0, 0, [0], 1)])
        self.facts = replace(self.facts, checkpoint_bytes=self.snapshot_bytes(0))
        self.truncate(0, 0)

    @torch.no_grad()
    def run(self, spans: Sequence[Span]) -> list[FloatArray]:
        return [self._run_rows(span) if isinstance(span.content, np.ndarray) else self._run(span) for span in spans]

    def truncate(self, sequence: int, length: int) -> int:
        self._states.pop(sequence, None)
        return 0

    def copy(self, source: int, target: int) -> None:
        self._states[target] = [part.clone() for part in self._states[source]]

    def snapshot_bytes(self, sequence: int) -> int:
        return sum(part.nbytes for part in self._states[sequence])

    def snapshot(self, sequence: int) -> _State:
        parts = [(part.to("cpu", copy=True), part.device) for part in self._states[sequence]]
        return _State(parts, self.snapshot_bytes(sequence))

    def restore(self, sequence: int, snapshot: _State) -> bool:
        self._states[sequence] = [part.to(device, copy=True) for part, device in snapshot.parts]
        return True

    def can_truncate(self, sequence: int, length: int) -> bool:
        return False

    def checkpoint(self, sequence: int) -> _State:
        return self.snapshot(sequence)

    def roll_back(self, sequence: int, length: int, checkpoint: _State) -> bool:
        return self.restore(sequence, checkpoint)

    def set_adapter(self, adapter: Adapter | None) -> None:
        if adapter:
            raise LoadError("The rwkv loader takes no LoRA. Merge it into the model first.")

    def _run_rows(self, span: Span) -> FloatArray:
        """The package takes ids only, and has folded its first norm into the table. So the rows borrow ids."""
        rows = torch.tensor(span.content)
        borrowed = self._table[: len(rows)]
        own = borrowed.clone()
        borrowed.copy_(torch.nn.functional.layer_norm(rows, rows.shape[1:], *self._first_norm))
        try:
            return self._run(Span(span.sequence, span.position, range(len(rows)), span.logits))
        finally:
            borrowed.copy_(own)

    def _run(self, span: Span) -> FloatArray:
        state = self._states.get(span.sequence)
        output, self._states[span.sequence] = self._model.forward(list(span.content), state, span.logits > 1)
        logits: FloatArray = output.reshape(-1, output.shape[-1]).float().cpu().numpy()
        return logits[len(logits) - span.logits :]
