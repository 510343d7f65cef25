"""The grey and the contrast of small squares, by which tissue is found, and sums over maps of squares."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect import kernels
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
    def of(cls, layers: Layers) -> "Cells":
        pixels, nm_per_px = layers.at_scale(STRUCTURE_NM_PER_PX)
        side = min(max(3, round(CELL_NM / nm_per_px)), *pixels.shape[1:])
        grey, energy, variance = kernels.cell_moments(pixels, side).unbind(1)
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
        (torch.arange(side, device=cells.device) / side_px).long().clamp(max=count - 1)
        for side, count in zip(shape[1:], cells.shape[1:], strict=True)
    )
    return cells.index_select(2, x).index_select(1, y)


def at_cells(pixels: Tensor, cells: Cells) -> Tensor:
    """The pixel in the middle of each cell."""
    y, x = (
        ((torch.arange(count, device=pixels.device) + 0.5) * cells.side_px).long().clamp(max=side - 1)
        for side, count in zip(pixels.shape[1:], cells.grey.shape[1:], strict=True)
    )
    return pixels.index_select(1, y).index_select(2, x)


def quantile_where(cells: Tensor, chosen: Tensor, share: float | Tensor) -> Tensor:
    """(n, 1, 1) for each layer, or a stack of those for several shares. 0 where nothing is chosen."""
    values = cells.where(chosen, torch.nan).flatten(1)
    return values.nanquantile(share, 1).nan_to_num()[..., None, None]
