"""CUDA bodies of the primitives, in Triton. `plain` says what each one computes.

No kernel is specialised on a size, so a new shape never waits for the compiler. Offsets are 64-bit.
"""

import inspect
import math
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from synapse_detect.caches import writable_cache
from synapse_detect.kernels import plain

TILE_ROWS, TILE_COLUMNS = tl.constexpr(16), tl.constexpr(64)
LANES = tl.constexpr(256)
CLIMBERS = tl.constexpr(32)
REFINEMENT_STEPS = tl.constexpr(plain.REFINEMENT_STEPS)
# Triton passes floats as float32, which would misplace the far pixels of a shrunk layer.
FRACTION_BITS = tl.constexpr(32)
# Triton compiles and loads a kernel at its first launch, and does not guard that against other threads.
_launch_lock = threading.Lock()
# Set through the environment, which every release of Triton reads.
_usual_cache = os.path.expanduser(f"{os.getenv('TRITON_HOME', '~')}/.triton/cache")  # noqa: PTH111
os.environ["TRITON_CACHE_DIR"] = writable_cache(os.getenv("TRITON_CACHE_DIR") or _usual_cache)


def _kernel(body: Callable[..., None]) -> Any:
    """`triton.jit`, without its variants for integers that are 1 or a multiple of 16."""
    integers = [
        name for name, kind in inspect.get_annotations(body).items() if kind is int or kind is tl.int64
    ]
    return triton.jit(body, do_not_specialize=integers)


def _launch(kernel: Any, programs: int, *arguments: Any) -> None:
    """Run on the current stream of the first argument's device. Outputs must be contiguous."""
    contiguous = [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]
    with _launch_lock, torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*contiguous)


def _launch_on_tiles(kernel: Any, source: Tensor, result: Tensor, *arguments: Any) -> Tensor:
    """Fill `result`, with one program for each tile of each of its planes."""
    *planes, height, width = result.shape
    tiles = math.ceil(height / TILE_ROWS.value) * math.ceil(width / TILE_COLUMNS.value)
    _launch(kernel, math.prod(planes) * tiles, source, result, height, width, *arguments)
    return result


@triton.jit
def _tile(height: int, width: int) -> Any:
    """This program's plane, rows and columns, their flat offsets, and which of them lie inside."""
    across, down = tl.cdiv(width, TILE_COLUMNS), tl.cdiv(height, TILE_ROWS)
    tile = tl.program_id(0)
    plane = (tile // (across * down)).to(tl.int64)
    y = tile // across % down * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    x = tile % across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    return plane, y, x, (plane * height + y) * width + x, (y < height) & (x < width)


def shrink(layers: Tensor, factor: float) -> Tensor:
    shape = (len(layers), *(plain.shrunk_length(side, factor) for side in layers.shape[1:]))
    taps = int(factor) if factor == int(factor) else math.ceil(factor) + 1
    result = layers.new_empty(shape, dtype=torch.float32)
    fixed_factor = round(factor * 2**FRACTION_BITS.value)
    return _launch_on_tiles(_shrink, layers, result, *layers.shape[1:], float(factor), fixed_factor, taps)


@triton.jit
def _area_tap(index: tl.tensor, tap: int, length: int, factor: float, fixed_factor: tl.int64) -> Any:
    """Which old pixel a tap of each new pixel reads, and the share of the new pixel that it covers."""
    start = index.to(tl.int64) * fixed_factor
    whole = start >> FRACTION_BITS
    fraction = (start - (whole << FRACTION_BITS)).to(tl.float32) * 0.5**FRACTION_BITS
    overlap = tl.minimum(fraction + factor - tap, 1.0) - tl.maximum(fraction - tap, 0.0)
    return tl.minimum(whole + tap, length - 1), tl.maximum(overlap, 0.0) / factor


@_kernel
def _shrink(
    layers: tl.tensor, result: tl.tensor, height: int, width: int,
    old_height: int, old_width: int, factor: float, fixed_factor: tl.int64, taps: int,
) -> None:  # fmt: skip
    plane, y, x, at, inside = _tile(height, width)
    layer = layers + plane * old_height * old_width
    top, _top_share = _area_tap(y, 0, old_height, factor, fixed_factor)
    left, _left_share = _area_tap(x, 0, old_width, factor, fixed_factor)
    first = tl.load(layer + top * old_width + left).to(tl.float32)
    change = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for down in range(taps):
        row, row_share = _area_tap(y, down, old_height, factor, fixed_factor)
        for across in range(taps):
            column, column_share = _area_tap(x, across, old_width, factor, fixed_factor)
            value = tl.load(layer + row * old_width + column).to(tl.float32)
            change += row_share * column_share * (value - first)
    tl.store(result + at, first + change, inside)


def constant_runs(layers: Tensor, length_px: int) -> Tensor:
    count, height, width = layers.shape
    found = layers.new_zeros(layers.shape, dtype=torch.uint8)
    for lines, line_stride, side, stride in ((height, width, width, 1), (width, 1, height, width)):
        length = min(length_px, side)
        probes = count * lines * math.ceil(side / length)
        programs = math.ceil(probes / LANES.value)
        _launch(_constant_runs, programs, layers, found, probes, lines, line_stride, side, stride, length)
    return found.view(torch.bool)


@triton.jit
def _equal_neighbours(pixel: tl.tensor, stride: int, most: tl.tensor) -> Any:
    """How many pixels in a row, up to `most`, repeat each `pixel`."""
    value = tl.load(pixel)
    count = tl.zeros((LANES,), tl.int32)
    going = (most > 0).to(tl.int32)
    while tl.max(going, 0) > 0:
        other = tl.load(pixel + (count + 1).to(tl.int64) * stride, going > 0, 0.0)
        going = going * (other == value).to(tl.int32)
        count += going
        going = going * (count < most).to(tl.int32)
    return count


@_kernel
def _constant_runs(
    layers: tl.tensor, found: tl.tensor, probes: int,
    lines: int, line_stride: int, side: int, stride: int, length: int,
) -> None:  # fmt: skip
    """A run that is long enough covers a multiple of `length`, so it is sought only from those pixels."""
    probe = tl.minimum(tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES), probes - 1)
    per_line = tl.cdiv(side, length)
    along = probe // lines % per_line * length
    at = probe // lines // per_line * lines * side + probe % lines * line_stride + along * stride
    before = _equal_neighbours(layers + at, -stride, tl.minimum(along, length - 1))
    run = before + 1 + _equal_neighbours(layers + at, stride, tl.minimum(side - 1 - along, length - 1))
    run = tl.where(run >= length, run, 0)
    for step in range(tl.max(run, 0)):
        tl.store(found + at + (step - before).to(tl.int64) * stride, 1, step < run)


def standardise(layers: Tensor, lighting: Tensor, limit: float) -> Tensor:
    return _launch_on_tiles(_standardise, layers, layers.new_empty(layers.shape), lighting, float(limit))


@_kernel
def _standardise(
    layers: tl.tensor, result: tl.tensor, height: int, width: int, lighting: tl.tensor, limit: float
) -> None:
    plane, y, x, at, inside = _tile(height, width)
    light = lighting + plane * 6
    mean = tl.load(light) + tl.load(light + 1) * y + tl.load(light + 2) * x
    deviation = tl.load(light + 3) + tl.load(light + 4) * y + tl.load(light + 5) * x
    value = (tl.load(layers + at, inside, 0.0) - mean) / deviation
    tl.store(result + at, tl.minimum(tl.maximum(value, -limit), limit), inside)


def blur(layers: Tensor, sigma_px: float) -> Tensor:
    radius = plain.gaussian_radius_px(sigma_px)
    for vertical in (True, False):
        result = layers.new_empty(layers.shape)
        layers = _launch_on_tiles(_blur, layers, result, radius, -0.5 / sigma_px**2, vertical)
    return layers


@_kernel
def _blur(
    layers: tl.tensor, result: tl.tensor, height: int, width: int,
    radius: int, falloff: float, vertical: tl.constexpr,
) -> None:  # fmt: skip
    _plane, y, x, at, inside = _tile(height, width)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    weights = tl.zeros((1, 1), tl.float32)
    for tap in range(-radius, radius + 1):
        if vertical:
            offset = (tl.minimum(tl.maximum(y + tap, 0), height - 1) - y) * width
        else:
            offset = tl.minimum(tl.maximum(x + tap, 0), width - 1) - x
        weight = tl.exp(tl.full((1, 1), falloff, tl.float32) * tap * tap)
        total += weight * tl.load(layers + at + offset, inside, 0.0)
        weights += weight
    tl.store(result + at, total / weights, inside)


def diffuse(layers: Tensor, steps: int, edge_contrast: float, rate: float, rational: bool) -> Tensor:
    for _ in range(steps):
        result = layers.new_empty(layers.shape)
        layers = _launch_on_tiles(_diffuse, layers, result, edge_contrast**-2, float(rate), rational)
    return layers


@triton.jit
def _inflow(
    value: tl.tensor, neighbour: tl.tensor, exists: tl.tensor, sharpness: float, rational: tl.constexpr
) -> Any:
    gradient = tl.where(exists, tl.load(neighbour, exists, 0.0) - value, 0.0)
    ratio = gradient * gradient * sharpness
    return gradient / (1 + ratio) if rational else gradient * tl.exp(-ratio)


@_kernel
def _diffuse(
    layers: tl.tensor, result: tl.tensor, height: int, width: int,
    sharpness: float, rate: float, rational: tl.constexpr,
) -> None:  # fmt: skip
    _plane, y, x, at, inside = _tile(height, width)
    pixel = layers + at
    value = tl.load(pixel, inside, 0.0)
    change = _inflow(value, pixel - width, inside & (y > 0), sharpness, rational)
    change += _inflow(value, pixel + width, inside & (y < height - 1), sharpness, rational)
    change += _inflow(value, pixel - 1, inside & (x > 0), sharpness, rational)
    change += _inflow(value, pixel + 1, inside & (x < width - 1), sharpness, rational)
    tl.store(result + at, value + rate * change, inside)


def scale_space_extrema(differences: Tensor, min_contrast: float, max_edge_ratio: float) -> Tensor:
    levels, height, width = differences.shape[1:]
    flags = differences.new_empty(differences.shape, dtype=torch.uint8)
    seeds = _launch_on_tiles(_flag_extrema, differences, flags, levels, min_contrast / 2).flatten().nonzero()
    found = differences.new_empty(len(seeds), 4)
    sizes, limits = (len(seeds), levels, height, width), (float(min_contrast), float(max_edge_ratio))
    _launch(_refine, math.ceil(len(seeds) / LANES.value), differences, seeds, found, *sizes, *limits)
    return found[found[:, 0] >= 0]


@triton.jit
def _has_neighbours(
    level: tl.tensor, y: tl.tensor, x: tl.tensor, levels: int, height: int, width: int
) -> Any:
    return (level > 0) & (level < levels - 1) & (y > 0) & (y < height - 1) & (x > 0) & (x < width - 1)


@_kernel
def _flag_extrema(
    differences: tl.tensor, flags: tl.tensor, height: int, width: int, levels: int, floor: float
) -> None:
    plane, y, x, at, inside = _tile(height, width)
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


@_kernel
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


def climb(mass: Tensor, points: Tensor, disk: Tensor, max_steps: int, max_travel_px: float) -> Tensor:
    moved = points.new_empty(len(points), 4)
    sizes = (len(points), *mass.shape[1:], len(disk))
    limits = (max_steps, float(max_travel_px), triton.next_power_of_2(len(disk)))
    _launch(_climb, math.ceil(len(points) / CLIMBERS.value), mass, points, disk, moved, *sizes, *limits)
    return moved


@_kernel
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
    _launch(_sample_patches, programs, layers, points, axes, patches, *layers.shape[1:], size_px)
    return patches


@triton.jit
def _pixel_or_zero(layer: tl.tensor, y: tl.tensor, x: tl.tensor, height: int, width: int) -> Any:
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return tl.load(layer + y.to(tl.int64) * width + x.to(tl.int64), inside, 0).to(tl.float32)


@_kernel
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
    tl.store(
        patches + index * size * size + at, _between_pixels(layer, y, x, height, width), at < size * size
    )


def sample_cubes(
    layers: Tensor, centres: Tensor, steps: Tensor, ends: Tensor, shape: tuple[int, int, int]
) -> Tensor:
    cubes = layers.new_empty(len(centres), *shape)
    programs = len(centres) * math.ceil(math.prod(shape) / LANES.value)
    _launch(_sample_cubes, programs, layers, centres, steps, ends, cubes, *layers.shape[1:], *shape)
    return cubes


@triton.jit
def _between_pixels(layer: tl.tensor, y: tl.tensor, x: tl.tensor, height: int, width: int) -> Any:
    top, left = tl.floor(y), tl.floor(x)
    upper = _pixel_or_zero(layer, top, left, height, width)
    upper += (x - left) * (_pixel_or_zero(layer, top, left + 1, height, width) - upper)
    lower = _pixel_or_zero(layer, top + 1, left, height, width)
    lower += (x - left) * (_pixel_or_zero(layer, top + 1, left + 1, height, width) - lower)
    return upper + (y - top) * (lower - upper)


@_kernel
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
    near = _between_pixels(layers + front.to(tl.int64) * height * width, in_y, in_x, height, width)
    far = _between_pixels(layers + behind.to(tl.int64) * height * width, in_y, in_x, height, width)
    fade = tl.maximum(1 - tl.abs(z - in_z) - tl.abs(y - in_y) - tl.abs(x - in_x), 0.0)
    tl.store(cubes + index * size + at, fade * (near + (in_z - front) * (far - near)), at < size)
