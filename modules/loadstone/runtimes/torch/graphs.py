"""Replays small steps as CUDA graphs. Otherwise the GPU spends most of a token waiting for Python."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

from loadstone.runtimes.torch.attention import Layout

Inputs = dict[str, torch.Tensor]

_MOST_TOKENS = 16
_FEWEST_CELLS = 256
_USES_BEFORE_RECORDING = 2  # a batch's size may never come again


@dataclass(frozen=True)
class _Graph:
    recording: torch.cuda.CUDAGraph
    tensors: list[torch.Tensor]  # the inputs that it reads
    logits: torch.Tensor


class Graphs:
    """One for each count of tokens and of cells."""

    def __init__(self, forward: Callable[[Inputs, Layout], torch.Tensor]) -> None:
        self._forward = forward
        self._usable = True
        self._stream: torch.cuda.Stream | None = None  # one for all, as cuBLAS sets memory aside for each
        self.forget()

    def forget(self) -> None:
        """For when the model's layers have changed."""
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._uses: dict[tuple[int, int], int] = {}
        self._memory = torch.cuda.graph_pool_handle()

    def __len__(self) -> int:
        return len(self._graphs)

    def __bool__(self) -> bool:
        return self._usable

    @staticmethod
    def takes(inputs: Inputs) -> bool:
        return inputs.keys() == {"input_ids", "position_ids"} and inputs["input_ids"].numel() <= _MOST_TOKENS

    @staticmethod
    def padded(cells: int) -> int:
        return max(_FEWEST_CELLS, 1 << (cells - 1).bit_length())

    def run(self, inputs: Inputs, layout: Layout) -> torch.Tensor:
        assert isinstance(layout.seen, slice)
        key = len(layout.written), layout.seen.stop
        tensors = [*inputs.values(), layout.written, *(mask for mask in layout.masks.values() if mask is not None)]
        with torch.cuda.device(layout.written.device):
            if graph := self._graphs.get(key):
                for own, new in zip(graph.tensors, tensors, strict=True):
                    own.copy_(new)
                graph.recording.replay()
                return graph.logits
            logits = self._forward(inputs, layout)
            self._uses[key] = self._uses.get(key, 0) + 1
            if self._uses[key] >= _USES_BEFORE_RECORDING:
                self._record(key, inputs, Layout(layout.written, layout.seen, layout.masks), tensors, logits)
            return logits

    def _record(
        self, key: tuple[int, int], inputs: Inputs, layout: Layout, tensors: list[torch.Tensor], wanted: torch.Tensor
    ) -> None:
        """It is kept only if it repeats the step just taken, which writes the same cells again."""
        recording, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream = self._stream or torch.cuda.Stream()
        try:
            with torch.cuda.graph(recording, self._memory, self._stream, capture_error_mode="thread_local"):
                logits = self._forward(inputs, layout)
            recording.replay()
            if not torch.allclose(logits, wanted, rtol=0.02, atol=0.05, equal_nan=True):
                raise RuntimeError("a replay gave other scores")
        except RuntimeError as error:  # as when a layer asks the GPU for a value, or memory is short
            torch.cuda.set_stream(stream)
            print(f"This model runs without CUDA graphs: {error}", file=sys.stderr)
            self._usable = False
            self._graphs.clear()
            self._forward(inputs, Layout(layout.written, layout.seen, layout.masks))  # puts the cache right
        else:
            self._graphs[key] = _Graph(recording, tensors, logits)
