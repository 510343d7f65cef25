"""Closed outlines as a selection. A pixel is inside if its centre is, by the even-odd rule, as in ImageJ."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from synapse_detect.io.marks.entries import Entries

# A polygon of this many corners has all but 0.01% of an ellipse's area.
ELLIPSE_CORNERS = 256

Outline = Sequence[np.ndarray]
"""Rings, each (n, 2) y and x in pixels. One within another is a hole."""


class Drawing(NamedTuple):
    """The outlines of a file, before they are matched to images."""

    entries: Entries
    """A region for each outline: its image, its layer and its bounds."""
    outlines: Sequence[Outline]


def bounds(outline: Outline) -> dict[str, float]:
    """As a region in `Entries`."""
    corners = np.concatenate(outline)
    (y, x), (height, width) = corners.min(0), np.ptp(corners, axis=0) + 1
    return {"y": y, "x": x, "height": height, "width": width}


def box(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """(4, 2) corners in turn, from two opposite ones."""
    return np.array([low, (low[0], high[1]), high, (high[0], low[1])], float)


def ellipse(corners: np.ndarray) -> np.ndarray:
    """The ring that touches the sides of a box, which may be turned."""
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_CORNERS, endpoint=False)
    half_axes = (corners[[1, 3]] - corners[0]) / 2
    return corners.mean(0) + np.column_stack([np.cos(angles), np.sin(angles)]) @ half_axes


class Outlines:
    def __init__(self, path: Path | None, outlines: Sequence[Outline], layers: np.ndarray) -> None:
        """`layers` is (n, 2): the half-open range in which each outline holds."""
        self.path, self._layers = path, layers
        self._sides = [
            np.concatenate([np.stack([ring, np.roll(ring, 1, 0)], 1) for ring in outline])
            for outline in outlines
        ]
        self._bounds = np.ceil([(sides.min((0, 1)), sides.max((0, 1))) for sides in self._sides]).astype(int)

    def paint(self, canvas: np.ndarray, z: int, rows: range, columns: range) -> None:
        for (top, left), is_inside in self._filled(z, rows, columns):
            canvas[top:, left:][: is_inside.shape[0], : is_inside.shape[1]] |= is_inside

    def touches(self, z: int, rows: range, columns: range) -> bool:
        return any(is_inside.any() for _, is_inside in self._filled(z, rows, columns))

    def identity(self) -> str:
        digest = hashlib.sha256(repr((self._layers.tolist(), list(map(len, self._sides)))).encode())
        digest.update(np.concatenate(self._sides).tobytes())
        return digest.hexdigest()

    def _filled(self, z: int, rows: range, columns: range) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each outline that meets the window, the corner of the overlap in the window, and its pixels."""
        start, stop = (rows.start, columns.start), (rows.stop, columns.stop)
        overlaps = self._bounds.clip(start, stop)
        meets = (
            (self._layers[:, 0] <= z) & (z < self._layers[:, 1]) & (overlaps[:, 0] < overlaps[:, 1]).all(1)
        )
        for number in np.flatnonzero(meets):
            yield overlaps[number, 0] - start, _fill(self._sides[number], *overlaps[number])


def _fill(sides: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """(n, 2, 2) sides -> the pixels from `low` to `high` that have an odd number of them to their left.

    OpenCV also fills the pixels that an outline only touches, which inflates a small area, and scikit-image
    tests every pixel against every side.
    """
    first, last = np.ceil(np.sort(sides[..., 0])).clip(low[0], high[0]).astype(int).T
    counts = last - first
    (y0, x0), (y1, x1) = sides.repeat(counts, 0).transpose(1, 2, 0)
    y = np.arange(counts.sum()) - (counts.cumsum() - last).repeat(counts)
    x = np.ceil(x0 + (y - y0) * (x1 - x0) / (y1 - y0)).clip(low[1], high[1]).astype(int)
    crossings = np.zeros(high - low + (0, 1), bool)
    np.logical_xor.at(crossings, (y - low[0], x - low[1]), True)
    return np.logical_xor.accumulate(crossings, 1)[:, :-1]
