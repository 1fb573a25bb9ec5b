"""Where a model's parts go, and how much memory each place gives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Place = int | Literal["cpu", "disk"]  # a number is a GPU's. These are also accelerate's names
Tier = Literal["gpu", "cpu", "disk"]
COMPRESSION_GROUP = 64
GGUF_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"  # in a tensor's name. Shared experts are not among them


@dataclass(frozen=True)
class Share:
    """One place's part of a plan, in bytes."""

    place: Place
    name: str
    room: int
    weights: int = 0
    cache: int = 0
    working: int = 0
    holds: str = ""  # such as "layers 1 to 20"
    experts: int = 0  # of the weights, the experts of layers that are otherwise on a GPU
    checkpoints: int = 0  # copies of recurrent states and sliding windows, in RAM

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working + self.checkpoints

    @property
    def spare(self) -> int:
        return self.room - self.total


@dataclass(frozen=True)
class MemoryPlan:
    shares: tuple[Share, ...] = ()
    context_length: int = 0
    program: int = 0  # the RAM of an idle worker, which comes on top
    written: int = 0  # of the disk's share, what is not read from the model's own files

    @property
    def overdrawn(self) -> Share | None:
        return next((share for share in self.shares if self.needs(share) > share.room), None)

    def needs(self, share: Share) -> int:
        """The model's own files are on the disk already."""
        return self.written if share.place == "disk" else share.total

    def at(self, place: Place) -> Share:
        return next((share for share in self.shares if share.place == place), Share(place, "", 0))


@dataclass(frozen=True)
class Placement:
    """Whole blocks. All that lies outside them stays on `main`, so tied weights stay one tensor."""

    main: Place
    blocks: tuple[Place, ...] = ()  # empty: they are on `main` too


@dataclass(frozen=True)
class Percentages:
    gpu: float
    cpu: float  # the disk has the rest

    def split(self, blocks: Sequence[Sequence[int]]) -> list[list[Tier]]:
        """FlexGen's rule: a block's tensors lie end to end, and each goes where its midpoint falls.

        What rounding gives or takes is carried to the next block, so that the whole keeps to the percentages.
        """
        tiers: list[list[Tier]] = []
        to_disk = off_gpu = 0.0
        for sizes in blocks:
            to_disk += sum(sizes) * (100 - self.gpu - self.cpu) / 100
            off_gpu += sum(sizes) * (100 - self.gpu) / 100
            middles = [sum(sizes[:at]) + size / 2 for at, size in enumerate(sizes)]
            tiers.append(["disk" if at < to_disk else "cpu" if at < off_gpu else "gpu" for at in middles])
            to_disk -= sum(size for size, tier in zip(sizes, tiers[-1], strict=True) if tier == "disk")
            off_gpu -= sum(size for size, tier in zip(sizes, tiers[-1], strict=True) if tier != "gpu")
        return tiers


@dataclass(frozen=True)
class Policy:
    """FlexGen's."""

    weights: Percentages
    cache: Percentages
    activations: Tier
    pinned: bool = False
    compressed: bool = False

    def cache_tiers(self, layers: int) -> list[Tier]:
        return [tier for (tier,) in self.cache.split([[1]] * layers)]


def is_compressible(shape: Sequence[int]) -> bool:
    """Groups run down a matrix's columns. A short one, such as a router's, would be mostly padding."""
    return len(shape) >= 2 and shape[-2] >= COMPRESSION_GROUP


def compressed_size(shape: Sequence[int], value_bytes: int) -> int:
    groups = -(-shape[-2] // COMPRESSION_GROUP) * shape[-1]
    for count in shape[:-2]:
        groups *= count
    return groups * (COMPRESSION_GROUP // 2 + 2 * value_bytes)
