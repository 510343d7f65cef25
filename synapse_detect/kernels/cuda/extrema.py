"""Find and refine the extrema of a scale space."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from synapse_detect.kernels import plain
from synapse_detect.kernels.cuda.launching import (
    LANES,
    launch,
    launch_on_tiles,
    own_tile,
    sizeless_kernel,
)

REFINEMENT_STEPS = tl.constexpr(plain.REFINEMENT_STEPS)


def scale_space_extrema(differences: Tensor, min_contrast: float, max_edge_ratio: float) -> Tensor:
    levels, height, width = differences.shape[1:]
    flags = differences.new_empty(differences.shape, dtype=torch.uint8)
    seeds = launch_on_tiles(_flag_extrema, differences, flags, levels, min_contrast / 2).flatten().nonzero()
    found = differences.new_empty(len(seeds), 4)
    sizes, limits = (len(seeds), levels, height, width), (float(min_contrast), float(max_edge_ratio))
    launch(_refine, math.ceil(len(seeds) / LANES.value), differences, seeds, found, *sizes, *limits)
    return found[found[:, 0] >= 0]


@triton.jit
def _has_neighbours(
    level: tl.tensor, y: tl.tensor, x: tl.tensor, levels: int, height: int, width: int
) -> Any:
    return (level > 0) & (level < levels - 1) & (y > 0) & (y < height - 1) & (x > 0) & (x < width - 1)


@sizeless_kernel
def _flag_extrema(
    differences: tl.tensor, flags: tl.tensor, height: int, width: int, levels: int, floor: float
) -> None:
    plane, y, x, at, inside = own_tile(height, width)
    cell = differences + at
    own_level = tl.zeros((1, 1), tl.int64) + plane % levels
    value = tl.load(cell, _has_neighbours(own_level, y, x, levels, height, width), 0.0)
    sign = tl.where(value > 0, 1.0, -1.0)
    wins = value * sign > floor
    for level in tl.static_range(3):
        # Its own level comes first: that rules out most cells, which then load nothing more.
        middle = cell + ((level + 1) % 3 - 1) * tl.cast(height, tl.int64) * width
        alive = wins
        for row in tl.static_range(3):
            for column in tl.static_range(3):
                other = tl.load(middle + (row - 1) * width + (column - 1), alive, 0.0)
                wins = wins & (value * sign >= other * sign)
    tl.store(flags + at, wins.to(tl.uint8), inside)


@triton.jit
def _slope_and_curvature(cell: tl.tensor, stride: tl.tensor, alive: tl.tensor) -> Any:
    before, after = tl.load(cell - stride, alive, 0.0), tl.load(cell + stride, alive, 0.0)
    return (after - before) / 2, after + before - 2 * tl.load(cell, alive, 0.0)


@triton.jit
def _twist(cell: tl.tensor, one: tl.tensor, other: tl.tensor, alive: tl.tensor) -> Any:
    after = tl.load(cell + one + other, alive, 0.0) - tl.load(cell + one - other, alive, 0.0)
    return (after - tl.load(cell - one + other, alive, 0.0) + tl.load(cell - one - other, alive, 0.0)) / 4


@sizeless_kernel
def _refine(
    differences: tl.tensor, seeds: tl.tensor, found: tl.tensor, count: int,
    levels: int, height: int, width: int, min_contrast: float, max_edge_ratio: float,
) -> None:  # fmt: skip
    """Writes a row for each seed. The layer of a rejected one is -1."""
    index = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    alive = index < count
    seed, area = tl.load(seeds + index, alive, 0), tl.cast(height, tl.int64) * width
    layer, s, y, x = seed // area // levels, seed // area % levels, seed // width % height, seed % width
    row = found + index * 4
    kept = index < 0
    for _attempt in range(REFINEMENT_STEPS):
        cell = differences + (layer * levels + s) * area + y * width + x
        gs, ss = _slope_and_curvature(cell, area, alive)
        gy, yy = _slope_and_curvature(cell, width, alive)
        gx, xx = _slope_and_curvature(cell, 1, alive)
        sy, sx, yx = (
            _twist(cell, area, width, alive),
            _twist(cell, area, 1, alive),
            _twist(cell, width, 1, alive),
        )
        # Cramer's rule, with the cofactors of the symmetric Hessian.
        css, csy, csx = yy * xx - yx * yx, sx * yx - sy * xx, sy * yx - sx * yy
        cyy, cyx, cxx = ss * xx - sx * sx, sy * sx - ss * yx, ss * yy - sy * sy
        determinant = ss * css + sy * csy + sx * csx
        alive = alive & (tl.abs(determinant) >= 1e-30)
        determinant = tl.where(alive, determinant, 1.0)
        ds = -(css * gs + csy * gy + csx * gx) / determinant
        dy = -(csy * gs + cyy * gy + cyx * gx) / determinant
        dx = -(csx * gs + cyx * gy + cxx * gx) / determinant

        longest = tl.maximum(tl.abs(ds), tl.maximum(tl.abs(dy), tl.abs(dx)))
        contrast = tl.load(cell, alive, 0.0) + 0.5 * (gs * ds + gy * dy + gx * dx)
        not_an_edge = (yy + xx) * (yy + xx) * max_edge_ratio < (max_edge_ratio + 1) * (
            max_edge_ratio + 1
        ) * css
        good = alive & (longest < 0.5) & (tl.abs(contrast) >= min_contrast) & not_an_edge
        tl.store(row + 1, y + dy, good)
        tl.store(row + 2, x + dx, good)
        tl.store(row + 3, s + ds, good)
        kept = kept | good

        s += tl.floor(ds + 0.5).to(tl.int64)
        y += tl.floor(dy + 0.5).to(tl.int64)
        x += tl.floor(dx + 0.5).to(tl.int64)
        alive = alive & (longest >= 0.5) & _has_neighbours(s, y, x, levels, height, width)
    tl.store(row, tl.where(kept, layer.to(tl.float32), -1.0), index < count)
