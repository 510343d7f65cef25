"""Keeps decoded strips for the next window in the same rows, which would otherwise decode them again."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

KEPT_BANDS = 4  # a layer, its two neighbours, and one more for threads that run ahead
MIN_BUDGET_BYTES = 2**25
MAX_BUDGET_BYTES = 2**29


@dataclass
class _Entry:
    size_bytes: int
    pixels: np.ndarray | None = None
    decoding: threading.Lock = field(default_factory=threading.Lock)


class StripCache:
    """Drops the least recently used strips, whichever file they are from."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.Lock()

    def get(
        self, key: Hashable, decode: Callable[[], np.ndarray], size_bytes: int, band_bytes: int
    ) -> np.ndarray:
        """The strip under `key`. `band_bytes` is the size of all the strips that the window touches."""
        budget_bytes = min(max(KEPT_BANDS * band_bytes, MIN_BUDGET_BYTES), MAX_BUDGET_BYTES)
        with self._lock:
            if key not in self._entries:
                self._entries[key] = _Entry(size_bytes)
                self._size_bytes += size_bytes
            self._entries.move_to_end(key)
            entry = self._entries[key]
            while self._size_bytes > budget_bytes and len(self._entries) > 1:
                self._size_bytes -= self._entries.popitem(last=False)[1].size_bytes
        with entry.decoding:
            if entry.pixels is None:
                entry.pixels = decode()
            return entry.pixels


STRIP_CACHE = StripCache()
