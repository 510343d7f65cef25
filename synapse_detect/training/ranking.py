"""Match detections with marks, and the figures that follow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from synapse_detect.geometry.neighbours import pairs_within

MATCH_RADIUS_NM, WHOLE_MATCH_RADIUS_NM = 200.0, 300.0


def match(
    detections: Tensor,
    scores: Tensor,
    marks: Tensor,
    radius_nm: float = MATCH_RADIUS_NM,
    in_depth: bool = False,
) -> np.ndarray:
    """(d, 3) and (s, 3) points -> (d,) index of the mark that each detection claims, or -1.

    The best detection goes first and takes the nearest free mark within reach. Among equal scores the closest
    pairs go first.
    """
    detection, mark, gap = pairs_within(detections, marks, radius_nm, in_depth)
    return claim(detection.cpu().numpy(), mark.cpu().numpy(), gap.cpu().numpy(), scores.cpu().numpy())


def claim(detection: np.ndarray, mark: np.ndarray, gap: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """`match`, given the pairs that are near enough."""
    claimed, taken = np.full(len(scores), -1), set()
    for pair in np.lexsort((mark, detection, gap, -scores[detection])):
        if claimed[detection[pair]] < 0 and mark[pair] not in taken:
            claimed[detection[pair]] = mark[pair]
            taken.add(mark[pair])
    return claimed


class Ranking(NamedTuple):
    """Judged detections: their (d,) scores, whether each found a mark, and how many marks there were."""

    scores: np.ndarray
    is_hit: np.ndarray
    marks: int
    weights: np.ndarray | float = 1.0
    """How many detections each stands for. Above 1 in blocks that are a sample of many."""

    @classmethod
    def pooled(cls, parts: Sequence["Ranking"]) -> "Ranking":
        columns = zip(*((part.scores, part.is_hit, part.each_weight) for part in parts), strict=True)
        scores, is_hit, weights = map(np.concatenate, columns)
        return cls(scores, is_hit, sum(part.marks for part in parts), weights)

    @property
    def each_weight(self) -> np.ndarray:
        return np.broadcast_to(self.weights, self.scores.shape)

    def curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The thresholds, from high to low, with the precision and recall at each. Ties are one step."""
        thresholds, step = np.unique(-self.scores, return_inverse=True)
        hits, counts = (np.bincount(step, self.each_weight * part).cumsum() for part in (self.is_hit, 1))
        return -thresholds, hits / counts.clip(min=1e-9), hits / max(self.marks, 1)

    def average_precision(self) -> float:
        _, precision, recall = self.curve()
        return float(precision @ np.diff(recall, prepend=0))

    def at(self, threshold: float | np.ndarray) -> dict[str, float]:
        """The figures at one threshold, or at one for each detection.

        `count_ratio` is detections over marks.
        """
        accepted = (self.scores >= threshold) * self.each_weight
        hits, count = float(accepted @ self.is_hit), float(accepted.sum())
        return {
            "count_ratio": count / max(self.marks, 1),
            "precision": hits / max(count, 1),
            "recall": hits / max(self.marks, 1),
            "f1": 2 * hits / max(count + self.marks, 1),
        }
