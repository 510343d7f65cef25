"""Points that lie near each other, as tensors for the stages."""

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.geometry.row_neighbours import Nearest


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
