"""Each hit, miss and false detection of the held-out folds, as a table, as a gallery and in the tissue."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch.nn import functional as F

from synapse_detect.evaluation.nested import Fold
from synapse_detect.evaluation.stage_recall import is_accepted, own_marks
from synapse_detect.geometry.blocks import Block
from synapse_detect.model import pictures

OUTCOMES = ("hit", "miss", "false")
CASES_PER_OUTCOME = 12
LIKE_SHOWN = 2
VIEWS = 4
BESIDE_NM, VIEW_DEPTH_NM = (-120, -60, 0, 60, 120), 150
_LOCAL = ["block", "block_y_nm", "block_x_nm"]


class Case(NamedTuple):
    """One row of the outcomes, with uint8 patches of it and of its nearest training examples."""

    facts: dict[str, object]
    picture: np.ndarray
    like_synapses: np.ndarray
    like_background: np.ndarray
    layers_beside: dict[int, np.ndarray]
    """For a whole synapse, patches above and below it, by their depth in nanometres."""


class View(NamedTuple):
    """One block. All positions are nanometres from its corner."""

    block: Block
    marks_yx: np.ndarray
    detections_yx: np.ndarray
    fold_boxes: np.ndarray
    """(folds, 2, 2): the least and the greatest y and x, infinite at the outside."""


def outcomes_table(fold: Fold, gaps_nm: pd.DataFrame) -> pd.DataFrame:
    """A row for each accepted detection and each missed mark. `gaps_nm` is from `stage_recall.trace`."""
    data, embedded = fold.trial.held_out.data, fold.trial.held_out.embedded
    ranking, rows, claimed = fold.judged[:3]
    accepted, ours = is_accepted(fold), own_marks(fold).cpu().numpy()
    is_missed = ~np.isin(ours, claimed[accepted])
    centres, missed = embedded.centres[rows[accepted]], ours[is_missed]
    to_mark_nm = data.to_global(centres) - data.to_global(data.marks[claimed[accepted]])
    is_hit = ranking.is_hit[accepted]
    detections = {
        "outcome": np.where(is_hit, "hit", "false"),
        "score": ranking.scores[accepted],
        "to_mark_nm": np.where(is_hit, to_mark_nm.norm(dim=1).cpu().numpy(), np.nan),
        "mark_id": pd.Series(data.mark_ids[claimed[accepted]], dtype="Int64").where(is_hit),
        "row": rows[accepted],
    }
    low_scores = pd.Series(ranking.scores[ranking.is_hit], claimed[ranking.is_hit]).reindex(missed).to_numpy()
    is_lost = gaps_nm[is_missed] > data.match_radius_nm
    cause = np.select(
        [~np.isnan(low_scores), is_lost["candidates"], is_lost["first_pass"]],
        ["scored below the threshold", "had no candidate nearby", "fell at the first pass"],
        "lost to a detection nearby",
    )
    misses = {"outcome": "miss", "score": low_scores, "cause": cause, "mark_id": data.mark_ids[missed]}
    table = pd.concat([pd.DataFrame(detections), pd.DataFrame(misses)], ignore_index=True)

    points = torch.cat([centres, data.marks[missed]])
    table[_LOCAL] = points.cpu().numpy()
    table = table.assign(fold=fold.number + 1, threshold=fold.choice.threshold)
    return data.locate(points).round(1).join(table)


def without_internals(outcomes: pd.DataFrame) -> pd.DataFrame:
    return outcomes.drop(columns=[*_LOCAL, "row"])


def gallery(folds: Sequence[Fold], outcomes: pd.DataFrame) -> list[Case]:
    """Of each outcome, cases spread evenly from the highest score to the lowest. `folds` are one repeat."""
    cases = []
    for outcome in OUTCOMES:
        ranked = outcomes[outcomes["outcome"] == outcome].sort_values("score", ascending=False, kind="stable")
        shown = np.linspace(0, len(ranked) - 1, min(len(ranked), CASES_PER_OUTCOME)).round().astype(int)
        cases += [_case(folds[row["fold"] - 1], row) for row in ranked.iloc[shown].to_dict("records")]
    return cases


def _case(fold: Fold, row: dict) -> Case:
    data, (model, _), _, embedded, _ = fold.trial.held_out
    point = data.marks.new_tensor([[row[name] for name in _LOCAL]])
    if row["outcome"] == "miss":  # It may have no candidate, so its mark is described in its place.
        vector = model.embed_clicks(data.scene, point, point[:0])[0][0, 0]
    else:
        vector = embedded.vectors[int(row["row"])]
    like = model.explain(vector, LIKE_SHOWN)
    by_class = (
        [other.picture for other in like if other.origin.is_synapse == kind] for kind in (True, False)
    )
    synapses, background = map(np.array, by_class)
    beside = {}
    if (volume := data.scene.volume) is not None:
        places = volume.to_places(point) + F.pad(point.new_tensor(BESIDE_NM)[:, None], (0, 2))
        beside = dict(
            zip(BESIDE_NM, pictures(data.scene, volume.to_points(places)).cpu().numpy(), strict=True)
        )
    return Case(row, pictures(data.scene, point)[0].cpu().numpy(), synapses, background, beside)


def busiest_views(folds: Sequence[Fold], outcomes: pd.DataFrame) -> list[View]:
    """The blocks with the most marks, however well they went. `folds` are one repeat."""
    data = folds[0].trial.held_out.data
    marks = data.marks.cpu().numpy()
    boxes = np.reshape([fold.trial.held_out.box for fold in folds], (-1, 2, 2))
    detections = outcomes[outcomes["outcome"] != "miss"]

    def shown(points: np.ndarray, number: int) -> np.ndarray:
        """A whole synapse reaches into the layers beside its centre."""
        is_shown = points[:, 0] == number
        if (volume := data.scene.volume) is not None:
            z_nm = volume.z_nm.cpu().numpy()
            is_shown = np.abs(z_nm[points[:, 0].astype(int)] - z_nm[number]) <= VIEW_DEPTH_NM
        return points[is_shown, 1:]

    return [
        View(
            data.blocks[number],
            shown(marks, number),
            shown(detections[_LOCAL].to_numpy(), number),
            boxes - data.frames.origins[number].cpu().numpy(),
        )
        for number in sorted(pd.Series(marks[:, 0].astype(int)).value_counts().index[:VIEWS])
    ]
