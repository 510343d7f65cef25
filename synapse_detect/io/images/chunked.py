"""Arrays that are stored in chunks. They are read in *bricks* of whole chunks, which serve many windows."""

import functools
import itertools
import threading
from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from math import ceil, prod

import numpy as np
from cachetools import LRUCache

from synapse_detect.io.images import block_cache
from synapse_detect.io.images.reader import Index, Reader, overlaps

# With smaller bricks, Python would spend longer on each than the copy takes.
LEAST_BRICK_PX = 256
BRICKS_AT_ONCE = 8
GAPPED_BRICKS_KEPT = 1 << 17

Box = tuple[tuple[int, int], ...]
"""The start and the stop along each stored axis."""


class ChunkedReader(Reader):
    can_slice_any_axis = True
    is_remote = False

    def __init__(self) -> None:
        self._absent: LRUCache[tuple[int, ...], float] = LRUCache(GAPPED_BRICKS_KEPT)
        self._lock = threading.Lock()

    @abstractmethod
    def fetch(self, box: Box) -> tuple[np.ndarray, float]:
        """The values in `box`, and the share of them whose chunks are absent."""

    def read(self, index: Index) -> np.ndarray:
        pieces = list(self._pieces(index))
        band_bytes = sum(self._size_bytes(box) for box, _, _ in pieces)
        if self.is_remote or any(n > 1 for n, at in zip(self.chunks, index, strict=True) if _is_one(at)):
            band_bytes = block_cache.MAX_BUDGET_BYTES  # The windows that need it again come much later.
        load = functools.partial(self._brick, band_bytes)
        bricks = {box: block_cache.kept_block((self, box)) for box, _, _ in pieces}
        wanted = [box for box, brick in bricks.items() if brick is None]
        bricks |= zip(wanted, (_fetchers().map if self.is_remote else map)(load, wanted), strict=True)
        window = np.empty([at.stop - at.start for at in index if isinstance(at, slice)], self.dtype)
        for box, in_brick, in_window in pieces:
            window[in_window] = bricks[box][in_brick]  # type: ignore[index]
        return window

    def absent_share(self, index: Index) -> float:
        if not self._absent:
            return 0.0
        with self._lock:
            shares, sizes = zip(
                *(
                    (self._absent.get(self._corner(box), 0), prod(at.stop - at.start for at in part))
                    for box, _, part in self._pieces(index)
                ),
                strict=True,
            )
        return float(np.average(shares, weights=sizes))

    def _pieces(self, index: Index) -> Iterator[tuple[Box, Index, tuple[slice, ...]]]:
        """Each brick that `index` touches, and their overlap in the brick and in the window."""
        sides = [
            chunk if _is_one(at) else chunk * ceil(LEAST_BRICK_PX / chunk)
            for chunk, at in zip(self.chunks, index, strict=True)
        ]
        windows = [at if isinstance(at, slice) else slice(at, at + 1) for at in index]
        touched = [overlaps(window, side) for window, side in zip(windows, sides, strict=True)]
        band_bytes = prod(sides) * prod(map(len, touched)) * self.dtype.itemsize
        deepest = max(range(len(index)), key=lambda axis: sides[axis] * _is_one(index[axis]))
        # Where the bricks under a window cannot all be kept, a part of their depth can.
        while band_bytes > block_cache.MAX_BUDGET_BYTES and _is_one(index[deepest]) and sides[deepest] > 1:
            band_bytes, sides[deepest] = band_bytes // 2, ceil(sides[deepest] / 2)
            touched[deepest] = overlaps(windows[deepest], sides[deepest])
        along = [
            [
                ((number * side, min((number + 1) * side, size)), in_brick.start, None)
                if _is_one(at)
                else ((number * side, min((number + 1) * side, size)), in_brick, in_window)
                for number, in_brick, in_window in own
            ]
            for own, side, size, at in zip(touched, sides, self.shape, index, strict=True)
        ]
        for piece in itertools.product(*along):
            box, in_brick, in_window = zip(*piece, strict=True)
            yield box, in_brick, tuple(filter(None, in_window))

    def _brick(self, band_bytes: int, box: Box) -> np.ndarray:
        def fetch() -> np.ndarray:
            values, absent_share = self.fetch(box)
            if absent_share:
                with self._lock:
                    self._absent[self._corner(box)] = absent_share
            return values

        return block_cache.cached_block((self, box), fetch, self._size_bytes(box), band_bytes)

    def _corner(self, box: Box) -> tuple[int, ...]:
        """The first chunk of a brick, whatever part of its depth was read."""
        return tuple(start // chunk for (start, _), chunk in zip(box, self.chunks, strict=True))

    def _size_bytes(self, box: Box) -> int:
        return prod(stop - start for start, stop in box) * self.dtype.itemsize


def _is_one(at: int | slice) -> bool:
    return not isinstance(at, slice)


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*ends) for ends in box)


@functools.cache
def _fetchers() -> ThreadPoolExecutor:
    """A server answers many requests in the time of one."""
    return ThreadPoolExecutor(BRICKS_AT_ONCE)
