"""Look at layers around points."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from synapse_detect.kernels.cuda.launching import (
    LANES,
    launch,
    sizeless_kernel,
)

CLIMBERS = tl.constexpr(32)


def climb(mass: Tensor, points: Tensor, disk: Tensor, max_steps: int, max_travel_px: float) -> Tensor:
    moved = points.new_empty(len(points), 4)
    sizes = (len(points), *mass.shape[1:], len(disk))
    limits = (max_steps, float(max_travel_px), triton.next_power_of_2(len(disk)))
    launch(_climb, math.ceil(len(points) / CLIMBERS.value), mass, points, disk, moved, *sizes, *limits)
    return moved


@sizeless_kernel
def _climb(
    mass: tl.tensor, points: tl.tensor, disk: tl.tensor, moved: tl.tensor, count: int,
    height: int, width: int, side: int, max_steps: int, max_travel_px: float, padded_side: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * CLIMBERS + tl.arange(0, CLIMBERS)
    point = points + tl.minimum(index, count - 1) * 3
    layer, start_y, start_x = tl.load(point), tl.load(point + 1), tl.load(point + 2)
    radius, across = side // 2, tl.arange(0, padded_side)[None, :]
    y, x, total = start_y, start_x, tl.zeros((CLIMBERS,), tl.float32)
    for _step in range(max_steps):
        pixel_y = tl.minimum(tl.maximum(tl.floor(y + 0.5), 0.0), height - 1.0)
        pixel_x = tl.minimum(tl.maximum(tl.floor(x + 0.5), 0.0), width - 1.0)
        columns = pixel_x.to(tl.int32)[:, None] + across - radius
        in_row = (across < side) & (columns >= 0) & (columns < width)
        sums = tl.zeros((CLIMBERS, padded_side), tl.float32)
        moments = tl.zeros((CLIMBERS, padded_side), tl.float32)
        for down in range(side):
            rows = pixel_y.to(tl.int32)[:, None] + down - radius
            at = (layer.to(tl.int64)[:, None] * height + rows) * width + columns
            weights = tl.load(mass + at, in_row & (rows >= 0) & (rows < height), 0.0)
            weights *= tl.load(disk + down * side + across, across < side, 0.0)
            sums += weights
            moments += weights * (down - radius)
        total = tl.sum(sums, 1)
        next_y = pixel_y + tl.sum(moments, 1) / tl.maximum(total, 1e-12)
        next_x = pixel_x + tl.sum(sums * (across - radius), 1) / tl.maximum(total, 1e-12)
        travel_y, travel_x = next_y - start_y, next_x - start_x
        within_reach = travel_y * travel_y + travel_x * travel_x <= max_travel_px * max_travel_px
        y, x = tl.where(within_reach, next_y, y), tl.where(within_reach, next_x, x)
    tl.store(moved + index * 4, layer, index < count)
    tl.store(moved + index * 4 + 1, y, index < count)
    tl.store(moved + index * 4 + 2, x, index < count)
    tl.store(moved + index * 4 + 3, total, index < count)


def sample_patches(layers: Tensor, points: Tensor, axes: Tensor, size_px: int) -> Tensor:
    patches = points.new_empty(len(points), size_px, size_px)
    programs = len(points) * math.ceil(size_px**2 / LANES.value)
    launch(_sample_patches, programs, layers, points, axes, patches, *layers.shape[1:], size_px)
    return patches


@triton.jit
def _pixel_or_zero(layer: tl.tensor, y: tl.tensor, x: tl.tensor, height: int, width: int) -> Any:
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return tl.load(layer + y.to(tl.int64) * width + x.to(tl.int64), inside, 0).to(tl.float32)


@sizeless_kernel
def _sample_patches(
    layers: tl.tensor, points: tl.tensor, axes: tl.tensor, patches: tl.tensor,
    height: int, width: int, size: int,
) -> None:  # fmt: skip
    parts = tl.cdiv(size * size, LANES)
    index = (tl.program_id(0) // parts).to(tl.int64)
    at = tl.program_id(0) % parts * LANES + tl.arange(0, LANES)
    down, across = at // size - (size - 1) * 0.5, at % size - (size - 1) * 0.5
    point, axis = points + index * 3, axes + index * 4
    y = tl.load(point + 1) + tl.load(axis) * down + tl.load(axis + 2) * across
    x = tl.load(point + 2) + tl.load(axis + 1) * down + tl.load(axis + 3) * across
    layer = layers + tl.load(point).to(tl.int64) * height * width
    tl.store(patches + index * size * size + at, between_pixels(layer, y, x, height, width), at < size * size)


def sample_cubes(
    layers: Tensor, centres: Tensor, steps: Tensor, ends: Tensor, shape: tuple[int, int, int]
) -> Tensor:
    cubes = layers.new_empty(len(centres), *shape)
    programs = len(centres) * math.ceil(math.prod(shape) / LANES.value)
    launch(_sample_cubes, programs, layers, centres, steps, ends, cubes, *layers.shape[1:], *shape)
    return cubes


@triton.jit
def between_pixels(layer: tl.tensor, y: tl.tensor, x: tl.tensor, height: int, width: int) -> Any:
    top, left = tl.floor(y), tl.floor(x)
    upper = _pixel_or_zero(layer, top, left, height, width)
    upper += (x - left) * (_pixel_or_zero(layer, top, left + 1, height, width) - upper)
    lower = _pixel_or_zero(layer, top + 1, left, height, width)
    lower += (x - left) * (_pixel_or_zero(layer, top + 1, left + 1, height, width) - lower)
    return upper + (y - top) * (lower - upper)


@sizeless_kernel
def _sample_cubes(
    layers: tl.tensor, centres: tl.tensor, steps: tl.tensor, ends: tl.tensor, cubes: tl.tensor,
    height: int, width: int, deep: int, high: int, wide: int,
) -> None:  # fmt: skip
    size = deep * high * wide
    parts = tl.cdiv(size, LANES)
    index = (tl.program_id(0) // parts).to(tl.int64)
    at = tl.program_id(0) % parts * LANES + tl.arange(0, LANES)
    first = at // (high * wide) - (deep - 1) * 0.5
    second, third = at // wide % high - (high - 1) * 0.5, at % wide - (wide - 1) * 0.5
    centre, step = centres + index * 3, steps + index * 9
    z = tl.load(centre) + tl.load(step) * first + tl.load(step + 3) * second + tl.load(step + 6) * third
    y = (
        tl.load(centre + 1)
        + tl.load(step + 1) * first
        + tl.load(step + 4) * second
        + tl.load(step + 7) * third
    )
    x = (
        tl.load(centre + 2)
        + tl.load(step + 2) * first
        + tl.load(step + 5) * second
        + tl.load(step + 8) * third
    )
    first_z, last_z = tl.load(ends + index * 2).to(tl.float32), tl.load(ends + index * 2 + 1).to(tl.float32)
    in_z = tl.minimum(tl.maximum(z, first_z), last_z)
    in_y, in_x = tl.minimum(tl.maximum(y, 0.0), height - 1.0), tl.minimum(tl.maximum(x, 0.0), width - 1.0)
    front = tl.floor(in_z)
    behind = tl.minimum(front + 1, last_z)
    near = between_pixels(layers + front.to(tl.int64) * height * width, in_y, in_x, height, width)
    far = between_pixels(layers + behind.to(tl.int64) * height * width, in_y, in_x, height, width)
    fade = tl.maximum(1 - tl.abs(z - in_z) - tl.abs(y - in_y) - tl.abs(x - in_x), 0.0)
    tl.store(cubes + index * size + at, fade * (near + (in_z - front) * (far - near)), at < size)
