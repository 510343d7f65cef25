"""Points among points."""

import numba
import numpy as np
import torch
from torch import Tensor

from synapse_detect.kernels import plain
from synapse_detect.kernels.cpu.compiling import F32, as_array, compiled
from synapse_detect.kernels.plain import GRID_STRIDE


def neighbours_within(queries: Tensor, points: Tensor, radius: float) -> Tensor:
    keys = plain.grid_keys(points, radius).numpy()
    query_keys = keys if queries is points else plain.grid_keys(queries, radius).numpy()
    order = keys.argsort(kind="stable")
    pairs = _neighbours(as_array(queries), query_keys, as_array(points)[order], keys[order], order, radius**2)
    return torch.from_numpy(pairs)


@compiled
def _neighbours(
    queries: np.ndarray,
    query_keys: np.ndarray,
    points: np.ndarray,
    keys: np.ndarray,
    names: np.ndarray,
    radius_squared: float,
) -> np.ndarray:
    begins, ends = np.empty((2, 3, len(queries)), np.int64)
    for row in range(3):
        begins[row] = np.searchsorted(keys, query_keys + (row - 1) * GRID_STRIDE - 1)
        ends[row] = np.searchsorted(keys, query_keys + (row - 1) * GRID_STRIDE + 2)
    pairs = np.empty((2, (ends - begins).sum()), np.int64)
    found, limit = 0, queries.dtype.type(radius_squared)
    for query in range(len(queries)):
        for row in range(3):
            for at in range(begins[row, query], ends[row, query]):
                dy, dx = queries[query, 1] - points[at, 1], queries[query, 2] - points[at, 2]
                pairs[0, found], pairs[1, found] = query, names[at]
                found += dy * dy + dx * dx <= limit
    return pairs[:, :found]


def link_completely(points: Tensor, pairs: Tensor) -> Tensor:
    places = as_array(points)
    first, second, distances = _distinct_pairs(places, as_array(pairs))
    # A stable order, or the other layers of a batch could decide a tie. This is the quick way to one.
    order = np.sort(distances.view(np.int32).astype(np.int64) << 32 | np.arange(len(first)))
    return torch.from_numpy(_link_completely(places, first, second, order & 0xFFFFFFFF))


@numba.njit(inline="always")
def _squared_gap(points: np.ndarray, one: int, other: int) -> np.float32:
    """Summed in float64, so that a fused multiplication cannot change it."""
    dy, dx = np.float64(points[one, 1] - points[other, 1]), np.float64(points[one, 2] - points[other, 2])
    return F32(dy * dy + dx * dx)


@compiled
def _distinct_pairs(points: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    is_kept = pairs[0] < pairs[1]
    first, second = pairs[0][is_kept], pairs[1][is_kept]
    return first, second, np.array([_squared_gap(points, first[at], second[at]) for at in range(len(first))])


@compiled
def _link_completely(
    points: np.ndarray, first: np.ndarray, second: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Going through the pairs by distance, two clusters merge at the pair of their farthest members."""
    clusters, following = np.arange(len(points)), np.full(len(points), -1)
    for pair in order:
        kept, gone = clusters[first[pair]], clusters[second[pair]]
        kept, gone, reach = min(kept, gone), max(kept, gone), _squared_gap(points, first[pair], second[pair])
        one, last, is_farthest = kept, kept, kept != gone
        while is_farthest and one >= 0:
            other = gone
            while is_farthest and other >= 0:
                is_farthest, other = _squared_gap(points, one, other) <= reach, following[other]
            one, last = following[one], one
        if is_farthest:
            following[last] = gone
            while gone >= 0:
                clusters[gone], gone = kept, following[gone]
    return clusters
