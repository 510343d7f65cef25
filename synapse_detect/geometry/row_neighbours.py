"""Rows of tables that lie near each other, over any extent and without torch."""

from typing import Any, NamedTuple

import numpy as np


class Nearest(NamedTuple):
    """For each query. Where nothing is in reach the distance is infinite, and the index means nothing."""

    at: Any
    distance: Any

    @property
    def is_found(self) -> Any:
        return self.distance < np.inf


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
