"""Pictures in a prompt: how each is laid out, and the cache of what the encoder has made of them."""

import hashlib
import threading
import traceback
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from loadstone.errors import LoadstoneError, WorkerError
from loadstone.message import Image
from loadstone.units import MIB

Embeds = NDArray[np.float32]
Positions = NDArray[np.int32]  # M-RoPE's, as [4, count]: time, height, width, and one that text leaves at 0

ENCODED_BYTES = 128 * MIB  # of the cache


@dataclass(frozen=True, eq=False)
class Grid:
    """Where M-RoPE puts a tile's tokens. They take fewer positions than there are tokens."""

    at_zero: Positions  # if the tile were first in the prompt
    moves: Positions  # 1 where a value grows with the tile's place
    advance: int  # how far on the next token is


@dataclass(frozen=True, eq=False)
class Tile:
    """A run of a picture's embeddings. Some models cut a picture into several, with text between them."""

    index: int
    length: int
    bidirectional: bool = False  # its tokens see one another, so it is read in one step
    grid: Grid | None = None


Layout = tuple[str | Tile, ...]  # what stands for a picture in a prompt


@dataclass(frozen=True, eq=False)
class PictureSegment:
    image: Image = field(repr=False)
    tile: Tile

    def __len__(self) -> int:
        return self.tile.length

    def keys(self) -> list[int]:
        """For the prefix cache. Like a soft prompt's, they are negative."""
        name = hashlib.blake2b(f"{self.image.digest} {self.tile.index}".encode(), digest_size=12).digest()
        first = -1 - int.from_bytes(name)
        return [*range(first, first - len(self), -1)]


class PictureEncoder(Protocol):
    def layout(self, image: Image, mark: str) -> Layout:
        """`mark` is what the chat template writes for a picture, if anything. Any thread may call this."""

    def encode(self, image: Image, index: int) -> Mapping[int, Embeds]:
        """That tile's embeddings, and those of any others that came of the same work."""


class PictureCache:
    """Encodes a tile once for each owner. As with a prefix, a hit would show in the timing and give a picture away."""

    def __init__(self, encoder: PictureEncoder, *, in_background: bool, most_bytes: int = ENCODED_BYTES) -> None:
        """A CPU takes seconds or minutes for a tile. `in_background`, other replies and a cancel do not wait for it."""
        self._encoder, self._in_background, self._most_bytes = encoder, in_background, most_bytes
        self._encoded = OrderedDict[tuple[str, str, int], Embeds | LoadstoneError]()  # least recently used first
        self._thread: threading.Thread | None = None
        self._finished: dict[tuple[str, str, int], Embeds | LoadstoneError] = {}

    def embeds(self, segment: PictureSegment, owner: str) -> Embeds | None:
        """None until they are ready: ask again after `wait`."""
        self._collect()
        key = owner, segment.image.digest, segment.tile.index
        if key not in self._encoded and self._thread is None:
            # A new thread each time: OpenMP slows every team down for as long as a second one exists.
            self._thread = threading.Thread(target=self._encode, args=(segment, owner), daemon=True)
            self._thread.start()
            self.wait(0 if self._in_background else None)
        if key not in self._encoded:
            return None
        self._encoded.move_to_end(key)
        if isinstance(found := self._encoded[key], LoadstoneError):
            del self._encoded[key]
            raise found
        return found

    def wait(self, seconds: float | None) -> None:
        if self._thread:
            self._thread.join(seconds)
        self._collect()

    def _collect(self) -> None:
        if self._thread is None or self._thread.is_alive():
            return
        new, self._thread, self._finished = self._finished, None, {}
        size = sum(getattr(one, "nbytes", 0) for one in (*self._encoded.values(), *new.values()))
        while self._encoded and size > self._most_bytes:
            size -= getattr(self._encoded.popitem(last=False)[1], "nbytes", 0)
        self._encoded.update(new)

    def _encode(self, segment: PictureSegment, owner: str) -> None:
        digest, index = segment.image.digest, segment.tile.index
        try:
            tiles = self._encoder.encode(segment.image, index)
            if not all(np.isfinite(embeds).all() for embeds in tiles.values()):
                raise WorkerError("The picture's encoder overflowed. Load the model with the bf16 or fp32 loader.")
            self._finished = {(owner, digest, at): embeds for at, embeds in tiles.items()}
        except LoadstoneError as error:
            self._finished = {(owner, digest, index): error}
        except Exception as error:
            traceback.print_exc()
            cure = "If memory ran out, use a smaller picture, or set vision to cpu."
            self._finished = {(owner, digest, index): WorkerError(f"The picture could not be encoded: {error}. {cure}")}
