"""The part of the images that a review holds in memory, block by block."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from synapse_detect.config import BlockSettings
from synapse_detect.detector import Detector
from synapse_detect.geometry.blocks import Block, Frames, grid, read_blocks, stack_blocks
from synapse_detect.io.images import Image
from synapse_detect.review.places import Place
from synapse_detect.stages.chain import make_scene
from synapse_detect.stages.layers import Scene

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
            gaps_nm.append(np.abs(middles - at - 0.5) * image.pixel_size_nm)
        near = itertools.product(*(np.argsort(gaps, kind="stable")[:count].tolist() for gaps in gaps_nm))
        cells = sorted(near, key=lambda cell: math.hypot(*map(np.ndarray.item, gaps_nm, cell)))[:count]
        chosen += [Block(number, z, rows[row], columns[column]) for z, row, column in cells]
        left_nm2 -= len(cells) * block_nm2
    return sorted(chosen)


def in_block(table: pd.DataFrame, block: Block) -> np.ndarray:
    """Which rows lie in the block's core."""
    image, z, y, x = (table[name].to_numpy() for name in Place._fields)
    in_rows = (y + 0.5 >= block.rows.core_start) & (y + 0.5 < block.rows.core_stop)
    in_columns = (x + 0.5 >= block.columns.core_start) & (x + 0.5 < block.columns.core_stop)
    return (image == block.image) & (z == block.z) & in_rows & in_columns


def read_scene(detector: Detector, images: Sequence[Image], block: Block) -> tuple[Scene, Frames]:
    stored = stack_blocks(read_blocks(images, [block], detector.device), images[block.image].pixel_size_nm)
    scene = make_scene(stored, detector.settings, detector.model.describer.stages)
    return scene, Frames.of(images, [block], detector.device)
