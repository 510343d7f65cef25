"""The blocks that a review holds in memory: with their feature vectors, they score again in an instant."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from synapse_detect.config import Settings
from synapse_detect.detection.candidates import OUTLINE_STEP_NM, accepted, scored
from synapse_detect.detection.profiles import select_layers, whole_layers
from synapse_detect.detection.sizes import cut_sheets
from synapse_detect.detection.tables import detections_table
from synapse_detect.detector import Detector
from synapse_detect.geometry.blocks import Block, grid
from synapse_detect.geometry.coordinates import in_span, px_to_edge
from synapse_detect.geometry.slabs import layer_stride
from synapse_detect.io.images import Image
from synapse_detect.model import Model
from synapse_detect.progress import Progress
from synapse_detect.review.places import Place, by_number

DETECTION_COLUMNS = {"image": "int64", "z": "int64", "y": "float64", "x": "float64", "score": "float64"}
# Few enough candidates to score again between two key presses.
MAX_AREA_NM2 = 10_000e6


def blocks_around(images: Sequence[Image], centre: Place, settings: Settings) -> list[Block]:
    """All blocks if they fit in `MAX_AREA_NM2`; else those nearest to `centre`, then the next images'."""
    chosen: list[Block] = []
    left_nm2 = MAX_AREA_NM2
    for number in [*range(centre.image, len(images)), *range(centre.image)]:
        image = images[number]
        rows, columns = grid(image, settings.grid)
        block_nm2 = math.prod(image.shape[1:]) * image.pixel_size_nm**2 / (len(rows) * len(columns))
        block_nm2 /= layer_stride(image)
        count = int(left_nm2 / block_nm2) if chosen else max(1, int(left_nm2 / block_nm2))
        # Layers count as far apart, so that a deep stack gives a wide slab and not a thin column.
        step_nm = image.section_thickness_nm if settings.is_whole else settings.grid.side_nm / 4
        gaps_nm = [np.abs(np.arange(image.shape[0]) - centre.z) * (step_nm or 0)]
        for spans, at in ((rows, centre.y), (columns, centre.x)):
            middles = np.array([(span.core_start + span.core_stop) / 2 for span in spans])
            gaps_nm.append(np.abs(middles - px_to_edge(at)) * image.pixel_size_nm)
        near = itertools.product(*(np.argsort(gaps, kind="stable")[:count].tolist() for gaps in gaps_nm))
        cells = sorted(near, key=lambda cell: math.hypot(*map(np.ndarray.item, gaps_nm, cell)))[:count]
        chosen += [Block(number, z, rows[row], columns[column]) for z, row, column in cells]
        left_nm2 -= len(cells) * block_nm2
    return sorted(chosen)


def in_blocks(table: pd.DataFrame, blocks: Sequence[Block]) -> np.ndarray:
    """Which rows lie in the core of one of the blocks."""
    image, z, y, x = (table[name].to_numpy() for name in Place._fields)
    is_inside = np.zeros(len(table), bool)
    for block in blocks:
        in_core = in_span(y, *block.rows[2:]) & in_span(x, *block.columns[2:])
        is_inside |= (image == block.image) & (z == block.z) & in_core
    return is_inside


class LiveDetections:
    def __init__(
        self, detector: Detector, images: Sequence[Image], blocks: Sequence[Block], progress: Progress
    ) -> None:
        self.images, self.blocks = images, blocks
        all_pixels = sum(math.prod(image.shape) for image in images)
        self.covered_share = sum(block.core_pixels for block in blocks) / all_pixels
        progress("Detecting", 0, 1)
        results = list(detector.score(images, progress=progress, keep_vectors=True, blocks=blocks))
        vectors = [result.vectors for result in results if result.vectors is not None]
        self._vectors = torch.from_numpy(np.concatenate(vectors)).to(detector.device)
        self._layers = list(whole_layers(results))
        self._candidates = np.concatenate([layer.candidates for layer in self._layers])

    def detections(self, model: Model) -> pd.DataFrame:
        """What `model`, which may have other examples, detects at a threshold of 0.

        A whole synapse comes once, in the layer of its centre.
        """
        ends = np.cumsum([len(layer.candidates) for layer in self._layers])
        parts = np.split(scored(model, self._candidates, self._vectors)[0], ends[:-1])
        layers = [layer._replace(candidates=part) for layer, part in zip(self._layers, parts, strict=True)]
        layers = list(select_layers(model, self.images, layers))
        parts = [accepted(layer.candidates, 0) for layer in layers]
        self._latest = model, layers, parts
        table = detections_table(model, self.images, layers, parts)
        return by_number(self.images, table[[*DETECTION_COLUMNS, "id"]])

    def details(self, ids: pd.Series) -> pd.DataFrame:
        """The places and measurements of some of the latest `detections`. A sheet is cut at its centre."""
        model, layers, parts = self._latest
        wanted = ids.to_numpy(int)
        parts = [part[np.isin(part["id"], wanted)] for part in parts]
        for part in filter(len, parts) if model.settings.is_whole else ():
            cut_nm = cut_sheets(part["outline"] * OUTLINE_STEP_NM, -part["below_nm"], 0)
            part["outline"][..., 1:] = (cut_nm / OUTLINE_STEP_NM).round().clip(-127, 127)
        return by_number(self.images, detections_table(model, self.images, layers, parts, with_outlines=True))

    def vector(self, candidate_id: int) -> torch.Tensor:
        return self._vectors[int(self._candidates["id"].searchsorted(candidate_id))]
