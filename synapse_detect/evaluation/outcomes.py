"""Each hit, miss and false detection of the held-out folds, and the training examples that it resembles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from synapse_detect.evaluation.nested import Fold
from synapse_detect.evaluation.stage_recall import is_accepted, own_marks
from synapse_detect.model.core import pictures
from synapse_detect.training.fit import Fitter
from synapse_detect.training.ranking import MATCH_RADIUS_NM

OUTCOMES = ("hit", "miss", "false")
CASES_PER_OUTCOME = 12
LIKE_SHOWN, LIKE_SEARCHED = 2, 16
_LOCAL = ["block", "block_y_nm", "block_x_nm"]


class Case(NamedTuple):
    """One row of the outcomes, with uint8 patches of it and of its nearest training examples."""

    facts: dict[str, object]
    picture: np.ndarray
    like_synapses: np.ndarray
    like_background: np.ndarray


def outcomes_table(fold: Fold, gaps_nm: pd.DataFrame) -> pd.DataFrame:
    """A row for each accepted detection and each missed mark. `gaps_nm` is from `funnel.trace`."""
    material, sites = fold.trial.held_out.material, fold.trial.held_out.sites
    ranking, site, claimed = fold.judged
    accepted, ours = is_accepted(fold), own_marks(fold).cpu().numpy()
    is_missed = ~np.isin(ours, claimed[accepted])
    centres, missed = sites.centres[site[accepted]], ours[is_missed]
    to_mark_nm = material.to_global(centres) - material.to_global(material.marks[claimed[accepted]])
    is_hit = ranking.is_hit[accepted]
    detections = {
        "outcome": np.where(is_hit, "hit", "false"),
        "score": ranking.scores[accepted],
        "to_mark_nm": np.where(is_hit, to_mark_nm.norm(dim=1).cpu().numpy(), np.nan),
        "site": site[accepted],
    }
    low_scores = pd.Series(ranking.scores[ranking.is_hit], claimed[ranking.is_hit]).reindex(missed).to_numpy()
    is_lost = gaps_nm[is_missed] > MATCH_RADIUS_NM
    cause = np.select(
        [~np.isnan(low_scores), is_lost["candidates"], is_lost["first_pass"]],
        ["scored below the threshold", "had no candidate nearby", "fell at the first pass"],
        "lost to a detection nearby",
    )
    misses = {"outcome": "miss", "score": low_scores, "cause": cause, "site": -1}
    table = pd.concat([pd.DataFrame(detections), pd.DataFrame(misses)], ignore_index=True)

    points = torch.cat([centres, material.marks[missed]])
    origins, names = material.origins(points)
    file, z, y, x = origins.cpu().double().numpy().T
    place = {"image": np.array(names)[file.astype(int)], "z": z.astype(int), "y": y.round(1), "x": x.round(1)}
    table[_LOCAL] = points.cpu().numpy()
    return pd.DataFrame(place).join(table).assign(fold=fold.number + 1, threshold=fold.choice.threshold)


def without_internals(outcomes: pd.DataFrame) -> pd.DataFrame:
    return outcomes.drop(columns=[*_LOCAL, "site"])


def gallery(fitter: Fitter, folds: Sequence[Fold], outcomes: pd.DataFrame) -> list[Case]:
    """Of each outcome, cases spread evenly from the highest score to the lowest. `folds` are one repeat."""
    cases = []
    for outcome in OUTCOMES:
        ranked = outcomes[outcomes["outcome"] == outcome].sort_values("score", ascending=False, kind="stable")
        shown = np.linspace(0, len(ranked) - 1, min(len(ranked), CASES_PER_OUTCOME)).round().astype(int)
        cases += [_case(fitter, folds[row["fold"] - 1], row) for row in ranked.iloc[shown].to_dict("records")]
    return cases


def _case(fitter: Fitter, fold: Fold, row: dict) -> Case:
    scene, model = fitter.material.scene, fold.trial.fit.model
    point = fitter.material.marks.new_tensor([[row[name] for name in _LOCAL]])
    # A miss may have no candidate, so its mark is described in its place.
    is_miss = row["site"] < 0
    site = (
        model.describer.look(scene, point)
        if is_miss
        else fold.trial.held_out.sites.take(torch.tensor([row["site"]]))
    )
    vectors = model.describer.detection_vectors(fitter.material.scene, site)
    like = model.neighbours(vectors, LIKE_SEARCHED)

    def distinct(ids: Tensor) -> np.ndarray:
        """One mark gives several examples, which look the same."""
        examples = model.examples.take(ids[0])
        is_repeat = pd.DataFrame(examples.origins.cpu().numpy().round()).duplicated().to_numpy()
        return examples.pictures.cpu().numpy()[~is_repeat][:LIKE_SHOWN]

    picture = pictures(scene, point)[0].cpu().numpy()
    return Case(row, picture, distinct(like.synapse_ids), distinct(like.background_ids))
