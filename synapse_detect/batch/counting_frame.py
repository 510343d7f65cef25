"""The unbiased count of profiles in single sections, and the density per volume that follows from it."""

import math
from collections.abc import Iterable

import numpy as np

from synapse_detect.detection.coverage import cell_counts, unpack_coverage
from synapse_detect.detection.linking import GUARD_NM
from synapse_detect.geometry.blocks import Block
from synapse_detect.geometry.coordinates import px_to_corner_nm
from synapse_detect.io.images import Image

FRAME_COLUMNS = {
    "framed_profiles": "Int64",
    "frame_um2": "float",
    "framed_profiles_per_um2": "float",
    "size_frequency_per_um3": "float",
}


class CountingFrame:
    """A profile counts if its centre lies inside a guard band, so those that reach in from outside do not."""

    def __init__(self, image: Image, tissue: Iterable[tuple[Block, float, bytes | None]]) -> None:
        self._size_nm = image.pixel_size_nm
        self._stops_nm = np.array(image.shape[1:]) * self._size_nm - GUARD_NM
        self._area_um2 = sum(um2 * self._share(block, packed) for block, um2, packed in tissue if um2)
        self._count = self._measured = 0
        self._length_nm = 0.0

    def _share(self, block: Block, packed: bytes | None) -> float:
        """Of the block's counted tissue."""
        cells = (1, 1) if packed is None else cell_counts(block, self._size_nm)
        down, across = (
            np.diff(edges.clip(GUARD_NM, max(stop_nm, GUARD_NM))) / np.diff(edges)
            for span, count, stop_nm in zip((block.rows, block.columns), cells, self._stops_nm, strict=True)
            for edges in [np.linspace(span.core_start, span.core_stop, count + 1) * self._size_nm]
        )
        counted = unpack_coverage(packed, cells).counted
        return float(down @ counted @ across / max(counted.sum(), 1e-9))

    def add(self, profiles: np.ndarray) -> None:
        centres_nm = px_to_corner_nm(np.column_stack([profiles["y"], profiles["x"]]), self._size_nm)
        framed = profiles[((centres_nm >= GUARD_NM) & (centres_nm < self._stops_nm)).all(1)]
        lengths_nm = framed["length_nm"][~framed["is_cut"] & (framed["length_nm"] > 0)]
        self._count += len(framed)
        self._measured += len(lengths_nm)
        self._length_nm += lengths_nm.sum()

    def figures(self) -> dict[str, float]:
        """The size–frequency method divides the profiles per area by their mean length."""
        per_um2 = self._count / (self._area_um2 or math.nan)
        mean_um = self._length_nm / 1e3 / (self._measured or math.nan)
        per_um3 = per_um2 / mean_um if self._count else per_um2
        return dict(zip(FRAME_COLUMNS, (self._count, self._area_um2, per_um2, per_um3), strict=True))
