"""Bring stored pixels to the working scale, and to a look that does not depend on how they were imaged."""

import torch
from torch import Tensor

from synapse_detect.config import NormaliseSettings
from synapse_detect.stages import greys, lighting
from synapse_detect.stages.focus import match_spectrum
from synapse_detect.stages.layers import LIMIT, Layers
from synapse_detect.stages.neuropil import PatchGreys
from synapse_detect.stages.seams import without_seams
from synapse_detect.stages.tissue import without_blanks

# Pixels of tissue resemble their neighbours; those of empty resin or a blanked beam do not.
MIN_NEIGHBOUR_CORRELATION = 0.06


def normalise(stored: Layers, settings: NormaliseSettings) -> tuple[Layers, Layers]:
    """Stored pixels -> layers of about mean 0 and deviation 1, and boolean layers that are true on tissue.

    Missing values and padding are not tissue. They become 0, as is all that lies outside a layer, so they
    look just like the image's edge.
    """
    working = stored.at_scale(settings.nm_per_px)
    pixels, blank = without_blanks(working, settings.blank_run_nm)
    has_blanks = bool(blank.view(torch.uint8).max())
    layer, y, x = sample = lighting.tissue_sample(blank, has_blanks)
    pixels = lighting.standardised(pixels, sample, may_slope=settings.lighting == "plane")
    _mend_stuck_pixels(pixels, blank)

    # Two pixels apart, because resampling makes direct neighbours alike even in noise.
    is_noise = (pixels[sample] * pixels[layer, y, (x + 2) % pixels.shape[2]]).mean(
        1
    ) < MIN_NEIGHBOUR_CORRELATION
    if settings.lighting == "local":
        pixels = without_seams(working._replace(pixels=pixels), blank if has_blanks else None)
    patches = PatchGreys.of(working._replace(pixels=pixels), blank) if settings.lighting == "local" else None
    # A sliver without one whole patch has nothing to be normalised by.
    is_unusable = is_noise if patches is None else is_noise | ~patches.is_whole.flatten(1).any(1)
    if is_unusable.any():
        blank, has_blanks = blank | is_unusable[:, None, None], True

    def cleared(pixels: Tensor) -> Layers:
        return working._replace(pixels=pixels.masked_fill_(blank, 0) if has_blanks else pixels)

    if patches is not None:
        neuropil = patches.neuropil()
        pixels = lighting.evened(pixels, patches, neuropil)
        if settings.spectrum:
            pixels = match_spectrum(cleared(pixels), patches, neuropil, settings.spectrum)
        if settings.greys:
            own = PatchGreys.of(working._replace(pixels=pixels), blank).levels(neuropil)
            pixels = greys.match_levels(pixels, own, settings.greys)
        else:
            pixels = lighting.standardised(pixels, sample, may_slope=False).clamp_(-LIMIT, LIMIT)
    if settings.skew is not None:
        pixels = greys.match_skew(pixels, pixels[sample], settings.skew)
    return cleared(pixels), working._replace(pixels=~blank)


def _mend_stuck_pixels(normalised: Tensor, blank: Tensor) -> None:
    """Give each lone pixel at the limit the median of those around it. A patch of dark stain stays."""
    if max(map(abs, torch.stack(normalised.aminmax()).tolist())) < LIMIT:
        return
    layer, y, x = ((normalised.abs() >= LIMIT) & ~blank).nonzero().T
    around = torch.arange(-1, 2, device=normalised.device)
    rows = (y[:, None] + around).clamp(0, normalised.shape[1] - 1)
    columns = (x[:, None] + around).clamp(0, normalised.shape[2] - 1)
    median = (
        normalised[layer[:, None, None], rows[:, :, None], columns[:, None]].flatten(1).sort().values[:, 4]
    )
    value = normalised[layer, y, x]
    normalised[layer, y, x] = median.where((median - value).abs() > LIMIT / 2, value)
