"""From a stream of scored blocks to a stream of detections, holding only a few layers at a time."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from synapse_detect.detection.candidates import ScoredBlock, selected
from synapse_detect.geometry.coordinates import corner_nm_to_table_px
from synapse_detect.io.images import Image
from synapse_detect.model import Model
from synapse_detect.stages.select import layer_step
from synapse_detect.stages.volume import STACK_GAP_NM

# Selecting in many small layers at once saves the fixed cost of each call.
CANDIDATES_PER_SELECTION = 20_000
# A whole synapse's centre may lie this far from the layer that holds it, at the seam of two slabs.
MOST_BELOW_NM = 150.0


class ScoredLayer(NamedTuple):
    image: int
    z: int
    candidates: np.ndarray
    """Records of type `CANDIDATE`."""
    tissue_um2: float


def layer_by_layer(blocks: Iterable[ScoredBlock], images: Sequence[Image]) -> Iterator[ScoredBlock]:
    """Blocks that come roughly by depth, in their order. A layer is passed on once it is complete."""
    held: dict[tuple[int, int], list[ScoredBlock]] = {}
    pixels: Counter[tuple[int, int]] = Counter()
    for scored in blocks:
        held.setdefault(layer := scored.block[:2], []).append(scored)
        pixels[layer] += scored.block.core_pixels
        while held and pixels[first := min(held)] == math.prod(images[first[0]].shape[1:]):
            del pixels[first]
            yield from sorted(held.pop(first), key=lambda scored: scored.block)
    yield from sorted(itertools.chain(*held.values()), key=lambda scored: scored.block)


def whole_layers(blocks: Iterable[ScoredBlock]) -> Iterator[ScoredLayer]:
    """Join blocks, which come layer by layer in any order within it. Ids then count through all, from 1."""
    next_id = 1
    for (image, z), group in itertools.groupby(blocks, lambda scored: scored.block[:2]):
        parts = sorted(group, key=lambda scored: scored.block)
        candidates = np.concatenate([part.candidates for part in parts])
        candidates["id"] = next_id + np.arange(len(candidates))
        next_id += len(candidates)
        yield ScoredLayer(image, z, candidates, sum(part.tissue_um2 for part in parts))


def select_layers(
    model: Model, images: Sequence[Image], layers: Iterable[ScoredLayer]
) -> Iterator[ScoredLayer]:
    """The same layers in the same order, with their final scores."""
    settings = model.settings
    steps = [layer_step(image.section_thickness_nm, settings.select) for image in images]
    reach, units = max(steps, default=0), [1.0] * len(images)
    if settings.is_whole:
        units = [image.section_thickness_nm or math.inf for image in images]
        reach = math.ceil((settings.whole.distinct_beyond_nm + 2 * MOST_BELOW_NM) / min(units))
    window: list[ScoredLayer] = []
    done = waiting = 0
    for layer in layers:
        window.append(layer)
        waiting += len(layer.candidates) + 1
        if waiting >= CANDIDATES_PER_SELECTION and len(window) - reach > done:
            ready = len(window) - reach
            yield from _select(model, window, steps, units)[done:ready]
            window, done, waiting = window[max(ready - reach, 0) :], min(reach, ready), 0
    if len(window) > done:
        yield from _select(model, window, steps, units)[done:]


def _select(
    model: Model, layers: list[ScoredLayer], steps: list[int], units: list[float]
) -> list[ScoredLayer]:
    """`units` say how far each image's layers count as apart."""
    counts = [len(layer.candidates) for layer in layers]
    gap = STACK_GAP_NM if model.settings.is_whole else max(steps) + 1
    apart = [
        (layer.z - before.z) * units[layer.image] if layer.image == before.image else gap
        for before, layer in itertools.pairwise(layers)
    ]
    layer_steps = np.repeat([steps[layer.image] for layer in layers], counts)
    candidates = np.concatenate([layer.candidates for layer in layers])
    candidates = selected(model, candidates, np.cumsum([0, *apart]).repeat(counts), layer_steps)
    parts = np.split(candidates, np.cumsum(counts)[:-1])
    return [layer._replace(candidates=part) for layer, part in zip(layers, parts, strict=True)]


def table_px(corner_nm: np.ndarray, size_nm: Any, shape: np.ndarray) -> np.ndarray:
    """(m, 2) y and x as the tables give them, within an image of that height and width."""
    return corner_nm_to_table_px(corner_nm.astype(float), size_nm).clip(0, shape - 1)
