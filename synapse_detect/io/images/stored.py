"""What every format's reader offers: the pixels as stored, and what the file says about them."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.io.images.calibration import Calibration
from synapse_detect.io.limits import MAX_DECODED_BLOCK_BYTES

Index = tuple[int | slice, ...]


class StoredArray(ABC):
    """An n-dimensional array in a file. It keeps no file open, so threads can share it."""

    format_name: str
    axes: str  # Z, Y, X, C, T, S for the colours of a pixel, Q for unnamed, others as in tifffile
    shape: tuple[int, ...]
    dtype: np.dtype
    calibration = Calibration()
    palette: np.ndarray | None = None  # (values, 3)
    min_is_white_bits: int | None = None  # the bit depth, if zero is white
    can_slice_any_axis = False

    @abstractmethod
    def read(self, index: Index) -> np.ndarray:
        """The array at `index`: slices within bounds and not empty for Y and X, else integers.

        The index of an S axis may be a slice too.
        """


def check_block_size(path: Path, block_name: str, size_bytes: int) -> None:
    """Refuse a file whose smallest decodable part would not fit in memory."""
    if size_bytes > MAX_DECODED_BLOCK_BYTES:
        raise InputError(
            f"{path}: one {block_name} claims {size_bytes / 2**30:,.1f} GiB, above the limit of "
            f"{MAX_DECODED_BLOCK_BYTES >> 30} GiB; if that is its true size, save it as a tiled TIFF"
        )
