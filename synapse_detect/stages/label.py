"""Decide which candidates teach what."""

from typing import NamedTuple

from torch import Tensor

from synapse_detect.config import LabelSettings
from synapse_detect.geometry.neighbours import nearest_within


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


def looks_unmarked(synapse_scores: Tensor, background_scores: Tensor) -> Tensor:
    """(b,) bool: the background that scores as high as a typical marked synapse, and so probably is one."""
    return background_scores > synapse_scores.quantile(0.25)
