"""What every format's reader is given and offers: the pixels as stored, and what the file says of them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.io.arrays import to_numpy
from synapse_detect.io.files import damaged
from synapse_detect.io.images.calibration import Calibration
from synapse_detect.io.limits import MAX_DECODED_BLOCK_BYTES

Index = tuple[int | slice, ...]
MAX_COLOURS = 4
# Where a file of several arrays usually has its image.
RAW_DATASETS = ("volumes/raw", "raw")
DATASETS_SHOWN = 5


class Source(NamedTuple):
    """A file or store, and the part of it to read, as in ImageOptions."""

    path: Path
    series: int | None = None
    dataset: str | None = None
    level: int | None = None

    def pick_level[Level](self, levels: Sequence[Level]) -> Level:
        if (self.level or 0) not in range(len(levels)):
            fix = f"choose --level 0 to {len(levels) - 1}" if len(levels) > 1 else "leave out --level"
            raise InputError(f"{self.path}: has no resolution level {self.level}; {fix}")
        return levels[self.level or 0]

    def pick_series[Series](self, images: Sequence[Series]) -> Series:
        if not images:
            raise InputError(f"{self.path}: holds no grey image; give another file")
        if (self.series is None and len(images) > 1) or (self.series or 0) >= len(images):
            raise InputError(
                f"{self.path}: holds {len(images)} separate image(s); "
                f"choose one with --series 0 to {len(images) - 1}"
            )
        return images[self.series or 0]


class Reader(ABC):
    """An n-dimensional array in a file. Threads can share it."""

    variant: str | None = None  # a more exact name than the format's
    axes: str  # Z, Y, X, C, T, S for the colours of a pixel, Q for unnamed, others as in tifffile
    shape: tuple[int, ...]
    dtype: np.dtype
    calibration = Calibration()
    palette: np.ndarray | None = None  # (values, 3)
    min_is_white_bits: int | None = None  # the bit depth, if zero is white
    data_bar_rows = 0  # the last rows, where the header says that they are no part of the image
    level_count = 1
    chunks: tuple[int, ...] = ()  # where reading a value decodes its neighbours along other axes too
    can_slice_any_axis = False

    @abstractmethod
    def read(self, index: Index) -> np.ndarray:
        """The array at `index`: slices within bounds and not empty for Y and X, else integers.

        The index of an S axis may be a slice too.
        """

    def absent_share(self, index: Index) -> float:
        """Of values that were just read: the share that the store lacks, and that were filled in."""
        return 0.0


class RawReader(Reader):
    """Planes that follow each other in a file, uncompressed."""

    def place_pixels(self, path: Path, offset_bytes: int) -> None:
        self._path, self._offset_bytes = path, offset_bytes
        if (end_bytes := offset_bytes + prod(self.shape) * self.dtype.itemsize) > path.stat().st_size:
            raise damaged(path, f"has {path.stat().st_size:,} bytes, but its header claims {end_bytes:,}")

    def read(self, index: Index) -> np.ndarray:
        plane = int(np.ravel_multi_index(cast(tuple[int, ...], index[:-2]), self.shape[:-2]))
        offset_bytes = self._offset_bytes + plane * prod(self.shape[-2:]) * self.dtype.itemsize
        rows, columns = cast(tuple[slice, slice], index[-2:])
        return read_raw_window(self._path, offset_bytes, self.dtype, self.shape[-1:], rows, columns)


class ArrayReader(Reader):
    """The caller's array or tensor. It stays on its device, and only the windows that are read are copied."""

    can_slice_any_axis = True

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape = tuple(array.shape)
        self.dtype = to_numpy(array[(slice(0, 0),) * array.ndim]).dtype
        has_colours_last = array.ndim == 3 and self.shape[-1] <= MAX_COLOURS < self.shape[0]
        self.axes = "YXS" if has_colours_last else "Q" * (array.ndim - 2) + "YX"

    def read(self, index: Index) -> np.ndarray:
        return to_numpy(self._array[index])

    def content_hash(self) -> str:
        """A hash of every pixel, since an array has no modification time."""
        digest = hashlib.sha256(repr((self.shape, self.dtype)).encode())
        for part in self._array if len(self.shape) > 2 else [self._array]:
            digest.update(np.ascontiguousarray(to_numpy(part)).data)
        return digest.hexdigest()


def check_block_size(path: Path, block_name: str, size_bytes: int) -> None:
    """Refuse a file whose smallest decodable part would not fit in memory."""
    if size_bytes > MAX_DECODED_BLOCK_BYTES:
        raise InputError(
            f"{path}: one {block_name} claims {size_bytes / 2**30:,.1f} GiB, above the limit of "
            f"{MAX_DECODED_BLOCK_BYTES >> 30} GiB; if that is its true size, save it as a tiled TIFF"
        )


def overlaps(window: slice, block_px: int) -> list[tuple[int, slice, slice]]:
    """Each block that `window` touches along one axis, and the overlap in the block and in the window."""
    found = []
    for block in range(window.start // block_px, (window.stop - 1) // block_px + 1):
        origin = block * block_px
        start, stop = max(origin, window.start), min(origin + block_px, window.stop)
        in_window = slice(start - window.start, stop - window.start)
        found.append((block, slice(start - origin, stop - origin), in_window))
    return found


def read_raw_window(
    path: Path, offset_bytes: int, dtype: np.dtype, row_shape: tuple[int, ...], rows: slice, columns: slice
) -> np.ndarray:
    """Read from the uncompressed plane at `offset_bytes`, with rows of shape (width,) or (width, samples).

    No memory map: its pages would count as resident, and a file that is cut off under it kills the process.
    """
    window = np.empty((rows.stop - rows.start, columns.stop - columns.start, *row_shape[1:]), dtype)
    pixel_bytes = window.strides[1]
    row_bytes = row_shape[0] * pixel_bytes
    start_bytes = offset_bytes + rows.start * row_bytes + columns.start * pixel_bytes
    is_one_run = window.shape[1] == row_shape[0]
    runs = window.view(np.uint8).reshape(1 if is_one_run else len(window), -1)
    with path.open("rb") as file:
        for row, run in enumerate(runs):
            file.seek(start_bytes + row * row_bytes)
            if file.readinto(run.data) < run.size:
                raise EOFError("the pixels end early")
    return window
