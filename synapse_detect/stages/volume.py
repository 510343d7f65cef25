"""Layers as one continuous volume, for the stages that see depth.

A *place* is z, y and x in nanometres within the aligned volume. A *point* is a layer's index, then y and x
from that layer's own corner, as in all other stages.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.geometry.coordinates import corner_nm_to_px

# Stacks that share a volume lie this far apart, which is beyond the reach of every stage.
STACK_GAP_NM = 3000.0


class Volume(NamedTuple):
    """One or several stacks, one after the other. All but `pixels` have a row for each layer."""

    pixels: Tensor
    """(n, height, width) normalised, aligned and mended."""
    nm_per_px: float
    shifts_nm: Tensor
    """(n, 2) from a layer's y and x to the aligned ones."""
    z_nm: Tensor
    spacing_nm: Tensor
    ends: Tensor
    """(n, 2) the first and the last layer of its stack."""

    def to_places(self, points: Tensor) -> Tensor:
        layers = points[:, 0].long()
        return torch.column_stack([self.z_nm[layers], points[:, 1:] + self.shifts_nm[layers]])

    def to_points(self, places: Tensor) -> Tensor:
        """In the nearest layer."""
        layers = self.layers_at(places)
        return torch.column_stack([layers, places[:, 1:] - self.shifts_nm[layers]])

    def layers_at(self, places: Tensor) -> Tensor:
        return torch.bucketize(places[:, 0].contiguous(), (self.z_nm[1:] + self.z_nm[:-1]) / 2)

    def cubes(self, places: Tensor, shape: tuple[int, int, int], steps_nm: Tensor) -> Tensor:
        """(m, 3) centres -> (m, *shape). `steps_nm[i, a]` is the (z, y, x) step along axis a of cube i."""
        layers = self.layers_at(places)
        spacing_nm = self.spacing_nm[layers]
        depth = layers + (places[:, 0] - self.z_nm[layers]) / spacing_nm
        centres = torch.column_stack([depth, corner_nm_to_px(places[:, 1:], self.nm_per_px)])
        voxel_nm = torch.column_stack([spacing_nm, torch.full_like(places[:, 1:], self.nm_per_px)])
        steps = steps_nm / voxel_nm[:, None]
        return kernels.sample_cubes(self.pixels, centres, steps, self.ends[layers], shape)


def one_stack(pixels: Tensor, nm_per_px: float, shifts_nm: Tensor, spacing_nm: float) -> Volume:
    numbers = torch.arange(len(pixels), device=pixels.device)
    spacings_nm = torch.full_like(shifts_nm[:, 0], spacing_nm)
    ends = numbers[[0, -1]].int().expand(len(pixels), 2)
    return Volume(pixels, nm_per_px, shifts_nm, numbers * spacing_nm, spacings_nm, ends)


def joined(pixels: Tensor, nm_per_px: float, stacks: list[Volume]) -> Volume:
    """`pixels` holds the layers of all `stacks`, whose own pixels are not looked at."""
    first, start_nm, moved = 0, 0.0, []
    for stack in stacks:
        moved.append(stack._replace(z_nm=stack.z_nm + start_nm, ends=stack.ends + first)[2:])
        first, start_nm = first + len(stack.z_nm), start_nm + float(stack.z_nm[-1]) + STACK_GAP_NM
    return Volume(pixels, nm_per_px, *map(torch.cat, zip(*moved, strict=True)))
