"""95% intervals of means, counts and ratios."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from synapse_detect.study.sample import Estimate

TAIL = 0.025


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def around(estimate: Estimate) -> Interval:
    """Student's t. A count is never negative."""
    reach = stats.t.isf(TAIL, estimate.freedom) * math.sqrt(estimate.variance)
    return Interval(*(max(float(estimate.value + side * reach), 0) for side in (0, -1, 1)))


def of_count(count: float) -> Interval:
    """Garwood's exact interval for the mean of a Poisson count."""
    return Interval(count, stats.gamma.ppf(TAIL, count) if count else 0, stats.gamma.isf(TAIL, count + 1))


def mean_of(values: np.ndarray) -> Estimate:
    return Estimate(float(values.mean()), float(values.var(ddof=1)) / len(values), len(values) - 1)


def ratio_of(upper: Estimate, lower: Estimate) -> Interval:
    """Welch's interval for the logarithm of the ratio of two independent estimates."""
    if min(upper.value, lower.value) <= 0:
        return Interval(math.nan, math.nan, math.nan)
    variances = np.array([part.variance / part.value**2 for part in (upper, lower)]).clip(1e-30)
    freedom = variances.sum() ** 2 / (variances**2 / (upper.freedom, lower.freedom)).sum()
    reach = stats.t.isf(TAIL, freedom) * math.sqrt(variances.sum())
    return Interval(*(upper.value / lower.value * np.exp([0, -reach, reach])).tolist())
