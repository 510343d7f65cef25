"""The part of an image that counts: what `--within` names, less what `--exclude` names."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from synapse_detect.geometry.coordinates import px_to_index

LOOKUP_SIDE_PX = 1024


class Selection(Protocol):
    """Pixels of one image, from one mask or file of outlines. Windows lie within the image."""

    path: Path | None

    def paint(self, canvas: np.ndarray, z: int, rows: range, columns: range) -> None:
        """Set the selected pixels of the boolean `canvas`, which has the window's shape."""

    def touches(self, z: int, rows: range, columns: range) -> bool:
        """Whether any pixel of the window is selected."""

    def identity(self) -> str:
        """Text that changes when the selection does."""


@dataclass(frozen=True, eq=False)
class Area:
    """Read window by window. Without any `within`, all that is not excluded counts."""

    within: Sequence[Selection]
    exclude: Sequence[Selection]
    corner: tuple[int, int, int] = (0, 0, 0)
    """Of the image's box, since the selections span the whole."""

    def _in_whole(self, z: int, rows: range, columns: range) -> tuple[int, range, range]:
        first, top, left = self.corner
        return (
            z + first,
            range(rows.start + top, rows.stop + top),
            range(columns.start + left, columns.stop + left),
        )

    def read_within(self, z: int, rows: range, columns: range) -> np.ndarray:
        if not self.within:
            return _filled(rows, columns, True)
        return _union(self.within, *self._in_whole(z, rows, columns))

    def read_excluded(self, z: int, rows: range, columns: range) -> np.ndarray:
        return _union(self.exclude, *self._in_whole(z, rows, columns))

    def is_any_within(self, layers: Iterable[int], rows: range, columns: range) -> bool:
        windows = (self._in_whole(z, rows, columns) for z in layers)
        return not self.within or any(part.touches(*window) for window in windows for part in self.within)

    def are_within(self, layers: np.ndarray, yx_px: np.ndarray) -> np.ndarray:
        """(n,) layers and (n, 2) points in the image -> (n,) whether `within` holds each."""
        pixels, found = px_to_index(yx_px), np.zeros(len(layers), bool)
        import pandas as pd  # slow to load, and opening an image does not need it

        windows = pd.DataFrame(pixels // LOOKUP_SIDE_PX).assign(z=layers).groupby(["z", 0, 1])
        for members in windows.indices.values():
            low, high = pixels[members].min(0), pixels[members].max(0) + 1
            window = self.read_within(int(layers[members[0]]), *map(range, low.tolist(), high.tolist()))
            found[members] = window[tuple((pixels[members] - low).T)]
        return found

    @cached_property
    def fingerprint(self) -> str:
        facts = [sorted(part.identity() for part in parts) for parts in (self.within, self.exclude)]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    @property
    def paths(self) -> dict[str, list[Path]]:
        """The files of each option."""
        options = {"within": self.within, "exclude": self.exclude}
        return {name: sorted({part.path for part in parts if part.path}) for name, parts in options.items()}


def _filled(rows: range, columns: range, value: bool) -> np.ndarray:
    return np.full((len(rows), len(columns)), value)


def _union(parts: Iterable[Selection], z: int, rows: range, columns: range) -> np.ndarray:
    canvas = _filled(rows, columns, False)
    for part in parts:
        part.paint(canvas, z, rows, columns)
    return canvas
