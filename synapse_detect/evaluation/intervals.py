"""Confidence intervals, by resampling the tissue.

One synapse shows in several layers and files, and so does one mistake. The unit that is drawn is therefore a
column of tissue, through all of them.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtr, stdtrit

from synapse_detect.training.holdout import Judged
from synapse_detect.training.ranking import Ranking

# Narrower columns serve where the images are so small that there would be too few to draw from.
COLUMNS_NM, LEAST_COLUMNS = (1000.0, 500.0, 250.0), 8
RESAMPLES, CONFIDENCE = 1000, 0.95


def interval(statistic: Callable[..., Sequence[float]], *tests: Sequence[Judged]) -> np.ndarray:
    """(2, figures) the ends of each figure that `statistic` makes from one pooled ranking for each test.

    The tests are of the same marks, and are resampled together.
    """
    marks_nm = np.concatenate([judged.marks_nm for judged in tests[0]])
    places_nm = [marks_nm, *(np.concatenate([judged.places_nm for judged in test]) for test in tests)]
    for column_nm in COLUMNS_NM:
        columns, column_of = np.unique(np.concatenate(places_nm) // column_nm, axis=0, return_inverse=True)
        if len(columns) >= LEAST_COLUMNS:
            break
    of_marks, *of_detections = np.split(column_of.ravel(), np.cumsum([len(part) for part in places_nm[:-1]]))
    rankings = [Ranking.pooled([judged.ranking for judged in test]) for test in tests]
    random, figures = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        times = np.bincount(random.integers(len(columns), size=len(columns)), minlength=len(columns))
        if marks := int(times[of_marks].sum()):
            drawn = zip(rankings, of_detections, strict=True)
            figures.append(
                statistic(*(r._replace(marks=marks, weights=r.weights * times[at]) for r, at in drawn))
            )
    tail = _tail(np.bincount(of_marks))
    return np.quantile(figures, [tail, 1 - tail], axis=0)


def allowing_for_luck(shares: np.ndarray, ratio: np.ndarray, marks: int) -> np.ndarray:
    """Widen the (2, n) ends of some shares and the (2,) ends of a ratio, and give them as (2, n + 1).

    Resampling cannot show a kind of outcome that never occurred. The exact binomial bound can.
    """
    sure = ((1 - CONFIDENCE) / 2) ** (1 / marks)
    low = np.append(shares[0].clip(max=sure), min(ratio[0], ratio.mean() * sure))
    high = np.append(shares[1], max(ratio[1], ratio.mean() / sure)).clip(min=1 - sure)
    return np.stack([low, high])


def _tail(marks_per_column: np.ndarray) -> float:
    """The share of resamples beyond each end.

    Plain percentiles are too narrow when there are few columns, so they are widened as Student's t is.
    Columns with unequal shares of the marks count as fewer.
    """
    count = max(marks_per_column.sum() ** 2 / np.square(marks_per_column).sum(), 2)
    return float(ndtr(np.sqrt(count / (count - 1)) * stdtrit(count - 1, (1 - CONFIDENCE) / 2)))
