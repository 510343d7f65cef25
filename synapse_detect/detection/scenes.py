"""Read blocks of images into the scenes that the stages look at."""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import Settings
from synapse_detect.detection.restriction import hide_excluded, read_restriction
from synapse_detect.geometry.blocks import Block
from synapse_detect.geometry.slabs import Slab, home_slabs, spacing_nm
from synapse_detect.io.images import Image
from synapse_detect.kernels.devices import to_device
from synapse_detect.kernels.pools import read_side_by_side, with_idle_cores
from synapse_detect.stages.chain import PIXELS_AT_ONCE, Stages, make_scene
from synapse_detect.stages.layers import Layers, Scene
from synapse_detect.stages.sections import continuous
from synapse_detect.stages.volume import joined

# For a GPU, a large window is read in bands of these many rows side by side. Chunks seldom straddle them.
BAND_PX, LEAST_BANDED_PIXELS = 1024, 8_000_000


def read_blocks(
    images: Sequence[Image], blocks: Iterable[Block], nm_per_px: float, device: torch.device
) -> list[Tensor]:
    """Each block's pixels on the device, in their stored type, from the level that serves `nm_per_px`."""

    def window_key(block: Block) -> object:
        """Blocks of one layer are read as one window. In a coarser level, each is rounded by itself."""
        return block if images[block.image].binning(nm_per_px) > 1 else block[:2]

    layers = [list(group) for _, group in itertools.groupby(blocks, window_key)]

    def bands(members: list[Block]) -> list[tuple[Block, slice, slice]]:
        first, last = members[0], members[-1]
        edges, columns = [first.rows.start, last.rows.stop], slice(first.columns.start, last.columns.stop)
        if (
            device.type == "cuda"
            and window_key(first) != first
            and len(members) * math.prod(first.shape) > LEAST_BANDED_PIXELS
        ):
            edges[1:1] = range((edges[0] // BAND_PX + 1) * BAND_PX, edges[1], BAND_PX)
        return [(first, slice(*rows), columns) for rows in itertools.pairwise(edges)]

    def read(band: tuple[Block, slice, slice]) -> Tensor:
        return to_device(images[band[0].image].read_for(nm_per_px, band[0].z, *band[1:]), device)

    by_layer, pixels = list(map(bands, layers)), []
    parts = iter(read_side_by_side(read, list(itertools.chain(*by_layer)), device))
    for members, own in zip(layers, by_layer, strict=True):
        window = next(parts) if len(own) == 1 else torch.cat(list(itertools.islice(parts, len(own))))
        top, left = members[0].rows.start, members[0].columns.start
        pixels += [
            window[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
            for _, _, rows, columns in members
        ]
    return pixels


def stacked_scene(image: Image, pixels: Sequence[Tensor], settings: Settings, stages: Stages) -> Scene:
    """Blocks of one shape, at the scale of `image`, as the layers of one scene."""
    if len({part.dtype for part in pixels}) > 1:
        pixels = [part.float() for part in pixels]
    stack = pixels[0][None] if len(pixels) == 1 else torch.stack(list(pixels))
    return make_scene(
        Layers(stack, image.pixel_size_nm * image.binning(settings.normalise.nm_per_px)), settings, stages
    )


def read_scene(
    images: Sequence[Image], blocks: Sequence[Block], settings: Settings, stages: Stages, device: torch.device
) -> Scene:
    """A layer for each block. Several must be one of the `alike_groups`."""
    nm_per_px = settings.normalise.nm_per_px
    pixels = read_side_by_side(
        lambda block: read_blocks(images, [block], nm_per_px, device)[0], blocks, device
    )
    return stacked_scene(images[blocks[0].image], pixels, settings, stages)


def alike_groups(
    images: Sequence[Image], blocks: Iterable[Block], settings: Settings, device: torch.device
) -> Iterator[tuple[Block, ...]]:
    """Runs of blocks that can share a scene, no longer than the device likes."""

    def kind(block: Block) -> object:
        """A coarser level rounds each block by itself."""
        image = images[block.image]
        return (
            block if image.binning(settings.normalise.nm_per_px) > 1 else (block.shape, image.pixel_size_nm)
        )

    for _, run in itertools.groupby(blocks, kind):
        alike = list(run)
        yield from itertools.batched(alike, max(1, PIXELS_AT_ONCE[device.type] // math.prod(alike[0].shape)))


def read_slab(
    images: Sequence[Image], slab: Slab, settings: Settings, stages: Stages, device: torch.device
) -> Scene:
    """Its working layers, without what is excluded. `continuous` then makes a volume of them."""
    image, sources = images[slab.image], slab.sources(images[slab.image])
    count = max(1, PIXELS_AT_ONCE[device.type] // math.prod(sources[0].shape))
    forms: list[Layers] = []
    is_inverted = torch.zeros(len(sources), dtype=torch.bool, device=device)

    filling = threading.Lock()

    def fill(numbers: list[int], negated: bool) -> None:
        batches = [numbers[first : first + count] for first in range(0, len(numbers), count)]
        with_idle_cores(lambda batch: fill_batch(batch, negated), batches)

    def fill_batch(batch: list[int], negated: bool) -> None:
        blocks = [sources[number] for number in batch]
        pairs = zip(read_blocks(images, blocks, settings.normalise.nm_per_px, device), blocks, strict=True)
        pixels = [hide_excluded(part, read_restriction(image, block)) for part, block in pairs]
        if negated:
            pixels = [-part.float() for part in pixels]
        scene = stacked_scene(image, pixels, settings, stages)
        parts = scene.fine.packed(), scene.coarse, scene.smoothed, scene.tissue
        # Filled as they come: the allocator would keep the memory of many parts after they were joined.
        with filling:
            if not forms:
                forms.extend(Layers(some.new_empty(len(sources), *some.shape[1:]), nm) for some, nm in parts)
        for form, part in zip(forms, parts, strict=True):
            form.pixels[batch] = part.pixels
        if scene.is_inverted is not None:
            is_inverted[batch] = scene.is_inverted ^ negated

    fill(list(range(len(sources))), negated=False)
    # A small layer may say too little of its contrast, and then goes with most of the others.
    if is_inverted.float().mean() > 0.5:
        fill((~is_inverted).nonzero()[:, 0].tolist(), negated=True)
    fine, coarse, smoothed, tissue = forms
    return Scene(fine, coarse, smoothed, tissue, is_inverted)


def read_around(
    images: Sequence[Image], blocks: Sequence[Block], settings: Settings, stages: Stages, device: torch.device
) -> Iterator[tuple[Scene, dict[Block, int]]]:
    """Scenes in which a model can judge points of `blocks`, each with the layers that it has for them."""
    for index, own in itertools.groupby(sorted(blocks), lambda block: block.image):
        image = images[index]
        if not settings.is_whole:
            yield from ((read_scene(images, [block], settings, stages, device), {block: 0}) for block in own)
            continue
        for slab, members in home_slabs(image, list(own), settings).items():
            scene = continuous(read_slab(images, slab, settings, stages, device), spacing_nm(image))
            yield scene, {block: slab.index_of(image, block.z) for block in members}


def joined_scenes(scenes: list[Scene]) -> Scene:
    """One after the other. The list is emptied as they are copied, so that they are not held twice."""
    volumes = [scene.volume for scene in scenes if scene.volume]
    is_inverted = torch.cat([scene.is_inverted for scene in scenes if scene.is_inverted is not None])
    forms = [list(form) for form in zip(*(scene[:4] for scene in scenes), strict=True)]
    forms += [[Layers(*volume[:2]) for volume in volumes]] if volumes else []
    volumes = [volume._replace(pixels=is_inverted) for volume in volumes]
    scenes.clear()
    # At a coarse pixel size, or without jumps and damage, two forms are the same tensors.
    keys = [tuple(part.pixels.data_ptr() for part in form) for form in forms]
    distinct = dict(zip(keys, forms, strict=True))
    del forms
    stacked = {key: _stack(form) for key, form in distinct.items()}
    fine, coarse, smoothed, tissue, *aligned = (stacked[key] for key in keys)
    return Scene(
        fine, coarse, smoothed, tissue, is_inverted, joined(*aligned[0], volumes) if volumes else None
    )


def _stack(parts: list[Layers]) -> Layers:
    """At the finest scale and in the shape of the largest. Empties the list."""
    if len(parts) == 1:
        return parts.pop()
    nm_per_px = min(part.nm_per_px for part in parts)
    for number, (pixels, own_nm_per_px) in enumerate(parts):
        if not math.isclose(own_nm_per_px, nm_per_px, rel_tol=1e-4):
            zoomed = F.interpolate(
                pixels[None].float(), scale_factor=own_nm_per_px / nm_per_px, mode="bicubic"
            )
            # The clamp keeps packed pixels from wrapping around.
            parts[number] = Layers(zoomed[0].clamp(-127, 127).to(pixels.dtype), nm_per_px)
    sides = (max(part.pixels.shape[axis] for part in parts) for axis in (1, 2))
    stacked = parts[0].pixels.new_empty(end := sum(len(part.pixels) for part in parts), *sides)
    while parts:
        count, height, width = (pixels := parts.pop().pixels).shape
        target, end = stacked[end - count : end], end - count
        target[:, :height, :width], target[:, height:], target[:, :, width:] = pixels, 0, 0
    return Layers(stacked, nm_per_px)
