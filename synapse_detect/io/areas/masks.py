"""A mask image as a selection: inside wherever the stored value is not 0."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import px_to_index, rescale_px
from synapse_detect.io.images import Image
from synapse_detect.io.images.axes import long_axes
from synapse_detect.io.images.formats import JPEG, format_by_name
from synapse_detect.io.images.reader import ArrayReader, Reader
from synapse_detect.io.images.volume import (
    ArrayVolume,
    FileVolume,
    StoredVolume,
    file_stamp,
    parse_header,
    source_of,
)
from synapse_detect.io.marks.image_lookup import Target
from synapse_detect.io.options import DEFAULT_IMAGE_OPTIONS, ImageOptions

READ_PIXELS, MOST_CHECKED_PX = 16_000_000, 4096
# A mask of nearly the image's size was cropped or padded, not rescaled.
LEAST_RESCALING = 1.1


class Mask:
    """Has the layers of `target`, or one that serves them all, at any scale."""

    def __init__(self, source: Path | Any, name: str, target: Target, image: Image) -> None:
        self._volume = open_mask(source, name, target)
        self.path = self._volume.path
        self._layers = range(target.first_layer, target.first_layer + target.layer_count)
        self._covered_shape = covered_shape(self._volume, target, image)
        self._touched: dict[tuple[int, range, range], bool] = {}
        if format_by_name(self.path or Path()) is JPEG:
            raise InputError(f"{self.path}: JPEG blurs the edges of a mask; save it as PNG or TIFF")
        _, height, width = self._volume.shape
        if max(height, width) <= MOST_CHECKED_PX:
            values = self._volume.read_values(0, slice(0, height), slice(0, width))
            if values.ndim == 2 and set(np.unique(values).tolist()) == {1, 2}:
                raise InputError(
                    f"{self._volume.label}: holds the classes 1 and 2, and no 0; make the outside 0"
                )

    def paint(self, canvas: np.ndarray, z: int, rows: range, columns: range) -> None:
        if z in self._layers:
            for band, is_inside in self._bands(self._own_layer(z), rows, columns):
                canvas[band] |= is_inside

    def touches(self, z: int, rows: range, columns: range) -> bool:
        if z not in self._layers:
            return False
        # The blocks of all layers nearby ask about the same window.
        window = self._own_layer(z), rows, columns
        if window not in self._touched:
            self._touched[window] = any(is_inside.any() for _, is_inside in self._bands(*window))
        return self._touched[window]

    def identity(self) -> str:
        return repr((self.path, self._volume.identity(), self._layers))

    def _own_layer(self, z: int) -> int:
        return min(z - self._layers.start, self._volume.shape[0] - 1)

    def _bands(self, layer: int, rows: range, columns: range) -> Iterator[tuple[slice, np.ndarray]]:
        """Rows of the window and their pixels, in bands because a finer mask has many more."""
        own_shape = self._volume.shape[1:]
        down, across = (
            px_to_index(rescale_px(np.arange(window.start, window.stop), covered_px, own_px))
            for window, covered_px, own_px in zip(
                (rows, columns), self._covered_shape, own_shape, strict=True
            )
        )
        step = max(1, READ_PIXELS * len(down) // int((np.ptp(down) + 1) * (np.ptp(across) + 1)))
        for start in range(0, len(down), step):
            band = down[start : start + step]
            values = self._volume.read_values(
                layer, *(slice(int(at[0]), int(at[-1]) + 1) for at in (band, across))
            )
            is_inside = _is_inside(values)
            if own_shape != self._covered_shape:
                is_inside = is_inside.take(band - band[0], 0).take(across - across[0], 1)
            yield slice(start, start + step), is_inside


def _is_inside(values: np.ndarray) -> np.ndarray:
    is_inside = values != 0
    if values.dtype.kind == "f":
        is_inside &= ~np.isnan(values)
    elif values.dtype == np.int8:  # IMOD shifts its bytes, so that 0 is stored as the least value.
        is_inside &= values != np.iinfo(np.int8).min
    return np.any(is_inside, 2) if is_inside.ndim == 3 else is_inside


def open_mask(source: Path | Any, name: str, target: Target) -> StoredVolume:
    if isinstance(source, Path):
        reader = parse_header(source_of(source, DEFAULT_IMAGE_OPTIONS), file_stamp(source))
        return FileVolume(source, _options(reader, target))
    return ArrayVolume(name, source, _options(ArrayReader(source), target))


def _options(reader: Reader, target: Target) -> ImageOptions:
    """A first axis as long as the stack is depth, even if it was saved as colours, channels or time."""
    axes = long_axes(reader)
    is_stack = len(axes) == 3 and reader.axes[axes[0]] != "Y" and reader.shape[axes[0]] == target.layer_count
    return ImageOptions(axes="ZYX" if is_stack else None)


def covered_shape(
    volume: StoredVolume, target: Target, image: Image, allowed_layers: int = 1
) -> tuple[int, int]:
    """What the mask spans: the image, or its frame with the data bar."""
    layers, height, width = volume.shape

    def misfit_px(shape: tuple[int, int]) -> float:
        """The least rounding of the mask's sides that explains them by one factor."""
        return abs(height * shape[1] - width * shape[0]) / sum(shape)

    covered = min(image.shape[1:], image.frame_shape, key=misfit_px)
    factor = max(width / covered[1], covered[1] / width)
    is_rescaled = misfit_px(covered) < 1 and factor >= LEAST_RESCALING
    if layers not in (allowed_layers, target.layer_count) or not (is_rescaled or covered == (height, width)):
        raise InputError(
            f"{volume.label}: has the shape {volume.shape}, but {target.name} has "
            f"{(target.layer_count, *image.shape[1:])}; give a mask of the whole image, at any scale, "
            "with its layers or with one"
        )
    return covered
