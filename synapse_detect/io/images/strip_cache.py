"""Keeps decoded strips for the next window in the same rows, which would otherwise decode them again."""

import threading
from collections.abc import Callable, Hashable
from math import inf

import numpy as np
from cachetools import LRUCache, cached

KEPT_BANDS = 4  # a layer, its two neighbours, and one more for threads that run ahead
MIN_BUDGET_BYTES = 2**25
MAX_BUDGET_BYTES = 2**29

# The strips of all files. It has no fixed size, because the budget follows the window.
_strips: LRUCache[Hashable, np.ndarray] = LRUCache(inf, getsizeof=lambda strip: strip.nbytes)
_lock = threading.Condition()


def cached_strip(
    key: Hashable, decode: Callable[[], np.ndarray], size_bytes: int, band_bytes: int
) -> np.ndarray:
    """The strip under `key`. `band_bytes` is the size of all the strips that the window touches."""
    budget_bytes = min(max(KEPT_BANDS * band_bytes, MIN_BUDGET_BYTES), MAX_BUDGET_BYTES)
    with _lock:
        while _strips and key not in _strips and _strips.currsize + size_bytes > budget_bytes:
            _strips.popitem()
    return _decode_once(key, decode)


@cached(_strips, key=lambda key, decode: key, condition=_lock)
def _decode_once(key: Hashable, decode: Callable[[], np.ndarray]) -> np.ndarray:
    return decode()
