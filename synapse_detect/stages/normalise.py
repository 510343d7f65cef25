"""Bring stored pixels to the working scale, and to a brightness that ignores gain, gamma and lighting."""

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect import kernels
from synapse_detect.config import NormaliseSettings
from synapse_detect.stages.layers import Layers

SAMPLES = 4096
RANGE_SAMPLE_STRIDE = 8
# Stuck pixels and dirt count for no more than this many standard deviations.
LIMIT = 5.0
# Pixels of tissue resemble their neighbours; those of empty resin or a blanked beam do not.
MIN_NEIGHBOUR_CORRELATION = 0.06
# Layers of one tissue differ by this much in skew, and are left alone.
NATURAL_SKEW = 0.08
MAX_SKEW_CHANGE = 0.2
# An empty area is at least EMPTY_CELLS cells wide and high, with this share of the tissue's contrast.
CELL_NM, CELL_SAMPLES, EMPTY_CELLS, FLAT_CONTRAST = 400.0, 6, 3, 0.22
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
    empty, near_empty = _empty_areas(pixels, nm_per_px)
    unsampled = blank if near_empty is None else blank | near_empty
    layer, y, x = _tissue_sample(unsampled, has_padding or near_empty is not None)
    lighting = _lighting(pixels[layer, y, x], y, x, pixels.shape[1:])
    normalised = kernels.standardise(pixels, lighting, LIMIT)
    _mend_stuck_pixels(normalised)

    if settings.skew is not None:
        normalised = _match_skew(normalised, normalised[layer, y, x], settings.skew)

    # Two pixels apart, because resampling makes direct neighbours alike even in noise.
    beside = normalised[layer, y, (x + 2) % pixels.shape[2]]
    is_noise = (normalised[layer, y, x] * beside).mean(1) < MIN_NEIGHBOUR_CORRELATION
    if has_padding or is_noise.any():
        blank |= is_noise[:, None, None]
        normalised.masked_fill_(blank, 0)
    if empty is not None:
        blank |= empty
    return Layers(normalised, nm_per_px), Layers(blank.logical_not_(), nm_per_px)


def skew(values: Tensor) -> Tensor:
    """(n, samples) standardised -> (n,) the c for which x - c x^2 has its median midway between its tails."""
    low, median, high = _quantiles(values, (0.05, 0.5, 0.95))
    return (high + low - 2 * median) / ((high - median) ** 2 + (low - median) ** 2).clamp(min=1e-6)


def _quantiles(values: Tensor, shares: tuple[float, ...]) -> list[Tensor]:
    return [values.kthvalue(1 + int(share * values.shape[1])).values for share in shares]


def _match_skew(normalised: Tensor, values: Tensor, wanted: float) -> Tensor:
    """Undo a gamma, which shows as skew, by the curve x + c x^2 + 0.5 c^2 x^3. The cube keeps it rising."""
    change = F.softshrink(wanted - skew(values), NATURAL_SKEW).clamp(-MAX_SKEW_CHANGE, MAX_SKEW_CHANGE)
    if not change.any():
        return normalised
    square, cube = change[:, None], 0.5 * change[:, None] ** 2
    deviation, mean = torch.std_mean(((cube * values + square) * values + 1) * values, 1, keepdim=True)
    deviation, mean = deviation.clamp(min=0.1).where(square != 0, 1), mean.where(square != 0, 0)
    # Horner's rule, with the new mean and deviation divided out.
    terms = (torch.stack([cube, square, torch.ones_like(mean), -mean]) / deviation)[..., None]
    curve = normalised * terms[0]
    return (
        curve.add_(terms[1])
        .mul_(normalised)
        .add_(terms[2])
        .mul_(normalised)
        .add_(terms[3])
        .clamp_(-LIMIT, LIMIT)
    )


def _empty_areas(pixels: Tensor, nm_per_px: float) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Masks of resin, vessels and grid bars, and of the same with a rim; None if there are none.

    They are wide, flat and of another grey than the tissue. A sparse stain's background is flat but not that.
    """
    stride = max(1, round(CELL_NM / nm_per_px / CELL_SAMPLES))
    sample = pixels[:, ::stride, ::stride]
    if min(sample.shape[1:]) < CELL_SAMPLES * EMPTY_CELLS:
        return None, None
    cells = sample.unfold(1, CELL_SAMPLES, CELL_SAMPLES).unfold(2, CELL_SAMPLES, CELL_SAMPLES).flatten(3)
    grey = cells.mean(3)
    contrast = (cells - grey[..., None]).abs().mean(3)
    usual = contrast.where(contrast > 0, torch.nan).flatten(1).nanquantile(0.85, 1)[:, None, None]
    usual_grey = grey.where(contrast > usual / 2, torch.nan).nanmean((1, 2), keepdim=True)
    is_flat = (contrast > 0) & (contrast < FLAT_CONTRAST * usual) & ((grey - usual_grey).abs() > 0.7 * usual)
    corners = -F.max_pool2d(-is_flat.float(), EMPTY_CELLS, 1)
    if not corners.any():
        return None, None
    empty = F.max_pool2d(F.pad(corners, (EMPTY_CELLS - 1,) * 4), EMPTY_CELLS, 1)
    y, x = (
        (torch.arange(side, device=pixels.device) // (stride * CELL_SAMPLES)).clamp(max=count - 1)
        for side, count in zip(pixels.shape[1:], empty.shape[1:], strict=True)
    )
    return (empty > 0)[:, y][:, :, x], (F.max_pool2d(empty, 3, 1, 1) > 0)[:, y][:, :, x]


def _mend_stuck_pixels(normalised: Tensor) -> None:
    """Give each lone pixel at the limit the median of those around it. A patch of dark stain stays."""
    if max(map(abs, torch.stack(normalised.aminmax()).tolist())) < LIMIT:
        return
    layer, y, x = (normalised.abs() >= LIMIT).nonzero().T
    around = torch.arange(-1, 2, device=normalised.device)
    rows = (y[:, None] + around).clamp(0, normalised.shape[1] - 1)
    columns = (x[:, None] + around).clamp(0, normalised.shape[2] - 1)
    median = (
        normalised[layer[:, None, None], rows[:, :, None], columns[:, None]].flatten(1).sort().values[:, 4]
    )
    value = normalised[layer, y, x]
    normalised[layer, y, x] = median.where((median - value).abs() > LIMIT / 2, value)


def _grow(mask: Tensor) -> None:
    """Widen a mask by one pixel: binning mixes padding into the pixels beside it."""
    for axis in (1, 2):
        before, after = (mask.narrow(axis, start, mask.shape[axis] - 1) for start in (0, 1))
        either = before | after
        before |= either
        after |= either


def _tissue_sample(blank: Tensor, has_blanks: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Indices, each (n, SAMPLES) or broadcasting to it, of pixels spread over each layer's tissue."""
    count, height, width = blank.shape
    # Steps of the golden ratio fall into no rhythm with the rows.
    steps = torch.arange(SAMPLES, device=blank.device, dtype=torch.float64)[None]
    share = (steps + (steps * steps * 0.6180339887) % 1) / SAMPLES
    if has_blanks:
        seen = (~blank).flatten(1).cumsum(1, dtype=torch.int32)
        flat = torch.searchsorted(seen, (share * seen[:, -1:]).int(), right=True).clamp(
            max=height * width - 1
        )
    else:
        flat = (share * (height * width)).long().expand(count, -1)
    return torch.arange(count, device=blank.device)[:, None], flat // width, flat % width


def _lighting(values: Tensor, y: Tensor, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(n, samples) -> (n, 2, 3) least-squares planes of the mean and of the deviation."""
    low, high = (bound[:, None] for bound in _quantiles(values[:, ::RANGE_SAMPLE_STRIDE], (0.05, 0.95)))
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
