"""Reduce converged points to candidates."""

import heapq
import math
from collections import defaultdict

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.config import ClusterSettings


def cluster(points: Tensor, darkness: Tensor, settings: ClusterSettings) -> Tensor:
    """(m, 3) points and the (m,) darkness around them -> (c, 3) candidates. Layers never mix."""
    if not len(points):
        return points
    if settings.method == "farthest-point":
        return points[farthest_point_centres(points, settings.distance_nm, settings.seed)]
    if settings.method == "complete":
        clusters = complete_linkage(points, settings.distance_nm)
        darkest = _argmin_by_group(-darkness, clusters, len(points))
        return points[darkest[darkest < len(points)]]
    return merge_closest_pairs(points, settings.distance_nm, weighted=settings.method == "weighted-mean")


def _least_by_group(values: Tensor, groups: Tensor, count: int, empty: float) -> Tensor:
    return values.new_full((count,), empty).scatter_reduce_(0, groups, values, "amin")


def _argmin_by_group(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """(count,) index of each group's least value: the first among equals; `len(values)` if it has none."""
    least, index = (
        _least_by_group(values, groups, count, math.inf),
        torch.arange(len(values), device=values.device),
    )
    return _least_by_group(index.where(values == least[groups], len(values)), groups, count, len(values))


def complete_linkage(points: Tensor, limit: float) -> Tensor:
    """(m, 3) -> (m,) cluster of each point, named by its first member. No two members are beyond `limit`."""
    return kernels.link_completely(points, kernels.neighbours_within(points, points, limit))


def farthest_point_centres(points: Tensor, separation: float, seed: int) -> Tensor:
    """(m, 3) -> (m,) bool: the centres of Gonzalez's 1985 traversal of each layer, stopped at `separation`.

    With d the distance to the nearest centre, a point is safe to add when no point q that comes before it
    (larger d, or equal d and a lower index) is closer to it than d(q). Each round adds all such points among
    those with d above half the largest, which keeps the neighbour searches local.
    """
    index = torch.arange(len(points), device=points.device)
    _, layer, sizes = points[:, 0].unique(return_inverse=True, return_counts=True)
    seeded = layer.argsort(stable=True)[sizes.cumsum(0) - sizes + seed % sizes]
    is_centre = torch.zeros_like(index, dtype=torch.bool).index_fill_(0, seeded, True)
    distance = (points - points[seeded[layer]]).norm(dim=1)
    while (reach := float(distance.max())) > separation:
        far = (distance > max(separation, reach / 2)).nonzero()[:, 0]
        # Within a cell this small, the best point rules out the others, so only it can be added.
        _, cell = kernels.grid_keys(points[far], reach / 3).unique(return_inverse=True)
        best = far[_argmin_by_group(-distance[far], cell, int(cell.max()) + 1)]
        query, other = kernels.neighbours_within(points[best], points, reach)
        gap = (points[best[query]] - points[other]).norm(dim=1)
        theirs, ours = distance[other], distance[best[query]]
        comes_first = (theirs > ours) | (theirs == ours) & (other < best[query])
        blocked = torch.zeros_like(best, dtype=torch.bool).index_fill_(
            0, query[comes_first & (gap < theirs)], True
        )
        is_centre[best[~blocked]] = True
        distance.scatter_reduce_(0, other, gap.masked_fill(blocked[query], math.inf), "amin")
    return is_centre


def merge_closest_pairs(points: Tensor, limit: float, weighted: bool) -> Tensor:
    """(m, 3) -> (c, 3): replace the closest pair by its mean until no pair is closer than `limit`.

    A mean can land nearer to a third point than either parent was, so there is no parallel form, and this
    runs on the CPU for every device.
    """
    alive: dict[int, tuple[float, float, float, int]] = {}
    cells: defaultdict[tuple[float, float, float], list[int]] = defaultdict(list)
    pairs: list[tuple[float, int, int]] = []

    def add(name: int, layer: float, y: float, x: float, weight: int) -> None:
        row, column = y // limit, x // limit
        for near_row in (row - 1, row, row + 1):
            for near_column in (column - 1, column, column + 1):
                for other in cells.get((layer, near_row, near_column), ()):
                    if other in alive and (gap := math.dist((y, x), alive[other][1:3])) < limit:
                        heapq.heappush(pairs, (gap, other, name))
        alive[name] = (layer, y, x, weight)
        cells[layer, row, column].append(name)

    for name, (layer, y, x) in enumerate(points.tolist()):
        add(name, layer, y, x, 1)
    while pairs:
        _, one, other = heapq.heappop(pairs)
        if one in alive and other in alive:
            (layer, y, x, weight), (_, other_y, other_x, other_weight) = alive.pop(one), alive.pop(other)
            share = other_weight / (weight + other_weight) if weighted else 0.5
            name += 1
            add(name, layer, y + share * (other_y - y), x + share * (other_x - x), weight + other_weight)
    return points.new_tensor([point[:3] for point in alive.values()])
