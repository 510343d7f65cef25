"""What each stage leaves of a held-out fold, and how far that lies from the marks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from synapse_detect.evaluation.nested import Fold
from synapse_detect.stages.label import nearest_within
from synapse_detect.training.ranking import MATCH_RADIUS_NM

STAGES = ("keypoints", "filtered", "converged", "candidates", "first_pass", "detections")
CLOSE_NM, FARTHEST_NM = 100.0, 300.0
UNSCORED = -1.0


def own_marks(fold: Fold) -> Tensor:
    """(s,) indices of the marks on which the fold is tested."""
    held_out = fold.trial.held_out
    return held_out.counts(held_out.material.to_global(held_out.material.marks)).nonzero()[:, 0]


def is_accepted(fold: Fold) -> np.ndarray:
    """(d,) bool, for the detections of `fold.judged`."""
    return fold.judged.ranking.scores >= fold.choice.threshold


def trace(fold: Fold) -> tuple[pd.Series, pd.DataFrame]:
    """The points left after each stage; and each mark's distance to the nearest, inf beyond `FARTHEST_NM`."""
    held_out = fold.trial.held_out
    material, sites = held_out.material, held_out.sites
    marks = material.to_global(material.marks[own_marks(fold)])
    # The margins of blocks overlap, and would count their points twice.
    early = [material.frames.in_cores(points) for points in fold.trial.fit.funnel]
    accepted = sites.centres[fold.judged.sites[is_accepted(fold)]]
    places = dict(zip(STAGES, map(material.to_global, [*early, sites.points, accepted]), strict=True))
    counts = {stage: int(held_out.counts(points).sum()) for stage, points in places.items()}
    gaps_nm = {
        stage: nearest_within(marks, points, FARTHEST_NM)[1].tolist() for stage, points in places.items()
    }
    return pd.Series(counts | {"detections": len(accepted)}), pd.DataFrame(gaps_nm)


def funnel_table(counts: Sequence[pd.Series], gaps_nm: pd.DataFrame) -> pd.DataFrame:
    shares = {f"marks_within_{nm:.0f}_nm": (gaps_nm <= nm).mean() for nm in (CLOSE_NM, MATCH_RADIUS_NM)}
    return pd.DataFrame({"points": sum(counts), **shares}).rename_axis("stage").reset_index()


def candidate_scores(fold: Fold) -> tuple[np.ndarray, np.ndarray]:
    """The classifier's score for the candidate nearest to each mark, and for each background candidate.

    What the first pass dropped, and a mark without any candidate, tie below all scores.
    """
    held_out, candidates = fold.trial.held_out, fold.trial.fit.funnel.candidates
    material, settings = held_out.material, held_out.material.settings

    def pick(values: Tensor, index: Tensor) -> Tensor:
        return torch.cat([values, values.new_tensor([UNSCORED])])[index]

    site = nearest_within(candidates, held_out.sites.points, radius_nm=1.0)[0]
    scores = pick(held_out.neighbours.scores(fold.choice.k, settings.classify.rule), site)
    places, marks = material.to_global(candidates), material.to_global(material.marks)
    at_marks = pick(scores, nearest_within(marks[own_marks(fold)], places, MATCH_RADIUS_NM)[0])
    is_far = nearest_within(places, marks, settings.label.background_beyond_nm)[0] < 0
    return at_marks.cpu().numpy(), scores[is_far & held_out.counts(places)].cpu().numpy()
