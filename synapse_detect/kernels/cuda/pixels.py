"""From layers to layers, and to maps of cells."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from synapse_detect.kernels import plain
from synapse_detect.kernels.cuda.launching import (
    LANES,
    TILE_COLUMNS,
    TILE_ROWS,
    launch,
    launch_on_tiles,
    own_tile,
    sizeless_kernel,
)
from synapse_detect.kernels.cuda.sampling import between_pixels

# Triton passes floats as float32, which would misplace the far pixels of a shrunk layer.
FRACTION_BITS = tl.constexpr(32)


def shrink(layers: Tensor, factor: float) -> Tensor:
    shape = (len(layers), *(plain.shrunk_length(side, factor) for side in layers.shape[1:]))
    taps = int(factor) if factor == int(factor) else math.ceil(factor) + 1
    result = layers.new_empty(shape, dtype=torch.float32)
    fixed_factor = round(factor * 2**FRACTION_BITS.value)
    return launch_on_tiles(_shrink, layers, result, *layers.shape[1:], float(factor), fixed_factor, taps)


@triton.jit
def _area_tap(index: tl.tensor, tap: int, length: int, factor: float, fixed_factor: tl.int64) -> Any:
    """Which old pixel a tap of each new pixel reads, and the share of the new pixel that it covers."""
    start = index.to(tl.int64) * fixed_factor
    whole = start >> FRACTION_BITS
    fraction = (start - (whole << FRACTION_BITS)).to(tl.float32) * 0.5**FRACTION_BITS
    overlap = tl.minimum(fraction + factor - tap, 1.0) - tl.maximum(fraction - tap, 0.0)
    return tl.minimum(whole + tap, length - 1), tl.maximum(overlap, 0.0) / factor


@sizeless_kernel
def _shrink(
    layers: tl.tensor, result: tl.tensor, height: int, width: int,
    old_height: int, old_width: int, factor: float, fixed_factor: tl.int64, taps: int,
) -> None:  # fmt: skip
    plane, y, x, at, inside = own_tile(height, width)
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
        launch(_constant_runs, programs, layers, found, probes, lines, line_stride, side, stride, length)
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


@sizeless_kernel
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
    return launch_on_tiles(_standardise, layers, layers.new_empty(layers.shape), lighting, float(limit))


@sizeless_kernel
def _standardise(
    layers: tl.tensor, result: tl.tensor, height: int, width: int, lighting: tl.tensor, limit: float
) -> None:
    plane, y, x, at, inside = own_tile(height, width)
    light = lighting + plane * 6
    mean = tl.load(light) + tl.load(light + 1) * y + tl.load(light + 2) * x
    deviation = tl.load(light + 3) + tl.load(light + 4) * y + tl.load(light + 5) * x
    value = (tl.load(layers + at, inside, 0.0) - mean) / deviation
    tl.store(result + at, tl.minimum(tl.maximum(value, -limit), limit), inside)


def relight(layers: Tensor, lighting: Tensor, cell_px: float, limit: float) -> Tensor:
    result, cells = layers.new_empty(layers.shape), lighting.shape[2:]
    return launch_on_tiles(_relight, layers, result, lighting, *cells, float(cell_px), float(limit))


@triton.jit
def _between_cells(
    field: tl.tensor, y: tl.tensor, x: tl.tensor, rows: int, columns: int, cell_px: float
) -> Any:
    row = tl.minimum(tl.maximum((y + 0.5) / cell_px - 0.5, 0.0), rows - 1.0)
    column = tl.minimum(tl.maximum((x + 0.5) / cell_px - 0.5, 0.0), columns - 1.0)
    return between_pixels(field, row, column, rows, columns)


@sizeless_kernel
def _relight(
    layers: tl.tensor, result: tl.tensor, height: int, width: int,
    lighting: tl.tensor, rows: int, columns: int, cell_px: float, limit: float,
) -> None:  # fmt: skip
    plane, y, x, at, inside = own_tile(height, width)
    mean = _between_cells(lighting + 2 * plane * rows * columns, y, x, rows, columns, cell_px)
    deviation = _between_cells(lighting + (2 * plane + 1) * rows * columns, y, x, rows, columns, cell_px)
    value = (tl.load(layers + at, inside, 0.0) - mean) / deviation
    tl.store(result + at, tl.minimum(tl.maximum(value, -limit), limit), inside)


def cell_moments(layers: Tensor, side_px: int) -> Tensor:
    return _launch_on_cells(_cell_moments, layers, side_px)


def cell_greys(layers: Tensor, side_px: int) -> Tensor:
    return _launch_on_cells(_cell_greys, layers, side_px)


def _launch_on_cells(kernel: Any, layers: Tensor, side_px: int) -> Tensor:
    count, height, width = layers.shape
    result = layers.new_empty(count, 3, height // side_px, width // side_px)
    cells = result.numel() // 3
    launch(kernel, math.ceil(cells / LANES.value), layers, result, cells, height, width, side_px)
    return result


@triton.jit
def _cell(cells: int, height: int, width: int, side: int) -> Any:
    """Where this program's cells begin: flat, in y and in x. Then their results' place, and its stride."""
    index = tl.minimum(tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES), cells - 1)
    columns = width // side
    per_layer = height // side * columns
    layer, y, x = index // per_layer, index % per_layer // columns * side, index % columns * side
    return (layer * height + y) * width + x, y, x, index + 2 * layer * per_layer, per_layer


@sizeless_kernel
def _cell_moments(
    layers: tl.tensor, result: tl.tensor, cells: int, height: int, width: int, side: int
) -> None:
    corner, _y, _x, at, stride = _cell(cells, height, width, side)
    mean = tl.zeros((LANES,), tl.float32)
    for number in range(side * side):
        mean += tl.load(layers + corner + number // side * width + number % side)
    mean /= side * side
    products, squares = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    for down in range(side):
        for across in range(side):
            pixel = layers + corner + down * width + across
            value = tl.load(pixel) - mean
            above = (tl.load(pixel - tl.minimum(down, 1) * width) - mean) * tl.minimum(down, 1)
            before = (tl.load(pixel - tl.minimum(across, 1)) - mean) * tl.minimum(across, 1)
            products += value * (above + before)
            squares += value * value
    tl.store(result + at, mean)
    tl.store(result + at + stride, products / tl.maximum(2 * side * (side - 1), 1))
    tl.store(result + at + 2 * stride, squares / (side * side))


@sizeless_kernel
def _cell_greys(layers: tl.tensor, result: tl.tensor, cells: int, height: int, width: int, side: int) -> None:
    corner, y, x, at, stride = _cell(cells, height, width, side)
    least = tl.load(layers + corner)
    most, total, weights = least, tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    for down in range(side):
        for across in range(side):
            pixel = layers + corner + down * width + across
            above, below = tl.minimum(y + down, 1) * width, tl.minimum(height - 1 - y - down, 1) * width
            before, after = tl.minimum(x + across, 1), tl.minimum(width - 1 - x - across, 1)
            value, rise = tl.load(pixel), tl.load(pixel + below) - tl.load(pixel - above)
            run = tl.load(pixel + after) - tl.load(pixel - before)
            weight = rise * rise + run * run + 1e-12
            least, most = tl.minimum(least, value), tl.maximum(most, value)
            total += weight * value
            weights += weight
    tl.store(result + at, least)
    tl.store(result + at + stride, total / weights)
    tl.store(result + at + 2 * stride, most)


def blur(layers: Tensor, sigma_px: float) -> Tensor:
    radius = plain.gaussian_radius_px(sigma_px)
    for vertical in (True, False):
        result = layers.new_empty(layers.shape)
        layers = launch_on_tiles(_blur, layers, result, radius, -0.5 / sigma_px**2, vertical)
    return layers


@sizeless_kernel
def _blur(
    layers: tl.tensor, result: tl.tensor, height: int, width: int,
    radius: int, falloff: float, vertical: tl.constexpr,
) -> None:  # fmt: skip
    _plane, y, x, at, inside = own_tile(height, width)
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
        layers = launch_on_tiles(_diffuse, layers, result, edge_contrast**-2, float(rate), rational)
    return layers


@triton.jit
def _inflow(
    value: tl.tensor, neighbour: tl.tensor, exists: tl.tensor, sharpness: float, rational: tl.constexpr
) -> Any:
    gradient = tl.where(exists, tl.load(neighbour, exists, 0.0) - value, 0.0)
    ratio = gradient * gradient * sharpness
    return gradient / (1 + ratio) if rational else gradient * tl.exp(-ratio)


@sizeless_kernel
def _diffuse(
    layers: tl.tensor, result: tl.tensor, height: int, width: int,
    sharpness: float, rate: float, rational: tl.constexpr,
) -> None:  # fmt: skip
    _plane, y, x, at, inside = own_tile(height, width)
    pixel = layers + at
    value = tl.load(pixel, inside, 0.0)
    change = _inflow(value, pixel - width, inside & (y > 0), sharpness, rational)
    change += _inflow(value, pixel + width, inside & (y < height - 1), sharpness, rational)
    change += _inflow(value, pixel - 1, inside & (x > 0), sharpness, rational)
    change += _inflow(value, pixel + 1, inside & (x < width - 1), sharpness, rational)
    tl.store(result + at, value + rate * change, inside)
