"""Which blocks training reads, where the marked tissue is more than memory holds."""

import itertools
import math
import random
from collections.abc import Sequence

import pandas as pd

from synapse_detect.config import Settings
from synapse_detect.geometry.blocks import Block, grid
from synapse_detect.io.images import Image

# About 3 GB in memory at the working scale.
MAX_AREA_NM2 = 35_000e6
# Blocks without a mark add only background. They fill up to this area, or to twice that of the marked blocks.
UNMARKED_AREA_NM2 = 6_000e6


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

    marked, markless = set(homes), covered.difference(homes)
    first = filled(set(), marked, MAX_AREA_NM2 - UNMARKED_AREA_NM2 * bool(markless))
    limit_nm2 = min(MAX_AREA_NM2, max(2 * len(first) * padded_nm2, UNMARKED_AREA_NM2))
    chosen = filled(first, markless - first, limit_nm2)
    # The sample stands for as large a share of the markless blocks as was read of the marked ones.
    sample = markless & chosen - first
    stands_for = len(markless) * len(marked & chosen) / len(marked) - len(markless & first)
    return {block: max(stands_for, 0) / len(sample) if block in sample else 1.0 for block in chosen}
