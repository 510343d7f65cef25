"""Whether a model tells synapses from the rest as clearly in an image as in the tissue that it learned from.

In foreign tissue the high scores melt into the middling ones. The threshold then cuts through a crowd, and
the count comes out too low or too high. This needs only scores, so it serves every kind of model.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

PLAUSIBLE_SCORE, CLEAR_SCORE = 0.2, 0.8
UNFAMILIAR_BELOW = 0.55
# Familiar tissue can lie this low, so chance is reckoned from here.
LOWEST_FAMILIAR, STANDARD_ERRORS = 0.8, 2.5


def clear_and_plausible(candidates: np.ndarray, weights: np.ndarray | int = 1) -> np.ndarray:
    """(2,) of selected candidates, how many are clearly synapses, and how many may be."""
    is_plausible = (candidates["final_score"] >= PLAUSIBLE_SCORE) & ~candidates["is_outside"]
    # Not the final score, which is lower in a stack than in a single layer.
    is_clear = is_plausible & (candidates["score"] >= CLEAR_SCORE) & (candidates["final_score"] >= 0.5)
    return np.array([(is_clear * weights).sum(), (is_plausible * weights).sum()])


def familiarity(counts: np.ndarray, trained_share: float) -> dict[str, float]:
    """The clear detections over those that familiar tissue would show; and how many that would be."""
    expected = counts[1] * trained_share
    figure = round(counts[0] / expected, 2) if expected else math.nan
    return {"familiarity": figure, "familiarity_patches": math.ceil(expected)}


def are_unfamiliar(figures: pd.Series, expected: pd.Series) -> pd.Series:
    """Which images have a low figure that is no chance: by their own detections, or by all images'."""

    def is_surely_low(figure: Any, count: Any) -> Any:
        shortfall = (LOWEST_FAMILIAR - figure) * (count / LOWEST_FAMILIAR) ** 0.5
        return (figure < UNFAMILIAR_BELOW) & (shortfall > STANDARD_ERRORS)

    are_all_low = is_surely_low((figures * expected).sum() / max(expected.sum(), 1), expected.sum())
    return is_surely_low(figures, expected) | (figures < UNFAMILIAR_BELOW) & are_all_low
