"""Which blocks training reads, where the marked tissue is more than memory holds."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from synapse_detect.config import Settings
from synapse_detect.geometry.blocks import Block, Span, grid, has_depth, home_block
from synapse_detect.geometry.coordinates import in_span, px_to_index
from synapse_detect.geometry.frames import Frames
from synapse_detect.geometry.slabs import Slab, depth_spans, layer_stride, spacing_nm
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks

# The scene that training holds. Tissue beyond that is sampled.
MAX_SCENE_BYTES = 1.15e9
# Blocks without a mark add only background. They fill up to this area, or to twice that of the marked blocks.
UNMARKED_AREA_NM2, UNMARKED_SHARE = 6_000e6, 0.2
# A detection this far outside the regions can still find a mark inside.
SURROUNDING_NM = 300.0


def most_area_nm2(images: Sequence[Image], settings: Settings) -> float:
    """A scene has pixels and a mask at the working scale, and floats at the coarse one."""
    finest_nm = min(image.pixel_size_nm for image in images)
    fine_nm, coarse_nm = (max(finest_nm, stage.nm_per_px) for stage in (settings.normalise, settings.smooth))
    fine_bytes, coarse_bytes = (2, 12) if settings.is_whole else (5, 8)
    return MAX_SCENE_BYTES / (fine_bytes / fine_nm**2 + coarse_bytes / coarse_nm**2)


class Plan(NamedTuple):
    slabs: list[Slab]
    """Empty for profiles."""
    blocks: list[Block]
    """The layers that are read, in order."""
    weights: list[float]
    """How many blocks each stands for."""
    homes: list[Block | None]
    """The block of each of the marks' points, if it is read."""

    def frames(self, images: Sequence[Image], device: torch.device) -> Frames:
        if not (slabs := [part.frames(images, device) for part in self.slabs]):
            return Frames.of(images, self.blocks, device)
        return Frames(*map(torch.cat, zip(*slabs, strict=True)))


def plan_blocks(images: Sequence[Image], marks: Marks, steps: list[int], settings: Settings) -> Plan:
    places = marks.points[["image", "z", "y", "x"]].itertuples(index=False)
    homes = [home_block(images, place, settings.blocks) for place in places]
    weights = choose_blocks(images, homes, marks.regions, steps, settings)
    blocks = sorted(weights)
    return Plan(
        [],
        blocks,
        [weights[block] for block in blocks],
        [home if home in weights else None for home in homes],
    )


def plan_slabs(images: Sequence[Image], marks: Marks, settings: Settings) -> Plan:
    points, chosen = marks.points, choose_slabs(images, marks.points, marks.regions, settings)
    plan = Plan(slabs := sorted(chosen), [], [], [None] * len(points))
    for slab in slabs:
        image = images[slab.image]
        sources = slab.sources(image)
        plan.blocks.extend(sources)
        plan.weights.extend([chosen[slab]] * len(sources))
        is_inside = (points["image"] == slab.image) & in_span(
            points["z"] // layer_stride(image), *slab.layers[2:]
        )
        for name, span, side_px in zip("yx", slab[2:], image.shape[1:], strict=True):
            is_inside &= in_span(points[name].clip(0, side_px - 1), *span[2:])
        for row in np.flatnonzero(is_inside):
            plan.homes[row] = sources[slab.index_of(image, points["z"].iloc[row])]
    return plan


def choose_blocks(
    images: Sequence[Image], homes: list[Block], regions: pd.DataFrame, steps: list[int], settings: Settings
) -> dict[Block, float]:
    """The blocks with marks, a sample of the other marked tissue, and the layers beside both; by weight."""
    covered = set()
    for image, z, y0, x0, y1, x1 in regions.itertuples(index=False):
        rows, columns = (
            [span for span in spans if span.core_start < stop and span.core_stop > start]
            for spans, start, stop in zip(
                grid(images[image], settings.blocks), (y0, x0), (y1, x1), strict=True
            )
        )
        covered |= {Block(image, z, *pair) for pair in itertools.product(rows, columns)}

    # All blocks are padded to the largest.
    sides_nm = [
        [side * images[block.image].pixel_size_nm for side in block.shape] for block in {*homes, *covered}
    ]
    padded_nm2 = math.prod(map(max, zip(*sides_nm, strict=True)))

    def filled(chosen: set[Block], group: set[Block], limit_nm2: float) -> set[Block]:
        chosen = set(chosen)
        for block in random.Random(settings.seed).sample(sorted(group), len(group)):
            if len(chosen) * padded_nm2 >= limit_nm2:
                break
            step, depth = steps[block.image], images[block.image].shape[0]
            chosen |= {
                block._replace(z=z) for z in (block.z - step, block.z, block.z + step) if 0 <= z < depth
            }
        return chosen

    most_nm2 = most_area_nm2(images, settings)
    marked, markless = set(homes), covered.difference(homes)
    first = filled(set(), marked, most_nm2 * (1 - UNMARKED_SHARE * bool(markless)))
    limit_nm2 = min(most_nm2, max(2 * len(first) * padded_nm2, UNMARKED_AREA_NM2))
    chosen = filled(first, markless - first, limit_nm2)
    # The sample stands for as large a share of the markless blocks as was read of the marked ones.
    sample = markless & chosen - first
    stands_for = len(markless) * len(marked & chosen) / len(marked) - len(markless & first)
    return {block: max(stands_for, 0) / len(sample) if block in sample else 1.0 for block in chosen}


def choose_slabs(
    images: Sequence[Image], points: pd.DataFrame, regions: pd.DataFrame, settings: Settings
) -> dict[Slab, float]:
    """The same for whole synapses. Each slab is cut down to what was marked in it."""
    y, x = (px_to_index(points[name].to_numpy()) for name in "yx")
    as_boxes = points.assign(y0=y - 1, x0=x - 1, y1=y + 1, x1=x + 1)
    boxes = pd.concat([as_boxes.assign(is_point=True), regions.assign(is_point=False)])
    marked: list[Slab] = []
    markless: list[Slab] = []
    for index, own in boxes.groupby("image"):
        if not has_depth(image := images[index]):  # It has no synapse mark, and the model cannot look at it.
            continue
        lows = np.column_stack([own["z"] // layer_stride(image), own["y0"], own["x0"]])
        highs = np.column_stack([lows[:, 0] + 1, own["y1"], own["x1"]])
        axes, sizes_nm = (depth_spans(image, settings), *grid(image, settings.grid)), _voxel_nm(image)
        touched = (
            [span for span in axis if span.core_start < high and span.core_stop > low]
            for axis, low, high in zip(axes, lows.min(0), highs.max(0), strict=True)
        )
        for cell in itertools.product(*touched):
            starts, stops = np.array(cell)[:, 2:].T
            if (is_inside := ((lows < stops) & (highs > starts)).all(1)).any():
                cut = map(
                    _cut, cell, lows[is_inside].min(0), highs[is_inside].max(0), sizes_nm, [settings] * 3
                )
                (marked if own["is_point"][is_inside].any() else markless).append(Slab(index, *cut))

    def filled(chosen: list[Slab], group: list[Slab], limit_nm2: float) -> list[Slab]:
        for slab in random.Random(settings.seed).sample(group, len(group)):
            if not chosen or _padded_area_nm2(images, [*chosen, slab]) <= limit_nm2:
                chosen = [*chosen, slab]
        return chosen

    most_nm2 = most_area_nm2(images, settings)
    first = filled([], marked, most_nm2 * (1 - UNMARKED_SHARE * bool(markless)))
    sample = filled(first, markless, min(most_nm2, 2 * _padded_area_nm2(images, first)))[len(first) :]
    stands_for = len(markless) * len(first) / len(marked) / max(len(sample), 1)
    return dict.fromkeys(first, 1.0) | dict.fromkeys(sample, stands_for)


def _voxel_nm(image: Image) -> tuple[float, float, float]:
    return spacing_nm(image), image.pixel_size_nm, image.pixel_size_nm


def _cut(span: Span, low: float, high: float, size_nm: float, settings: Settings) -> Span:
    around, margin = (
        math.ceil(length_nm / size_nm) for length_nm in (SURROUNDING_NM, settings.grid.margin_nm)
    )
    start, stop = max(span.core_start, int(low) - around), min(span.core_stop, math.ceil(high) + around)
    return Span(max(span.start, start - margin), min(span.stop, stop + margin), start, stop)


def _padded_area_nm2(images: Sequence[Image], slabs: list[Slab]) -> float:
    counts = np.array([[span.stop - span.start for span in slab[1:]] for slab in slabs])
    sides_nm = counts[:, 1:] * np.array([[images[slab.image].pixel_size_nm] for slab in slabs])
    return float(counts[:, 0].sum() * sides_nm.max(0).prod())
