"""From a stream of scored blocks to a stream of detections, holding only a few layers at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from synapse_detect.detection.tiles import CANDIDATE, SCORE_DECIMALS, ScoredBlock
from synapse_detect.io.images import Image
from synapse_detect.model.core import Model
from synapse_detect.stages.select import layer_step

# Selecting in many small layers at once saves the fixed cost of each call.
CANDIDATES_PER_SELECTION = 20_000


class ScoredLayer(NamedTuple):
    image: int
    z: int
    candidates: np.ndarray
    """Records of type `scoring.CANDIDATE`."""
    tissue_um2: float
    final_scores: np.ndarray | None = None
    """After selection, one for each candidate; negative where it repeats a better one."""


def whole_layers(blocks: Iterable[ScoredBlock]) -> Iterator[ScoredLayer]:
    """Join blocks, which come layer by layer. Their order within a layer makes no difference."""
    for (image, z), group in itertools.groupby(blocks, lambda scored: scored.block[:2]):
        parts = sorted(group, key=lambda scored: scored.block)
        candidates = np.concatenate([part.candidates for part in parts])
        yield ScoredLayer(image, z, candidates, sum(part.tissue_um2 for part in parts))


def select_layers(
    model: Model, images: Sequence[Image], layers: Iterable[ScoredLayer]
) -> Iterator[ScoredLayer]:
    """The same layers in the same order, with their `final_scores`."""
    steps = [layer_step(image.section_thickness_nm, model.describer.settings.select) for image in images]
    reach = max(steps, default=0)
    window: list[ScoredLayer] = []
    done = waiting = 0
    for layer in layers:
        window.append(layer)
        waiting += len(layer.candidates) + 1
        if waiting >= CANDIDATES_PER_SELECTION and len(window) - reach > done:
            ready = len(window) - reach
            yield from _select(model, window, steps)[done:ready]
            window, done, waiting = window[max(ready - reach, 0) :], min(reach, ready), 0
    if len(window) > done:
        yield from _select(model, window, steps)[done:]


def _select(model: Model, layers: list[ScoredLayer], steps: list[int]) -> list[ScoredLayer]:
    counts = [len(layer.candidates) for layer in layers]
    candidates = np.concatenate([layer.candidates for layer in layers])
    # A gap between images keeps their layers from being neighbours.
    gaps = [b.z - a.z if a.image == b.image else max(steps) + 1 for a, b in itertools.pairwise(layers)]
    numbers = np.repeat(np.cumsum([0, *gaps]), counts)
    points = torch.from_numpy(np.column_stack([numbers, candidates["y_nm"], candidates["x_nm"]])).float()
    layer_steps = torch.from_numpy(np.repeat([steps[layer.image] for layer in layers], counts))
    describer = model.describer
    scores = describer.stages.select(
        points, torch.tensor(candidates["score"].copy()), layer_steps, describer.settings.select
    )
    parts = np.split(scores.double().numpy().round(SCORE_DECIMALS), np.cumsum(counts)[:-1])
    return [layer._replace(final_scores=part) for layer, part in zip(layers, parts, strict=True)]


def detections_table(
    model: Model, images: Sequence[Image], layers: Sequence[ScoredLayer], threshold: float
) -> pd.DataFrame:
    """The accepted candidates of selected layers, best first in each. docs/detecting.md has the columns."""
    candidates, scores, facts = [np.empty(0, CANDIDATE)], [np.empty(0)], []
    for layer in layers:
        assert layer.final_scores is not None
        best = np.argsort(-layer.final_scores, kind="stable")[
            : np.count_nonzero(layer.final_scores >= threshold)
        ]
        candidates.append(layer.candidates[best])
        scores.append(layer.final_scores[best])
        image = images[layer.image]
        depth_nm = layer.z * (image.section_thickness_nm or np.nan)
        facts.append((*image.locate(layer.z), layer.z, depth_nm, image.pixel_size_nm, *image.shape[1:]))
    found = np.concatenate(candidates)
    columns = {
        "image": "str",
        "z": int,
        "layer": int,
        "z_nm": float,
        "size_nm": float,
        "height": int,
        "width": int,
    }
    rows = np.repeat(np.arange(len(layers)), [len(part) for part in scores[1:]])
    place = pd.DataFrame(facts, columns=list(columns)).astype(columns).iloc[rows].reset_index(drop=True)
    y = (found["y_nm"] / place["size_nm"] - 0.5).clip(0, place["height"] - 1).round(1)
    x = (found["x_nm"] / place["size_nm"] - 0.5).clip(0, place["width"] - 1).round(1)
    like = model.examples.origins.cpu().double().numpy()[found["nearest_synapse"]]
    return pd.DataFrame(
        {
            "image": place["image"],
            "z": place["z"],
            "y": y,
            "x": x,
            "score": np.concatenate(scores),
            "layer": place["layer"],
            "z_nm": place["z_nm"].round(1),
            "y_nm": (y * place["size_nm"]).round(1),
            "x_nm": (x * place["size_nm"]).round(1),
            "resembles_image": pd.array(model.image_names, dtype="str")[like[:, 0].astype(int)],
            "resembles_z": like[:, 1].astype(int),
            "resembles_y": like[:, 2].round(1),
            "resembles_x": like[:, 3].round(1),
        }
    )
