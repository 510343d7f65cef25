"""Points that lie near each other: as tensors for the stages, and as tables of any extent."""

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


def pairs_within(
    queries: Tensor, points: Tensor, radius_nm: float, in_depth: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """(q, 3) and (m, 3) -> the query, the point and the distance of each pair within the radius.

    The first column is a layer, which a pair shares. `in_depth`, it is z in nanometres.
    """
    radius_nm = max(radius_nm, 1e-3)
    if not in_depth:
        query, point = kernels.neighbours_within(queries, points, radius_nm)
        return query, point, (queries[query] - points[point]).norm(dim=1)
    # Cut into slices as thick as the radius, a pair lies in one slice or in two that touch.
    sliced, own = (
        torch.column_stack([(part[:, 0] / radius_nm).floor(), part[:, 1:]]) for part in (points, queries)
    )
    touching = torch.eye(3, device=own.device)[0] * torch.arange(-1, 2, device=own.device)[:, None]
    query, point = kernels.neighbours_within((own[:, None] + touching).flatten(0, 1), sliced, radius_nm)
    gap_nm = (queries[query // 3] - points[point]).norm(dim=1)
    is_near = gap_nm <= radius_nm
    return query[is_near] // 3, point[is_near], gap_nm[is_near]


def nearest_within(queries: Tensor, points: Tensor, radius_nm: float, in_depth: bool = False) -> Nearest:
    """The nearest of each query's `pairs_within`."""
    query, point, gap = pairs_within(queries, points, radius_nm, in_depth)
    distance = queries.new_full((len(queries),), torch.inf).scatter_reduce_(0, query, gap, "amin")
    at = query.new_zeros(len(queries)).scatter_reduce_(0, query, point * (gap == distance[query]), "amax")
    return Nearest(at, distance)


def gap_to_better(points: Tensor, scores: Tensor, radius_nm: float, in_depth: bool = False) -> Tensor:
    """(m,) distance to the nearest point with a better score, or inf if none lies within `radius_nm`."""
    weaker, better, gap_nm = pairs_within(points, points, radius_nm, in_depth)
    is_better = (scores[better] > scores[weaker]) | (scores[better] == scores[weaker]) & (better < weaker)
    return torch.full_like(scores, torch.inf).scatter_reduce_(
        0, weaker, gap_nm.where(is_better, torch.inf), "amin"
    )


def row_pairs(queries: np.ndarray, rows: np.ndarray, radius: float, axes: int = 2) -> tuple[np.ndarray, ...]:
    """The query, the row and the distance of each pair within `radius`.

    Rows end in `axes` coordinates. Whole numbers before those, such as the image, are equal in a pair.
    """
    from scipy.spatial import KDTree  # SciPy is slow to import, and single layers never need it.

    # Spread out, the layers share one tree, and no search reaches from one into another.
    spread = np.r_[np.full(rows.shape[1] - axes, 2 * radius), np.ones(axes)]
    found = KDTree(queries * spread).sparse_distance_matrix(
        KDTree(rows * spread), radius, output_type="ndarray"
    )
    return found["i"], found["j"], found["v"]


def nearest_row(queries: np.ndarray, rows: np.ndarray, radius: float, axes: int = 2) -> Nearest:
    """The nearest of each query's `row_pairs`."""
    query, row, gap = row_pairs(queries, rows, radius, axes)
    order = np.lexsort((row, gap))
    best = order[np.unique(query[order], return_index=True)[1]]
    at, distance = np.zeros(len(queries), int), np.full(len(queries), np.inf)
    at[query[best]], distance[query[best]] = row[best], gap[best]
    return Nearest(at, distance)
