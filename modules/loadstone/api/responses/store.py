"""One person's latest responses, for `previous_response_id`. They are held in memory alone, as JSON."""

import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from loadstone.api.responses.items import Item
from loadstone.api.wire import Json
from loadstone.errors import NotFoundError, TooLargeError
from loadstone.settings import Limits, limit_hint
from loadstone.units import format_bytes

_OVERHEAD = 200  # bytes, of Python's objects for each thing that is held
_FORGOTTEN = "One is kept only with `store`, until Loadstone stops or newer ones need its room"


@dataclass(frozen=True, eq=False)
class Block:
    """What one request or one reply added to a conversation. All the responses that follow share it."""

    items: tuple[tuple[str, bytes], ...]  # each with its id

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Block":
        whole = (item.completed() for item in items)
        return cls(tuple((str(item.id), item.model_dump_json(exclude_none=True).encode()) for item in whole))

    @cached_property
    def size(self) -> int:
        return _OVERHEAD + sum(_OVERHEAD + len(item_id) + len(data) for item_id, data in self.items)


@dataclass(frozen=True)
class Stored:
    response: bytes
    blocks: tuple[Block, ...]  # the conversation, whose last block is this response's output

    @property
    def size(self) -> int:
        """Without what it shares."""
        return _OVERHEAD + len(self.response) + 8 * len(self.blocks)


def items_in(blocks: Sequence[Block]) -> list[Item]:
    return [Item.model_validate_json(data) for block in blocks for _, data in block.items]


class ResponseStore:
    """The one that has gone unused for longest makes room. A conversation outlives its earlier responses."""

    def __init__(self, limits: Limits) -> None:
        self._most_bytes, self._request_bytes, self.size = limits.stored_response_bytes, limits.request_bytes, 0
        self._stored = OrderedDict[str, Stored]()
        self._holders = Counter[Block]()
        self._lock = threading.Lock()

    def check_room(self, blocks: Sequence[Block]) -> None:
        if sum(block.size for block in blocks) > self._most_bytes:
            raise TooLargeError(
                f"The conversation is too large to keep: the limit is {format_bytes(self._most_bytes)}. Start another, "
                f"or set `store` to false. {limit_hint('stored_response_bytes')}"
            )

    def add(self, response: Json, asked: Sequence[Block]) -> None:
        output = Block.of([Item.model_validate(item) for item in response["output"]])
        stored = Stored(json.dumps(response).encode(), (*asked, output))
        with self._lock:
            self._stored[response["id"]] = stored
            self.size += stored.size + sum(block.size for block in stored.blocks if block not in self._holders)
            self._holders.update(stored.blocks)
            while self.size > self._most_bytes and len(self._stored) > 1:
                self._release(self._stored.popitem(last=False)[1])

    def get(self, response_id: str) -> Stored:
        with self._lock:
            stored = self._find(response_id)
            self._stored.move_to_end(response_id)
            return stored

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._release(self._find(response_id))
            del self._stored[response_id]

    def resolved(self, items: Sequence[Item]) -> list[Item]:
        """With the kept item in the place of each reference."""
        if not (wanted := {item.id or "" for item in items if item.kind == "item_reference"}):
            return list(items)
        with self._lock:
            blocks = list(self._holders)
        kept = {item_id: data for block in blocks for item_id, data in block.items if item_id in wanted}
        if lost := wanted - kept.keys():
            raise NotFoundError(f"There is no item '{min(lost)[:80]}'. {_FORGOTTEN}. Send the item itself.")
        # One reference after another could otherwise make a small request into a huge one.
        if sum(len(kept[item.id or ""]) for item in items if item.kind == "item_reference") > self._request_bytes:
            raise TooLargeError(f"The items that `input` refers to are too large. {limit_hint('request_bytes')}")
        return [Item.model_validate_json(kept[one.id or ""]) if one.kind == "item_reference" else one for one in items]

    def _find(self, response_id: str) -> Stored:
        if response_id not in self._stored:
            raise NotFoundError(
                f"There is no response '{response_id[:80]}'. {_FORGOTTEN}. Send the whole conversation as `input`."
            )
        return self._stored[response_id]

    def _release(self, stored: Stored) -> None:
        self.size -= stored.size
        self._holders.subtract(stored.blocks)
        for block in stored.blocks:
            if not self._holders[block]:
                self.size -= block.size
                del self._holders[block]
