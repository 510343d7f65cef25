"""Score the candidates of a tile: the work that is spread over threads, GPUs and machines."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synapse_detect.config import BlockSettings
from synapse_detect.detection.candidates import new_candidates, scored
from synapse_detect.detection.scenes import read_blocks, stacked_scene
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block, Frames, Tile, image_tiles
from synapse_detect.io.images import Image
from synapse_detect.model import Model
from synapse_detect.stages.layers import Layers

CPU_BATCH_PIXELS = 5_500_000
GPU_BATCH_PIXELS = 64_000_000
GPU_BYTES_PER_PIXEL = 160  # Generous, and shared among the threads that work on the GPU at once.
TISSUE_SAMPLE_STRIDE = 8


class ScoredBlock(NamedTuple):
    block: Block
    candidates: np.ndarray
    """Records of type `CANDIDATE`. Their ids count from 0, until `whole_layers` joins the blocks."""
    tissue_um2: float
    vectors: np.ndarray | None = None
    """The candidates' feature vectors, where they were asked for."""


class Unreadable(NamedTuple):
    image: int
    message: str


def batch_pixels(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_BATCH_PIXELS
    # The driver counts what torch has cached for reuse as taken.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(GPU_BATCH_PIXELS, (torch.cuda.mem_get_info(device)[0] + cached) // GPU_BYTES_PER_PIXEL)


def plan_tiles(
    images: Sequence[Image],
    settings: BlockSettings,
    tile_size_px: int | None = None,
    fill_pixels: int = CPU_BATCH_PIXELS,
) -> Iterator[Tile]:
    """Every block of `images` once, in order. Small layers share a tile, up to `fill_pixels`."""
    if tile_size_px is not None and tile_size_px < 1:
        raise InputError(f"--tile-size is {tile_size_px}; give a positive number of pixels")
    limit = fill_pixels if tile_size_px is None else min(fill_pixels, tile_size_px**2)
    tiles = (image_tiles(image, index, settings, tile_size_px) for index, image in enumerate(images))
    return _shared(itertools.chain.from_iterable(tiles), limit)


def _shared(tiles: Iterable[Tile], limit: int) -> Iterator[Tile]:
    shared: list[Block] = []
    pixels = 0
    for tile in tiles:
        size = len(tile) * math.prod(tile[0].shape)
        if shared and (pixels + size > limit or shared[-1][:2] == tile[0][:2]):
            yield tuple(shared)
            shared, pixels = [], 0
        shared += tile
        pixels += size
    if shared:
        yield tuple(shared)


@torch.inference_mode()
def score_tile(
    model: Model, images: Sequence[Image], tile: Tile, keep_vectors: bool = False
) -> list[ScoredBlock | Unreadable]:
    """The scored blocks of a tile, in order, with one `Unreadable` in place of those of a bad image."""
    results: dict[Block, ScoredBlock | Unreadable] = {}
    readable: list[tuple[Block, Tensor]] = []
    for index, group in itertools.groupby(tile, lambda block: block.image):
        blocks = list(group)
        try:
            readable += zip(blocks, read_blocks(images, blocks, model.device), strict=True)
        except InputError as error:
            results[blocks[0]] = Unreadable(index, str(error))

    def kind(item: tuple[Block, Tensor]) -> tuple[object, ...]:
        return item[1].shape, item[1].dtype, images[item[0].image].pixel_size_nm

    for _, alike in itertools.groupby(readable, kind):
        results |= {done.block: done for done in _in_batches(model, images, list(alike), keep_vectors)}
    return [results[block] for block in tile if block in results]


def _in_batches(
    model: Model, images: Sequence[Image], items: list[tuple[Block, Tensor]], keep_vectors: bool
) -> Iterator[ScoredBlock]:
    count = max(1, batch_pixels(items[0][1].device) // items[0][1].numel())
    while items:
        blocks, pixels = zip(*items[:count], strict=True)
        try:
            done = list(_score_blocks(model, images, blocks, pixels, keep_vectors))
        except torch.OutOfMemoryError:
            if len(blocks) == 1:
                raise InputError(
                    "the GPU has no memory left for one block; free it, or use --device cpu"
                ) from None
            count = len(blocks) // 2
            continue
        yield from done
        items = items[len(blocks) :]


def _score_blocks(
    model: Model,
    images: Sequence[Image],
    blocks: Sequence[Block],
    pixels: Sequence[Tensor],
    keep_vectors: bool,
) -> Iterator[ScoredBlock]:
    scene = stacked_scene(images[blocks[0].image], pixels, model.settings, model.stages)
    frames = Frames.of(images, blocks, model.device)
    embedded = model.embed(scene, frames.in_cores(model.funnel(scene).candidates))
    (candidates,) = scored(model, new_candidates(embedded, frames), embedded.vectors)
    owners, tissue_um2 = embedded.centres[:, 0].cpu().numpy(), _tissue_um2(scene.tissue, frames).tolist()
    vectors = embedded.vectors.cpu().numpy() if keep_vectors else None
    for number, block in enumerate(blocks):
        own = candidates[owners == number]
        own["id"] = np.arange(len(own))
        yield ScoredBlock(
            block, own, tissue_um2[number], None if vectors is None else vectors[owners == number]
        )


def _tissue_um2(tissue: Layers, frames: Frames) -> Tensor:
    """(n,) area of tissue in each block's core."""
    sample = tissue.pixels[:, ::TISSUE_SAMPLE_STRIDE, ::TISSUE_SAMPLE_STRIDE]
    low, high = frames.cores[..., None].unbind(1)
    at_nm = torch.arange(max(sample.shape[1:]), device=sample.device) * (
        TISSUE_SAMPLE_STRIDE * tissue.nm_per_px
    )
    inside = (at_nm >= low) & (at_nm < high)
    core = inside[:, 0, : sample.shape[1], None] & inside[:, 1, None, : sample.shape[2]]
    return (sample & core).sum((1, 2)) / core.sum((1, 2)).clamp(min=1) * (high - low).prod(1)[:, 0] / 1e6
