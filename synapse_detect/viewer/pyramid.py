"""An image as lazy arrays of falling resolution, whatever its size."""

import math
import threading
from typing import Any

import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.io.images import Image

OVERVIEW_SIDE_PX = 4096
# A screenful at this step is still read in a moment. Coarser levels come from the overview.
LARGEST_READ_STEP = 4
BAND_PIXELS = 16_000_000
CONTRAST_SAMPLE_PX = 1024


class Pyramid:
    """The overview of the layer on show fills in on a thread, since it takes reading the whole layer.

    Attributes:
        has_news: More of the overview has arrived. The one who redraws resets it.
        problem: Why some pixels could not be read, and are black.
    """

    def __init__(self, image: Image) -> None:
        self.image, self.has_news, self.problem = image, False, ""
        layers, height, width = image.shape
        middle = [
            slice(max(size - CONTRAST_SAMPLE_PX, 0) // 2, (size + CONTRAST_SAMPLE_PX) // 2)
            for size in (height, width)
        ]
        sample = image.read(layers // 2, *middle)
        low, high = np.percentile(np.nan_to_num(sample, posinf=0, neginf=0), (0.2, 99.8))
        self.contrast_limits = (float(low), float(high if high > low else low + 1))
        self.dtype = sample.dtype
        halvings = max(0, math.ceil(math.log2(max(height, width) / OVERVIEW_SIDE_PX)))
        self.levels = [Level(self, 2**halving) for halving in range(halvings + 1)]
        self._overview: tuple[int, np.ndarray] | None = None

    def read(self, z: int, rows: range, columns: range) -> np.ndarray:
        """`rows` and `columns` count full-resolution pixels, in steps of their level."""
        coarsest = self.levels[-1].step
        if rows.step > 1 and (rows.step > LARGEST_READ_STEP or rows.step == coarsest):
            cells = (np.array(span, int) // coarsest for span in (rows, columns))
            return self._overview_of(z)[np.ix_(*cells)]
        return self._read(z, rows, columns)

    def close(self) -> None:
        self._overview = None

    def _read(self, z: int, rows: range, columns: range) -> np.ndarray:
        try:
            return self.image.read(z, *(slice(span.start, span.stop, span.step) for span in (rows, columns)))
        except InputError as error:  # napari would show a traceback.
            self.problem = str(error)
            return np.zeros((len(rows), len(columns)), self.dtype)

    def _overview_of(self, z: int) -> np.ndarray:
        if self._overview is None or self._overview[0] != z:
            self._overview = z, np.full(self.levels[-1].shape[1:], np.mean(self.contrast_limits), self.dtype)
            threading.Thread(target=self._fill, args=(self._overview,), daemon=True).start()
        return self._overview[1]

    def _fill(self, overview: tuple[int, np.ndarray]) -> None:
        (z, pixels), step, width = overview, self.levels[-1].step, self.image.shape[2]
        band = max(1, BAND_PIXELS // (width * step))
        for top in range(0, len(pixels), band):
            if self._overview is not overview:
                return
            rows = range(0, self.image.shape[1], step)[top : top + band]
            pixels[top : top + band] = self._read(z, rows, range(0, width, step))
            self.has_news = True


class Level:
    """Every `step`th pixel, with as much of an array's interface as napari uses."""

    ndim = 3

    def __init__(self, pyramid: Pyramid, step: int) -> None:
        self.pyramid, self.step, self.dtype = pyramid, step, pyramid.dtype
        layers, height, width = pyramid.image.shape
        self.shape = (layers, math.ceil(height / step), math.ceil(width / step))
        self.size = math.prod(self.shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        """An index or a slice of layers, then slices of rows and columns."""
        layers, *window = (*(key if isinstance(key, tuple) else (key,)), slice(None), slice(None))[:3]
        rows, columns = (
            range(0, size, self.step)[part]
            for size, part in zip(self.pyramid.image.shape[1:], window, strict=True)
        )
        if not isinstance(layers, slice):
            return self.pyramid.read(int(layers), rows, columns)
        return np.stack([self.pyramid.read(z, rows, columns) for z in range(self.shape[0])[layers]])
