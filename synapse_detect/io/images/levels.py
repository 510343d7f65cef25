"""The coarsest level of a pyramid that shows all that a model looks at."""

from math import isclose
from typing import NamedTuple

import numpy as np

from synapse_detect.io.images.volume import StoredVolume

# Twice 4.6 nm or 5 nm may stand for 9 nm.
MOST_OVER_WANTED = 1.12


class Reduced(NamedTuple):
    volume: StoredVolume
    layers_each: int = 1
    px_each: int = 1

    def window(self, z: int, rows: slice, columns: slice) -> tuple[int, slice, slice]:
        """The nearest one, whose size depends only on that of the given one."""

        def reduced(span: slice, side_px: int) -> slice:
            size = min(max(1, (span.stop - span.start) // self.px_each), side_px)
            start = min(round(span.start / self.px_each), side_px - size)
            return slice(start, start + size)

        layers, height, width = self.volume.shape
        return min(z // self.layers_each, layers - 1), reduced(rows, height), reduced(columns, width)


def serving_level(
    finest: StoredVolume, size_nm: float, thickness_nm: float | None, wanted_nm: float
) -> Reduced:
    """Only a level that is the finest one binned by whole factors, and not blurred across sections."""
    best, most_nm = Reduced(finest), wanted_nm * MOST_OVER_WANTED
    for level in finest.coarser_levels() if 2 * size_nm <= most_nm else ():
        factors = np.divide(finest.shape, level.shape).round().clip(1).astype(int)
        if size_nm * factors[2] > most_nm:
            break
        ours, theirs = finest.calibration, level.calibration
        is_binned = factors[1] == factors[2] and (abs(factors * level.shape - finest.shape) < factors).all()
        is_as_stated = isclose(
            (ours.pixel_width_nm or 0) * factors[2], theirs.pixel_width_nm or 0, rel_tol=0.02
        )
        is_in_place = (abs(np.subtract(ours.offset_nm, theirs.offset_nm)) <= most_nm).all()
        is_thin = factors[0] == 1 or factors[0] * (thickness_nm or np.inf) <= most_nm
        if is_binned and is_as_stated and is_in_place and is_thin:
            best = Reduced(level, int(factors[0]), int(factors[2]))
    return best
