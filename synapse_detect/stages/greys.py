"""Undo a gamma or any other smooth curve of the greys."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.stages.layers import LIMIT
from synapse_detect.stages.lighting import quantiles

# Layers of one tissue differ by this much, and are left alone.
NATURAL_BEND, NATURAL_SKEW = 0.12, 0.08
MAX_BEND, MAX_SKEW_CHANGE = 0.65, 0.2
# The parabola goes on straight from this far beyond black and white, so that it never turns back.
BENT_BEYOND = 0.25
# How far a bend of 1 moves the grey of edges, from black to white. It is the same in TEM and in FIB-SEM.
EDGE_SHIFT_PER_BEND = 0.066


def match_levels(pixels: Tensor, own: Tensor, wanted: Sequence[float]) -> Tensor:
    """The parabola that takes each layer's (n, 3) black, edge and white to those that are `wanted`."""
    black, edge, white = own[..., None, None].unbind(1)
    span, wanted_span = (white - black).clamp(min=1e-3), wanted[2] - wanted[0]
    bend = ((wanted[1] - wanted[0]) / wanted_span - (edge - black) / span) / EDGE_SHIFT_PER_BEND
    bend = (bend * (bend.abs() / NATURAL_BEND - 1).clamp(0, 1)).clamp(-MAX_BEND, MAX_BEND)
    x = pixels.sub_(black).div_(span)
    inner = x.clamp(-BENT_BEYOND, 1 + BENT_BEYOND).sub_(0.5).square_().sub_(0.25)
    return x.addcmul_(inner, -bend).mul_(wanted_span).add_(wanted[0]).clamp_(-LIMIT, LIMIT)


def skew(values: Tensor) -> Tensor:
    """(n, samples) standardised -> (n,) the c for which x - c x^2 has its median midway between its tails."""
    low, median, high = quantiles(values, (0.05, 0.5, 0.95))
    return (high + low - 2 * median) / ((high - median) ** 2 + (low - median) ** 2).clamp(min=1e-6)


def match_skew(normalised: Tensor, values: Tensor, wanted: float) -> Tensor:
    """The curve x + c x^2 + 0.5 c^2 x^3 that gives (n, samples) values the `skew`.

    The cube keeps it rising.
    """
    change = F.softshrink(wanted - skew(values), NATURAL_SKEW).clamp(-MAX_SKEW_CHANGE, MAX_SKEW_CHANGE)
    if not change.any():
        return normalised
    square, cube = change[:, None], 0.5 * change[:, None] ** 2
    deviation, mean = torch.std_mean(((cube * values + square) * values + 1) * values, 1, keepdim=True)
    deviation, mean = deviation.clamp(min=0.1).where(square != 0, 1), mean.where(square != 0, 0)
    # Horner's rule, with the new mean and deviation divided out.
    terms = (torch.stack([cube, square, torch.ones_like(mean), -mean]) / deviation)[..., None]
    curve = (normalised * terms[0]).add_(terms[1]).mul_(normalised).add_(terms[2]).mul_(normalised)
    return curve.add_(terms[3]).clamp_(-LIMIT, LIMIT)
