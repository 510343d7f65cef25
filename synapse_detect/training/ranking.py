"""Match detections with marks, and the figures that follow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from synapse_detect import kernels

MATCH_RADIUS_NM = 200.0
THRESHOLD_SMOOTHING = 0.04
NEARLY_BEST = 0.96


def match(
    detections: Tensor, scores: Tensor, marks: Tensor, radius_nm: float = MATCH_RADIUS_NM
) -> np.ndarray:
    """(d, 3) and (s, 3) points -> (d,) index of the mark that each detection claims, or -1.

    The best detection goes first and takes the nearest free mark of its layer. Among equal scores the closest
    pairs go first.
    """
    detection, mark = kernels.neighbours_within(detections, marks, radius_nm)
    gap = (detections[detection] - marks[mark]).norm(dim=1)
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

    @classmethod
    def pooled(cls, parts: Sequence["Ranking"]) -> "Ranking":
        scores, is_hit, marks = zip(*parts, strict=True)
        return cls(np.concatenate(scores), np.concatenate(is_hit), sum(marks))

    def curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The thresholds, from high to low, with the precision and recall at each. Ties are one step."""
        thresholds, step = np.unique(-self.scores, return_inverse=True)
        hits = np.bincount(step, self.is_hit).cumsum()
        return -thresholds, hits / np.bincount(step).cumsum(), hits / max(self.marks, 1)

    def average_precision(self) -> float:
        _, precision, recall = self.curve()
        return float(precision @ np.diff(recall, prepend=0))

    def at(self, threshold: float | np.ndarray) -> dict[str, float]:
        """Precision, recall and F1 at one threshold, or at one for each detection."""
        accepted = self.scores >= threshold
        hits, count = int((accepted & self.is_hit).sum()), int(accepted.sum())
        return {
            "precision": hits / max(count, 1),
            "recall": hits / max(self.marks, 1),
            "f1": 2 * hits / max(count + self.marks, 1),
        }

    def best_threshold(self) -> float:
        """The middle of the peak of F1, on a curve smoothed so that no single detection decides."""
        thresholds = np.linspace(0.02, 0.98, 97)
        accepted = (1 + np.tanh((self.scores - thresholds[:, None]) / (2 * THRESHOLD_SMOOTHING))) / 2
        f1 = accepted @ self.is_hit / (accepted.sum(1) + max(self.marks, 1))
        if not self.is_hit.any():
            return 0.5
        return round(float(np.median(thresholds[f1 >= f1.max() * NEARLY_BEST])), 2)
