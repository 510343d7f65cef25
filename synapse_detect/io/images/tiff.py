"""TIFF: tifffile parses the file once and lends its decoder; windows are read straight from the file."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from synapse_detect.errors import InputError
from synapse_detect.io.files import atomic_path, damaged
from synapse_detect.io.images.reader import Index, Reader, Source, check_block_size, overlaps, read_raw_window
from synapse_detect.io.images.tiff_layout import open_tiff, read_layout
from synapse_detect.io.images.tiff_metadata import data_bar_rows, level_calibration

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


class TiffPlanes:
    """One page: a plane of interleaved samples, or a plane for each sample."""

    def __init__(self, path: Path, page: tifffile.TiffPage | tifffile.TiffFrame, repeats: int) -> None:
        """`repeats` counts the pages whose pixels follow on from this one's, itself included."""
        keyframe = cast(tifffile.TiffPage, page.keyframe)
        self._path = path
        self._plane_count, depth, self._height, self._width, self._samples = keyframe.shaped
        if keyframe.dtype is None or keyframe.compression not in tifffile.TIFF.DECOMPRESSORS or depth > 1:
            raise InputError(
                f"{path}: its {keyframe.bitspersample}-bit pixels with compression {keyframe.compression} "
                f"and depth {depth} cannot be decoded; save it again as a plain TIFF"
            )
        self._dtype = keyframe.dtype.newbyteorder(keyframe.parent.byteorder)
        self._offsets = np.array(page.dataoffsets, np.int64)
        self._sizes_bytes = np.array(page.databytecounts, np.int64)
        self._is_raw = keyframe.is_final and np.array_equal(np.diff(self._offsets), self._sizes_bytes[:-1])
        if self._is_raw:
            end_bytes = int(self._offsets[0]) + repeats * keyframe.nbytes
        else:
            end_bytes = int((self._offsets + self._sizes_bytes).max())
            self._prepare_decoding(keyframe, page.jpegtables)
        if end_bytes > (size_bytes := keyframe.parent.filehandle.size):
            raise damaged(path, f"has {size_bytes:,} bytes, but its header claims {end_bytes:,}")

    def _prepare_decoding(self, keyframe: tifffile.TiffPage, jpeg_tables: bytes | None) -> None:
        self._block_height = keyframe.tilelength or keyframe.rowsperstrip
        self._block_width = keyframe.tilewidth or self._width
        self._block_bytes = self._block_height * self._block_width * self._samples * self._dtype.itemsize
        check_block_size(self._path, "tile" if keyframe.is_tiled else "strip", self._block_bytes)
        self._grid = (-(-self._height // self._block_height), -(-self._width // self._block_width))
        if len(self._offsets) < (needed := self._plane_count * prod(self._grid)):
            raise damaged(self._path, f"has {len(self._offsets):,} strips or tiles, but needs {needed:,}")
        self._may_be_sparse = keyframe.is_tiled
        self._decode = partial(keyframe.decode, jpegtables=jpeg_tables, jpegheader=keyframe.jpegheader)

    def read(self, plane: int, rows: slice, columns: slice) -> np.ndarray:
        """A (rows, columns, samples) window."""
        if self._is_raw:
            plane_bytes = self._height * self._width * self._samples * self._dtype.itemsize
            offset_bytes = int(self._offsets[0]) + plane * plane_bytes
            row_shape = (self._width, self._samples)
            return read_raw_window(self._path, offset_bytes, self._dtype, row_shape, rows, columns)
        shape = (rows.stop - rows.start, columns.stop - columns.start, self._samples)
        window = np.empty(shape, self._dtype.newbyteorder("="))
        down, across = overlaps(rows, self._block_height), overlaps(columns, self._block_width)
        with self._path.open("rb") as file:
            for (row, from_rows, to_rows), (column, from_columns, to_columns) in product(down, across):
                number = (plane * self._grid[0] + row) * self._grid[1] + column
                decode = partial(self._read_block, file, number)
                is_mostly_left = 2 * shape[0] < self._block_height or shape[1] < self._width
                if self._grid[1] == 1 and is_mostly_left:
                    from synapse_detect.io.images.block_cache import cached_block

                    band_bytes = len(down) * self._block_bytes
                    block = cached_block((self, number), decode, self._block_bytes, band_bytes)
                else:
                    block = decode()
                window[to_rows, to_columns] = block[from_rows, from_columns]
        return window

    def _read_block(self, file: BinaryIO, number: int) -> np.ndarray:
        if self._may_be_sparse and not self._sizes_bytes[number]:
            return np.zeros((self._block_height, self._block_width, self._samples), self._dtype)
        file.seek(self._offsets[number])
        return cast(np.ndarray, self._decode(file.read(self._sizes_bytes[number]), number)[0])[0]


class TiffReader(Reader):
    """The axes across pages, then those within a page."""

    def __init__(self, source: Source) -> None:
        with open_tiff(path := source.path) as tiff:
            layout = read_layout(source, tiff)
            keyframe = cast(tifffile.TiffPage, layout.pages[0].keyframe)
            self._repeats = prod(layout.shape) // len(layout.pages)
            self._pages = [TiffPlanes(path, page, self._repeats) for page in layout.pages]
            self.calibration = level_calibration(tiff, layout.levels[0], keyframe, layout.ome_pixels)
            self.data_bar_rows = data_bar_rows(tiff, layout.levels[0], keyframe)
            self._read_photometry(path, keyframe, tiff.is_imagej)
            self.variant = "OME-TIFF" if tiff.is_ome else "ImageJ TIFF" if tiff.is_imagej else None
        self.dtype = np.dtype(keyframe.dtype)
        self.level_count = len(layout.levels)
        self._outer_shape = layout.shape
        self._page_axes = keyframe.axes
        self._planes_per_page = keyframe.shaped[0]
        has_alpha_only = len(keyframe.extrasamples) == 1 and keyframe.extrasamples[0] in _ALPHA
        are_channels = keyframe.photometric in _GREY and not has_alpha_only
        self.axes = layout.axes + (keyframe.axes.replace("S", "C") if are_channels else keyframe.axes)
        self.shape = layout.shape + keyframe.shape

    def _read_photometry(self, path: Path, page: tifffile.TiffPage, is_imagej: bool) -> None:
        decodes_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
        if page.photometric not in (*_GREY, PHOTOMETRIC.RGB) and not decodes_to_rgb:
            raise InputError(f"{path}: has the colour model {page.photometric!r}; save it as greyscale")
        # tifffile reports an absent tag as min-is-white; viewers show such files as min-is-black.
        if page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags:
            self.min_is_white_bits = page.bitspersample
        if page.photometric == PHOTOMETRIC.PALETTE:
            palette = cast(np.ndarray, page.colormap).T
            # ImageJ's colour tables only tint grey values for display.
            if not is_imagej or (palette == palette[:, :1]).all():
                self.palette = _narrowed(palette)

    def read(self, index: Index) -> np.ndarray:
        outer = cast(tuple[int, ...], index[: len(self._outer_shape)])
        inner = dict(zip(self._page_axes, index[len(outer) :], strict=True))
        rows, columns, samples = cast(slice, inner["Y"]), cast(slice, inner["X"]), inner.get("S", 0)
        page, repeat = divmod(int(np.ravel_multi_index(outer, self._outer_shape)), self._repeats)
        if self._planes_per_page == 1:
            return self._pages[page].read(repeat, rows, columns)[..., samples]
        planes = range(repeat * self._planes_per_page, (repeat + 1) * self._planes_per_page)[samples]
        if isinstance(planes, int):
            return self._pages[page].read(planes, rows, columns)[..., 0]
        return np.stack([self._pages[page].read(plane, rows, columns)[..., 0] for plane in planes])


def _narrowed(palette: np.ndarray) -> np.ndarray:
    """A palette in 8 bits where its 16 were made from 8, by any of the factors that writers use."""
    for factor in (1, 256, 257):
        if not (palette % factor).any() and palette.max() // factor < 256:
            return (palette // factor).astype(np.uint8)
    return palette


def write_calibrated_tiff(path: Path, pixels: np.ndarray, steps: Sequence[float], unit: str = "nm") -> None:
    """Write (y, x) or (z, y, x) `pixels` atomically for ImageJ. `steps` are a pixel's sides in that order."""
    metadata: dict[str, str | float] = {"axes": "ZYX"[-pixels.ndim :], "unit": unit}
    if pixels.ndim == 3:
        metadata["spacing"] = steps[0]
    with atomic_path(path) as temporary:
        tifffile.imwrite(
            temporary, pixels, imagej=True, resolution=(1 / steps[-1], 1 / steps[-2]), metadata=metadata
        )
