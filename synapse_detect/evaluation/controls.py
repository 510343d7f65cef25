"""Two further experiments: fewer marks, and marks that mean nothing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.evaluation.nested import Fold, Plan, Trial, pooled, run_plans, split_marks
from synapse_detect.progress import Progress
from synapse_detect.training.dataset import TrainingSet
from synapse_detect.training.ranking import Ranking

SMALLER_SIZES = 3
CHANCE_DRAWS = 20


def learning_curve_table(
    data: TrainingSet, folds: Sequence[Fold], k: int, progress: Progress
) -> pd.DataFrame:
    """Test the `folds` of one repeat with models that learned from ever more of the others.

    Tissue is withheld together with its marks, so that no synapse is taught as background. A size at which
    some model cannot be fitted is left out, so that every row is tested on the same marks.
    """
    ring = [fold.trial.held_out.box for fold in folds]
    count = len(ring)
    sizes = np.unique(np.linspace(1, count - 2, SMALLER_SIZES).round().astype(int))
    plans = [
        Plan(tuple(ring[number - back] for back in range(count - size)), (box,))
        for size in sizes
        for number, box in enumerate(ring)
    ]
    results = list(run_plans(data, plans, [k], "Learning curve", progress))
    groups = [results[start : start + count] for start in range(0, len(plans), count)]
    smaller = [[trial for result in group for trial in result.values()] for group in groups if all(group)]
    return pd.DataFrame(_curve_point(trials, k) for trials in [*smaller, [fold.trial for fold in folds]])


def _curve_point(trials: Sequence[Trial], k: int) -> dict[str, float]:
    return {
        "training_marks": float(np.mean([trial.training_marks for trial in trials])),
        "ap": pooled(trials, k).average_precision(),
        "ap_sd": pd.Series([trial.judged[k].ranking.average_precision() for trial in trials]).std(),
    }


def shuffled_control_table(
    data: TrainingSet, folds: Sequence[Fold], k: int, progress: Progress
) -> pd.DataFrame:
    """Deal the synapse labels out to random candidates, and cross-validate on those.

    Chance is what the same detections score against further deals, which no model has seen.
    """
    candidates = folds[0].trial.held_out.fit.funnel.candidates
    candidates = candidates[data.in_regions(data.to_global(candidates))]
    random = np.random.default_rng(data.settings.seed)

    def deal() -> TrainingSet:
        return replace(data, marks=candidates[random.permutation(len(candidates))[: len(data.marks)]])

    shuffled = deal()
    plans = [Plan((box,), (box,)) for box in split_marks(shuffled, len(folds))]
    results = list(run_plans(shuffled, plans, [k], "Shuffled control", progress))
    if not all(results):
        raise InputError("the marked tissue is too small for --shuffled-control; mark more, or leave it out")
    trials = [trial for result in results for trial in result.values()]

    def against(other: TrainingSet) -> float:
        rankings = [trial.held_out._replace(data=other).judge(k).ranking for trial in trials]
        return Ranking.pooled(rankings).average_precision()

    chance = pd.Series([against(deal()) for _ in range(CHANCE_DRAWS)])
    row = {
        "ap": pooled(trials, k).average_precision(),
        "chance_ap": chance.mean(),
        "chance_ap_sd": chance.std(),
        "chance_ap_lowest": chance.min(),
        "chance_ap_highest": chance.max(),
    }
    return pd.DataFrame([row])
