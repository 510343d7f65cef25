"""The surface of a whole synapse: along each ray from its centre, as far as the cleft keeps its look."""

from typing import NamedTuple

import torch
from torch import Tensor

from synapse_detect.stages.clefts import (
    ALONG_NM,
    MIDDLE,
    Clefts,
    Ridges,
    at_along,
    blur_along,
    darker_sides,
    reach_nm,
)

CORE_SIGMA_NM = 60.0
# A cross-section is the synapse's while it has this much of the pattern at the centre.
LEAST_LIKENESS, LIKENESS_SPREAD = 0.76, 0.4
# More is needed where the plain membrane at the cuts' ends looks much the same.
OUTER_PX, ABOVE_SURROUNDINGS, MOST_NEEDED = 7, 0.62, 0.92
# Of the median. A longer ray has run off along a membrane.
LONGEST_RAY = 1.6
SOFTNESS_NM, MARGIN_NM = 5.0, 11.0
# A pattern fainter than this is noise.
LEAST_ENERGY = 0.5


class Sheets(NamedTuple):
    rings_nm: Tensor
    """(m, 2, rays, 3) z, y and x from the centre, at the rim and halfway to it. The first ray is level."""
    area_um2: Tensor


def core_profiles(ridges: Ridges) -> Tensor:
    """(m, rows) the darkness across each centre, from the paler side to the darker."""
    cores = (ridges.darkness @ blur_along(ridges.darkness.device, CORE_SIGMA_NM)[MIDDLE]).mean(1)
    return cores.where(darker_sides(ridges)[:, None] > 0, cores.flip(1))


def radii_nm(ridges: Ridges, usual_core: Tensor | None) -> Tensor:
    """(m, 2, cuts) forwards and backwards. `usual_core` is the mean of the marks' `core_profiles`."""
    pattern = core_profiles(ridges)
    pattern = pattern if usual_core is None else (pattern + usual_core) / 2
    pattern = pattern.where(darker_sides(ridges)[:, None] > 0, pattern.flip(1))
    pattern = pattern - pattern.mean(1, keepdim=True)
    pattern = pattern / pattern.square().sum(1, keepdim=True).clamp(min=LEAST_ENERGY)
    likeness = (ridges.darkness * pattern[:, None, :, None]).sum(2)
    around = torch.cat([likeness[..., :OUTER_PX], likeness[..., -OUTER_PX:]], 2).flatten(1).quantile(0.5, 1)
    needed = (around + ABOVE_SURROUNDINGS * (1 - around)).clamp(LEAST_LIKENESS, MOST_NEEDED)
    evidence = ((likeness - needed[:, None, None]) / LIKENESS_SPREAD).tanh()
    outwards = torch.stack([evidence[..., MIDDLE + 1 :], evidence[..., :MIDDLE].flip(2)], 1)
    radii = reach_nm(outwards, ALONG_NM, SOFTNESS_NM) + MARGIN_NM
    return radii.minimum(LONGEST_RAY * radii.flatten(1).quantile(0.5, 1)[:, None, None])


def sheets(clefts: Clefts, ridges: Ridges, radii_nm: Tensor) -> Sheets:
    signed_nm = torch.stack([radii_nm[:, 0], -radii_nm[:, 1]], 2)
    along_nm = torch.cat([signed_nm, signed_nm / 2], 2)
    points_nm = clefts.offsets_nm(at_along(ridges.across_nm, along_nm), along_nm)
    rings_nm = points_nm.unflatten(2, (2, 2)).permute(0, 2, 3, 1, 4).flatten(2, 3)
    # The rays' lengths follow the curve. Their mean is squared, since noise would add to the mean square.
    centres_nm = (ridges.across_nm[..., MIDDLE].mean(1, keepdim=True) * clefts.normals)[:, None]
    lengths_nm = (rings_nm[:, 0] - rings_nm[:, 1]).norm(dim=2) + (rings_nm[:, 1] - centres_nm).norm(dim=2)
    return Sheets(rings_nm, torch.pi * lengths_nm.mean(1).square() / 1e6)
