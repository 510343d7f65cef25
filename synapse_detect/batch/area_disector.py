"""The count per volume in a stack of which only a part counts."""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from synapse_detect.batch.journal import Journal
from synapse_detect.detection.coverage import Coverage, cell_counts, unpack_coverage
from synapse_detect.detection.linking import GUARD_NM, Disector
from synapse_detect.geometry.blocks import Block, Span
from synapse_detect.geometry.coordinates import px_to_index, rescale_px, table_nm_to_px
from synapse_detect.io.images import Image

COVERAGES_KEPT = 16


class AreaDisector(Disector):
    """Applies the disector's rule place by place, since the area may be small or move between layers.

    Synapses are linked across the border of `--within`, and count if their one point lies inside. So that
    border needs no guard band, and the counts of areas that share a stack add up to the stack's.
    """

    def __init__(
        self,
        image: Image,
        index: int,
        journal: Journal,
        grid: tuple[Sequence[Span], Sequence[Span]],
        by_centres: bool,
    ) -> None:
        assert image.section_thickness_nm is not None and image.area is not None
        height_nm, width_nm = (side_px * image.pixel_size_nm for side_px in image.shape[1:])
        super().__init__(np.ones(image.shape[0]), height_nm, width_nm, image.section_thickness_nm, by_centres)
        self._image, self._area, self._index, self._grid = image, image.area, index, grid

        @lru_cache(COVERAGES_KEPT)
        def coverage(block: Block) -> Coverage:
            cells = cell_counts(block, image.pixel_size_nm)
            if block.z not in range(image.shape[0]):
                return Coverage(*np.zeros((2, *cells), np.float32))
            return unpack_coverage(journal.coverage(block), cells)

        self._coverage: Callable[[Block], Coverage] = coverage
        self._volumes_um3 = np.zeros(self._counts.shape)
        for rows, columns in itertools.product(*grid):
            self._add_volume(Block(index, 0, rows, columns))
        self.volume_um3 = float(self._volumes_um3.sum())

    def add(self, synapses: np.ndarray) -> np.ndarray:
        layers, yx_px = self.counting_layers(synapses), self._centres_px(synapses)
        counted = self._area.are_within(layers, yx_px)
        counted[counted] = self._can_begin_at(layers[counted], yx_px[counted])
        counted[counted] = super().add(synapses[counted])
        return counted

    def density_map(self) -> np.ndarray:
        """(depth, height, width) counted synapses per µm³ of what counts in each cell, or NaN."""
        return (self._counts / np.where(self._volumes_um3 > 0, self._volumes_um3, np.nan)).astype(np.float32)

    def _centres_px(self, synapses: np.ndarray) -> np.ndarray:
        yx_px = table_nm_to_px(
            np.column_stack([synapses["y_nm"], synapses["x_nm"]]), self._image.pixel_size_nm
        )
        return yx_px.round(1).clip(0, np.subtract(self._image.shape[1:], 1))

    def _open_share(self, block: Block) -> np.ndarray:
        """The share of each cell where a synapse can be seen to begin: searched here and a layer before."""
        searched = np.stack(
            [self._coverage(block._replace(z=block.z + step)).searched for step in range(-2, 2)]
        )
        # A gap of one layer is bridged, so what begins in it is counted in the next one.
        return np.maximum(searched[1:3], np.minimum(searched[:2], searched[2:])).min(0)

    def _can_begin_at(self, layers: np.ndarray, yx_px: np.ndarray) -> np.ndarray:
        spans = [
            np.searchsorted([span.core_stop for span in axis], px_to_index(at_px), "right")
            for axis, at_px in zip(self._grid, yx_px.T, strict=True)
        ]
        places, owners = np.unique(np.column_stack([*spans, layers]), axis=0, return_inverse=True)
        can_begin = np.zeros(len(layers), bool)
        for number, (row, column, z) in enumerate(places.tolist()):
            block = Block(self._index, z, self._grid[0][row], self._grid[1][column])
            share = self._open_share(block)
            in_core_px = yx_px[owners == number] - (block.rows.core_start, block.columns.core_start)
            cells = px_to_index(rescale_px(in_core_px, np.array(block.core_shape), np.array(share.shape)))
            can_begin[owners == number] = share[tuple(cells.T)] >= 0.5
        return can_begin

    def _add_volume(self, block: Block) -> None:
        """That of the block's place in every layer."""
        down, across = cell_counts(block, self._image.pixel_size_nm)
        heights_nm, widths_nm = (
            self._overlaps_nm(1, block.rows, down),
            self._overlaps_nm(2, block.columns, across),
        )
        for z in np.flatnonzero(self._areas_um2).tolist():
            here = block._replace(z=z)
            if (within := self._coverage(here).within).any():
                areas_nm2 = heights_nm @ np.minimum(within, self._open_share(here)) @ widths_nm.T
                self._volumes_um3[self.cell_of_layer(z)] += areas_nm2 * self._thickness_nm / 1e9

    def _overlaps_nm(self, axis: int, span: Span, cells: int) -> np.ndarray:
        """(cells of the map, cells of the core) the length that each pair shares inside the guard band."""
        size_nm = self._size_nm[axis]
        of_map = np.linspace(0, size_nm, self._counts.shape[axis] + 1).clip(GUARD_NM, size_nm - GUARD_NM)
        of_core = np.linspace(span.core_start, span.core_stop, cells + 1) * self._image.pixel_size_nm
        return np.diff(of_core.clip(of_map[:-1, None], of_map[1:, None]))
