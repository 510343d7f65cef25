"""Outline a profile as a ribbon of dense stain along its ridge."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from synapse_detect.stages.clefts import (
    ACROSS_NM,
    ALONG_NM,
    HALF_ROWS,
    MIDDLE,
    Ridges,
    at_along,
    blur_along,
    gaussian,
    reach_nm,
    span,
)

VERTICES = 24
# Across the ridge and along it.
SIDE_BLUR_NM, END_BLUR_NM, WIDE_BLUR_NM = (6.0, 17.0), (16.0, 16.0), 40.0
PEAK_SIGMA_NM, MIDLINE_BLUR_NM, TAPER_NM = 50.0, 6.0, 12.0
SIDE_SOFTNESS_NM, END_SOFTNESS_NM = 2.0, 3.0


class Tracing(NamedTuple):
    """Where an outline is drawn. Darkness counts standard deviations; the user's outlines adjust these."""

    side_share: float = 0.5
    """Of the peak's darkness. With the floor added, it is the darkness at the ribbon's sides."""
    side_floor: float = 0.16
    rise_per_100_nm: float = 0.55
    """How much darker it must be away from the ridge."""
    sharpening: float = 0.25
    end_share: float = 0.6
    end_floor: float = 0.35
    side_margin_nm: float = 1.0
    end_margin_nm: float = 13.0


class Ribbons(NamedTuple):
    middle_nm: Tensor
    """(m, SIDE_PX) across the cut, for each of its columns."""
    half_width_nm: Tensor
    ends_nm: Tensor
    """(m, 2) along the cut: the first is negative."""

    def edges_nm(self, along_nm: Tensor) -> tuple[Tensor, Tensor]:
        """At (m, n) places: the middle, and half the width, which rounds off towards the ends."""
        inside_nm = (along_nm - self.ends_nm[:, :1]).minimum(self.ends_nm[:, 1:] - along_nm).clamp(min=0)
        taper = (1.0001 - torch.exp(-inside_nm / TAPER_NM)).sqrt()
        return at_along(self.middle_nm, along_nm), at_along(self.half_width_nm, along_nm) * taper

    def vertices_nm(self) -> tuple[Tensor, Tensor]:
        """(m, VERTICES) across and along. The first and the one halfway round are the tips."""
        angles = torch.arange(VERTICES, device=self.ends_nm.device) * (2 * math.pi / VERTICES)
        along_nm = self.ends_nm[:, :1].lerp(self.ends_nm[:, 1:], (1 - angles.cos()) / 2)
        middle_nm, half_width_nm = self.edges_nm(along_nm)
        return middle_nm + half_width_nm * angles.sin().sign(), along_nm


def trace(ridges: Ridges, tracing: Tracing) -> Ribbons:
    """The fields of `tracing` may be tensors, and the result has their gradient."""
    darkness, device, height = ridges.darkness[:, 0], ridges.darkness.device, 2 * HALF_ROWS + 1
    across_nm = span(device, height, ACROSS_NM)
    near = blur_along(device, PEAK_SIGMA_NM)[MIDDLE, :, None]

    def blurred(sigma_across_nm: float, sigma_along_nm: float, rows: int | slice = slice(None)) -> Tensor:
        return (
            gaussian(device, height, ACROSS_NM, sigma_across_nm)[rows]
            @ darkness
            @ blur_along(device, sigma_along_nm).T
        )

    fine = blurred(*SIDE_BLUR_NM)
    peak = fine[:, HALF_ROWS - 1 : HALF_ROWS + 2].amax(1) @ near
    needed = tracing.side_share * peak + tracing.side_floor + tracing.rise_per_100_nm / 100 * across_nm.abs()
    evidence = (
        fine + tracing.sharpening * (fine - blurred(WIDE_BLUR_NM, WIDE_BLUR_NM)) - needed[..., None]
    ).mT
    above_nm, below_nm = (
        reach_nm(side, ACROSS_NM, SIDE_SOFTNESS_NM) + tracing.side_margin_nm
        for side in (evidence[..., :HALF_ROWS].flip(2), evidence[..., HALF_ROWS + 1 :])
    )

    line = blurred(*END_BLUR_NM, HALF_ROWS)
    line = line - tracing.end_share * (line @ near) - tracing.end_floor
    outwards = torch.stack([line[:, :MIDDLE].flip(1), line[:, MIDDLE + 1 :]], 1)
    reaches_nm = (reach_nm(outwards, ALONG_NM, END_SOFTNESS_NM) + tracing.end_margin_nm).clamp(
        min=ALONG_NM / 2
    )
    smoothing = blur_along(device, MIDLINE_BLUR_NM).T
    return Ribbons(
        (ridges.across_nm[:, 0] + (below_nm - above_nm) / 2) @ smoothing,
        ((above_nm + below_nm) / 2).clamp(min=ACROSS_NM / 2) @ smoothing,
        torch.stack([-reaches_nm[:, 0], reaches_nm[:, 1]], 1),
    )
