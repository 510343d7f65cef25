"""The part of the images that a review holds in memory, block by block."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from synapse_detect.config import BlockSettings
from synapse_detect.geometry.blocks import Block, grid
from synapse_detect.geometry.coordinates import in_span, px_to_edge
from synapse_detect.io.images import Image
from synapse_detect.review.places import Place

# Few enough candidates to score again between two key presses.
MAX_AREA_NM2 = 10_000e6


def blocks_around(images: Sequence[Image], centre: Place, settings: BlockSettings) -> list[Block]:
    """All blocks if they fit in `MAX_AREA_NM2`; else those nearest to `centre`, then the next images'."""
    chosen: list[Block] = []
    left_nm2 = MAX_AREA_NM2
    for number in [*range(centre.image, len(images)), *range(centre.image)]:
        image = images[number]
        rows, columns = grid(image, settings)
        block_nm2 = math.prod(image.shape[1:]) * image.pixel_size_nm**2 / (len(rows) * len(columns))
        count = int(left_nm2 / block_nm2) if chosen else max(1, int(left_nm2 / block_nm2))
        # Layers count as far apart, so that a deep stack gives a wide slab and not a thin column.
        gaps_nm = [np.abs(np.arange(image.shape[0]) - centre.z) * settings.side_nm / 4]
        for spans, at in ((rows, centre.y), (columns, centre.x)):
            middles = np.array([(span.core_start + span.core_stop) / 2 for span in spans])
            gaps_nm.append(np.abs(middles - px_to_edge(at)) * image.pixel_size_nm)
        near = itertools.product(*(np.argsort(gaps, kind="stable")[:count].tolist() for gaps in gaps_nm))
        cells = sorted(near, key=lambda cell: math.hypot(*map(np.ndarray.item, gaps_nm, cell)))[:count]
        chosen += [Block(number, z, rows[row], columns[column]) for z, row, column in cells]
        left_nm2 -= len(cells) * block_nm2
    return sorted(chosen)


def in_block(table: pd.DataFrame, block: Block) -> np.ndarray:
    """Which rows lie in the block's core."""
    image, z, y, x = (table[name].to_numpy() for name in Place._fields)
    in_core = in_span(y, *block.rows[2:]) & in_span(x, *block.columns[2:])
    return (image == block.image) & (z == block.z) & in_core
