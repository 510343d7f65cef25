"""How much an image's patches look like those that the model learned from."""

import math
from typing import Any

import pandas as pd
import torch

from synapse_detect.model.core import Model
from synapse_detect.model.resnet import Trunk

UNFAMILIAR_BELOW = 0.92
PATCH_SPREAD = 0.22  # The standard deviation of a patch's distance, over the mean, in familiar tissue.
STANDARD_ERRORS = 3
SAMPLED_EXAMPLES = 512
# Examples this near in y and x show one structure, in one layer or in several.
SAME_PLACE_PX = 50


def can_judge_familiarity(model: Model) -> bool:
    """A learned encoder draws any tissue towards its examples, and disks do not tell tissues apart."""
    return isinstance(model.describer.network, Trunk)


def example_spacing(model: Model) -> float:
    """The mean distance from an example to the nearest one from another place."""
    vectors, places_px = model.examples.vectors.cpu(), model.examples.origins[:, 2:].cpu().float()
    sample = slice(None, None, math.ceil(len(vectors) / SAMPLED_EXAMPLES))
    distances = torch.stack([torch.cdist(vectors[sample, 0], turned) for turned in vectors.unbind(1)]).amin(0)
    distances[torch.cdist(places_px[sample], places_px) < SAME_PLACE_PX] = torch.inf
    nearest = distances.amin(1)
    return float(nearest[nearest.isfinite()].mean())


def familiarity(spacing: float, total_strangeness: float, patches: int) -> float:
    """About 1 where patches lie as near to the examples as those do to each other; less where farther."""
    return round(spacing * patches / max(total_strangeness, 1e-9), 2) if patches else math.nan


def are_unfamiliar(figures: pd.Series, patches: pd.Series) -> pd.Series:
    """Which images have a low figure that is no chance: by their own patches, or by those of all images."""

    def is_surely_low(figure: Any, count: Any) -> Any:
        return (figure < UNFAMILIAR_BELOW) & ((1 - figure) * count**0.5 > STANDARD_ERRORS * PATCH_SPREAD)

    pooled = patches.sum() / max((patches / figures).sum(), 1e-9)
    return is_surely_low(figures, patches) | (figures < UNFAMILIAR_BELOW) & is_surely_low(
        pooled, patches.sum()
    )
