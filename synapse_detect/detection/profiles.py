"""From a stream of scored blocks to a stream of detections, holding only a few layers at a time."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.detection.candidates import CANDIDATE, SCORE_DECIMALS, ScoredBlock, selected
from synapse_detect.detection.measurements import outlines_nm, partner_columns, type_columns
from synapse_detect.detection.sizes import lengths_nm
from synapse_detect.geometry.coordinates import corner_nm_to_table_px, px_to_table_nm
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


def resemblance_columns(model: Model, examples: np.ndarray) -> dict[str, Any]:
    """Empty for an example of -1."""
    origins = model.origins.astype({"z": "Int64"}) if (examples < 0).any() else model.origins
    return {
        f"resembles_{name}": origins[name].array.take(examples, allow_fill=True)
        for name in ("image", "z", "y", "x")
    }


def detections_table(
    model: Model,
    images: Sequence[Image],
    layers: Sequence[ScoredLayer],
    parts: Sequence[np.ndarray],
    with_outlines: bool = False,
) -> pd.DataFrame:
    """The records of type `CANDIDATE` that each of `layers` lists. docs/detecting.md has the columns."""
    found = np.concatenate([np.empty(0, CANDIDATE), *parts])
    rows = np.repeat(np.arange(len(layers)), [len(part) for part in parts])
    files = [images[layer.image].locate(layer.z) for layer in layers]
    z, in_box = (np.array(own, int)[rows] for own in ([z for _, z in files], [layer.z for layer in layers]))
    shapes, corners, voxels_nm, offsets_nm = placements([images[layer.image] for layer in layers], rows)
    size_nm, px = voxels_nm[:, 1:], table_px(found["corner_nm"], voxels_nm[:, 1:], shapes[:, 1:])
    partners = partner_columns(found, np.column_stack([in_box, px]), voxels_nm, shapes, corners)
    in_whole, px = in_box + corners[:, 0], (px + corners[:, 1:]).round(1)
    nm = (px_to_table_nm(np.column_stack([in_whole, px]), voxels_nm) + offsets_nm).round(1)
    for name in ("pre_z", "post_z"):  # These count as `z` does, from the first layer of the file.
        partners[name] += z - in_whole
    columns = {
        "image": pd.array([name for name, _ in files], "str").take(rows),
        **{"z": z, "y": px[:, 0], "x": px[:, 1], "score": found["final_score"], "layer": in_whole},
        **dict(zip(("z_nm", "y_nm", "x_nm"), nm.T, strict=True)),
        **resemblance_columns(model, found["resembles"]),
        "id": found["id"],
        "probability": model.probability(found["final_score"]).round(SCORE_DECIMALS),
        "synapse": pd.arrays.IntegerArray(found["synapse"].copy(), found["synapse"] == 0),
        "length_nm": lengths_nm(outlines_nm(found)).astype(float).round(1),
        "is_cut": found["is_cut"],
        **type_columns(model, found),
        **partners,
    }
    if with_outlines:
        outlines = zip(px[:, None] + outlines_nm(found) / size_nm[:, None], columns["length_nm"], strict=True)
        columns["outline"] = pd.Series(
            [part.round(2) if length_nm > 0 else None for part, length_nm in outlines], dtype=object
        )
    return pd.DataFrame(columns)


def placements(images: Sequence[Image], rows: np.ndarray) -> list[np.ndarray]:
    """(m, 3) for the image of each row: its shape and its corner, then its voxel and its offset in nm."""
    voxels_nm = [(image.section_thickness_nm, *[image.pixel_size_nm] * 2) for image in images]
    facts = (
        np.array([image.shape for image in images], int),
        np.array([image.corner for image in images], int),
        np.array(voxels_nm, float),
        np.array([image.offset_nm for image in images], float),
    )
    return [fact.reshape(-1, 3)[rows] for fact in facts]
