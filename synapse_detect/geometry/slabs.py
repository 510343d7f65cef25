"""The depth of blocks.

Thin layers repeat each other, so only *working layers* are read, each for itself and those beside it. A slab
is the blocks at one place that are scored together: those of one working layer for profiles, and those of
several micrometres, with a margin above and below, for whole synapses.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from synapse_detect.config import Settings
from synapse_detect.geometry.blocks import Block, Image, Span, Tile, grid, layer_windows, spans
from synapse_detect.geometry.frames import Frames

MOST_WORKING_LAYER_NM = 32.0


class Slab(NamedTuple):
    image: int
    layers: Span
    """In working layers."""
    rows: Span
    columns: Span

    def sources(self, image: Image) -> list[Block]:
        """The blocks that are read."""
        middles = (source_layer(image, number * layer_stride(image)) for number in range(*self.layers[:2]))
        return [Block(self.image, z, self.rows, self.columns) for z in middles]

    def blocks(self, image: Image) -> list[Block]:
        """Those that get its results."""
        first, stop = (min(number * layer_stride(image), image.shape[0]) for number in self.layers[2:])
        return [Block(self.image, z, self.rows, self.columns) for z in range(first, stop)]

    def index_of(self, image: Image, z: int) -> int:
        """Which of the `sources` stands for layer `z`."""
        return z // layer_stride(image) - self.layers.start

    def frames(self, images: Sequence[Image], device: torch.device) -> Frames:
        numbers = torch.arange(*self.layers[:2], device=device)
        beyond = numbers - numbers.clamp(self.layers.core_start, self.layers.core_stop - 1)
        frames = Frames.of(images, self.sources(images[self.image]), device)
        return frames._replace(beyond_nm=beyond.abs() * spacing_nm(images[self.image]))


def layer_stride(image: Image) -> int:
    """The layers for which one working layer stands."""
    return max(1, int(MOST_WORKING_LAYER_NM / (image.section_thickness_nm or math.inf)))


def source_layer(image: Image, z: int) -> int:
    """The layer that is read for layer `z`."""
    stride = layer_stride(image)
    return min(z - z % stride + stride // 2, image.shape[0] - 1)


def spacing_nm(image: Image) -> float:
    """Between working layers."""
    return layer_stride(image) * (image.section_thickness_nm or math.nan)


def depth_spans(image: Image, settings: Settings) -> list[Span]:
    """Of the slabs for whole synapses."""
    in_depth = settings.grid.model_copy(update={"side_nm": settings.whole.block_depth_nm})
    return spans(math.ceil(image.shape[0] / layer_stride(image)), spacing_nm(image), in_depth)


def home_slabs(image: Image, blocks: Sequence[Block], settings: Settings) -> dict[Slab, list[Block]]:
    """Blocks of one image, by the slab that scores them."""
    depths, stride = depth_spans(image, settings) if settings.is_whole else [], layer_stride(image)
    homes: dict[Slab, list[Block]] = {}
    for block in blocks:
        number = block.z // stride
        layers = next((span for span in depths if number < span.core_stop), Span(*[number, number + 1] * 2))
        homes.setdefault(Slab(block.image, layers, block.rows, block.columns), []).append(block)
    return homes


def image_tiles(
    image: Image, index: int, settings: Settings, tile_size_px: int | None, fill_pixels: int = 0
) -> Iterator[Tile]:
    """All blocks of image number `index`, in tiles of whole slabs.

    They come by depth, but layers that share their chunks are finished at one place before the next.
    """
    if settings.is_whole:
        for layers, *pair in itertools.product(depth_spans(image, settings), *grid(image, settings.grid)):
            yield tuple(Slab(index, layers, *pair).blocks(image))
        return
    stride, nm_per_px = layer_stride(image), settings.normalise.nm_per_px
    wide = layer_windows(image, settings.grid, tile_size_px, fill_pixels)
    for _, group in itertools.groupby(
        range(0, image.shape[0], stride), lambda z: image.chunk_row(nm_per_px, source_layer(image, z))
    ):
        firsts = list(group)
        # The chunks under a window are held until its last layer.
        for window in wide if len(firsts) == 1 else layer_windows(image, settings.grid, 1, 0):
            for first in firsts:
                own = range(first, min(first + stride, image.shape[0]))
                yield tuple(Block(index, z, *pair) for z in own for pair in window)
