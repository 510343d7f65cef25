"""The black and the white of small patches, and which patches are plain neuropil.

Nearly every patch of neuropil holds some membrane and some cytoplasm. So its extremes follow the imaging,
while a mean or a deviation also follows the share of mitochondria, dendrites and synapses.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect import kernels
from synapse_detect.stages.cells import quantile_where, steps_along
from synapse_detect.stages.layers import Layers

PATCH_NM, NM_PER_PX = 216.0, 18.0
# Beyond any likely blur of the microscope, so that its focus and noise hardly move the extremes.
BLUR_NM = 10.0
# The span from black to white around a patch of neuropil, as a share of the greatest in its layer.
RICHNESS_SIGMA_NM, LEAST_RICHNESS = 300.0, 0.65
# Its own span, as a share of the median.
LEAST_SPAN, MOST_SPAN = 0.6, 1.4


class PatchGreys(NamedTuple):
    """Maps of (n, rows, columns)."""

    black: Tensor
    edge: Tensor
    """The mean grey of its edges. Unlike that of its area, it lies midway whatever the patch shows."""
    white: Tensor
    is_whole: Tensor
    side_px: float
    side_nm: float

    @classmethod
    def of(cls, layers: Layers, blank: Tensor) -> "PatchGreys":
        pixels, nm_per_px = layers.at_scale(NM_PER_PX)
        side = min(max(round(PATCH_NM / nm_per_px), 2), *pixels.shape[1:])
        pixels = kernels.blur(pixels, BLUR_NM / nm_per_px)
        black, edge, white = kernels.cell_greys(pixels, side).unbind(1)
        side_px = side * nm_per_px / layers.nm_per_px
        y, x = (
            steps_along(blank.device, 4 * count + 1, side_px / 4, 0, length)
            for count, length in zip(black.shape[1:], blank.shape[1:], strict=True)
        )
        is_whole = F.max_pool2d(blank.index_select(1, y).index_select(2, x).float(), 5, 4) == 0
        return cls(black, edge, white, is_whole, side_px, side * nm_per_px)

    def around(self, values: Tensor, weights: Tensor, sigma_nm: float, prior: float = 1e-9) -> Tensor:
        """The weighted mean nearby. `prior` is the weight of 0."""
        padded = F.pad(torch.cat([values * weights, weights]), (1, 1, 1, 1))
        total, weight = kernels.blur(padded, sigma_nm / self.side_nm)[:, 1:-1, 1:-1].chunk(2)
        return total / (weight + prior)

    def neuropil(self) -> Tensor:
        """Weights of 0 to 1: low in cell bodies and wide neurites, and on dirt, myelin and dense synapses."""
        span, whole = self.white - self.black, self.is_whole.float()
        capped = span.minimum(quantile_where(span, self.is_whole, 0.95)[0])
        near = self.around(capped, whole, RICHNESS_SIGMA_NM)
        is_rich = self.is_whole & (near >= LEAST_RICHNESS * quantile_where(near, self.is_whole, 0.95)[0])
        share = span / quantile_where(span, is_rich, 0.5)[0].clamp(min=1e-9)
        weights = ((share - LEAST_SPAN) / 0.25).clamp(0, 1) * ((MOST_SPAN - share) / 0.2).clamp(0, 1)
        return (weights * is_rich + 1e-4) * whole + 1e-9

    def levels(self, weights: Tensor) -> Tensor:
        """(n, 3) the weighted means of black, edge and white."""
        weights = weights[:, None].double()
        return ((torch.stack(self[:3], 1) * weights).sum((2, 3)) / weights.sum((2, 3))).float()


def spread_over(weights: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """(n, rows, columns) -> indices of `count` places in each layer, evenly spread by weight."""
    seen = weights.flatten(1).double().cumsum(1)
    shares = (torch.arange(count, device=seen.device) + 0.5) / count
    picks = torch.searchsorted(seen, shares * seen[:, -1:]).clamp(max=seen.shape[1] - 1)
    return (
        torch.arange(len(seen), device=seen.device)[:, None],
        picks // weights.shape[2],
        picks % weights.shape[2],
    )
