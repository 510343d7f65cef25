"""Turn the steps in brightness between camera tiles into gentle slopes, which the lighting then follows."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.stages.layers import Layers

# A seam runs along an axis through this many stretches, and stands out in each. No membrane is so straight.
STRETCH_NM, STRETCHES, DEVIATIONS = 580.0, 4, 2.0
# Where the rise varies more than this, two different pieces of tissue meet, and a step may be their own.
MOST_VARIANCE = 1.6
SLOPE_NM = 900.0
ROW_STRIDE = 2


def without_seams(standardised: Layers, blank: Tensor | None) -> Tensor:
    """The pixels are changed in place."""
    pixels, nm_per_px = standardised
    stretch_px = ROW_STRIDE * max(1, round(STRETCH_NM / nm_per_px / ROW_STRIDE))
    for turned in (lambda layers: layers, lambda layers: layers.mT):
        layers = turned(pixels)
        if min(layers.shape[1:]) < STRETCHES * stretch_px:
            break
        steps = _steps(layers, None if blank is None else turned(blank), stretch_px)
        # Each layer has a sum of its own, so that the others in its batch cannot change its rounding.
        for number in np.flatnonzero(steps.flatten(1).any(1).cpu()).tolist():
            columns = steps[number].any(0).nonzero()[:, 0]
            away_px = torch.arange(layers.shape[2], device=pixels.device) - (columns[:, None] + 1)
            slopes = away_px.clamp(-1, 1) / 2 * torch.exp(-away_px.abs() * (nm_per_px / SLOPE_NM))
            # Linear between the stretches, or the end of a seam would leave a new one across it.
            along = F.interpolate(steps[number][:, columns].T[None], layers.shape[1], mode="linear")[0]
            layers[number] -= along.T @ slopes
    return pixels


def _steps(layers: Tensor, blank: Tensor | None, stretch_px: int) -> Tensor:
    """(n, stretches, width - 2) the rise across each inner column where that is a seam, and else 0."""
    rows = slice(0, layers.shape[1] // stretch_px * stretch_px, ROW_STRIDE)
    rises = layers[:, rows, 2:] - layers[:, rows, :-2]
    if blank is not None:
        rises.masked_fill_(blank[:, rows, 2:] | blank[:, rows, :-2], 0)
    rises = rises.unflatten(1, (-1, stretch_px // ROW_STRIDE))
    means = rises.mean(2)
    variances = rises.square_().mean(2) - means.square()
    usual_square, usual_variance = (
        (part.sum((1, 2)) / (variances > 0).sum((1, 2)).clamp(min=1))[:, None, None]
        for part in (means.square(), variances)
    )
    runs = means.unfold(1, STRETCHES, 1)
    least, mean = torch.maximum(runs.amin(3), -runs.amax(3)), runs.mean(3)
    is_seam = (least > DEVIATIONS * usual_square.sqrt()) & (mean.abs() == F.max_pool1d(mean.abs(), 5, 1, 2))
    is_seam &= variances.unfold(1, STRETCHES, 1).mean(3) < MOST_VARIANCE * usual_variance
    # Each stretch takes the mean of the runs that hold it.
    total, count = (
        F.pad(part, (0, 0, STRETCHES - 1, STRETCHES - 1)).unfold(1, STRETCHES, 1).sum(3)
        for part in (mean * is_seam, is_seam.float())
    )
    # Runs may place one seam a column apart, and it must not be undone twice.
    return total / (5 * F.avg_pool1d(count, 5, 1, 2)).clamp(min=1)
