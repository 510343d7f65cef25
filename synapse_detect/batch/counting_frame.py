"""Where a point counts: in searched tissue, a guard band away from anything that was not searched.

What reaches in from beyond an edge, padding or an excluded part is detected too, and what they cut seems
smaller. Both stay in the band. The border of `--within` needs none, since the search goes on beyond it.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from synapse_detect.detection.coverage import cell_counts, unpack_coverage
from synapse_detect.geometry.blocks import Block, Span
from synapse_detect.geometry.coordinates import px_to_corner_nm, px_to_index, rescale_px

# The side of an image cuts the synapses within the largest radius of it, and so shifts their centres.
GUARD_NM = 250.0
BLOCKS_KEPT = 256
_EVERYWHERE = np.ones((1, 1), bool)


class Search(NamedTuple):
    """The blocks of one image, and what each of them covered."""

    image: int
    layers: int
    rows: Sequence[Span]
    columns: Sequence[Span]
    pixel_size_nm: float
    coverage: Callable[[Block], bytes | None]

    @property
    def size_nm(self) -> np.ndarray:
        return np.array([self.rows[-1].core_stop, self.columns[-1].core_stop]) * self.pixel_size_nm

    def blocks(self) -> Iterator[Block]:
        """Each place through all layers, then the next."""
        for rows, columns, z in itertools.product(self.rows, self.columns, range(self.layers)):
            yield Block(self.image, z, rows, columns)

    def homes(self, points: np.ndarray) -> Iterator[tuple[Block, np.ndarray]]:
        """The blocks that hold some of (n, 3) points of the image, each with the rows of its own."""
        z, *pixels = px_to_index(points).T
        at = [
            np.searchsorted([span.core_stop for span in axis[:-1]], px, "right")
            for axis, px in zip((self.rows, self.columns), pixels, strict=True)
        ]
        keys = (at[0] * len(self.columns) + at[1]) * self.layers + z
        order = np.argsort(keys, kind="stable")
        for own in np.split(order, np.unique(keys[order], return_index=True)[1])[1:]:
            row, column, layer = (int(part[own[0]]) for part in (*at, z))
            yield Block(self.image, layer, self.rows[row], self.columns[column]), own


class CountingFrame:
    """Points are (n, 3) z, y and x in pixels. A plane of shape (1, 1) has one value for a whole core.

    Args:
        reach: The layers before and after a point's own in which its place must have been searched too.
    """

    def __init__(self, search: Search, reach: tuple[int, int] = (0, 0), guard_nm: float = GUARD_NM) -> None:
        self.search, self._reach, self._guard_nm = search, reach, guard_nm
        self._stops_nm = np.maximum(search.size_nm - guard_nm, guard_nm)
        self._neighbours = [
            dict(zip(axis, zip([None, *axis[:-1]], axis, [*axis[1:], None], strict=True), strict=True))
            for axis in (search.rows, search.columns)
        ]
        self._clear = lru_cache(BLOCKS_KEPT)(self._find_clear)
        self._share = lru_cache(BLOCKS_KEPT)(self._find_share)

    @classmethod
    def of_synapses(cls, search: Search, thickness_nm: float, by_centres: bool) -> "CountingFrame":
        """A synapse is seen to begin if the layer before was searched. A centre needs the band all round."""
        guard = max(1, round(GUARD_NM / thickness_nm))
        return cls(search, (guard, guard) if by_centres else (1, 0))

    def clears(self, points: np.ndarray) -> np.ndarray:
        """(n,) whether each lies clear of the guard band, inside `--within` or not."""
        return self._at(points, self.clear_cells)

    def holds(self, points: np.ndarray) -> np.ndarray:
        """(n,) whether each also lies in a cell that mostly counts."""
        return self._at(points, lambda block: self._share(block) >= 0.5)

    def area_um2(self, block: Block) -> float:
        return self.areas_um2(block, *([0, side_nm] for side_nm in self.search.size_nm)).item()

    def areas_um2(self, block: Block, *edges_nm: Sequence[float] | np.ndarray) -> np.ndarray:
        """The block's part of the frame in each cell of a grid, given by its edges down and across."""
        share, size_nm = self._share(block), self.search.pixel_size_nm
        overlaps_nm = []
        for span, cells, edges, stop_nm in zip(block[2:], share.shape, edges_nm, self._stops_nm, strict=True):
            of_grid = np.clip(edges, self._guard_nm, stop_nm)[:, None]
            of_core = np.linspace(span.core_start, span.core_stop, cells + 1) * size_nm
            overlaps_nm.append(np.diff(of_core.clip(of_grid[:-1], of_grid[1:])))
        return overlaps_nm[0] @ share @ overlaps_nm[1].T / 1e6

    def clear_cells(self, block: Block) -> np.ndarray:
        """The plane that is true beyond the guard band, but for that along the image's sides."""
        first, last = block.z - self._reach[0], block.z + self._reach[1]
        if first < 0 or last >= self.search.layers:
            return ~_EVERYWHERE
        is_clear = _EVERYWHERE
        for z in range(first, last + 1):
            if (own := self._clear(z, block.rows, block.columns)) is not _EVERYWHERE:
                is_clear = is_clear & own
        return is_clear

    def _at(self, points: np.ndarray, plane_of: Callable[[Block], np.ndarray]) -> np.ndarray:
        layers, yx_nm = px_to_index(points[:, 0]), px_to_corner_nm(points[:, 1:], self.search.pixel_size_nm)
        is_in = ((yx_nm >= self._guard_nm) & (yx_nm < self._stops_nm)).all(1)
        is_in &= (layers >= 0) & (layers < self.search.layers)
        inside = np.flatnonzero(is_in)
        for block, own in self.search.homes(points[inside]):
            plane = plane_of(block)
            in_core_px = points[inside[own], 1:] - (block.rows.core_start, block.columns.core_start)
            cells = px_to_index(rescale_px(in_core_px, np.array(block.core_shape), np.array(plane.shape)))
            is_in[inside[own]] = plane[tuple(cells.clip(0, np.subtract(plane.shape, 1)).T)]
        return is_in

    def _find_share(self, block: Block) -> np.ndarray:
        """The share of each cell that counts."""
        is_clear, packed = self.clear_cells(block), self.search.coverage(block)
        if packed is None:
            return is_clear.astype(np.float32)
        cells = cell_counts(block, self.search.pixel_size_nm)
        return is_clear * np.minimum(self._searched(block, cells), unpack_coverage(packed, cells).within)

    def _searched(self, block: Block, cells: tuple[int, int]) -> np.ndarray:
        if (packed := self.search.coverage(block)) is None:
            return _EVERYWHERE
        searched = unpack_coverage(packed, cells).searched
        if any(self._reach) and 0 < block.z < self.search.layers - 1:
            # Synapses are followed across one lost section.
            before, after = (
                unpack_coverage(self.search.coverage(block._replace(z=block.z + step)), cells).searched
                for step in (-1, 1)
            )
            searched = np.maximum(searched, np.minimum(before, after))
        return searched

    def _find_clear(self, z: int, rows: Span, columns: Span) -> np.ndarray:
        """Within one layer. The band may come from the cores around this one."""
        block = Block(self.search.image, z, rows, columns)
        cells = cell_counts(block, self.search.pixel_size_nm)
        around = [
            self._searched(Block(block.image, z, down, across), cells) if down and across else _EVERYWHERE
            for down, across in itertools.product(self._neighbours[0][rows], self._neighbours[1][columns])
        ]
        if all(plane is _EVERYWHERE for plane in around):
            return _EVERYWHERE
        planes = [np.broadcast_to(plane >= 0.5, cells) for plane in around]
        is_searched = np.block([planes[:3], planes[3:6], planes[6:]])
        cell_nm = np.divide(block.core_shape, cells) * self.search.pixel_size_nm
        down, across = np.minimum(self._guard_nm / cell_nm, cells).round().astype(int)
        y, x = np.ogrid[-down : down + 1, -across : across + 1]
        disc = np.hypot(y / (down + 0.5), x / (across + 0.5)) <= 1
        is_clear = cv2.erode(is_searched.astype(np.uint8), disc.astype(np.uint8))
        return is_clear[cells[0] : 2 * cells[0], cells[1] : 2 * cells[1]] > 0
