"""Find and refine the extrema of a scale space."""

import numpy as np
import torch
from torch import Tensor

from synapse_detect.kernels.cpu.compiling import F32, U64, as_array, compiled
from synapse_detect.kernels.plain import REFINEMENT_STEPS


def scale_space_extrema(differences: Tensor, min_contrast: float, max_edge_ratio: float) -> Tensor:
    if min(differences.shape[1:]) < 3:
        return differences.new_zeros(0, 4)
    return torch.from_numpy(_extrema(as_array(differences), F32(min_contrast), F32(max_edge_ratio)))


@compiled
def _extremes_of_levels(d: np.ndarray, s: int, highest: np.ndarray, lowest: np.ndarray) -> None:
    below, level, above = d[s - 1].ravel(), d[s].ravel(), d[s + 1].ravel()
    for at in range(len(level)):
        a, b, c = below[at], level[at], above[at]
        high, low = (a if a > b else b), (a if a < b else b)
        highest[at], lowest[at] = (high if high > c else c), (low if low < c else c)


@compiled
def _flag_extrema(
    level: np.ndarray, highest: np.ndarray, lowest: np.ndarray, width: int, floor: float, flags: np.ndarray
) -> None:
    """On flat planes and without a branch, so that it vectorises. Flags in the outer columns mean nothing."""
    row = U64(width)
    for corner in range(len(level) - 2 * width - 2):
        at = U64(corner)
        value = level[at + row + U64(1)]
        is_top, is_bottom = value > floor, value < -floor
        for down in (U64(0), row, row + row):
            for across in (U64(0), U64(1), U64(2)):
                is_top &= value >= highest[at + down + across]
                is_bottom &= value <= lowest[at + down + across]
        flags[at + row + U64(1)] = is_top | is_bottom


@compiled
def _refine(
    d: np.ndarray, s: int, y: int, x: int, min_contrast: float, max_edge_ratio: float
) -> tuple[float, float, float]:
    """The refined y, x and level; the level is negative for a rejected point."""
    for _ in range(REFINEMENT_STEPS):
        value = d[s, y, x]
        gs = (d[s + 1, y, x] - d[s - 1, y, x]) / 2
        gy = (d[s, y + 1, x] - d[s, y - 1, x]) / 2
        gx = (d[s, y, x + 1] - d[s, y, x - 1]) / 2
        ss = d[s + 1, y, x] + d[s - 1, y, x] - 2 * value
        yy = d[s, y + 1, x] + d[s, y - 1, x] - 2 * value
        xx = d[s, y, x + 1] + d[s, y, x - 1] - 2 * value
        sy = (d[s + 1, y + 1, x] - d[s + 1, y - 1, x] - d[s - 1, y + 1, x] + d[s - 1, y - 1, x]) / 4
        sx = (d[s + 1, y, x + 1] - d[s + 1, y, x - 1] - d[s - 1, y, x + 1] + d[s - 1, y, x - 1]) / 4
        yx = (d[s, y + 1, x + 1] - d[s, y + 1, x - 1] - d[s, y - 1, x + 1] + d[s, y - 1, x - 1]) / 4
        # Cramer's rule, with the cofactors of the symmetric Hessian.
        css, csy, csx = yy * xx - yx * yx, sx * yx - sy * xx, sy * yx - sx * yy
        cyy, cyx, cxx = ss * xx - sx * sx, sy * sx - ss * yx, ss * yy - sy * sy
        determinant = ss * css + sy * csy + sx * csx
        if abs(determinant) < 1e-30:
            break
        ds = -(css * gs + csy * gy + csx * gx) / determinant
        dy = -(csy * gs + cyy * gy + cyx * gx) / determinant
        dx = -(csx * gs + cyx * gy + cxx * gx) / determinant
        longest = max(abs(ds), abs(dy), abs(dx))
        if longest < 0.5:
            strong = abs(value + 0.5 * (gs * ds + gy * dy + gx * dx)) >= min_contrast
            if strong and (yy + xx) ** 2 * max_edge_ratio < (max_edge_ratio + 1) ** 2 * css:
                return y + dy, x + dx, s + ds
            break
        if longest > 1e6:
            break
        s, y, x = s + round(ds), y + round(dy), x + round(dx)
        if not (0 < s < d.shape[0] - 1 and 0 < y < d.shape[1] - 1 and 0 < x < d.shape[2] - 1):
            break
    return 0.0, 0.0, -1.0


@compiled
def _extrema(differences: np.ndarray, min_contrast: float, max_edge_ratio: float) -> np.ndarray:
    count, levels, height, width = differences.shape
    highest, lowest = np.empty(height * width, F32), np.empty(height * width, F32)
    words = np.zeros(height * width // 8 + 1, U64)  # Flags are rare, so they are skipped eight at a time.
    flags = words.view(np.uint8)
    found = [0.0][:0]
    for n in range(count):
        d = differences[n]
        for s in range(1, levels - 1):
            _extremes_of_levels(d, s, highest, lowest)
            _flag_extrema(d[s].ravel(), highest, lowest, width, min_contrast * F32(0.5), flags)
            for word in np.flatnonzero(words):
                for at in range(8 * word, 8 * word + 8):
                    if flags[at] and 0 < at % width < width - 1:
                        y, x, level = _refine(d, s, at // width, at % width, min_contrast, max_edge_ratio)
                        if level >= 0:
                            found.extend((float(n), y, x, level))
    return np.array(found, F32).reshape(-1, 4)
