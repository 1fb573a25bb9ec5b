"""A deep prefix can take hundreds of megabytes, so those in use are kept, not read or sent again for each request."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar, cast

from loadstone.engine.kv_prefix import KvPrefix
from loadstone.engine.request import Request
from loadstone.units import MIB

T = TypeVar("T")

_MOST_BYTES, _ALWAYS_KEPT = 512 * MIB, 2


class Recent(Generic[T]):
    """Drops what was used longest ago."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._most_bytes, self._kept = most_bytes, dict[Hashable, tuple[T, int]]()

    def get(self, key: Hashable) -> T | None:
        if key not in self._kept:
            return None
        self._kept[key] = self._kept.pop(key)
        return self._kept[key][0]

    def add(self, key: Hashable, value: T, nbytes: int) -> None:
        self._kept[key] = value, nbytes
        while len(self._kept) > _ALWAYS_KEPT and sum(size for _, size in self._kept.values()) > self._most_bytes:
            del self._kept[next(iter(self._kept))]


@dataclass(frozen=True)
class BehindKnownPrefix:
    digest: bytes
    rest: Request


class SentPrefixes:
    """One at each end of a worker's channel. Both meet the same requests in order, so they keep the same."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._digests, self._prefixes = Recent[bool](most_bytes), Recent[KvPrefix](most_bytes)

    def pack(self, request: Request) -> Request | BehindKnownPrefix:
        if (prefix := request.prefix) is None:
            return request
        if self._digests.get(prefix.digest):
            return BehindKnownPrefix(prefix.digest, replace(request, prompt=request.prompt[1:]))
        self._digests.add(prefix.digest, True, prefix.values.nbytes)
        return request

    def unpack(self, sent: Request | BehindKnownPrefix) -> Request:
        if isinstance(sent, BehindKnownPrefix):
            return replace(sent.rest, prompt=(cast(KvPrefix, self._prefixes.get(sent.digest)), *sent.rest.prompt))
        if (prefix := sent.prefix) is not None:
            self._prefixes.add(prefix.digest, prefix, prefix.values.nbytes)
        return sent
