"""What each stage leaves of a held-out fold, and how far that lies from the marks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from synapse_detect.evaluation.nested import Fold

STAGES = ("keypoints", "filtered", "converged", "candidates", "first_pass", "detections")
CLOSE_NM, FARTHEST_NM = 100.0, 300.0


def own_marks(fold: Fold) -> Tensor:
    """(s,) indices of the marks on which the fold is tested."""
    held_out = fold.trial.held_out
    return held_out.counts(held_out.data.to_global(held_out.data.marks)).nonzero()[:, 0]


def is_accepted(fold: Fold) -> np.ndarray:
    """(d,) bool, for the detections of `fold.judged`."""
    return fold.judged.ranking.scores >= fold.choice.threshold


def trace(fold: Fold) -> tuple[pd.Series, pd.DataFrame]:
    """The points left after each stage; and each mark's distance to the nearest, inf beyond `FARTHEST_NM`."""
    held_out = fold.trial.held_out
    data, embedded, funnel = held_out.data, held_out.embedded, held_out.fit.funnel
    marks = data.to_global(data.marks[own_marks(fold)])
    # The margins of blocks overlap, and would count their points twice.
    early = [data.frames.in_cores(points) for points in funnel]
    accepted = embedded.centres[fold.judged.rows[is_accepted(fold)]]
    stages = [*early, embedded.centres if embedded.wholes else funnel.candidates[embedded.ids], accepted]
    places = dict(zip(STAGES, map(data.to_global, stages), strict=True))
    counts = {stage: int(held_out.counts(points).sum()) for stage, points in places.items()}
    gaps_nm = {
        stage: data.nearest(marks, points, FARTHEST_NM).distance.tolist() for stage, points in places.items()
    }
    return pd.Series(counts | {"detections": len(accepted)}), pd.DataFrame(gaps_nm)


def funnel_table(counts: Sequence[pd.Series], gaps_nm: pd.DataFrame, match_nm: float) -> pd.DataFrame:
    shares = {f"marks_within_{nm:.0f}_nm": (gaps_nm <= nm).mean() for nm in (CLOSE_NM, match_nm)}
    return pd.DataFrame({"points": sum(counts), **shares}).rename_axis("stage").reset_index()


def candidate_scores(fold: Fold) -> tuple[np.ndarray, np.ndarray]:
    """The classifier's score for the candidate nearest to each mark, and for each background candidate.

    What the first pass dropped, and a mark without any candidate, tie below all scores.
    """
    held_out = fold.trial.held_out
    data, passed = held_out.data, held_out.candidates[fold.choice.k]
    places, marks = map(data.to_global, (held_out.fit.funnel.candidates, data.marks))
    scores = np.full(len(places), -np.inf)
    scores[passed["id"]] = passed["score"]
    reach_nm = data.settings.label.background_beyond_nm
    if data.settings.is_whole:  # Only what the votes add up to is classified.
        places, scores = data.to_global(held_out.embedded.centres), passed["score"]
        reach_nm = data.settings.whole.background_beyond_nm
    own = data.nearest(marks[own_marks(fold)], places, data.match_radius_nm)
    is_far = ~data.nearest(places, marks, reach_nm).is_found
    at_marks = np.where(own.is_found.cpu().numpy(), np.append(scores, 0)[own.at.cpu().numpy()], -np.inf)
    return at_marks, scores[(is_far & held_out.counts(places)).cpu().numpy()]
