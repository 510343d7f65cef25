"""Score the candidates of a tile: the work that is spread over threads, GPUs and machines."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synapse_detect.config import BlockSettings
from synapse_detect.detection.candidates import CANDIDATE, new_candidates, scored
from synapse_detect.detection.coverage import cell_counts, pack_coverage
from synapse_detect.detection.restriction import Restriction, hide_excluded, is_needed, read_restriction
from synapse_detect.detection.scenes import read_blocks, stacked_scene
from synapse_detect.detection.tissue_area import measure_tissue
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block, Frames, Tile, image_tiles
from synapse_detect.io.images import Image
from synapse_detect.model import Model

CPU_BATCH_PIXELS = 5_500_000
GPU_BATCH_PIXELS = 64_000_000
GPU_BYTES_PER_PIXEL = 160  # Generous, and shared among the threads that work on the GPU at once.
_NOWHERE = np.zeros((1, 1), bool)


class ScoredBlock(NamedTuple):
    block: Block
    candidates: np.ndarray
    """Records of type `CANDIDATE`. Their ids count from 0, until `whole_layers` joins the blocks."""
    tissue_um2: float
    """That of the core, as far as it counts."""
    vectors: np.ndarray | None = None
    """The candidates' feature vectors, where they were asked for."""
    coverage: bytes | None = None
    """From `pack_coverage`."""
    is_inverted: bool = False
    is_skipped: bool = False
    """It was not read, since nothing in or near it counts."""


class _ReadBlock(NamedTuple):
    block: Block
    pixels: Tensor
    restriction: Restriction | None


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
    readable: list[_ReadBlock] = []
    for index, group in itertools.groupby(tile, lambda block: block.image):
        blocks = list(group)
        try:
            read, skipped = _read(model, images, blocks)
        except InputError as error:
            results[blocks[0]] = Unreadable(index, str(error))
            continue
        readable += read
        results |= {done.block: done for done in skipped}

    def kind(item: _ReadBlock) -> tuple[object, ...]:
        block, pixels, restriction = item
        # Hiding changes the type, which must not spread to the other blocks of a batch.
        hides = restriction is not None and restriction.excluded.any()
        return pixels.shape, pixels.dtype, images[block.image].pixel_size_nm, hides

    for _, alike in itertools.groupby(readable, kind):
        results |= {done.block: done for done in _in_batches(model, images, list(alike), keep_vectors)}
    return [results[block] for block in tile if block in results]


def _read(
    model: Model, images: Sequence[Image], blocks: list[Block]
) -> tuple[list[_ReadBlock], list[ScoredBlock]]:
    """Blocks of one image -> those that are to be scored, and the results of those that its area spares."""
    image = images[blocks[0].image]
    wanted: dict[Block, Restriction | None] = {}
    skipped = []
    for block in blocks:
        if not is_needed(image, block, model.settings):
            skipped.append(_skipped(block, _NOWHERE, (1, 1)))
        elif (restriction := read_restriction(image, block)) and restriction.excluded[block.core].all():
            skipped.append(
                _skipped(block, restriction.within[block.core], cell_counts(block, image.pixel_size_nm))
            )
        else:
            wanted[block] = restriction
    # One window would span the skipped blocks too.
    windows = [[block] for block in wanted] if skipped else [blocks]
    pixels = [part for window in windows for part in read_blocks(images, window, model.device)]
    return list(map(_ReadBlock, wanted, pixels, wanted.values())), skipped


def _skipped(block: Block, within: np.ndarray, cells: tuple[int, int]) -> ScoredBlock:
    coverage = pack_coverage(_NOWHERE, within, cells)
    return ScoredBlock(block, np.empty(0, CANDIDATE), 0.0, coverage=coverage, is_skipped=True)


def _in_batches(
    model: Model, images: Sequence[Image], items: list[_ReadBlock], keep_vectors: bool
) -> Iterator[ScoredBlock]:
    count = max(1, batch_pixels(items[0].pixels.device) // items[0].pixels.numel())
    while items:
        batch = items[:count]
        try:
            done = list(_score_blocks(model, images, batch, keep_vectors))
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise InputError(
                    "the GPU has no memory left for one block; free it, or use --device cpu"
                ) from None
            count = len(batch) // 2
            continue
        yield from done
        items = items[len(batch) :]


def _score_blocks(
    model: Model, images: Sequence[Image], batch: Sequence[_ReadBlock], keep_vectors: bool
) -> Iterator[ScoredBlock]:
    blocks, pixels, restrictions = zip(*batch, strict=True)
    image = images[blocks[0].image]
    if any(restrictions):
        pixels = tuple(hide_excluded(item.pixels, item.restriction) for item in batch)
    scene = stacked_scene(image, pixels, model.settings, model.stages)
    frames = Frames.of(images, blocks, model.device)
    embedded = model.embed(scene, frames.in_cores(model.funnel(scene).candidates))
    (candidates,) = scored(model, new_candidates(embedded, frames), embedded.vectors)
    owners = embedded.centres[:, 0].cpu().numpy()
    tissues = measure_tissue(scene.tissue, blocks, restrictions, image.pixel_size_nm)
    are_inverted = [False] * len(blocks) if scene.is_inverted is None else scene.is_inverted.tolist()
    vectors = embedded.vectors.cpu().numpy() if keep_vectors else None
    for number, ((block, _, restriction), (tissue_um2, coverage)) in enumerate(
        zip(batch, tissues, strict=True)
    ):
        own = candidates[owners == number]
        own["id"] = np.arange(len(own))
        if restriction:
            own["is_outside"] = restriction.are_outside(own["corner_nm"])
        own_vectors = None if vectors is None else vectors[owners == number]
        yield ScoredBlock(block, own, tissue_um2, own_vectors, coverage, are_inverted[number])
