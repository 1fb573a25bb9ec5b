"""DeepSpeed's ZeRO-3: each rank keeps a part of every weight, and all ranks take every step together."""

import json
import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import deepspeed
import numpy as np
import torch
import torch.distributed as distributed

from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.runtime import FloatArray, Span
from loadstone.runtimes.configs import TorchConfig, Zero
from loadstone.runtimes.deepspeed.building import build_nvme_reader
from loadstone.runtimes.torch.cache_copies import CacheCopy
from loadstone.runtimes.torch.files import map_tensor
from loadstone.runtimes.torch.loading import Builder
from loadstone.runtimes.torch.meta_init import load_on_meta
from loadstone.runtimes.torch.runtime import TorchRuntime
from loadstone.tasks import Report

_STEP_TIMEOUT = timedelta(minutes=10)  # a last resort: the server watches the ranks, and ends all if one goes
_IDLE_TIMEOUT = timedelta(days=3650)


class ZeroRuntime(TorchRuntime):
    """Rank 0 is called like any runtime, and tells the others, which are in `follow`."""

    _mode = torch.no_grad  # DeepSpeed swaps tensors in and out of parameters, which inference mode forbids

    def __init__(self, config: TorchConfig, report: Report) -> None:
        assert config.zero is not None
        self._zero, self._leading = config.zero, False
        # Each rank keeps its own copy of a checkpoint, under a number, for as long as the first rank keeps its one.
        self._numbers, self._next_number = WeakKeyDictionary[CacheCopy, int](), count()
        super().__init__(config, report)  # every rank makes its trial steps by itself
        self._leading = self._zero.rank == 0 and self._zero.ranks > 1
        # Every rank would need a swapped copy, and memory is short. They must keep to the same threads, too.
        self.facts = replace(self.facts, swaps=False, threads=0)

    def run(self, spans: Sequence[Span]) -> list[FloatArray]:
        self._tell("run", [[np.asarray(value).tolist() for value in vars(span).values()] for span in spans])
        return super().run(spans)

    def truncate(self, sequence: int, length: int) -> int:
        self._tell("truncate", sequence, length)
        return super().truncate(sequence, length)

    def copy(self, source: int, target: int) -> None:
        self._tell("copy", source, target)
        super().copy(source, target)

    def set_prefix(self, sequence: int, prefix: KvPrefix) -> None:
        if self._leading:
            self._tell("set_prefix", sequence, prefix.values.shape)
            self._broadcast(prefix.values.tobytes())
        super().set_prefix(sequence, prefix)

    def steer(self, directions: FloatArray | None) -> None:
        self._tell("steer", None if directions is None else directions.tolist())
        super().steer(directions)

    def checkpoint(self, sequence: int) -> CacheCopy:
        self._tell("checkpoint", sequence, number := next(self._next_number), [*self._numbers.values()])
        self._numbers[checkpoint := super().checkpoint(sequence)] = number
        return checkpoint

    def roll_back(self, sequence: int, length: int, checkpoint: CacheCopy) -> bool:
        self._tell("roll_back", sequence, length, self._numbers[checkpoint])
        return super().roll_back(sequence, length, checkpoint)

    def follow(self) -> None:
        checkpoints: dict[int, CacheCopy] = {}
        while True:
            verb, *arguments = json.loads(self._broadcast(None))
            if verb == "run":
                self.run([_span(*values) for values in arguments[0]])
            elif verb == "set_prefix":
                sequence, shape = arguments
                self.set_prefix(sequence, KvPrefix(np.frombuffer(self._broadcast(None), np.float32).reshape(shape)))
            elif verb == "steer":
                self.steer(None if arguments[0] is None else np.array(arguments[0], np.float32))
            elif verb == "checkpoint":
                sequence, number, kept = arguments
                checkpoints = {one: checkpoints[one] for one in kept} | {number: self.checkpoint(sequence)}
            elif verb == "roll_back":
                sequence, length, number = arguments
                self.roll_back(sequence, length, checkpoints[number])
            else:
                {"truncate": self.truncate, "copy": self.copy}[verb](*arguments)

    def _tell(self, *command: object) -> None:
        if self._leading:
            self._broadcast(json.dumps(command).encode())  # not a pickle, as it may cross a network

    def _broadcast(self, data: bytes | None) -> bytes:
        size = torch.tensor(len(data or b""))
        distributed.broadcast(size, 0, self._commands)
        buffer = bytearray(data or int(size))
        distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, self._commands)
        return bytes(buffer)

    def _load(self, config: TorchConfig, report: Report) -> tuple[Any, tuple[str, ...]]:
        assert config.scratch is not None
        zero, folder = self._zero, config.scratch / f"rank-{self._zero.rank}"
        folder.mkdir()
        if zero.offload == "nvme":
            report("Building DeepSpeed's NVMe reader, which takes up to a minute the first time", None)
            build_nvme_reader()
        hollow = load_on_meta(Builder(config, self._dtype), folder, report)
        report("Waiting for the other ranks", None)
        self._join(zero)
        report("Sharing out the weights", None)
        model = hollow.model
        for block in hollow.blocks.values():
            for name, extent in block.items():
                model.get_parameter(name).data = map_tensor(extent, writable=True)
        zero_config = _config(
            zero, self._dtype, folder, self._device.type == "cuda", [p.numel() for p in model.parameters()]
        )
        deepspeed.zero.Init(module=model, config_dict_or_path=zero_config, dtype=self._dtype)
        hollow.converted.unlink(missing_ok=True)
        self._engine = deepspeed.initialize(model=model, config=zero_config)[0]
        self._engine.eval()
        return model, hollow.notes

    def _forward(self, **inputs: Any) -> Any:
        return self._engine(**inputs)

    def _join(self, zero: "Zero") -> None:
        on_gpu = self._device.type == "cuda"
        os.environ |= {
            "RANK": str(zero.rank),
            "WORLD_SIZE": str(zero.ranks),
            "LOCAL_RANK": str(self._device.index or 0),
        }
        if on_gpu:
            torch.cuda.set_device(self._device)
        if isinstance(zero.meeting, Path):
            store = distributed.FileStore(str(zero.meeting), zero.ranks)
        else:
            # Left to itself, it would listen on every interface.
            listener = socket.create_server(zero.meeting).detach() if zero.rank == 0 else None
            store = distributed.TCPStore(
                *zero.meeting, zero.ranks, zero.rank == 0, _STEP_TIMEOUT, master_listen_fd=listener, use_libuv=False
            )
        backend = "nccl" if on_gpu else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=zero.rank, world_size=zero.ranks, timeout=_STEP_TIMEOUT
        )
        self._commands = distributed.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        # It takes a minute to compile, and only speeds up sums of gradients.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if not on_gpu:  # it asks whether oneDNN has the type. Without oneDNN, torch computes in it all the same
            deepspeed.get_accelerator().is_fp16_supported = lambda: True
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def _span(sequence: int, position: int, values: list[Any], logits: int, *rest: Any) -> Span:
    """From its fields in JSON."""
    content = np.array(values, np.float32) if isinstance(values[0], list) else values
    is_picture, bidirectional, positions = rest
    return Span(
        sequence, position, content, logits, is_picture, bidirectional, positions and np.array(positions, np.int32)
    )


def _config(zero: "Zero", dtype: torch.dtype, folder: Path, on_gpu: bool, sizes: list[int]) -> dict[str, Any]:
    offload: dict[str, Any] = {"device": zero.offload, "pin_memory": on_gpu and zero.offload == "cpu"}
    if zero.offload == "nvme":
        buffer_size = -(-max(sizes) // zero.ranks) + 1024
        offload |= {"nvme_path": str(folder), "buffer_count": zero.BUFFERS, "buffer_size": buffer_size, "max_in_cpu": 0}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "fp16": {"enabled": dtype == torch.float16},
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {
            "stage": 3,
            "offload_param": offload,
            # Its defaults would keep a billion weights whole on each rank.
            "stage3_max_live_parameters": 2 * max(sizes),
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": max(sizes) if on_gpu else 0,
            "stage3_param_persistence_threshold": 0,
        },
    }
