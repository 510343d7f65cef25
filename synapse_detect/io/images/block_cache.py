"""Keeps decoded strips and chunks for the next window, which would otherwise decode them again."""

import threading
from collections.abc import Callable, Hashable
from math import inf

import numpy as np
from cachetools import LRUCache, cached

KEPT_BANDS = 4  # a layer, its two neighbours, and one more for threads that run ahead
MIN_BUDGET_BYTES = 32 << 20
MAX_BUDGET_BYTES = 512 << 20

# The blocks of all files. It has no fixed size, because the budget follows the window.
_blocks: LRUCache[Hashable, np.ndarray] = LRUCache(inf, getsizeof=lambda block: block.nbytes)
_lock = threading.Condition()


def kept_block(key: Hashable) -> np.ndarray | None:
    with _lock:
        return _blocks.get(key)


def cached_block(
    key: Hashable, decode: Callable[[], np.ndarray], size_bytes: int, band_bytes: int
) -> np.ndarray:
    """The block under `key`. `band_bytes` is the size of all the blocks that the window touches."""
    budget_bytes = min(max(KEPT_BANDS * band_bytes, MIN_BUDGET_BYTES), MAX_BUDGET_BYTES)

    def decode_and_make_room() -> np.ndarray:
        block = decode()
        with _lock:
            while _blocks and _blocks.currsize + size_bytes > budget_bytes:
                _blocks.popitem()
        return block

    return _decode_once(key, decode_and_make_room)


@cached(_blocks, key=lambda key, decode: key, condition=_lock)
def _decode_once(key: Hashable, decode: Callable[[], np.ndarray]) -> np.ndarray:
    return decode()
