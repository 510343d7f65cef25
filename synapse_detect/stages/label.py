"""Decide which candidates teach what."""

from typing import NamedTuple

from torch import Tensor

from synapse_detect.config import LabelSettings, WholeSettings
from synapse_detect.geometry.neighbours import nearest_within, pairs_within
from synapse_detect.stages.votes import SAME_SHEET, SHEET_REACH_NM, on_one_sheet


class Labels(NamedTuple):
    nearest_mark: Tensor
    """(m,) index of the mark that a candidate belongs to, or -1 for one that is far from all."""
    is_synapse: Tensor
    is_background: Tensor


def label(candidates: Tensor, marks: Tensor, marks_nearby: Tensor, settings: LabelSettings) -> Labels:
    """Label (m, 3) candidates by their distance to the (s, 3) converged marks. The ring between is neither.

    `marks_nearby` are the marks of neighbouring layers, moved into the candidates' layers: a synapse often
    goes on where the user stopped clicking.
    """
    nearest = nearest_within(candidates, marks, settings.background_beyond_nm)
    is_background = ~nearest.is_found
    if settings.doubt_unmarked:
        is_background &= ~nearest_within(candidates, marks_nearby, settings.synapse_within_nm).is_found
    is_synapse = nearest.distance <= settings.synapse_within_nm
    return Labels(nearest.at.where(nearest.is_found, -1), is_synapse, is_background)


def label_whole(
    candidates: Tensor, marks: Tensor, normals: Tensor, mark_normals: Tensor, settings: WholeSettings
) -> Labels:
    """The same for one mark on each synapse. All are (..., 3) z, y and x in nanometres.

    What lies on the sheet of a mark's cleft may be the rest of its synapse, and so is no background.
    """
    nearest = nearest_within(candidates, marks, settings.background_beyond_nm, in_depth=True)
    candidate, mark, _ = pairs_within(candidates, marks, SHEET_REACH_NM, in_depth=True)
    affinity = on_one_sheet(candidates[candidate] - marks[mark], normals[candidate], mark_normals[mark])
    is_background = (~nearest.is_found).index_fill(0, candidate[affinity > SAME_SHEET], False)
    is_synapse = nearest.distance <= settings.synapse_within_nm
    return Labels(nearest.at.where(nearest.is_found, -1), is_synapse, is_background)


def looks_unmarked(synapse_scores: Tensor, background_scores: Tensor) -> Tensor:
    """(b,) bool: the background that scores as high as a typical marked synapse, and so probably is one."""
    return background_scores > synapse_scores.flatten().sort().values[synapse_scores.numel() // 4]
