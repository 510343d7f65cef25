"""Bring stored pixels to the working scale, and to a brightness that ignores gain, offset and lighting."""

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.config import NormaliseSettings
from synapse_detect.stages.layers import Layers

SAMPLES = 4096
RANGE_SAMPLE_STRIDE = 8
# Stuck pixels and dirt count for no more than this many standard deviations.
LIMIT = 5.0
# Pixels of tissue resemble their neighbours; those of empty resin or a blanked beam do not.
MIN_NEIGHBOUR_CORRELATION = 0.06
MEAN_ABSOLUTE_TO_STANDARD_DEVIATION = 1.22


def normalise(stored: Layers, settings: NormaliseSettings) -> tuple[Layers, Layers]:
    """Stored pixels -> layers of mean 0 and deviation 1, and boolean layers that are true on tissue.

    The mean and the deviation may each slope across a layer. Anything more local, and ranking the pixels,
    also flattens the very darkness that marks a synapse. What is not tissue becomes 0, as is all that lies
    outside a layer, so padding looks just like the image's edge.
    """
    pixels, nm_per_px = stored.at_scale(settings.nm_per_px)
    missing = None
    if stored.pixels.is_floating_point():
        missing, pixels = ~pixels.isfinite(), pixels.nan_to_num(0, 0, 0)
    blank = kernels.constant_runs(pixels, max(round(settings.blank_run_nm / nm_per_px), 2))
    if missing is not None:
        blank |= missing
    has_padding = bool(blank.view(torch.uint8).max())
    if has_padding:
        _grow(blank)
    layer, y, x = _tissue_sample(blank, has_padding)
    lighting = _lighting(pixels[layer, y, x], y, x, pixels.shape[1:])
    normalised = kernels.standardise(pixels, lighting, LIMIT)

    # Two pixels apart, because resampling makes direct neighbours alike even in noise.
    beside = normalised[layer, y, (x + 2) % pixels.shape[2]]
    is_noise = (normalised[layer, y, x] * beside).mean(1) < MIN_NEIGHBOUR_CORRELATION
    if has_padding or is_noise.any():
        blank |= is_noise[:, None, None]
        normalised.masked_fill_(blank, 0)
    return Layers(normalised, nm_per_px), Layers(blank.logical_not_(), nm_per_px)


def _grow(mask: Tensor) -> None:
    """Widen a mask by one pixel: binning mixes padding into the pixels beside it."""
    for axis in (1, 2):
        before, after = (mask.narrow(axis, start, mask.shape[axis] - 1) for start in (0, 1))
        either = before | after
        before |= either
        after |= either


def _tissue_sample(blank: Tensor, has_padding: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Indices, each (n, SAMPLES) or broadcasting to it, of pixels spread over each layer's tissue."""
    count, height, width = blank.shape
    # Steps of the golden ratio fall into no rhythm with the rows.
    steps = torch.arange(SAMPLES, device=blank.device, dtype=torch.float64)[None]
    share = (steps + (steps * steps * 0.6180339887) % 1) / SAMPLES
    if has_padding:
        seen = (~blank).flatten(1).cumsum(1, dtype=torch.int32)
        flat = torch.searchsorted(seen, (share * seen[:, -1:]).int(), right=True).clamp(
            max=height * width - 1
        )
    else:
        flat = (share * (height * width)).long().expand(count, -1)
    return torch.arange(count, device=blank.device)[:, None], flat // width, flat % width


def _lighting(values: Tensor, y: Tensor, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(n, samples) -> (n, 2, 3) least-squares planes of the mean and of the deviation."""
    ordered = values[:, ::RANGE_SAMPLE_STRIDE].sort().values
    low, high = (ordered[:, int(share * ordered.shape[1]), None] for share in (0.05, 0.95))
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
    fall = (deviation_slope.abs() * torch.maximum(middle, middle.new_tensor(shape) - middle)).sum(1)
    deviation_slope /= (2 * fall / deviation).clamp(min=1)[:, None]

    slopes = torch.stack([mean_slope, deviation_slope], 1)
    origins = torch.stack([mean, deviation], 1) - (slopes * middle[:, None]).sum(2)
    return torch.cat([origins[..., None], slopes], 2).float()
