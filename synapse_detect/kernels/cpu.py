"""CPU bodies of the primitives, in OpenCV and Numba. `plain` says what each one computes.

They run on one thread and release the GIL: whole blocks are spread over the cores instead.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cv2
import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.kernels import plain
from synapse_detect.kernels.plain import GRID_STRIDE, REFINEMENT_STEPS

FAST_MATH = {"nsz", "arcp", "contract", "afn", "reassoc"}  # All but the promise of no NaN and no infinity.
F32, U64 = np.float32, np.uint64  # An unsigned index spares Numba the check for a negative one.


def compiled(body: Callable[..., Any]) -> Any:
    kernel = numba.njit(body, nogil=True, error_model="numpy", fastmath=FAST_MATH)
    # Numba refuses to cache where both the install and the home folder are read-only.
    with suppress(RuntimeError):
        kernel.enable_caching()
    return kernel


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy())


def shrink(layers: Tensor, factor: float) -> Tensor:
    if layers.dtype not in (torch.uint8, torch.uint16):
        layers = layers.float()
    result = torch.empty(len(layers), *(plain.shrunk_length(side, factor) for side in layers.shape[1:]))
    _shrink(_array(layers), float(factor), result.numpy())
    return result


@compiled
def _area_weights(length: int, shrunk_length: int, factor: float) -> tuple[np.ndarray, np.ndarray]:
    taps = int(factor) if factor == int(factor) else math.ceil(factor) + 1
    source = np.empty((taps, shrunk_length), np.uint32)
    weight = np.empty((taps, shrunk_length), F32)
    for tap in range(taps):
        for i in range(shrunk_length):
            at = int(i * factor) + tap
            source[tap, i] = min(at, length - 1)
            weight[tap, i] = max(0.0, min(at + 1, (i + 1) * factor) - max(at, i * factor)) / factor
    return source, weight


@compiled
def _shrink(layers: np.ndarray, factor: float, result: np.ndarray) -> None:
    count, height, width = result.shape
    rows, row_weights = _area_weights(layers.shape[1], height, factor)
    columns, column_weights = _area_weights(layers.shape[2], width, factor)
    line = np.empty(layers.shape[2], F32)
    for n in range(count):
        for y in range(height):
            first = layers[n, rows[0, y]]
            for x in range(len(line)):
                line[x] = F32(first[x])
            for tap in range(1, len(rows)):
                source, weight = layers[n, rows[tap, y]], row_weights[tap, y]
                for x in range(len(line)):
                    line[x] += weight * (F32(source[x]) - F32(first[x]))
            out = result[n, y]
            if factor == 2 and len(line) > 1:  # The usual case, in a form that vectorises.
                for x in range(width):
                    out[x] = F32(0.5) * (line[2 * x] + line[2 * x + 1])
                continue
            for x in range(width):
                out[x] = line[columns[0, x]]
            for tap in range(1, len(columns)):
                for x in range(width):
                    out[x] += column_weights[tap, x] * (line[columns[tap, x]] - line[columns[0, x]])


def constant_runs(layers: Tensor, length_px: int) -> Tensor:
    found = torch.zeros(layers.shape, dtype=torch.bool)
    for layer, out in zip(_array(layers), found.numpy(), strict=True):
        _constant_runs(layer, length_px, out)
        _constant_runs(layer.T, length_px, out.T)
    return found


@compiled
def _constant_runs(layer: np.ndarray, length_px: int, found: np.ndarray) -> None:
    height, width = layer.shape
    length_px = min(length_px, width)
    # A run that is long enough covers two successive probes, so real texture costs a few looks per row.
    stride = length_px // 2
    for probe in range(0, width - stride, max(stride, 1)):
        for y in range(height):
            value = layer[y, probe]
            if value != layer[y, probe + stride]:
                continue
            begin = end = probe
            while begin > 0 and layer[y, begin - 1] == value and probe - begin < length_px:
                begin -= 1
            while end < width and layer[y, end] == value and end - probe < length_px:
                end += 1
            if end - begin >= length_px:
                found[y, begin:end] = True


def cell_moments(layers: Tensor, side_px: int) -> Tensor:
    result = torch.zeros(len(layers), 3, *(side // side_px for side in layers.shape[1:]))
    _cell_moments(_array(layers), side_px, result.numpy())
    return result


@compiled
def _cell_moments(layers: np.ndarray, side: int, result: np.ndarray) -> None:
    cell = np.empty((side, side), F32)
    for n, row, column in np.ndindex(result.shape[0], result.shape[2], result.shape[3]):
        mean = products = squares = F32(0)
        for y in range(side):
            for x in range(side):
                cell[y, x] = layers[n, U64(row * side + y), U64(column * side + x)]
                mean += cell[y, x]
        mean /= F32(side * side)
        for y in range(side):
            for x in range(side):
                cell[y, x] -= mean
                squares += cell[y, x] ** 2
                products += cell[y, x] * (
                    (cell[y - 1, x] if y else F32(0)) + (cell[y, x - 1] if x else F32(0))
                )
        result[n, 0, row, column] = mean
        result[n, 1, row, column] = products / max(2 * side * (side - 1), 1)
        result[n, 2, row, column] = squares / (side * side)


def cell_greys(layers: Tensor, side_px: int) -> Tensor:
    result = torch.empty(len(layers), 3, *(side // side_px for side in layers.shape[1:]))
    _cell_greys(_array(layers), side_px, result.numpy())
    return result


@compiled
def _cell_greys(layers: np.ndarray, side: int, result: np.ndarray) -> None:
    _, height, width = layers.shape
    for n, row, column in np.ndindex(result.shape[0], result.shape[2], result.shape[3]):
        least = most = layers[n, row * side, column * side]
        total = weights = F32(0)
        for y in range(row * side, (row + 1) * side):
            above, line, below = layers[n, max(y - 1, 0)], layers[n, y], layers[n, min(y + 1, height - 1)]
            for x in range(column * side, (column + 1) * side):
                value, across = line[U64(x)], line[U64(min(x + 1, width - 1))] - line[U64(max(x - 1, 0))]
                weight = (below[U64(x)] - above[U64(x)]) ** 2 + across**2 + F32(1e-12)
                least, most, total, weights = (
                    min(least, value),
                    max(most, value),
                    total + weight * value,
                    weights + weight,
                )
        result[n, 0, row, column], result[n, 1, row, column], result[n, 2, row, column] = (
            least,
            total / weights,
            most,
        )


def standardise(layers: Tensor, lighting: Tensor, limit: float) -> Tensor:
    result = torch.empty(layers.shape)
    _standardise(_array(layers), _array(lighting), F32(limit), result.numpy())
    return result


@compiled
def _standardise(layers: np.ndarray, lighting: np.ndarray, limit: float, result: np.ndarray) -> None:
    count, height, width = layers.shape
    columns = np.arange(width).astype(F32)
    for n in range(count):
        mean, deviation = lighting[n, 0], lighting[n, 1]
        mean_slope, deviation_slope = mean[2], deviation[2]
        for y in range(height):
            row_mean, row_deviation = mean[0] + mean[1] * F32(y), deviation[0] + deviation[1] * F32(y)
            source, out = layers[n, y], result[n, y]
            for x in range(width):
                value = source[x] - row_mean - mean_slope * columns[x]
                value /= row_deviation + deviation_slope * columns[x]
                value = value if value > -limit else -limit
                out[x] = value if value < limit else limit


def relight(layers: Tensor, lighting: Tensor, cell_px: float, limit: float) -> Tensor:
    result, rows = torch.empty(layers.shape), plain.stretched(lighting, 3, layers.shape[2], cell_px)
    _relight(_array(layers), _array(rows), float(cell_px), F32(limit), result.numpy())
    return result


@compiled
def _relight(layers: np.ndarray, rows: np.ndarray, cell_px: float, limit: float, result: np.ndarray) -> None:
    last, light = rows.shape[2] - 1, np.empty((2, layers.shape[2]), F32)
    for n, y in np.ndindex(layers.shape[0], layers.shape[1]):
        at = min(max((y + 0.5) / cell_px - 0.5, 0), last)
        share = F32(at - int(at))
        for kind in range(2):
            above, below, out = rows[n, kind, int(at)], rows[n, kind, min(int(at) + 1, last)], light[kind]
            for x in range(len(out)):
                out[x] = above[x] + share * (below[x] - above[x])
        source, mean, deviation, out = layers[n, y], light[0], light[1], result[n, y]
        for x in range(len(out)):
            value = (source[x] - mean[x]) / deviation[x]
            value = value if value > -limit else -limit
            out[x] = value if value < limit else limit


def blur(layers: Tensor, sigma_px: float) -> Tensor:
    result = torch.empty(layers.shape)
    side = 2 * plain.gaussian_radius_px(sigma_px) + 1
    for layer, out in zip(_array(layers), result.numpy(), strict=True):
        cv2.GaussianBlur(layer, (side, side), sigma_px, dst=out, borderType=cv2.BORDER_REPLICATE)
    return result


def diffuse(layers: Tensor, steps: int, edge_contrast: float, rate: float, rational: bool) -> Tensor:
    result = layers.clone(memory_format=torch.contiguous_format)
    _diffuse(result.numpy(), steps, F32(edge_contrast**-2), F32(rate), rational)
    return result


@compiled
def _flux(after: np.ndarray, before: np.ndarray, sharpness: float, rational: bool, out: np.ndarray) -> None:
    if rational:
        for x in range(len(out)):
            gradient = after[x] - before[x]
            out[x] = gradient / (F32(1) + gradient * gradient * sharpness)
    else:
        for x in range(len(out)):
            gradient = after[x] - before[x]
            out[x] = gradient * np.exp(-gradient * gradient * sharpness)


@compiled
def _diffuse(layers: np.ndarray, steps: int, sharpness: float, rate: float, rational: bool) -> None:
    count, height, width = layers.shape
    across, up, down = np.zeros(width + 1, F32), np.empty(width, F32), np.empty(width, F32)
    for n in range(count):
        for _ in range(steps):
            up[:] = 0
            for y in range(height):
                # In place: a row's fluxes are known before it changes, and its lower one is the next's upper.
                row = layers[n, y]
                _flux(layers[n, min(y + 1, height - 1)], row, sharpness, rational, down)
                _flux(row[1:], row, sharpness, rational, across[1:width])
                for x in range(width):
                    row[x] += rate * (down[x] - up[x] + across[x + 1] - across[x])
                up, down = down, up


def scale_space_extrema(differences: Tensor, min_contrast: float, max_edge_ratio: float) -> Tensor:
    if min(differences.shape[1:]) < 3:
        return differences.new_zeros(0, 4)
    return torch.from_numpy(_extrema(_array(differences), F32(min_contrast), F32(max_edge_ratio)))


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


def climb(mass: Tensor, points: Tensor, disk: Tensor, max_steps: int, max_travel_px: float) -> Tensor:
    moved = F.pad(points, (0, 1)).contiguous()
    _climb(_array(mass), moved.numpy(), _array(disk), max_steps, float(max_travel_px))
    return moved


@compiled
def _climb(
    mass: np.ndarray, points: np.ndarray, disk: np.ndarray, max_steps: int, max_travel_px: float
) -> None:
    _, height, width = mass.shape
    side, radius = len(disk), len(disk) // 2
    # The disk's pixels are first copied into one row, so that the sums are one long vectorised loop.
    span = (np.arange(side) - radius).astype(F32)
    weights, by_y, by_x = disk.ravel(), (disk * span[:, None]).ravel(), (disk * span).ravel()
    window = np.empty(side * side, F32)
    flat = mass.ravel()
    for point in points:
        n, start_y, start_x = int(point[0]), point[1], point[2]
        last_y = last_x = -1
        for _ in range(max_steps):
            y = min(max(math.floor(point[1] + 0.5), 0), height - 1)
            x = min(max(math.floor(point[2] + 0.5), 0), width - 1)
            if y == last_y and x == last_x:
                break
            last_y, last_x = y, x
            if not (radius <= y < height - radius and radius <= x < width - radius):
                window[:] = 0
            left = max(x - radius, 0)
            for row in range(max(y - radius, 0), min(y + radius + 1, height)):
                source, target = (
                    U64((n * height + row) * width + left),
                    U64((row - y + radius) * side + left - x + radius),
                )
                for column in range(min(x + radius + 1, width) - left):
                    window[target + U64(column)] = flat[source + U64(column)]
            total = moment_y = moment_x = F32(0)
            for at in range(len(window)):
                total += window[at] * weights[at]
                moment_y += window[at] * by_y[at]
                moment_x += window[at] * by_x[at]
            point[3] = total
            next_y, next_x = y + moment_y / max(total, F32(1e-12)), x + moment_x / max(total, F32(1e-12))
            if (next_y - start_y) ** 2 + (next_x - start_x) ** 2 <= max_travel_px**2:
                point[1], point[2] = next_y, next_x


def sample_patches(layers: Tensor, points: Tensor, axes: Tensor, size_px: int) -> Tensor:
    patches = torch.empty(len(points), size_px, size_px)
    _sample_patches(_array(layers), _array(points), _array(axes), patches.numpy())
    return patches


@compiled
def _sample_patches(layers: np.ndarray, points: np.ndarray, axes: np.ndarray, patches: np.ndarray) -> None:
    """First the indices and weights of a whole patch, which vectorises; then the look-ups."""
    _, height, width = layers.shape
    size = patches.shape[1]
    span = (np.arange(size) - (size - 1) / 2).astype(F32)
    rows, columns = np.repeat(span, size), np.repeat(span, size).reshape(size, size).T.copy().ravel()
    index = np.empty(size * size, np.uint32)
    upper, lower, left, right = np.empty((4, size * size), F32)
    last_top, last_left = F32(max(height - 2, 0)), F32(max(width - 2, 0))
    below, beside = U64(width if height > 1 else 0), U64(1 if width > 1 else 0)
    for i in range(len(points)):
        flat, out = layers[int(points[i, 0])].ravel(), patches[i].ravel()
        centre_y, centre_x = points[i, 1], points[i, 2]
        down_y, down_x, across_y, across_x = axes[i, 0, 0], axes[i, 0, 1], axes[i, 1, 0], axes[i, 1, 1]
        for at in range(len(index)):
            y = centre_y + rows[at] * down_y + columns[at] * across_y
            x = centre_x + rows[at] * down_x + columns[at] * across_x
            # Beyond the edge the cell stays inside, and its weights fall to zero.
            top, first = _clamp(np.floor(y), last_top), _clamp(np.floor(x), last_left)
            index[at] = np.int32(top) * np.int32(width) + np.int32(first)
            upper[at], lower[at] = _tent(y - top), _tent(y - top - F32(1)) * F32(height > 1)
            left[at], right[at] = _tent(x - first), _tent(x - first - F32(1)) * F32(width > 1)
        for at in range(len(index)):
            corner = U64(index[at])
            above = left[at] * flat[corner] + right[at] * flat[corner + beside]
            under = left[at] * flat[corner + below] + right[at] * flat[corner + below + beside]
            out[at] = upper[at] * above + lower[at] * under


def sample_cubes(
    layers: Tensor, centres: Tensor, steps: Tensor, ends: Tensor, shape: tuple[int, int, int]
) -> Tensor:
    cubes = torch.empty(len(centres), *shape)
    _sample_cubes(*map(_array, (layers, centres, steps, ends)), cubes.numpy())
    return cubes


@compiled
def _sample_cubes(
    layers: np.ndarray, centres: np.ndarray, steps: np.ndarray, ends: np.ndarray, cubes: np.ndarray
) -> None:
    """In two passes, as `_sample_patches`."""
    _, height, width = layers.shape
    _, deep, high, wide = cubes.shape
    numbers = np.arange(deep * high * wide)
    first = (numbers // (high * wide) - (deep - 1) / 2).astype(F32)
    second = (numbers // wide % high - (high - 1) / 2).astype(F32)
    third = (numbers % wide - (wide - 1) / 2).astype(F32)
    planes, index = np.empty(len(numbers), np.uint32), np.empty(len(numbers), np.uint32)
    share_z, share_y, share_x = np.empty_like(first), np.empty_like(first), np.empty_like(first)
    last_y, last_x = F32(height - 1), F32(width - 1)
    last_top, last_left = F32(max(height - 2, 0)), F32(max(width - 2, 0))
    plane, below, beside = U64(height * width), U64(width if height > 1 else 0), U64(1 if width > 1 else 0)
    for i in range(len(centres)):
        flat, out = layers[ends[i, 0] :].ravel(), cubes[i].ravel()
        last_z = F32(ends[i, 1] - ends[i, 0])
        last_front, behind = max(last_z - F32(1), F32(0)), plane if last_z > 0 else U64(0)
        centre_z, centre_y, centre_x = centres[i, 0] - F32(ends[i, 0]), centres[i, 1], centres[i, 2]
        z1, y1, x1, z2, y2, x2, z3, y3, x3 = steps[i].ravel()
        for at in range(len(index)):
            z = centre_z + first[at] * z1 + second[at] * z2 + third[at] * z3
            y = centre_y + first[at] * y1 + second[at] * y2 + third[at] * y3
            x = centre_x + first[at] * x1 + second[at] * x2 + third[at] * x3
            in_z, in_y, in_x = _clamp(z, last_z), _clamp(y, last_y), _clamp(x, last_x)
            front, top = _clamp(np.floor(z), last_front), _clamp(np.floor(y), last_top)
            left = _clamp(np.floor(x), last_left)
            planes[at], index[at] = np.int32(front), np.int32(top) * np.int32(width) + np.int32(left)
            share_z[at], share_y[at], share_x[at] = in_z - front, in_y - top, in_x - left
            out[at] = _tent(abs(z - in_z) + abs(y - in_y) + abs(x - in_x))
        for at in range(len(index)):
            corner, right, down = U64(planes[at]) * plane + U64(index[at]), share_x[at], share_y[at]
            near = _in_plane(flat, corner, below, beside, down, right)
            far = _in_plane(flat, corner + behind, below, beside, down, right)
            out[at] *= near + share_z[at] * (far - near)


@numba.njit(inline="always")
def _in_plane(
    flat: np.ndarray, corner: np.uint64, below: np.uint64, beside: np.uint64, down: float, right: float
) -> float:
    upper = flat[corner] + right * (flat[corner + beside] - flat[corner])
    lower = flat[corner + below] + right * (flat[corner + below + beside] - flat[corner + below])
    return upper + down * (lower - upper)


@compiled
def _clamp(value: np.float32, last: np.float32) -> np.float32:
    value = value if value > 0 else F32(0)
    return value if value < last else last


@compiled
def _tent(offset: np.float32) -> np.float32:
    weight = F32(1) - abs(offset)
    return weight if weight > 0 else F32(0)


def neighbours_within(queries: Tensor, points: Tensor, radius: float) -> Tensor:
    keys = plain.grid_keys(points, radius).numpy()
    query_keys = keys if queries is points else plain.grid_keys(queries, radius).numpy()
    order = keys.argsort(kind="stable")
    pairs = _neighbours(_array(queries), query_keys, _array(points)[order], keys[order], order, radius**2)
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
