"""Areas as (m, 4) boxes of y0, x0, y1, x1, which may touch or overlap."""

import numpy as np


def mask_to_boxes(mask: np.ndarray) -> np.ndarray:
    """A box for each run of a row, which goes on through the rows that have the same run."""
    boxes: list[list[int]] = []
    above: dict[tuple[int, int], list[int]] = {}
    for y, row in enumerate(mask):
        runs = np.flatnonzero(np.diff(row, prepend=False, append=False)).reshape(-1, 2).tolist()
        above = {(x0, x1): above.get((x0, x1), [y, x0, y, x1]) for x0, x1 in runs}
        for box in above.values():
            box[2] = y + 1
        boxes += [box for box in above.values() if box[0] == y]
    return np.array(boxes)


def outline(boxes: np.ndarray) -> np.ndarray:
    """(k, 2, 2) the ends, in y and x, of the lines around the boxes. None runs between two of them."""
    ys, xs = np.unique(boxes[:, ::2]), np.unique(boxes[:, 1::2])
    # Cell (i, j) ends at ys[i] and xs[j], so there is an empty one on every side.
    is_inside = np.zeros((len(ys) + 1, len(xs) + 1), bool)
    for rows, columns in zip(ys.searchsorted(boxes[:, ::2]), xs.searchsorted(boxes[:, 1::2]), strict=True):
        is_inside[slice(*rows + 1), slice(*columns + 1)] = True
    level = [[(ys[i], xs[j - 1]), (ys[i], xs[j])] for i, j in np.argwhere(np.diff(is_inside, axis=0))]
    upright = [[(ys[i - 1], xs[j]), (ys[i], xs[j])] for i, j in np.argwhere(np.diff(is_inside, axis=1))]
    return np.reshape([*level, *upright], (-1, 2, 2))


def summed_area(boxes: np.ndarray) -> float:
    """Where boxes overlap, each counts."""
    return float((boxes[:, 2:] - boxes[:, :2]).prod(1).sum())
