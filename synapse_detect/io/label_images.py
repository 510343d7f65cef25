"""Label images, in which a pixel holds the id of its profile. They are written layer by layer."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from synapse_detect.geometry.polygons import window_of
from synapse_detect.io.files import atomic_path, safe_file_name
from synapse_detect.io.images import Image

MOST_TIFF_PIXELS = 4_000_000_000
STRIP_PIXELS = 1 << 18
SHARD_PX, CHUNK_PX = 4096, 512

AddLayer = Callable[[np.ndarray, np.ndarray], None]
"""Takes the (m,) ids and (m, n, 2) outlines of the next layer. Where two overlap, the first wins."""


def label_name(image: Image) -> str:
    """A file, or for a huge image a folder."""
    is_huge = math.prod(image.shape) > MOST_TIFF_PIXELS
    return f"{safe_file_name(image.name)}.labels.{'ome.zarr' if is_huge else 'tif'}"


@contextmanager
def writing_labels(folder: Path, image: Image, largest_id: int) -> Iterator[AddLayer]:
    path, dtype = folder / label_name(image), np.promote_types(np.min_scalar_type(largest_id), np.uint32)
    with (_tiff if path.suffix == ".tif" else _ome_zarr)(path, image, dtype) as add_layer:
        yield add_layer


@contextmanager
def _tiff(path: Path, image: Image, dtype: np.dtype) -> Iterator[AddLayer]:
    """In strips and with ImageJ's description, so that Fiji opens it with its scale."""
    shape = height, width = image.frame_shape
    rows = min(max(1, STRIP_PIXELS // width), height)
    depth: dict[str, Any] = {"spacing": image.section_thickness_nm} if image.section_thickness_nm else {}
    descriptions = iter(
        [tifffile.imagej_description((image.shape[0], *shape), axes="ZYX", unit="nm", **depth)]
    )
    empty = {count: zlib.compress(bytes(count * width * dtype.itemsize)) for count in (rows, height % rows)}

    def strips(pieces: Iterator[tuple[int, int, np.ndarray]]) -> Iterator[bytes]:
        packed = {top: zlib.compress(piece.tobytes(), 1) for top, _, piece in pieces}
        return (packed.get(top) or empty[min(rows, height - top)] for top in range(0, height, rows))

    with atomic_path(path) as temporary, tifffile.TiffWriter(temporary) as tiff:

        def add_layer(ids: np.ndarray, outlines_px: np.ndarray) -> None:
            tiff.write(
                strips(_painted(ids, outlines_px, shape, (rows, width), dtype)),
                shape=shape,
                dtype=dtype,
                photometric="minisblack",
                rowsperstrip=rows,
                compression="zlib",
                description=next(descriptions, None),
                resolution=(1 / image.pixel_size_nm,) * 2,
                resolutionunit="none",
                metadata=None,
            )

        yield add_layer


@contextmanager
def _ome_zarr(path: Path, image: Image, dtype: np.dtype) -> Iterator[AddLayer]:
    """Only the shards that hold a profile are stored."""
    import zarr

    scale = list(image.voxel_nm)
    multiscale = {
        "axes": [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"],
        "datasets": [{"path": "0", "coordinateTransformations": [{"type": "scale", "scale": scale}]}],
    }
    group = zarr.create_group(
        path, attributes={"ome": {"version": "0.5", "multiscales": [multiscale], "image-label": {}}}
    )
    array = group.create_array(
        "0",
        shape=(image.shape[0], *image.frame_shape),
        dtype=dtype,
        chunks=(1, CHUNK_PX, CHUNK_PX),
        shards=(1, SHARD_PX, SHARD_PX),
        fill_value=0,
        dimension_names=list("zyx"),
    )
    layers = iter(range(image.shape[0]))

    def add_layer(ids: np.ndarray, outlines_px: np.ndarray) -> None:
        z = next(layers)
        for top, left, piece in _painted(ids, outlines_px, image.frame_shape, (SHARD_PX, SHARD_PX), dtype):
            array[z, top : top + piece.shape[0], left : left + piece.shape[1]] = piece

    yield add_layer


def _painted(
    ids: np.ndarray,
    outlines_px: np.ndarray,
    shape: tuple[int, int],
    piece_px: tuple[int, int],
    dtype: np.dtype,
) -> Iterator[tuple[int, int, np.ndarray]]:
    """The top, the left and the pixels of each piece of a layer that an outline reaches."""
    members = defaultdict(list)
    firsts, lasts = (
        (ends.clip(0, np.subtract(shape, 1)) // piece_px).astype(int).tolist()
        for ends in (outlines_px.min(1), outlines_px.max(1))
    )
    for number, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        for row in range(first[0], last[0] + 1):
            for column in range(first[1], last[1] + 1):
                members[row * piece_px[0], column * piece_px[1]].append(number)
    for (top, left), numbers in members.items():
        piece = np.zeros((min(piece_px[0], shape[0] - top), min(piece_px[1], shape[1] - left)), dtype)
        for number in reversed(numbers):
            corner, mask = window_of(outlines_px[number])
            at = np.argwhere(mask) + corner - (top, left)
            piece[tuple(at[((at >= 0) & (at < piece.shape)).all(1)].T)] = ids[number]
        yield top, left, piece
