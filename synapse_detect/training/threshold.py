"""The threshold and the probabilities, from held-out detections."""

from collections.abc import Sequence

import numpy as np

from synapse_detect.geometry.row_neighbours import row_pairs
from synapse_detect.model import Calibration
from synapse_detect.training.holdout import Judged
from synapse_detect.training.ranking import MATCH_RADIUS_NM, Ranking

THRESHOLDS = np.linspace(0.02, 0.98, 97)
SMOOTHING = 0.04
# Where thresholds lie before any mark is seen: near 0.5, at which both classes are equally near.
USUAL_THRESHOLD, USUAL_SPREAD = 0.47, 0.12
# The variance of the log of a count that rests on one synapse: about its share of mistakes.
COUNT_VARIANCE = 0.3
# A right count is not bought with more of the best F1 than this.
MOST_F1_LOST = 0.1
LEAST_REPEATED_SCORE = 0.3


def choose_threshold(folds: Sequence[Judged]) -> float:
    """Where there are as many detections as marks.

    Few synapses leave that loose, and it stays near the usual.
    """
    if not any(fold.ranking.is_hit.any() for fold in folds):
        return 0.5
    ranking, synapses = _without_repeats(folds)
    accepted = (1 + np.tanh((ranking.scores - THRESHOLDS[:, None]) / (2 * SMOOTHING))) / 2 * ranking.weights
    counts = accepted.sum(1).clip(min=1e-9)
    f1 = accepted @ ranking.is_hit / (counts + ranking.marks)
    cost = np.log(counts / ranking.marks) ** 2 * synapses / COUNT_VARIANCE
    cost += ((THRESHOLDS - USUAL_THRESHOLD) / USUAL_SPREAD) ** 2
    cost[f1 < (1 - MOST_F1_LOST) * f1.max()] = np.inf
    return round(float(THRESHOLDS[cost.argmin()]), 2)


def calibrate(folds: Sequence[Judged]) -> Calibration:
    ranking = _without_repeats(folds)[0]
    return Calibration.fit(ranking.scores, ranking.is_hit, ranking.each_weight)


def _without_repeats(folds: Sequence[Judged]) -> tuple[Ranking, float]:
    """The pooled ranking, and about how many distinct synapses its marks are.

    An organelle that a fold's model has never seen can be mistaken in every layer. It is one mistake, which
    the final model has learned from, so it weighs no more than one synapse.
    """
    ranking = Ranking.pooled([fold.ranking for fold in folds])
    if folds[0].is_whole:
        return ranking._replace(weights=ranking.each_weight), ranking.marks
    places_nm, marks_nm = (
        np.concatenate(parts) for parts in zip(*((f.places_nm, f.marks_nm) for f in folds), strict=True)
    )

    of_marks = _repeats(marks_nm)
    is_mistake = ~ranking.is_hit & (ranking.scores >= LEAST_REPEATED_SCORE)
    weights = ranking.each_weight.astype(float)
    synapses = float((1 / of_marks).sum())
    usual = len(marks_nm) / synapses
    weights[is_mistake] *= (usual / _repeats(places_nm[is_mistake])).clip(max=1)
    return ranking._replace(weights=weights), synapses


def _repeats(places_nm: np.ndarray) -> np.ndarray:
    """How often each place is listed, beyond the chance that comes with many unrelated images or layers."""
    place, _, gap_nm = row_pairs(places_nm, places_nm, 2 * MATCH_RADIUS_NM)
    near, ring = (
        np.bincount(place, (gap_nm <= MATCH_RADIUS_NM) == is_near, len(places_nm))
        for is_near in (True, False)
    )
    chance = ring / 3  # The ring has three times the area.
    return np.maximum(near - chance - 2 * np.sqrt(chance), 1)
