"""What the stages hand to each other.

Pixels travel as `Layers`. Points travel as (m, 3) float32 tensors: layer index, then y and x in nanometres
from the layer's top-left corner. So a point means the same at every scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.geometry.coordinates import corner_nm_to_px, px_to_corner_nm
from synapse_detect.stages.volume import Volume

# Whole-number binning is faster and sharper than resampling, so it wins when it lands this near the scale.
BINNING_TOLERANCE = 0.15
# Stuck pixels and dirt count for no more than this many standard deviations.
LIMIT = 5.0
PACKED_PER_DEVIATION = 25


class Layers(NamedTuple):
    pixels: Tensor
    """(n, height, width), with dense stain dark."""
    nm_per_px: float

    def at_scale(self, nm_per_px: float) -> "Layers":
        """The layers in float32 at about `nm_per_px`. Coarser layers keep their own scale."""
        factor = shrink_factor(self.nm_per_px, nm_per_px)
        if factor == 1:
            return Layers(self.pixels.float(), self.nm_per_px)
        return Layers(kernels.shrink(self.pixels, factor), self.nm_per_px * factor)

    def packed(self) -> "Layers":
        """Normalised layers in a quarter of the memory. They serve only for `patches`."""
        return self._replace(pixels=(self.pixels.clamp(-LIMIT, LIMIT) * PACKED_PER_DEVIATION).round().char())

    def to_px(self, points_nm: Tensor) -> Tensor:
        return torch.cat([points_nm[:, :1], corner_nm_to_px(points_nm[:, 1:], self.nm_per_px)], 1)

    def to_nm(self, points_px: Tensor) -> Tensor:
        return torch.cat([points_px[:, :1], px_to_corner_nm(points_px[:, 1:], self.nm_per_px)], 1)

    def at(self, points_nm: Tensor) -> Tensor:
        """(m, 3) -> (m,) values of the pixels that hold the points, or of the nearest edge pixels."""
        y, x = (points_nm[:, 1:3] / self.nm_per_px).long().T
        _, height, width = self.pixels.shape
        return self.pixels[points_nm[:, 0].long(), y.clamp(0, height - 1), x.clamp(0, width - 1)]

    def squares(self, layer: Tensor, top: Tensor, left: Tensor, side_px: int) -> Tensor:
        """(...) indices -> (..., side, side) pixels. One flat index is several times as fast as three."""
        _, height, width = self.pixels.shape
        offsets = torch.arange(side_px, device=top.device)
        at = ((layer * height + top) * width + left)[..., None, None] + (offsets[:, None] * width + offsets)
        return self.pixels.flatten().index_select(0, at.flatten()).view(at.shape)

    def patches(self, points_nm: Tensor, size_px: int, nm_per_px: float, turns: Tensor) -> Tensor:
        """(m, 3) centres -> (m, size, size). `turns` is (2, 2) or (m, 2, 2), from `turn`."""
        axes_px = (turns * (nm_per_px / self.nm_per_px)).expand(len(points_nm), 2, 2)
        patches = kernels.sample_patches(self.pixels, self.to_px(points_nm), axes_px, size_px)
        return patches.div_(PACKED_PER_DEVIATION) if self.pixels.dtype == torch.int8 else patches


class Scene(NamedTuple):
    """The same layers in each form that the stages look at."""

    fine: Layers
    """Normalised, at the working scale."""
    coarse: Layers
    """Normalised, at the scale of the candidate search."""
    smoothed: Layers
    tissue: Layers
    is_inverted: Tensor | None = None
    """(n,) whether light and dark were swapped, to match the training tissue."""
    volume: Volume | None = None
    """Only for a model of whole synapses."""

    @property
    def in_depth(self) -> Volume:
        assert self.volume is not None, "the scene was not read as a volume"
        return self.volume

    def patches(self, points_nm: Tensor, size_px: int, nm_per_px: float, turns: Tensor) -> Tensor:
        """(m, 3) centres -> (m, size, size) normalised pixels. `turns` is as in `Layers.patches`."""
        is_coarse_enough = nm_per_px >= self.coarse.nm_per_px * (1 - BINNING_TOLERANCE)
        return (self.coarse if is_coarse_enough else self.fine).patches(points_nm, size_px, nm_per_px, turns)


def shrink_factor(from_nm_per_px: float, to_nm_per_px: float) -> float:
    factor = max(to_nm_per_px / from_nm_per_px, 1.0)
    return round(factor) if abs(round(factor) / factor - 1) <= BINNING_TOLERANCE else factor


def turn(angle_rad: Tensor, mirror: float | Tensor = 1.0) -> Tensor:
    """(...) angles -> (..., 2, 2): the (y, x) directions of a patch's down and right. `mirror` is 1 or -1."""
    cos, sin = angle_rad.cos(), angle_rad.sin()
    return torch.stack([cos, -sin, sin * mirror, cos * mirror], -1).unflatten(-1, (2, 2))
