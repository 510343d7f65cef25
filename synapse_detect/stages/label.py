"""Decide which candidates teach what."""

from typing import NamedTuple

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.config import LabelSettings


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
    nearest, distance = nearest_within(candidates, marks, settings.background_beyond_nm)
    is_background = nearest < 0
    if settings.doubt_unmarked:
        is_background &= nearest_within(candidates, marks_nearby, settings.synapse_within_nm)[0] < 0
    return Labels(nearest, distance <= settings.synapse_within_nm, is_background)


def nearest_within(queries: Tensor, points: Tensor, radius_nm: float) -> tuple[Tensor, Tensor]:
    """(q, 3) -> (q,) index of the nearest point of the same layer and its distance; -1 and inf for none."""
    query, point = kernels.neighbours_within(queries, points, max(radius_nm, 1e-3))
    gap = (queries[query] - points[point]).norm(dim=1)
    distance = queries.new_full((len(queries),), torch.inf).scatter_reduce_(0, query, gap, "amin")
    nearest = query.new_full((len(queries),), -1)
    return nearest.scatter_reduce_(0, query, point.where(gap == distance[query], -1), "amax"), distance


def looks_unmarked(synapse_scores: Tensor, background_scores: Tensor) -> Tensor:
    """(b,) bool: the background that scores as high as a typical marked synapse, and so probably is one."""
    return background_scores > synapse_scores.quantile(0.25)
