"""Tell inverted contrast by the membranes: they are lines, and what lies between them is not."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.stages.cells import quantile_where
from synapse_detect.stages.layers import Layers
from synapse_detect.stages.lighting import quantiles
from synapse_detect.stages.neuropil import spread_over

PATCH_PX, NM_PER_PX, MAX_PATCHES = 16, 18.0, 128
RANK_SHARES = [(rank + 0.5) / 32 for rank in range(32)]
FIRST_PATCHES, CLEARED_BY_ERRORS = 32, 1.0
# Patches with less than this share of the best ones' contrast lie in cell bodies, and show no membranes.
LEAST_CONTRAST = 0.65
# Below this the lines of the training tissue are neither clearly dark nor pale.
CLEAR_RIDGES = 0.05
# How far layers of one tissue differ, as a share of its ridges; and the log-odds against an inversion.
NATURAL_SPREAD, PRIOR_LOG_ODDS = 0.3, 3.0


def are_inverted(layers: Layers, is_tissue: Tensor, trained_ridges: float) -> Tensor:
    """(n,) whether lines are clearly pale where those of the training tissue were dark, or the reverse."""
    if abs(trained_ridges) < CLEAR_RIDGES:
        return torch.zeros_like(is_tissue[:, 0, 0])
    # A quick look clears nearly every layer.
    own, error = ridges(layers, is_tissue, FIRST_PATCHES)
    is_inverted = own * math.copysign(1, trained_ridges) < CLEARED_BY_ERRORS * error
    if len(doubtful := is_inverted.nonzero()[:, 0]):
        own, error = ridges(layers._replace(pixels=layers.pixels[doubtful]), is_tissue[doubtful])
        log_odds = -2 * own * trained_ridges / (error**2 + (NATURAL_SPREAD * trained_ridges) ** 2)
        is_inverted[doubtful] = log_odds > PRIOR_LOG_ODDS
    return is_inverted


def ridges(layers: Layers, is_tissue: Tensor, most_patches: int = MAX_PATCHES) -> tuple[Tensor, Tensor]:
    """(n,) how far lines are darker than their sides, and the standard error of that.

    It is the third moment of the curvature across lines. It goes by the greys' ranks, so no gamma changes it.
    """
    count, binning = len(layers.pixels), max(1, round(NM_PER_PX / layers.nm_per_px))
    side = binning * PATCH_PX
    if min(layers.pixels.shape[1:]) < side:
        return layers.pixels.new_zeros(count), layers.pixels.new_full((count,), math.inf)
    tissue = is_tissue.unfold(1, side, side).unfold(2, side, side)
    is_whole = tissue[..., :: side // 4, :: side // 4].flatten(3).all(3)
    layer, row, column = spread_over(is_whole, min(most_patches, is_whole[0].numel()))
    patches = F.avg_pool2d(
        layers.squares(layer, row * side, column * side, side).nan_to_num_(0, 0, 0), binning
    )
    contrast = (patches - patches.mean((2, 3), keepdim=True)).abs().mean((2, 3))
    is_rich = contrast >= LEAST_CONTRAST * quantiles(contrast, (0.95,))[0][:, None]
    greys = patches[..., 1::4, 1::4].flatten(2)
    levels = (
        quantile_where(greys, is_rich[..., None].expand_as(greys), *RANK_SHARES).flatten(1).T.contiguous()
    )
    x = torch.searchsorted(levels, patches.flatten(1)).view_as(patches).float()
    for axis in (2, 3) * 3:  # A binomial blur.
        x = x.narrow(axis, 1, x.shape[axis] - 1) + x.narrow(axis, 0, x.shape[axis] - 1)
    yy, xx = x.diff(2, 2)[..., 1:-1], x.diff(2, 3)[..., 1:-1, :]
    yx = (x[..., 2:, 2:] + x[..., :-2, :-2] - x[..., 2:, :-2] - x[..., :-2, 2:]) / 4
    curvature, elongation = yy + xx, (yy - xx) ** 2 + 4 * yx**2
    moments = torch.stack([curvature * elongation, curvature.square(), elongation]).mean((3, 4))
    moments = moments.where(is_rich, torch.nan)
    mean, power, line_power = moments.nanmean(2)
    deviation = (moments[0] - mean[:, None]).square().nanmean(1).sqrt()
    distinct = is_rich.float().mean(1) * is_whole.sum((1, 2)).clamp(max=is_rich.shape[1])
    scale = (power.sqrt() * line_power).clamp(min=1e-9)
    return mean / scale, (deviation / scale / distinct.sqrt()).where(distinct > 4, math.inf)
