"""How much an image's patches look like those that the model learned from."""

import math

import torch

from synapse_detect.model import Model
from synapse_detect.stages.features.trunk import Trunk

UNFAMILIAR_BELOW = 0.92
MIN_CANDIDATES = 20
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


def familiarity(spacing: float, total_strangeness: float, candidates: int) -> float:
    """About 1 where candidates lie as near to the examples as those do to each other; less where farther."""
    if candidates < MIN_CANDIDATES:
        return math.nan
    return round(spacing * candidates / max(total_strangeness, 1e-9), 2)
