"""Keeps each block's weights where the policy says, and brings the next block's while this one computes."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from loadstone.errors import LoadError
from loadstone.formats.extents import Extent
from loadstone.runtimes.flexgen.compression import compress, expand, padded_count
from loadstone.runtimes.flexgen.reading import BlockReader
from loadstone.runtimes.placement import Policy, Tier, is_compressible
from loadstone.runtimes.torch.files import map_tensor, read_tensor, write_tensor
from loadstone.runtimes.torch.meta_init import MetaModel
from loadstone.tasks import Report

_Fetched = tuple[list[torch.Tensor], Any]  # and the CUDA event after which they are there


@dataclass(frozen=True)
class _Weight:
    parameter: torch.nn.Parameter
    stand_in: torch.Tensor  # of its shape and type, and of no size
    home: torch.Tensor | Extent
    compressed: bool


class StreamedWeights:
    def __init__(self, hollow: MetaModel, policy: Policy, device: torch.device, scratch: Path, report: Report) -> None:
        self._policy, self._device, self._packed = policy, device, scratch / "compressed"
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._fetcher = ThreadPoolExecutor(1)
        self._blocks: list[list[_Weight]] = []
        tiers = policy.weights.split([[e.info.elements for e in block.values()] for block in hollow.blocks.values()])
        for block, own_tiers in zip(hollow.blocks.values(), tiers, strict=True):
            report(f"{'Compressing' if policy.compressed else 'Reading'} the weights", len(self._blocks) / len(tiers))
            placed = zip(map(hollow.model.get_parameter, block), block.values(), own_tiers, strict=True)
            self._blocks.append([weight for parts in placed if (weight := self._settle(*parts))])
        on_disk = [[one.home for one in block if isinstance(one.home, Extent)] for block in self._blocks]
        self._reader = BlockReader(on_disk, 2 if device.type == "cpu" else 1)  # a GPU computes from its own copy
        if all(extent.info.path != hollow.converted for block in on_disk for extent in block):
            hollow.converted.unlink(missing_ok=True)
        self._room = torch.empty(max(map(_expanded_bytes, self._blocks)), dtype=torch.uint8, device=device)
        self._current: int | None = None
        self._computed: Any = None
        self._ahead: tuple[int, Future[_Fetched]] | None = None

    def enter(self, block: int) -> None:
        """Makes this the one block that can compute."""
        if block == self._current:
            return
        self.leave()
        ahead, self._ahead = self._ahead, None
        tensors, ready = (ahead[1] if ahead and ahead[0] == block else self._fetch_aside(block)).result()
        if self._computed:  # or the CPU would run ahead of the GPU, and fetch many blocks into its memory
            self._computed.synchronize()
        following = (block + 1) % len(self._blocks)  # the first block comes while the head computes
        self._ahead, self._current, used = (following, self._fetch_aside(following)), block, 0
        if ready:
            torch.cuda.current_stream(self._device).wait_event(ready)
        for weight, tensor in zip(self._blocks[block], tensors, strict=True):
            if ready:
                tensor.record_stream(torch.cuda.current_stream(self._device))
            if weight.compressed:
                room = self._room[used : (used := used + _expanded_bytes([weight]))].view(weight.stand_in.dtype)
                tensor = expand(tensor, room, weight.stand_in.shape)
            weight.parameter.data = tensor

    def leave(self) -> None:
        if self._current is not None:
            for weight in self._blocks[self._current]:
                weight.parameter.data = weight.stand_in
            self._current = None
            self._computed = torch.cuda.current_stream(self._device).record_event() if self._stream else None

    def _settle(self, parameter: torch.nn.Parameter, extent: Extent, tier: Tier) -> _Weight | None:
        """None for a weight that can stay where it computes."""
        compressed = self._policy.compressed and is_compressible(parameter.shape)
        home: torch.Tensor | Extent = extent
        if compressed:
            home = compress(map_tensor(extent).to(self._device))
            home = write_tensor(home, self._packed) if tier == "disk" else home
        elif tier != "disk":
            home = read_tensor(extent)
        elif self._policy.compressed:  # so that no file of converted floats is kept for a norm's sake
            home = write_tensor(map_tensor(extent), self._packed)
        if not isinstance(home, Extent):
            home = home.to(self._device if tier == "gpu" else "cpu")
            if home.device.type == self._device.type and not compressed:
                parameter.data = home
                return None
            if home.is_cpu and self._policy.pinned and self._stream:
                home = _pinned(home)
        return _Weight(parameter, parameter.data, home, compressed)

    def _fetch_aside(self, block: int) -> Future[_Fetched]:
        if self._device.type != "cpu" or (mapped := self._reader.map_if_cached(block)) is None:
            return self._fetcher.submit(lambda: self._send(block, self._reader.read(block)))
        # There is nothing to wait for, and another busy thread would stall those that compute.
        fetched: Future[_Fetched] = Future()
        fetched.set_result(self._send(block, mapped))
        return fetched

    def _send(self, block: int, from_disk: list[torch.Tensor]) -> _Fetched:
        on_cpu = [from_disk.pop(0) if isinstance(one.home, Extent) else one.home for one in self._blocks[block]]
        if self._stream is None:
            return [tensor.to(self._device) for tensor in on_cpu], None
        with torch.cuda.stream(self._stream):
            moved = [tensor.to(self._device, non_blocking=tensor.is_pinned()) for tensor in on_cpu]
            return moved, self._stream.record_event()


def _expanded_bytes(weights: list[_Weight]) -> int:
    return sum(padded_count(w.stand_in.shape) * w.stand_in.element_size() for w in weights if w.compressed)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """In place: `pin_memory` rounds each tensor up to a power of two, which can nearly double the RAM."""
    if tensor.nbytes >= 2**20:  # smaller ones share pages, and a page can be registered only once
        room = torch.empty(tensor.nbytes + 8192, dtype=torch.uint8)
        start = -room.data_ptr() % 4096
        tensor = room[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        if int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
            raise LoadError("The system would not pin any more memory. Set pin_weight to off.")
        return tensor
    return tensor.pin_memory()
