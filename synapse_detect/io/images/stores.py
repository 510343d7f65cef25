"""Zarr, N5 and Neuroglancer precomputed volumes, on this machine or on a server."""

import gzip
import itertools
import zlib
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from synapse_detect.errors import InputError
from synapse_detect.io.addresses import Address
from synapse_detect.io.files import damaged
from synapse_detect.io.images.chunked import Box, ChunkedReader, slices
from synapse_detect.io.images.keys import Keys, cause_of, unreachable
from synapse_detect.io.images.reader import Source, check_block_size, overlaps
from synapse_detect.io.images.store_layouts import Level, find_levels, read_node


class StoreReader(ChunkedReader):
    """x and y come last, however they are stored, so that the rows of a layer lie together in a brick."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        keys, self._path = Keys(), source.path
        levels = find_levels(keys, source.path, source.dataset)
        level = source.pick_level(levels)
        self.variant, self.level_count = level.variant, len(levels)
        self.is_remote = isinstance(source.path, Address)
        array, chunks = self._open(keys, level)
        letters = level.grid.letters(array.rank)
        self.calibration = level.grid.calibration(letters)
        order = sorted(range(array.rank), key=lambda axis: "YX".find(letters[axis]))
        self.axes = "".join(letters[axis] for axis in order)
        self._array, self.dtype = array.transpose(order), np.dtype(array.dtype.numpy_dtype)
        self.shape = tuple(
            min(size, level.extent.get(letter, size))
            for letter, size in zip(self.axes, self._array.shape, strict=True)
        )
        self.chunks = tuple(chunks[axis] for axis in order)
        check_block_size(source.path, "chunk", prod(self.chunks) * self.dtype.itemsize)

    def _open(self, keys: Keys, level: Level) -> tuple[Any, tuple[int, ...]]:
        if (node := read_node(keys, level.path)) is None:
            raise damaged(level.path, "is listed as an array, but has no header")
        spec: dict[str, Any] = {"driver": node.driver, "fill_missing_data_reads": False}
        spec |= {"recheck_cached_data": "open", "recheck_cached_metadata": "open"}
        spec |= {} if level.scale_index is None else {"scale_index": level.scale_index}
        self._fill_value = 0
        array: Any
        try:
            array = ts.open(spec, kvstore=keys.folder(level.path), context=keys.context, read=True).result()
        except ValueError as error:
            if self.is_remote or not node.driver.startswith("zarr"):
                raise InputError(
                    f"{level.path}: cannot be opened ({cause_of(error)}); save it as Zarr"
                ) from error
            return _with_zarr_codecs(level)
        if array.fill_value is not None:
            self._fill_value = array.fill_value.flat[0]
        if level.gzipped_chunks:
            array = _from_gzipped_files(array, level.gzipped_chunks)
        array = (array if node.driver.startswith("zarr") else array.T).translate_to[0]
        return array, array.chunk_layout.read_chunk.shape

    def fetch(self, box: Box) -> tuple[np.ndarray, float]:
        """Chunk by chunk, since one that is absent fails its whole read."""
        values, absent = np.empty([stop - start for start, stop in box], self.dtype), 0
        brick, touched = self._array[slices(box)].translate_to[0], map(overlaps, slices(box), self.chunks)
        parts = list(itertools.product(*([in_box for _, _, in_box in axis] for axis in touched)))
        with ts.Batch() as batch:  # Neighbours in one shard come in one request.
            reads = [brick[part].read(batch=batch) for part in parts]
        for within, read in zip(parts, reads, strict=True):
            try:
                values[within] = read.result()
            except ValueError as error:
                if not str(error).startswith("NOT_FOUND"):
                    raise self._failure(error) from error
                values[within] = self._fill_value
                absent += values[within].size
        return values, absent / values.size

    def _failure(self, error: ValueError) -> InputError:
        if self.is_remote:
            return unreachable(self._path, error)
        return damaged(self._path, f"has a chunk that cannot be read ({cause_of(error)})")


def _with_zarr_codecs(level: Level) -> tuple[Any, tuple[int, ...]]:
    """Zarr's own library is slower, but knows codecs and filters that TensorStore does not."""
    import zarr

    stored: Any = zarr.open_array(zarr.storage.LocalStore(level.path, read_only=True), mode="r")
    stored = stored.with_config({"read_missing_chunks": False})

    def read(domain: Any, chunk: np.ndarray, _: object) -> None:
        try:
            chunk[...] = stored[domain.index_exp]
        except zarr.errors.ChunkNotFoundError:
            raise ValueError("NOT_FOUND") from None

    layout = ts.ChunkLayout(read_chunk_shape=stored.chunks)
    dtype = stored.dtype.newbyteorder("=")
    return ts.virtual_chunked(read, dtype=dtype, shape=stored.shape, chunk_layout=layout), stored.chunks


def _from_gzipped_files(stated: Any, folder: Path) -> Any:
    """CloudVolume adds .gz to the raw chunks that it writes to a disk, which TensorStore takes for absent."""

    def read(domain: Any, chunk: np.ndarray, _: object) -> None:
        path = folder / f"{'_'.join(f'{at.start}-{at.stop}' for at in domain.index_exp[:3])}.gz"
        if not path.is_file():
            raise ValueError("NOT_FOUND")
        try:
            with gzip.open(path) as file:
                chunk[...] = np.frombuffer(file.read(chunk.nbytes + 1), chunk.dtype).reshape(
                    chunk.shape, order="F"
                )
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path.name}: {error}") from error

    return ts.virtual_chunked(
        read, dtype=stated.dtype, domain=stated.domain, chunk_layout=stated.chunk_layout
    )
