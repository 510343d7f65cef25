"""Divide out brightness and contrast, which vary with the beam, the detector and the camera's tiles."""

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.kernels.devices import numbers, table_on_device
from synapse_detect.stages.layers import LIMIT
from synapse_detect.stages.neuropil import PatchGreys

# Before the greys are matched, the scale is only a guess, so more is left unclipped.
FIRST_LIMIT = 4 * LIMIT
SAMPLES = 4096
RANGE_SAMPLE_STRIDE = 8
MEAN_ABSOLUTE_TO_STANDARD_DEVIATION = 1.22
# How far the brightness and the contrast are averaged. The first follows steps between tiles.
LEVEL_SIGMA_NM, GAIN_SIGMA_NM = 600.0, 1500.0
# From a patch's black to its white, in deviations of usual tissue.
USUAL_SPAN = 2.5
# Where little neuropil lies near, the field falls back on a plane, and the plane on a level one.
PRIOR_WEIGHT, PRIOR_SLOPE_WEIGHT = 0.07, 0.4

Sample = tuple[Tensor, Tensor, Tensor]


def standardised(pixels: Tensor, sample: Sample, may_slope: bool) -> Tensor:
    """By the mean and the deviation of the sample."""
    layer, y, x = sample
    planes = _planes(pixels[layer, y, x], y * may_slope, x * may_slope, pixels.shape[1:])
    return kernels.standardise(pixels, planes, LIMIT if may_slope else FIRST_LIMIT)


def evened(pixels: Tensor, patches: PatchGreys, neuropil: Tensor) -> Tensor:
    """With the neuropil's black and white the same everywhere."""
    level = _field((patches.black + patches.white) / 2, patches, neuropil, LEVEL_SIGMA_NM)
    log_span = (patches.white - patches.black).clamp(min=1e-3).log()
    gain = _field(log_span, patches, neuropil, GAIN_SIGMA_NM).exp() / USUAL_SPAN
    return kernels.relight(pixels, torch.stack([level, gain], 1), patches.side_px, FIRST_LIMIT)


def _field(values: Tensor, patches: PatchGreys, weights: Tensor, sigma_nm: float) -> Tensor:
    """A plane, which holds up to the edges, plus the local mean of what it leaves."""
    terms = _plane_terms(values.device, *values.shape[1:])
    weighted = terms * weights[:, None]
    normal = (
        weighted.flatten(2) @ terms.flatten(1).T
        + numbers(values.device, 0, PRIOR_SLOPE_WEIGHT, PRIOR_SLOPE_WEIGHT).diag()
    )
    fitted = torch.linalg.solve_ex(normal, (weighted * values[:, None]).sum((2, 3))).result
    plane = (fitted[..., None, None] * terms).sum(1).float()
    return plane + patches.around(values - plane, weights, sigma_nm, PRIOR_WEIGHT)


@table_on_device
def _plane_terms(rows: int, columns: int) -> Tensor:
    y, x = ((torch.arange(side) - (side - 1) / 2) / side for side in (rows, columns))
    return torch.stack(torch.broadcast_tensors(torch.ones_like(x), y[:, None], x)).double()


@table_on_device
def _sample_shares() -> Tensor:
    """Steps of the golden ratio fall into no rhythm with the rows."""
    steps = torch.arange(SAMPLES, dtype=torch.float64)[None]
    return (steps + (steps * steps * 0.6180339887) % 1) / SAMPLES


def quantiles(values: Tensor, shares: tuple[float, ...]) -> list[Tensor]:
    return [values.kthvalue(1 + int(share * values.shape[1])).values for share in shares]


def tissue_sample(blank: Tensor, has_blanks: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Indices, each (n, SAMPLES) or broadcasting to it, of pixels spread over each layer's tissue."""
    count, height, width = blank.shape
    share = _sample_shares(blank.device)
    if has_blanks:
        seen = (~blank).flatten(1).cumsum(1, dtype=torch.int32)
        flat = torch.searchsorted(seen, (share * seen[:, -1:]).int(), right=True).clamp(
            max=height * width - 1
        )
    else:
        flat = (share * (height * width)).long().expand(count, -1)
    return torch.arange(count, device=blank.device)[:, None], flat // width, flat % width


def _planes(values: Tensor, y: Tensor, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(n, samples) -> (n, 2, 3) least-squares planes of the mean and of the deviation."""
    low, high = (bound[:, None] for bound in quantiles(values[:, ::RANGE_SAMPLE_STRIDE], (0.05, 0.95)))
    values = values.clamp(2 * low - high, 2 * high - low).double()

    place = torch.stack([y, x], 1).double()
    middle = place.mean(2)
    place -= middle[..., None]
    scatter = place @ place.mT + torch.eye(2, device=place.device)
    to_slope = torch.linalg.solve_ex(scatter, place).result

    mean, mean_slope = values.mean(1), (to_slope * values[:, None]).sum(2)
    spread = (values - mean[:, None] - (mean_slope[..., None] * place).sum(1)).abs()
    spread *= MEAN_ABSOLUTE_TO_STANDARD_DEVIATION
    deviation = spread.mean(1).clamp(min=1e-30)
    deviation_slope = (to_slope * spread[:, None]).sum(2)
    # The deviation may halve, no more: the grain of a vessel or a cell body must not become structure.
    fall = (deviation_slope.abs() * torch.maximum(middle, numbers(middle.device, *shape) - middle)).sum(1)
    deviation_slope /= (2 * fall / deviation).clamp(min=1)[:, None]

    slopes = torch.stack([mean_slope, deviation_slope], 1)
    origins = torch.stack([mean, deviation], 1) - (slopes * middle[:, None]).sum(2)
    return torch.cat([origins[..., None], slopes], 2).float()
