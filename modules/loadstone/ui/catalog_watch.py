"""Tells the status poll when the models on disk change. It scans aside, so that many models slow no poll."""

import math
import threading
import time

from loadstone.models.catalog.entry import ModelEntry
from loadstone.models.catalog.scan import Catalog

_SECONDS = 2
_REST = 50  # times as long as a scan took, so that scanning takes little from a reply


class CatalogWatch:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._scanning = catalog, threading.Lock()
        self._due, self._revision = -math.inf, 0
        self.entries: list[ModelEntry] = []

    def revision(self) -> int:
        if not self._revision:
            with self._scanning:
                self._scan()
        elif time.monotonic() >= self._due:
            self._due = math.inf
            threading.Thread(target=self._scan, name="catalog", daemon=True).start()
        return self._revision

    def _scan(self) -> None:
        started = time.thread_time()
        try:
            entries = self._catalog.scan()
        finally:
            self._due = time.monotonic() + min(30, max(_SECONDS, _REST * (time.thread_time() - started)))
        if entries != self.entries or not self._revision:
            self.entries, self._revision = entries, self._revision + 1
