"""SIFT keypoints: positions and scales, without orientations or descriptors."""

import math

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.config import KeypointSettings
from synapse_detect.stages.layers import Layers

# The standard deviation of a square pixel.
CAMERA_BLUR_PX = 12**-0.5


def find_keypoints(layers: Layers, settings: KeypointSettings) -> Tensor:
    """Layers -> (m, 4) extrema of the difference of Gaussians: layer, y, x and sigma, in nanometres.

    Lowe 2004, without the doubled first octave, which finds things far smaller than a synapse.
    """
    levels = settings.levels_per_octave
    first_sigma_px = max(settings.first_sigma_nm / layers.nm_per_px, 2 * CAMERA_BLUR_PX)
    sigmas_px = [first_sigma_px * 2 ** (level / levels) for level in range(levels + 3)]
    base = kernels.blur(layers.pixels, math.sqrt(first_sigma_px**2 - CAMERA_BLUR_PX**2))
    found = []
    for octave in range(settings.octaves):
        differences = base.new_empty(len(base), levels + 2, *base.shape[1:])
        previous = base
        for level in range(1, levels + 3):
            blurred = kernels.blur(previous, math.sqrt(sigmas_px[level] ** 2 - sigmas_px[level - 1] ** 2))
            torch.sub(blurred, previous, out=differences[:, level - 1])
            previous = blurred
            if level == levels:
                base = blurred[:, ::2, ::2]
        extrema = kernels.scale_space_extrema(
            differences, settings.min_contrast / levels, settings.max_edge_ratio
        )
        extrema[:, 1:3] *= 2**octave
        sigma_nm = first_sigma_px * layers.nm_per_px * 2 ** (octave + extrema[:, 3] / levels)
        found.append(torch.column_stack([layers.to_nm(extrema[:, :3]), sigma_nm]))
    return torch.cat(found)
