"""The fixed grid of blocks in which images are worked on, and the tiles in which blocks are read.

A block, with its margin, is processed as if it were a whole image, and keeps the candidates of its core. The
grid depends only on the image and the model. So tiles, threads and workers cannot change a result.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from synapse_detect.config import BlockSettings
from synapse_detect.geometry.coordinates import px_to_edge

# Two blocks may place one candidate on either side of their seam, so the cores overlap for that purpose.
SEAM_NM = 60.0
# Wide tiles decode each strip of a TIFF only a few times.
DEFAULT_TILE_PIXELS = 48_000_000
# A larger tile is no faster, and each thread holds one.
MAX_TILE_SIDE_PX = 16_384
MOST_SECTION_NM = 100.0


class Image(Protocol):
    """What the grid needs to know of one."""

    shape: tuple[int, int, int]
    pixel_size_nm: float
    section_thickness_nm: float | None

    def chunk_row(self, nm_per_px: float, z: int) -> tuple[int, int]: ...


def is_volume(image: Image) -> bool:
    return image.section_thickness_nm is not None and image.shape[0] > 1


def has_depth(image: Image) -> bool:
    """Whether its layers lie near enough to show a synapse as a whole."""
    return image.shape[0] > 1 and (image.section_thickness_nm or math.inf) <= MOST_SECTION_NM


class Span(NamedTuple):
    """A block's extent along one axis, as half-open ranges of pixels."""

    start: int
    stop: int
    core_start: int
    core_stop: int


class Block(NamedTuple):
    image: int
    z: int
    rows: Span
    columns: Span

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    @property
    def core(self) -> tuple[slice, ...]:
        """The rows and columns of the core within the block."""
        return tuple(slice(low - start, high - start) for start, _, low, high in (self.rows, self.columns))

    @property
    def core_in_image(self) -> tuple[slice, slice]:
        return slice(*self.rows[2:]), slice(*self.columns[2:])

    @property
    def core_shape(self) -> tuple[int, int]:
        return self.rows.core_stop - self.rows.core_start, self.columns.core_stop - self.columns.core_start

    @property
    def core_pixels(self) -> int:
        return math.prod(self.core_shape)


Tile = tuple[Block, ...]
"""Blocks that are read and sent to the device together."""


def spans(length_px: int, pixel_size_nm: float, settings: BlockSettings) -> list[Span]:
    """Equal cores. The margins slide inwards at the ends, so that all blocks have one shape."""
    count = math.ceil(length_px * pixel_size_nm / settings.side_nm)
    edges = [index * length_px // count for index in range(count + 1)]
    margin_px = math.ceil(settings.margin_nm / pixel_size_nm)
    size = min(length_px, math.ceil(length_px / count) + min(count - 1, 2) * margin_px)
    starts = [min(max(edge - margin_px, 0), length_px - size) for edge in edges[:-1]]
    return [
        Span(start, start + size, *core)
        for start, core in zip(starts, itertools.pairwise(edges), strict=True)
    ]


def grid(image: Image, settings: BlockSettings) -> tuple[list[Span], list[Span]]:
    _, height, width = image.shape
    return spans(height, image.pixel_size_nm, settings), spans(width, image.pixel_size_nm, settings)


def home_block(
    images: Sequence[Image], place: tuple[int, int, float, float], settings: BlockSettings
) -> Block:
    """The block whose core holds `place`: an image's index, then z, y and x in pixels."""
    image, z, y, x = place
    row, column = (
        next((span for span in axis if px_to_edge(at) < span.core_stop), axis[-1])
        for axis, at in zip(grid(images[image], settings), (y, x), strict=True)
    )
    return Block(image, z, row, column)


def first_layers(images: Sequence[Image], gap: int) -> list[int]:
    """Where each image starts if all layers are numbered in turn. The gap keeps images from touching."""
    return [0, *itertools.accumulate(image.shape[0] + gap for image in images)]


def layer_windows(
    image: Image, settings: BlockSettings, tile_size_px: int | None, fill_pixels: int
) -> list[list[tuple[Span, Span]]]:
    """The rows and columns of a layer's blocks, in rectangles of at least one that are read together.

    With `tile_size_px` a rectangle holds those that fit in a square of that side; without, part of one row,
    or as many rows as fit in `fill_pixels`.
    """
    rows, columns = grid(image, settings)
    height, width = rows[0].stop, columns[0].stop
    if tile_size_px is None:
        across = _evenly(len(columns), max(DEFAULT_TILE_PIXELS, fill_pixels) // (height * width))
        down = _evenly(len(rows), fill_pixels // (across * height * width))
    else:
        down, across = (max(1, min(tile_size_px, MAX_TILE_SIDE_PX) // side) for side in (height, width))
    corners = itertools.product(range(0, len(rows), down), range(0, len(columns), across))
    return [list(itertools.product(rows[y : y + down], columns[x : x + across])) for y, x in corners]


def _evenly(count: int, most: int) -> int:
    """The size of the fewest equal parts of `count` that are no larger than `most`, or than 1."""
    return math.ceil(count / math.ceil(count / max(most, 1)))
