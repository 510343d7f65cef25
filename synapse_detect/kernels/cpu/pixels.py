"""From layers to layers, and to maps of cells."""

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from synapse_detect.kernels import plain
from synapse_detect.kernels.cpu.compiling import F32, U64, as_array, compiled


def shrink(layers: Tensor, factor: float) -> Tensor:
    if layers.dtype not in (torch.uint8, torch.uint16):
        layers = layers.float()
    result = torch.empty(len(layers), *(plain.shrunk_length(side, factor) for side in layers.shape[1:]))
    _shrink(as_array(layers), float(factor), result.numpy())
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
    for layer, out in zip(as_array(layers), found.numpy(), strict=True):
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
    _cell_moments(as_array(layers), side_px, result.numpy())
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
    _cell_greys(as_array(layers), side_px, result.numpy())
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
    _standardise(as_array(layers), as_array(lighting), F32(limit), result.numpy())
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
    _relight(as_array(layers), as_array(rows), float(cell_px), F32(limit), result.numpy())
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
    for layer, out in zip(as_array(layers), result.numpy(), strict=True):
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
