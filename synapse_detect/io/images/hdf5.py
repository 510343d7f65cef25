"""HDF5, with the attributes of CREMI, funlib, Fiji and ilastik."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.io.addresses import Address
from synapse_detect.io.images.chunked import Box, ChunkedReader, slices
from synapse_detect.io.images.grids import stated_grid
from synapse_detect.io.images.reader import (
    DATASETS_SHOWN,
    MAX_COLOURS,
    RAW_DATASETS,
    Source,
    check_block_size,
)

BIG_DATA_VIEWER_DATASET = "t00000/s00/0/cells"
# An array without chunks is read in bands of rows.
BAND_PX = 256


class Hdf5Reader(ChunkedReader):
    def __init__(self, source: Source) -> None:
        super().__init__()
        self._path, self.is_remote = source.path, isinstance(source.path, Address)
        # On a server it stays open, or each read would fetch the index of the chunks again.
        self._remote = h5py.File(_RemoteFile(source.path)) if self.is_remote else None
        with self._opened() as file:
            array = _chosen(source, file)
            self._name, self.shape, self.dtype = array.name, array.shape, array.dtype
            grid = stated_grid(array.attrs)
            self.axes = grid._replace(names=grid.names or [axis.label for axis in array.dims]).letters(
                array.ndim
            )
            if (
                not grid.names
                and self.axes.startswith("Q")
                and self.shape[-1] <= MAX_COLOURS < self.shape[-2]
            ):
                self.axes = f"{self.axes[1:]}C"
            self.calibration = grid.calibration(self.axes)
            self.chunks = array.chunks or tuple(
                {"Y": BAND_PX, "X": BAND_PX * 16}.get(letter, 1) for letter in self.axes
            )
            for part in array.virtual_sources() if array.is_virtual else ():
                if part.file_name != "." and not (self._path.parent / part.file_name).exists():
                    raise InputError(f"{self._path}: its pixels lie in {part.file_name}; put that beside it")
        check_block_size(source.path, "chunk", prod(self.chunks) * self.dtype.itemsize)

    @contextmanager
    def _opened(self) -> Iterator[h5py.File]:
        if self._remote is not None:
            yield self._remote
        else:
            with h5py.File(self._path, locking=False) as file:
                yield file

    def fetch(self, box: Box) -> tuple[np.ndarray, float]:
        with self._opened() as file:
            return file[self._name][slices(box)], 0.0


def _chosen(source: Source, file: h5py.File) -> h5py.Dataset:
    for name in [source.dataset] if source.dataset else [*RAW_DATASETS, BIG_DATA_VIEWER_DATASET]:
        if isinstance(found := file.get(name), h5py.Dataset):
            return found
    names: list[str] = []

    def note(name: str, node: Any) -> None:
        if (
            isinstance(node, h5py.Dataset)
            and node.dtype.kind in "buif"
            and sum(n > 4 for n in node.shape) > 1
        ):
            names.append(name)

    file.visititems(note)
    if len(names) == 1 and not source.dataset:
        return file[names[0]]
    cause = f"has no dataset {source.dataset!r}" if source.dataset else f"holds {len(names)} images"
    fix = (
        f"choose one with --dataset, such as {', '.join(names[:DATASETS_SHOWN])}" if names else "give another"
    )
    raise InputError(f"{source.path}: {cause}; {fix}")


class _RemoteFile(io.RawIOBase):
    """HDF5's header gives the file's length, so the library may be told that it has no end."""

    def __init__(self, path: Path) -> None:
        from synapse_detect.io.images.keys import Keys

        self._path, self._folder, self._position = path, Keys().folder(path.parent), 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, 1 << 62)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        from synapse_detect.io.images.keys import unreachable

        span = slice(self._position, self._position + len(buffer))
        try:
            found = self._folder.read(self._path.name, byte_range=span).result()
        except ValueError as error:
            raise unreachable(self._path, error) from error
        if found.state != "value":
            raise InputError(f"{self._path}: is not on the server; check the address")
        memoryview(buffer).cast("B")[:] = found.value
        self._position = span.stop
        return len(buffer)
