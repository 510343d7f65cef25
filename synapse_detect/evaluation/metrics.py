"""The figures of a cross-validation, as tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from synapse_detect.evaluation.intervals import allowing_for_luck, interval
from synapse_detect.evaluation.nested import Choice, Fold
from synapse_detect.training.ranking import Ranking

METRIC_NAMES = {
    "count_ratio": "Detections per mark",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "ap": "Average precision",
}
METRICS = ["precision", "recall", "f1", "ap", "count_ratio"]  # As the tables order them.


def figures(ranking: Ranking, threshold: float | np.ndarray) -> dict[str, float]:
    found = ranking.at(threshold) | {"ap": ranking.average_precision()}
    return {name: found[name] for name in METRICS}


def over_folds(rankings: Sequence[Ranking], thresholds: Sequence[float]) -> dict[str, float]:
    """The figures of all detections together, each at its fold's threshold, and their spread over folds."""
    each = pd.DataFrame([figures(*pair) for pair in zip(rankings, thresholds, strict=True)])
    by_detection = np.repeat(thresholds, [len(ranking.scores) for ranking in rankings])
    return figures(Ranking.pooled(rankings), by_detection) | each.std().add_suffix("_sd").to_dict()


def nested_figures(folds: Sequence[Fold]) -> dict[str, float]:
    return over_folds([fold.judged.ranking for fold in folds], [fold.choice.threshold for fold in folds])


def nested_intervals(folds: Sequence[Fold]) -> dict[str, float]:
    """The ends of the 95% interval of each of the `nested_figures`."""
    thresholds = np.concatenate([np.full(len(fold.judged.rows), fold.choice.threshold) for fold in folds])
    ends = interval(lambda drawn: list(figures(drawn, thresholds).values()), [fold.judged for fold in folds])
    ends = allowing_for_luck(ends[:, :-1], ends[:, -1], len(folds[0].trial.held_out.data.marks))
    return {
        f"{name}_{end}": float(at)
        for name, pair in zip(METRICS, ends.T, strict=True)
        for end, at in zip(("low", "high"), pair, strict=True)
    }


def sweep_table(folds: Sequence[Fold], recommended: Choice) -> pd.DataFrame:
    rows = []
    for k, threshold in recommended.thresholds.items():
        rankings = [fold.trial.judged[k].ranking for fold in folds]
        measured = over_folds(rankings, [fold.choice.thresholds[k] for fold in folds])
        rows.append({"k": k, **measured, "threshold": threshold, "recommended": k == recommended.k})
    return pd.DataFrame(rows)


def folds_table(folds: Sequence[Fold]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "repeat": fold.repeat + 1,
            "fold": fold.number + 1,
            "training_marks": fold.trial.training_marks,
            "choosing_marks": fold.choosing_marks,
            "test_marks": fold.judged.ranking.marks,
            "k": fold.choice.k,
            "threshold": fold.choice.threshold,
            **figures(fold.judged.ranking, fold.choice.threshold),
            **{f"{edge}_nm": round(at_nm, 1) for edge, at_nm in fold.trial.held_out.box._asdict().items()},
        }
        for fold in folds
    )


def curve_table(folds: Sequence[Fold]) -> pd.DataFrame:
    curve = Ranking.pooled([fold.judged.ranking for fold in folds]).curve()
    return pd.DataFrame(dict(zip(("threshold", "precision", "recall"), curve, strict=True)))


def concordance(synapse_scores: np.ndarray, background_scores: np.ndarray) -> float:
    """How often a synapse outscores background, a tie counting half: the area under the ROC curve."""
    if not len(synapse_scores) or not len(background_scores):
        return np.nan
    ordered = np.sort(background_scores)
    beaten = ordered.searchsorted(synapse_scores, "left") + ordered.searchsorted(synapse_scores, "right")
    return float(beaten.mean() / (2 * len(ordered)))
