"""Score the candidates of a tile: the work that is spread over threads, GPUs and machines."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synapse_detect.config import Settings
from synapse_detect.detection.candidates import CANDIDATE, ScoredBlock, measured, new_candidates, scored
from synapse_detect.detection.coverage import cell_counts, pack_coverage
from synapse_detect.detection.restriction import Restriction, hide_excluded, is_needed, read_restriction
from synapse_detect.detection.scenes import read_blocks, stacked_scene
from synapse_detect.detection.tissue_area import measure_tissue
from synapse_detect.detection.whole_synapses import embed_in_cores, score_slab
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import MOST_SECTION_NM, Block, Tile, has_depth
from synapse_detect.geometry.frames import Frames
from synapse_detect.geometry.slabs import home_slabs, image_tiles, layer_stride, source_layer
from synapse_detect.io.images import Image
from synapse_detect.kernels.devices import or_on_cpu
from synapse_detect.kernels.pools import read_side_by_side
from synapse_detect.model import Model

CPU_BATCH_PIXELS = 5_500_000
GPU_BATCH_PIXELS = 320_000_000
GPU_BYTES_PER_PIXEL = 160  # Generous, and shared among the threads that work on the GPU at once.
_NOWHERE = np.zeros((1, 1), bool)


class _ReadBlock(NamedTuple):
    block: Block
    pixels: Tensor
    restriction: Restriction | None
    served: dict[Block, Restriction | None]
    """The blocks that get its results: itself, and those of thin layers beside it."""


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
    settings: Settings,
    tile_size_px: int | None = None,
    fill_pixels: int = CPU_BATCH_PIXELS,
) -> Iterator[Tile]:
    """Every block of `images` once, by depth. Small layers share a tile, up to `fill_pixels`."""
    if tile_size_px is not None and tile_size_px < 1:
        raise InputError(f"--tile-size is {tile_size_px}; give a positive number of pixels")
    limit = fill_pixels if tile_size_px is None else min(fill_pixels, tile_size_px**2)
    tiles = (image_tiles(image, index, settings, tile_size_px, limit) for index, image in enumerate(images))
    return _shared(images, itertools.chain.from_iterable(tiles), 0 if settings.is_whole else limit)


def _shared(images: Sequence[Image], tiles: Iterable[Tile], limit: int) -> Iterator[Tile]:
    shared: list[Block] = []
    pixels = 0
    for tile in tiles:
        size = math.ceil(len(tile) / layer_stride(images[tile[0].image])) * math.prod(tile[0].shape)
        if shared and (pixels + size > limit or shared[-1][:2] >= tile[-1][:2]):
            yield tuple(shared)
            shared, pixels = [], 0
        shared += tile
        pixels += size
    if shared:
        yield tuple(shared)


def tiles_of(images: Sequence[Image], blocks: Iterable[Block], settings: Settings) -> Iterator[Tile]:
    """A tile for each slab that holds some of `blocks`, by depth."""
    for index, own in itertools.groupby(sorted(blocks), lambda block: block.image):
        homes = home_slabs(images[index], list(own), settings)
        yield from (tuple(homes[slab]) for slab in sorted(homes))


def depth_problem(image: Image, settings: Settings) -> str | None:
    """Why a model with these settings cannot work in `image`."""
    if not settings.is_whole or has_depth(image):
        return None
    return (
        f"{image.name}: this model finds whole synapses, and needs a stack of layers at most "
        f"{MOST_SECTION_NM:g} nm apart; give --section-thickness-nm and --stack as needed, "
        "or train on profiles"
    )


def score_tile(
    model: Model, images: Sequence[Image], tile: Tile, keep_vectors: bool = False
) -> list[ScoredBlock | Unreadable]:
    """The scored blocks of a tile, in order, with one `Unreadable` in place of those of a bad image."""

    def on(device: torch.device) -> list[ScoredBlock | Unreadable]:
        return _score_tile(model if device == model.device else model.on_cpu, images, tile, keep_vectors)

    return or_on_cpu(on, model.device)


@torch.inference_mode()
def _score_tile(
    model: Model, images: Sequence[Image], tile: Tile, keep_vectors: bool
) -> list[ScoredBlock | Unreadable]:
    def start(blocks: list[Block]) -> tuple[dict[Block, ScoredBlock | Unreadable], list[_ReadBlock]]:
        """Of one image: the results that are there already, and the blocks that wait for a batch."""
        image, waiting = images[blocks[0].image], []
        try:
            wanted, finished = _triage(model, image, blocks)
            if model.settings.is_whole:
                for slab, own in home_slabs(image, list(wanted), model.settings).items():
                    finished += score_slab(model, images, slab, own, keep_vectors)
            elif wanted:
                waiting = list(_read(model, images, wanted, is_rectangle=not finished))
        except InputError as error:
            return {blocks[0]: Unreadable(blocks[0].image, str(error))}, []
        return {done.block: done for done in finished}, waiting

    results: dict[Block, ScoredBlock | Unreadable] = {}
    readable: list[_ReadBlock] = []
    by_image = [list(group) for _, group in itertools.groupby(tile, lambda block: block.image)]
    for finished, waiting in read_side_by_side(start, by_image, model.device):
        results |= finished
        readable += waiting

    def kind(item: _ReadBlock) -> tuple[object, ...]:
        block, pixels, restriction, _ = item
        # Hiding changes the type, which must not spread to the other blocks of a batch.
        hides = restriction is not None and restriction.excluded.any()
        return block.shape, pixels.shape, pixels.dtype, images[block.image].pixel_size_nm, hides

    for _, alike in itertools.groupby(readable, kind):
        results |= {done.block: done for done in _in_batches(model, images, list(alike), keep_vectors)}
    return [_with_absence(results[block], images, model.settings) for block in tile if block in results]


def _with_absence(
    done: ScoredBlock | Unreadable, images: Sequence[Image], settings: Settings
) -> ScoredBlock | Unreadable:
    if isinstance(done, Unreadable) or done.is_skipped:
        return done
    image, z, core = images[done.block.image], done.block.z, done.block.core_in_image
    return done._replace(
        absent_share=image.absent_share(settings.normalise.nm_per_px, source_layer(image, z), *core)
    )


def _triage(
    model: Model, image: Image, blocks: list[Block]
) -> tuple[dict[Block, Restriction | None], list[ScoredBlock]]:
    """The blocks that are to be scored, and the results of those that the image's area spares."""
    wanted: dict[Block, Restriction | None] = {}
    skipped = []
    for block in blocks:
        if not is_needed(image, block, model.settings):
            skipped.append(_skipped(block, _NOWHERE, (1, 1)))
        elif (restriction := read_restriction(image, block)) and restriction.excluded[block.core].all():
            skipped.append(
                _skipped(block, restriction.within[block.core], cell_counts(block, image.pixel_size_nm))
            )
        else:  # The masks of a whole slab are too large to hold.
            wanted[block] = None if model.settings.is_whole else restriction
    return wanted, skipped


def _read(
    model: Model, images: Sequence[Image], wanted: dict[Block, Restriction | None], is_rectangle: bool
) -> Iterator[_ReadBlock]:
    image = images[next(iter(wanted)).image]
    served = {
        slab.sources(image)[0]: own for slab, own in home_slabs(image, list(wanted), model.settings).items()
    }
    # One window would span the skipped blocks too.
    windows = [sorted(served)] if is_rectangle else [[block] for block in served]
    for window in windows:
        parts = read_blocks(images, window, model.settings.normalise.nm_per_px, model.device)
        for block, pixels in zip(window, parts, strict=True):
            restriction = wanted[block] if block in wanted else read_restriction(image, block)
            yield _ReadBlock(block, pixels, restriction, {own: wanted[own] for own in served[block]})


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
                raise
            count = len(batch) // 2
            continue
        yield from done
        items = items[len(batch) :]


def _score_blocks(
    model: Model, images: Sequence[Image], batch: Sequence[_ReadBlock], keep_vectors: bool
) -> Iterator[ScoredBlock]:
    blocks, image = [item.block for item in batch], images[batch[0].block.image]
    pixels = [hide_excluded(item.pixels, item.restriction) for item in batch]
    scene = stacked_scene(image, pixels, model.settings, model.stages)
    frames = Frames.of(images, blocks, model.device)
    embedded = embed_in_cores(model, scene, model.funnel(scene).candidates, frames)
    (candidates,) = scored(model, new_candidates(embedded, frames), embedded.vectors)
    candidates = measured(model, scene, embedded, candidates)
    owners = embedded.centres[:, 0].cpu().numpy()
    served = [(number, *pair) for number, item in enumerate(batch) for pair in item.served.items()]
    tissues = measure_tissue(scene.tissue, image, served, any(restriction for *_, restriction in served))
    are_inverted = [False] * len(blocks) if scene.is_inverted is None else scene.is_inverted.tolist()
    vectors = embedded.vectors.cpu().numpy() if keep_vectors else None
    for (number, block, restriction), (tissue_um2, coverage) in zip(served, tissues, strict=True):
        own = candidates[owners == number]
        if restriction:
            own["is_outside"] = restriction.are_outside(own["corner_nm"])
        own_vectors = None if vectors is None else vectors[owners == number]
        yield ScoredBlock(block, own, tissue_um2, own_vectors, coverage, are_inverted[number])
