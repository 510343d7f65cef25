"""From scores to probabilities, by Platt scaling on held-out detections."""

from typing import NamedTuple

import numpy as np

# A few dozen marks leave a curve loose, so it is drawn towards one that is usual.
USUAL_SLOPE, USUAL_INTERCEPT, PRIOR_PRECISION = 2.0, 0.0, 2.0


class Calibration(NamedTuple):
    """A line from the log-odds of a score to those of being a synapse."""

    slope: float
    intercept: float

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return (1 + np.tanh(_design(scores) @ self / 2)) / 2

    @classmethod
    def fit(cls, scores: np.ndarray, is_synapse: np.ndarray, weights: np.ndarray) -> "Calibration":
        from scipy.optimize import minimize

        design, usual = _design(scores), np.array([USUAL_SLOPE, USUAL_INTERCEPT])

        def loss(line: np.ndarray) -> float:
            log_odds = design @ line
            misfit = weights @ (np.logaddexp(0, log_odds) - is_synapse * log_odds)
            return misfit + PRIOR_PRECISION / 2 * np.square(line - usual).sum()

        return cls(*minimize(loss, usual, bounds=[(0, None), (None, None)]).x.round(4).tolist())


def _design(scores: np.ndarray) -> np.ndarray:
    clipped = scores.clip(0.005, 0.995)
    return np.column_stack([np.log(clipped / (1 - clipped)), np.ones(len(scores))])
