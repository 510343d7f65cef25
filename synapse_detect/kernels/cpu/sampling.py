"""Look at layers around points."""

import math

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.kernels.cpu.compiling import F32, U64, as_array, compiled


def climb(mass: Tensor, points: Tensor, disk: Tensor, max_steps: int, max_travel_px: float) -> Tensor:
    moved = F.pad(points, (0, 1)).contiguous()
    _climb(as_array(mass), moved.numpy(), as_array(disk), max_steps, float(max_travel_px))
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
    _sample_patches(as_array(layers), as_array(points), as_array(axes), patches.numpy())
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
    _sample_cubes(*map(as_array, (layers, centres, steps, ends)), cubes.numpy())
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
