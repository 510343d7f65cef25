"""A coarse record of what was searched and counted in a block's core, to be kept with its scores."""

import math
import zlib
from typing import NamedTuple

import cv2
import numpy as np

from synapse_detect.geometry.blocks import Block

CELL_NM = 64.0
FULL = 255
_SHAPE_TYPE = np.dtype("<i4")


class Coverage(NamedTuple):
    """Shares, 0 to 1, of cells that span the core evenly."""

    searched: np.ndarray
    """Tissue that was not excluded."""
    within: np.ndarray
    """Inside `--within`, tissue or not."""

    @property
    def counted(self) -> np.ndarray:
        return np.minimum(self.searched, self.within)


def cell_counts(block: Block, pixel_size_nm: float) -> tuple[int, int]:
    down, across = (min(side, math.ceil(side * pixel_size_nm / CELL_NM)) for side in block.core_shape)
    return down, across


def pack_coverage(searched: np.ndarray, within: np.ndarray, cells: tuple[int, ...]) -> bytes | None:
    """Two boolean masks of the core, each at any scale -> their shares in `cells`. None if all counts."""
    if searched.all() and within.all():
        return None
    planes = np.stack([_resized(mask * np.uint8(FULL), cells) for mask in (searched, within)])
    return np.array(cells, _SHAPE_TYPE).tobytes() + zlib.compress(planes.tobytes())


def unpack_coverage(packed: bytes | None, cells: tuple[int, ...]) -> Coverage:
    """Resampled to `cells`."""
    if packed is None:
        return Coverage(*np.ones((2, *cells), np.float32))
    shape = np.frombuffer(packed, _SHAPE_TYPE, 2)
    planes = np.frombuffer(zlib.decompress(packed[shape.nbytes :]), np.uint8).reshape(2, *shape)
    return Coverage(*(_resized(plane.astype(np.float32) / FULL, cells) for plane in planes))


def _resized(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(plane, shape[::-1], interpolation=cv2.INTER_AREA)
