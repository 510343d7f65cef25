"""One file or array as grey layers."""

import hashlib
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.io.addresses import Address, located
from synapse_detect.io.files import damaged, reading
from synapse_detect.io.images.axes import RGB, assign_roles, describe_axes
from synapse_detect.io.images.colours import MOST_COLOURED_SHARE, are_coloured
from synapse_detect.io.images.formats import open_reader, split_dataset
from synapse_detect.io.images.reader import ArrayReader, Reader, Source
from synapse_detect.io.limits import MAX_LAYERS, MAX_SIDE_PX
from synapse_detect.io.options import ImageOptions

PARSED_HEADERS_KEPT = 64
COLOUR_PROBE_PX, COLOUR_PROBES = 32, 5
# A scale bar or a label could fill a smaller window.
LEAST_JUDGED_PIXELS = 1 << 18


class StoredVolume(ABC):
    """Holds only what it takes to find the pixels again."""

    path: Path | None = None

    def __init__(self, label: str, options: ImageOptions) -> None:
        self.label = label
        reader = self.reader()
        if len(reader.shape) < 2 or len(reader.axes) != len(reader.shape) or min(reader.shape) < 1:
            raise InputError(f"{label}: has the shape {reader.shape}; give a 2D image or a stack of them")
        if reader.dtype.kind not in "buif":
            raise InputError(f"{label}: holds {reader.dtype} values; give integers or real numbers")
        self._roles = assign_roles(label, reader, options)
        sizes = dict(zip(self._roles.letters, reader.shape, strict=True))
        self.data_bar_rows = reader.data_bar_rows
        self.shape = (sizes.get("Z", 1), sizes["Y"] - self.data_bar_rows, sizes["X"])
        if self.shape[0] > MAX_LAYERS or max(self.shape[1:]) > MAX_SIDE_PX:
            limit = f"{MAX_LAYERS:,} layers of {MAX_SIDE_PX:,} px a side"
            raise damaged(label, f"claims the axes {describe_axes(reader)}, above the limit of {limit}")
        self.calibration = reader.calibration
        chunks = dict(zip(self._roles.letters, reader.chunks, strict=False))
        self.chunk_layers = chunks.get("Z", 1)
        self._palette_colour = RGB if options.channel is None or "C" in sizes else options.channel

    @abstractmethod
    def reader(self) -> Reader:
        """The reader."""

    @abstractmethod
    def identity(self) -> str:
        """Text that changes when the pixels do."""

    def read_values(self, z: int, rows: slice, columns: slice) -> np.ndarray:
        """The stored numbers, as (rows, columns) or (rows, columns, 3), before any palette or inversion."""
        with reading(self.label, "an image"):
            values = self.reader().read(self._roles.index(z, rows, columns))
        axes = self._roles.window_axes()
        return values.transpose([axes.index(letter) for letter in "YXS" if letter in axes])

    def read(self, z: int, rows: slice, columns: slice) -> np.ndarray:
        """Grey values as a viewer shows them, in native byte order."""
        reader = self.reader()
        pixels = self._read_colours(z, rows, columns)
        if pixels.ndim == 3:
            pixels = self._grey_of(pixels)
        if reader.min_is_white_bits is not None:
            pixels = _inverted(pixels, reader.min_is_white_bits)
        if pixels.dtype == bool:
            pixels = pixels * np.uint8(255)
        return np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("="))

    def absent_share(self, z: int, rows: slice, columns: slice) -> float:
        return self.reader().absent_share(self._roles.index(z, rows, columns))

    def coarser_levels(self) -> Iterator["StoredVolume"]:
        """Those of its pyramid, unless the user chose one."""
        return iter(())

    def imagej_depth(self) -> tuple[str, int]:
        """The ImageJ axis (C, Z or T) that the layers lie along, and how many ImageJ planes each spans."""
        reader = self.reader()
        depth_axis = self._roles.letters.find("Z")
        letter = reader.axes[depth_axis] if depth_axis >= 0 and reader.axes[depth_axis] in "CT" else "Z"
        faster_letters = "CZT".partition(letter)[0]
        return letter, prod(
            size
            for axis, (name, size) in enumerate(zip(reader.axes, reader.shape, strict=True))
            if name in faster_letters or (name == "Q" and axis > depth_axis)
        )

    def check_is_grey(self) -> None:
        """Sample a file that can hold colour, so that most are refused before any work."""
        if "S" in self._roles.window_axes() or self.reader().palette is not None:
            _ = self._plain_grey

    def _read_colours(self, z: int, rows: slice, columns: slice) -> np.ndarray:
        pixels, palette = self.read_values(z, rows, columns), self.reader().palette
        if palette is None:
            return pixels
        is_grey = (palette == palette[:, :1]).all()
        return palette[:, 0 if is_grey else self._palette_colour].take(pixels, 0, mode="clip")

    @cached_property
    def _plain_grey(self) -> Any:
        """What takes the place of a coloured scale bar or label."""
        rows, columns = (
            [
                slice(at, min(at + COLOUR_PROBE_PX, n))
                for at in (np.arange(1, 2 * COLOUR_PROBES, 2) * n // (2 * COLOUR_PROBES)).tolist()
            ]
            for n in self.shape[1:]
        )
        probes = [self._read_colours(0, down, across) for down in rows for across in columns]
        if probes[0].ndim == 2:
            return None
        rgb = np.concatenate([probe.reshape(-1, 3) for probe in probes])
        if (is_coloured := are_coloured(rgb)).mean() > MOST_COLOURED_SHARE:
            raise self._in_colour()
        return np.median(rgb[~is_coloured, 1]).astype(rgb.dtype)

    def _grey_of(self, rgb: np.ndarray) -> np.ndarray:
        if not (is_coloured := are_coloured(rgb)).any():
            return rgb[..., 1]
        is_judged = is_coloured.size >= min(LEAST_JUDGED_PIXELS, prod(self.shape[1:]))
        if is_judged and is_coloured.mean() > 2 * MOST_COLOURED_SHARE:
            raise self._in_colour()
        return np.where(is_coloured, self._plain_grey, rgb[..., 1])

    def _in_colour(self) -> InputError:
        # tifffile saves a stack of three or four layers as one RGB image unless told otherwise.
        may_be_stack = self._roles.letters.replace("-", "") == "SYX"
        if_depth = ", or pass --axes ZYX if the colours are layers" if may_be_stack else ""
        return InputError(f"{self.label}: is in colour, not grey; pick one with --channel 0 to 2{if_depth}")


def _inverted(pixels: np.ndarray, bits: int) -> np.ndarray:
    if pixels.dtype.kind == "u":
        return (2**bits - 1) - pixels
    return -pixels if pixels.dtype.kind == "f" else ~pixels


class FileVolume(StoredVolume):
    """Pickles without its reader; each process parses the header once more."""

    path: Path

    def __init__(self, path: Path, options: ImageOptions) -> None:
        self.path = absolute(path)
        self._source, self._options = source_of(path, options), options
        self._stamp = file_stamp(self.path)
        self._opening = uuid.uuid4()  # A store's header can change without its folder's stamp.
        super().__init__(str(located(path)), options)

    def reader(self) -> Reader:
        stamp = file_stamp(self.path)
        if stamp[:2] != self._stamp[:2]:
            raise InputError(f"{self.label}: changed while it was being read; run again once it is complete")
        return parse_header(self._source, (self._opening, stamp))

    def reopen_store(self) -> None:
        if isinstance(self.path, Address) or self.path.is_dir():
            self._opening = uuid.uuid4()

    def coarser_levels(self) -> Iterator[StoredVolume]:
        for level in range(1, self.reader().level_count if self._options.level is None else 0):
            with suppress(InputError):  # A copy may hold only the finest.
                yield FileVolume(self.path, replace(self._options, level=level))

    def identity(self) -> str:
        if not self.path.is_dir():
            return repr(file_stamp(self.path))
        digest = hashlib.sha256()
        for stamp in _chunk_stamps(self.path):
            digest.update(stamp)
        return digest.hexdigest()


class ArrayVolume(StoredVolume):
    """Pickles with its pixels."""

    def __init__(self, name: str, array: Any, options: ImageOptions) -> None:
        if options.dataset or options.level:
            raise InputError(f"array {name}: has no datasets or levels; leave out those options")
        self._reader = ArrayReader(array)
        super().__init__(f"array {name}", options)

    def reader(self) -> Reader:
        return self._reader

    def identity(self) -> str:
        return self._reader.content_hash()


def absolute(path: Path) -> Path:
    """Without "..", but with symbolic links kept, since a link's name is the one that marks use."""
    path = located(path)
    if ".." in path.parts:
        return path.resolve() if path.name == ".." else path.parent.resolve() / path.name
    return path.absolute()


def source_of(path: Path, options: ImageOptions) -> Source:
    file, dataset = split_dataset(absolute(path))
    return Source(file, options.series, dataset or options.dataset, options.level)


def file_stamp(path: Path) -> tuple[int, int, int]:
    """The size, the time of the last write, and that of the last change, which no copy can carry over."""
    if isinstance(path, Address):
        return 0, 0, 0
    with reading(path, "an image"):
        status = split_dataset(path)[0].stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _chunk_stamps(store: Path) -> Iterator[bytes]:
    """The name and stamp of each file in a store: a chunk rewritten in place leaves no other trace."""
    seen = set()
    for folder, subfolders, names in os.walk(os.fsencode(store), followlinks=True):
        status = os.stat(folder)  # noqa: PTH116
        if (status.st_dev, status.st_ino) in seen:  # Links can form a loop.
            subfolders.clear()
            continue
        seen.add((status.st_dev, status.st_ino))
        subfolders.sort()
        for name in sorted(names):
            with suppress(OSError):  # Reading reports it, if it is a chunk.
                status = os.stat(path := b"%b/%b" % (folder, name))  # noqa: PTH116 (twice as fast)
                yield b"%b %d %d %d\0" % (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=PARSED_HEADERS_KEPT)
def parse_header(source: Source, stamp: Hashable) -> Reader:
    """The reader of `source`. `stamp` keeps a changed file from being read by its old header."""
    with reading(source.path, "an image"):
        return open_reader(source)
