"""The grey and the contrast of small squares, by which tissue is found, and sums over maps of squares."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect import kernels
from synapse_detect.kernels.devices import numbers, table_on_device
from synapse_detect.stages.layers import Layers

CELL_NM, STRUCTURE_NM_PER_PX = 72.0, 18.0


class Cells(NamedTuple):
    """Maps of (n, rows, columns)."""

    grey: Tensor
    energy: Tensor
    """The covariance of neighbouring pixels: the square of the contrast, without that of white noise."""
    variance: Tensor
    side_px: float
    """In the layers that were measured."""

    @classmethod
    def of(cls, layers: Layers, least: Tensor, most: Tensor) -> "Cells":
        """With the greys held between two (n, 1, 1) bounds."""
        pixels, nm_per_px = layers.at_scale(STRUCTURE_NM_PER_PX)
        side = min(max(3, round(CELL_NM / nm_per_px)), *pixels.shape[1:])
        grey, energy, variance = kernels.cell_moments(pixels.maximum(least).clamp_max_(most), side).unbind(1)
        return cls(grey, energy, variance, side * nm_per_px / layers.nm_per_px)


def pooled(cells: Tensor, side: int) -> Tensor:
    """The mean of each `side` by `side` cells, or of those that an edge leaves."""
    return F.avg_pool2d(
        cells[:, None].float(), [min(side, size) for size in cells.shape[1:]], ceil_mode=True
    )[:, 0]


def mean_around(cells: Tensor) -> Tensor:
    """Over 3 by 3 cells."""
    padded = F.pad(cells[:, None].float(), (1, 1, 1, 1), mode="replicate")[:, 0]
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9


def most_around(cells: Tensor) -> Tensor:
    """Over 3 by 3 cells."""
    return F.max_pool2d(cells[:, None].float(), 3, 1, 1)[:, 0]


def enlarged(cells: Tensor, side_px: float, shape: tuple[int, ...]) -> Tensor:
    """Each cell's value at all of its pixels, for layers of `shape`."""
    y, x = (
        steps_along(cells.device, side, 1 / side_px, 1e-9, count)
        for side, count in zip(shape[1:], cells.shape[1:], strict=True)
    )
    return cells.index_select(2, x).index_select(1, y)


def at_cells(pixels: Tensor, cells: Cells) -> Tensor:
    """The pixel in the middle of each cell."""
    y, x = (
        steps_along(pixels.device, count, cells.side_px, cells.side_px / 2, side)
        for side, count in zip(pixels.shape[1:], cells.grey.shape[1:], strict=True)
    )
    return pixels.index_select(1, y).index_select(2, x)


@table_on_device
def steps_along(count: int, step: float, first: float, length: int) -> Tensor:
    """`count` evenly spaced indices into an axis of `length`."""
    return (torch.arange(count, dtype=torch.float64) * step + first).long().clamp(max=length - 1)


def quantile_where(cells: Tensor, chosen: Tensor, *shares: float) -> Tensor:
    """(shares, n, 1, 1) the value of the nearest rank in each layer. 0 where nothing is chosen."""
    ranked = cells.masked_fill(~chosen, torch.inf).flatten(1).sort().values
    ranks = (chosen.sum((1, 2))[:, None] * numbers(cells.device, *shares)).long()
    return ranked.gather(1, ranks).nan_to_num(0, 0).T[..., None, None]
