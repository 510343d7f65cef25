"""Points that lie near each other in one layer: as tensors for the stages, and as tables of any extent."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from synapse_detect import kernels


class Nearest(NamedTuple):
    """For each query. Where nothing is in reach the distance is infinite, and the index means nothing."""

    at: Any
    distance: Any

    @property
    def is_found(self) -> Any:
        return self.distance < np.inf


def nearest_within(queries: Tensor, points: Tensor, radius_nm: float) -> Nearest:
    """(q, 3) and (m, 3) points -> the nearest point of each query's layer."""
    query, point = kernels.neighbours_within(queries, points, max(radius_nm, 1e-3))
    gap = (queries[query] - points[point]).norm(dim=1)
    distance = queries.new_full((len(queries),), torch.inf).scatter_reduce_(0, query, gap, "amin")
    at = query.new_zeros(len(queries)).scatter_reduce_(0, query, point * (gap == distance[query]), "amax")
    return Nearest(at, distance)


def gap_to_better(points: Tensor, scores: Tensor, radius_nm: float) -> Tensor:
    """(m,) distance to the nearest point with a better score, or inf if none lies within `radius_nm`."""
    weaker, better = kernels.neighbours_within(points, points, max(radius_nm, 1e-3))
    is_better = (scores[better] > scores[weaker]) | (scores[better] == scores[weaker]) & (better < weaker)
    gap_nm = (points[weaker] - points[better]).norm(dim=1).where(is_better, torch.inf)
    return torch.full_like(scores, torch.inf).scatter_reduce_(0, weaker, gap_nm, "amin")


def row_pairs(queries: np.ndarray, rows: np.ndarray, radius: float) -> tuple[np.ndarray, ...]:
    """The query, the row and the distance of each pair within `radius`.

    Rows end in y and x. The whole numbers before those, such as image and layer, must be equal in a pair.
    """
    from scipy.spatial import KDTree  # SciPy is slow to import, and single layers never need it.

    # Spread out, the layers share one tree, and no search reaches from one into another.
    spread = np.r_[np.full(rows.shape[1] - 2, 2 * radius), 1, 1]
    found = KDTree(queries * spread).sparse_distance_matrix(
        KDTree(rows * spread), radius, output_type="ndarray"
    )
    return found["i"], found["j"], found["v"]


def nearest_row(queries: np.ndarray, rows: np.ndarray, radius: float) -> Nearest:
    """The nearest of each query's `row_pairs`."""
    query, row, gap = row_pairs(queries, rows, radius)
    order = np.lexsort((row, gap))
    best = order[np.unique(query[order], return_index=True)[1]]
    at, distance = np.zeros(len(queries), int), np.full(len(queries), np.inf)
    at[query[best]], distance[query[best]] = row[best], gap[best]
    return Nearest(at, distance)
