"""How much an image's patches look like those that the model learned from."""

import math
from typing import Any

import pandas as pd

UNFAMILIAR_BELOW = 0.92
PATCH_SPREAD = 0.22  # The standard deviation of a patch's distance, over the mean, in familiar tissue.
STANDARD_ERRORS = 3


def familiarity(spacing: float, total_novelty: float, patches: int) -> float:
    """About 1 where patches lie as near to the examples as those do to each other; less where farther."""
    return round(spacing * patches / max(total_novelty, 1e-9), 2) if patches else math.nan


def are_unfamiliar(figures: pd.Series, patches: pd.Series) -> pd.Series:
    """Which images have a low figure that is no chance: by their own patches, or by those of all images."""

    def is_surely_low(figure: Any, count: Any) -> Any:
        return (figure < UNFAMILIAR_BELOW) & ((1 - figure) * count**0.5 > STANDARD_ERRORS * PATCH_SPREAD)

    pooled = patches.sum() / max((patches / figures).sum(), 1e-9)
    return is_surely_low(figures, patches) | (figures < UNFAMILIAR_BELOW) & is_surely_low(
        pooled, patches.sum()
    )
