"""Undo blur, sharpening and noise, by giving each layer the power spectrum of the training tissue."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.kernels.devices import numbers, table_on_device
from synapse_detect.stages.cells import most_around
from synapse_detect.stages.layers import Layers
from synapse_detect.stages.neuropil import PatchGreys, spread_over

BAND_EDGES_NM = (200, 110, 72, 52, 39, 30, 24, 19)
# The squares cover this share of a layer, within the bounds on their number.
SQUARE_PX, SAMPLED_SHARE, MIN_SQUARES, MAX_SQUARES = 32, 0.3, 32, 192
FILTER_SIGMAS_NM, LEAST_SIGMA_PX = (5.0, 7.0, 13.0), 0.54
# What a layer holds moves the log amplitudes of its shorter waves by this much. Twice that is undone in full.
NATURAL_CHANGE = 0.12
# A band that needs more gain than the first has mostly been lost, and counts for less and less.
SAFE_GAIN, MAX_GAIN = 4.0, 12.0


def band_powers(layers: Layers, patches: PatchGreys, neuropil: Tensor) -> Tensor:
    """(n, bands) mean log power density of the neuropil.

    NaN in the bands that its pixels are too large for.
    """
    pixels, nm_per_px = layers
    side = min(SQUARE_PX, *pixels.shape[1:])
    is_clear = most_around(~patches.is_whole) == 0  # A square reaches into the patches around its own.
    count = max(MIN_SQUARES, round(SAMPLED_SHARE * pixels[0].numel() / side**2))
    layer, *places = spread_over(neuropil * (is_clear + 1e-6), min(count, MAX_SQUARES, neuropil[0].numel()))
    top, left = (
        ((at + 0.5) * patches.side_px - side / 2).long().clamp(0, length - side)
        for at, length in zip(places, pixels.shape[1:], strict=True)
    )
    squares = layers.squares(layer, top, left, side)
    window, bands, _ = _tables(pixels.device, side, nm_per_px)
    spectra = torch.fft.rfft2(squares.sub_(squares.mean((2, 3), keepdim=True)).mul_(window))
    power = (spectra * spectra.conj()).real.flatten(2).double() @ bands.T
    return (power * (nm_per_px / side) ** 2).clamp(min=1e-12).log().mean(1)


def match_spectrum(layers: Layers, patches: PatchGreys, neuropil: Tensor, wanted: Sequence[float]) -> Tensor:
    """Mix each layer with blurs of itself. The longest waves, which no lens changes, stay as they are."""
    pixels, nm_per_px = layers
    own = band_powers(layers, patches, neuropil)[:, : len(wanted)] / 2
    target = numbers(own.device, *wanted).double()[: own.shape[1]] / 2
    log_gain = (target - target[0]) - (own - own[:, :1])
    change = log_gain[:, 1:].square().nanmean(1, keepdim=True).sqrt().nan_to_num()
    strength = (change / NATURAL_CHANGE - 1).clamp(0, 1)
    if not strength.any():
        return pixels
    gain = (log_gain.nan_to_num() * strength).exp().clamp(max=MAX_GAIN)
    # Bands with more power matter more.
    weights = ((target - target[0]) / 4).exp() * log_gain.isfinite() / (gain / SAFE_GAIN).clamp(min=1) ** 2
    filters = _tables(pixels.device, min(SQUARE_PX, *pixels.shape[1:]), nm_per_px)[2][: len(target)]
    design = filters * (weights / gain)[..., None]
    # The widest blur helps to remove noise, but would overdo the sharpening of a blurred layer.
    design[..., -1] *= log_gain[:, 1:].nanmean(1, keepdim=True) < 0
    # The ridge leaves a layer alone as far as its bands say nothing.
    ridge = 1e-6 * torch.eye(filters.shape[1], device=pixels.device)
    mix = torch.linalg.solve_ex(
        design.mT @ design + ridge, (design * weights[..., None]).sum(1) + ridge[0]
    ).result
    mix = (
        (mix / mix.sum(1, keepdim=True).clamp(min=0.3))
        .where(strength > 0, ridge[0] > 0)
        .float()[..., None, None]
    )
    result = pixels * mix[:, 0]
    for number, sigma_px in enumerate(_sigmas_px(nm_per_px), start=1):
        result.addcmul_(kernels.blur(pixels, sigma_px), mix[:, number])
    return result


@table_on_device
def _tables(side: int, nm_per_px: float) -> tuple[Tensor, Tensor, Tensor]:
    """The window; the (bands, frequencies) weights of each band; and the (bands, filters) gains."""
    frequencies = torch.fft.fftfreq(side)[:, None], torch.fft.rfftfreq(side)
    wavelengths_nm = (nm_per_px / torch.hypot(*frequencies)).flatten()
    members = torch.stack(
        [
            (wavelengths_nm <= longest) & (wavelengths_nm > shortest) & (shortest >= 1.85 * nm_per_px)
            for longest, shortest in itertools.pairwise(BAND_EDGES_NM)
        ]
    ).double()
    bands, gains = members / members.sum(1, keepdim=True), [torch.ones(side, side // 2 + 1)]
    for sigma_px in _sigmas_px(nm_per_px):
        span = torch.arange(-math.ceil(3 * sigma_px), math.ceil(3 * sigma_px) + 1)
        taps = (-0.5 * (span / sigma_px) ** 2).softmax(0)
        down, across = ((2 * math.pi * at[..., None] * span).cos() @ taps for at in frequencies)
        gains.append(down * across)
    window = torch.hann_window(side + 2, periodic=False)[1:-1]
    filters = bands.nan_to_num() @ torch.stack(gains, 2).flatten(0, 1).double()
    return torch.outer(window, window), bands, filters


def _sigmas_px(nm_per_px: float) -> list[float]:
    stretch = max(1 / nm_per_px, LEAST_SIGMA_PX / FILTER_SIGMAS_NM[0])
    return [sigma_nm * stretch for sigma_nm in FILTER_SIGMAS_NM]
