"""From a stream of scored blocks to a stream of detections, holding only a few layers at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.detection.candidates import CANDIDATE, SCORE_DECIMALS, accepted, selected
from synapse_detect.detection.tiles import ScoredBlock
from synapse_detect.geometry.blocks import first_layers
from synapse_detect.geometry.coordinates import corner_nm_to_table_px, px_to_table_nm
from synapse_detect.io.images import Image
from synapse_detect.model import Model
from synapse_detect.stages.select import layer_step

# Selecting in many small layers at once saves the fixed cost of each call.
CANDIDATES_PER_SELECTION = 20_000


class ScoredLayer(NamedTuple):
    image: int
    z: int
    candidates: np.ndarray
    """Records of type `CANDIDATE`."""
    tissue_um2: float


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
    steps = [layer_step(image.section_thickness_nm, model.settings.select) for image in images]
    reach = max(steps, default=0)
    starts = first_layers(images, reach)
    window: list[ScoredLayer] = []
    done = waiting = 0
    for layer in layers:
        window.append(layer)
        waiting += len(layer.candidates) + 1
        if waiting >= CANDIDATES_PER_SELECTION and len(window) - reach > done:
            ready = len(window) - reach
            yield from _select(model, window, starts, steps)[done:ready]
            window, done, waiting = window[max(ready - reach, 0) :], min(reach, ready), 0
    if len(window) > done:
        yield from _select(model, window, starts, steps)[done:]


def _select(
    model: Model, layers: list[ScoredLayer], starts: list[int], steps: list[int]
) -> list[ScoredLayer]:
    counts = [len(layer.candidates) for layer in layers]
    numbers = np.array([starts[layer.image] + layer.z for layer in layers])
    layer_steps = np.repeat([steps[layer.image] for layer in layers], counts)
    candidates = np.concatenate([layer.candidates for layer in layers])
    candidates = selected(model, candidates, (numbers - numbers[0]).repeat(counts), layer_steps)
    parts = np.split(candidates, np.cumsum(counts)[:-1])
    return [layer._replace(candidates=part) for layer, part in zip(layers, parts, strict=True)]


def detections_table(
    model: Model, images: Sequence[Image], layers: Sequence[ScoredLayer], threshold: float
) -> pd.DataFrame:
    """The accepted candidates of selected layers, best first in each. docs/detecting.md has the columns."""
    parts, facts = [accepted(layer.candidates, threshold) for layer in layers], []
    for layer in layers:
        image = images[layer.image]
        depth_nm = layer.z * (image.section_thickness_nm or np.nan)
        facts.append((*image.locate(layer.z), layer.z, depth_nm, image.pixel_size_nm, *image.shape[1:]))
    found = np.concatenate([np.empty(0, CANDIDATE), *parts])
    columns = {"image": "str", "z": int, "layer": int, "z_nm": float, "size_nm": float, "y": int, "x": int}
    rows = np.repeat(np.arange(len(layers)), [len(part) for part in parts])
    place = pd.DataFrame(facts, columns=list(columns)).astype(columns).iloc[rows].reset_index(drop=True)
    size_nm, last_px = place[["size_nm"]].to_numpy(), place[["y", "x"]].to_numpy() - 1
    px = corner_nm_to_table_px(found["corner_nm"], size_nm).clip(0, last_px)
    nm, like = px_to_table_nm(px, size_nm).round(1), model.origins.iloc[found["resembles"]]
    return pd.DataFrame(
        {
            **{"image": place["image"], "z": place["z"], "y": px[:, 0], "x": px[:, 1]},
            **{"score": found["final_score"], "layer": place["layer"]},
            **{"z_nm": place["z_nm"].round(1), "y_nm": nm[:, 0], "x_nm": nm[:, 1]},
            **{f"resembles_{name}": like[name].array for name in ("image", "z", "y", "x")},
            "id": found["id"],
            "probability": model.probability(found["final_score"]).round(SCORE_DECIMALS),
        }
    )
