"""Pictures across the clefts of synapses, in which the cleft lies level: what every measurement looks at."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.kernels.devices import CPU, numbers, table_on_device
from synapse_detect.stages.layers import Scene, turn
from synapse_detect.stages.orient import cleft_frames, frames_across, membrane_angles

SIDE_PX, ACROSS_NM, ALONG_NM = 49, 10.0, 20.0
MIDDLE = SIDE_PX // 2
CUTS_IN_DEPTH = 6
# The rows that are kept to either side of the ridge.
HALF_ROWS = 10
# The ridge is sought among parabolas, one for each half, that meet in the middle.
SHIFTS_NM, SLOPES, BENDS_PER_NM = (-30, 30, 7), (-0.6, 0.6, 7), (-0.003, 0.003, 5)
RIDGE_REACH_NM, RIDGE_BLUR_NM, TILT_SIGMA_NM = 140.0, 14.0, 90.0


class Ridges(NamedTuple):
    darkness: Tensor
    """(m, cuts, 2 HALF_ROWS + 1, SIDE_PX), with each column moved so that the ridge runs along the middle."""
    across_nm: Tensor
    """(m, cuts, SIDE_PX) where it lay."""


class Clefts(NamedTuple):
    """A profile has one cut, in its layer. A whole synapse has several, that cross along its normal."""

    scene: Scene
    places: Tensor
    """(m, 3) points for profiles, and places of the volume for whole synapses."""
    normals: Tensor
    alongs: Tensor
    """(m, cuts, 3) unit vectors. The first lies in the section."""

    @classmethod
    def of_profiles(cls, scene: Scene, points: Tensor) -> "Clefts":
        axes = F.pad(turn(membrane_angles(points, scene.smoothed)), (1, 0))
        return cls(scene, points, axes[:, 0], axes[:, 1:])

    @classmethod
    def of_wholes(cls, scene: Scene, places: Tensor) -> "Clefts":
        """The membrane at the centre gives a first normal, and the ridges around it a better one."""
        first = cls._in_frames(scene, places, cleft_frames(places, scene.in_depth))
        ridges, along_nm = first.ridges(slices=1), span(places.device, SIDE_PX, ALONG_NM)
        near = blur_along(places.device, TILT_SIGMA_NM)[MIDDLE] * along_nm
        tilts = (ridges.across_nm * near).sum(2) / (near * along_nm).sum()
        normals = F.normalize(first.normals - 2 * (tilts[..., None] * first.alongs).mean(1), dim=1)
        return cls._in_frames(scene, first.centred(ridges).places, frames_across(normals))

    @classmethod
    def _in_frames(cls, scene: Scene, places: Tensor, frames: Tensor) -> "Clefts":
        angles = torch.arange(CUTS_IN_DEPTH, device=places.device)[:, None] * (math.pi / CUTS_IN_DEPTH)
        return cls(scene, places, frames[:, 1], frames[:, :1] * angles.sin() + frames[:, 2:] * angles.cos())

    @property
    def are_whole(self) -> bool:
        return self.alongs.shape[1] > 1

    def take(self, index: Tensor) -> "Clefts":
        return Clefts(self.scene, *(values[index] for values in self[1:]))

    def centred(self, ridges: Ridges) -> "Clefts":
        return self.moved(ridges.across_nm[..., MIDDLE].mean(1, keepdim=True))

    def moved(self, across_nm: Tensor | float) -> "Clefts":
        return self._replace(places=self.places + across_nm * self.normals)

    def offsets_nm(self, across_nm: Tensor, along_nm: Tensor) -> Tensor:
        """(m, cuts, n) positions in the cuts -> (m, cuts, n, 3) z, y and x from the places."""
        return (
            across_nm[..., None] * self.normals[:, None, None] + along_nm[..., None] * self.alongs[:, :, None]
        )

    def cuts(self, size_px: int, across_nm: float, along_nm: float, slices: int = 2) -> Tensor:
        """(m, cuts, size, size). Rows follow the normal. In a volume each is the mean of some `slices`."""
        count = self.alongs.shape[1]
        normals, alongs = self.normals.repeat_interleave(count, 0), self.alongs.flatten(0, 1)
        places, steps_nm = self.places.repeat_interleave(count, 0), [normals * across_nm, alongs * along_nm]
        if self.are_whole:
            steps = torch.stack([torch.linalg.cross(alongs, normals) * along_nm, *steps_nm], 1)
            pixels = self.scene.in_depth.cubes(places, (slices, size_px, size_px), steps).mean(1)
        else:
            pixels = self.scene.patches(
                places, size_px, across_nm, torch.stack(steps_nm, 1)[..., 1:] / across_nm
            )
        return pixels.view(len(self.places), count, size_px, size_px)

    def ridges(self, slices: int = 2) -> Ridges:
        """The darkest smooth line through the middle of each cut."""
        darkness = self.cuts(SIDE_PX, ACROSS_NM, ALONG_NM, slices).neg_().flatten(0, 1)
        blur_down, blur_across, taps, costs, rows = _parabolas(darkness.device)
        halves = (blur_down @ darkness @ blur_across).unflatten(2, (2, -1)).transpose(1, 2).flatten(2)
        best, shape = (halves @ taps - costs).unflatten(2, (SHIFTS_NM[2], -1)).max(3)
        shift = best.sum(1).argmax(1)[:, None]
        left, right = rows[shift, shape.take_along_dim(shift[..., None], 2)[..., 0]].unbind(1)
        ridge = torch.cat([left.flip(1), right[:, 1:]], 1)
        around = torch.arange(MIDDLE - HALF_ROWS, MIDDLE + HALF_ROWS + 1, device=ridge.device)[:, None]
        parts = darkness.gather(1, ridge[:, None] + around), ridge * ACROSS_NM
        return Ridges(*(part.unflatten(0, self.alongs.shape[:2]) for part in parts))

    def leave_the_tissue(self, offsets_nm: Tensor) -> Tensor:
        """(m, n, 3) from the places -> (m,) whether any lies beyond the image, or on what is no tissue."""
        points, tissue = (self.places[:, None] + offsets_nm).flatten(0, 1), self.scene.tissue
        is_seen = torch.ones_like(points[:, 0], dtype=torch.bool)
        if self.are_whole:
            volume, z_nm = self.scene.in_depth, points[:, 0]
            points, layers = volume.to_points(points), volume.layers_at(points)
            is_seen = (z_nm - volume.z_nm[layers]).abs() <= volume.spacing_nm[layers] / 2 + 1
        size_nm = numbers(points.device, *tissue.pixels.shape[1:]) * tissue.nm_per_px
        is_seen &= ((points[:, 1:] >= 0) & (points[:, 1:] < size_nm)).all(1) & tissue.at(points)
        return ~is_seen.view(offsets_nm.shape[:2]).all(1)


def darker_sides(ridges: Ridges) -> Tensor:
    """(m,) 1 where the normal points to the darker side, which is mostly that of the vesicles; else -1."""
    near = ridges.darkness[..., MIDDLE - 6 : MIDDLE + 7].mean((1, 3))
    return torch.where(near[:, -6:].sum(1) > near[:, :6].sum(1), 1.0, -1.0)


def reach_nm(evidence: Tensor, step_nm: float, softness_nm: float) -> Tensor:
    """(..., n) for and against, going outwards from a pixel -> how far the sum stays best, from its middle.

    A soft maximum, which falls between pixels and has a gradient.
    """
    odds = (F.pad(evidence.cumsum(-1), (1, 0)) * (step_nm / softness_nm)).softmax(-1)
    return odds @ ((torch.arange(odds.shape[-1], device=odds.device) + 0.5) * step_nm)


def at_along(values: Tensor, along_nm: Tensor) -> Tensor:
    """(..., SIDE_PX) for each column -> (..., n) linearly between them."""
    at = (along_nm / ALONG_NM + MIDDLE).clamp(0, SIDE_PX - 1.001)
    return values.gather(-1, at.long()).lerp(values.gather(-1, at.long() + 1), at.frac())


@table_on_device
def span(count: int, step_nm: float) -> Tensor:
    return (torch.arange(count) - (count - 1) / 2) * step_nm


@table_on_device
def gaussian(count: int, step_nm: float, sigma_nm: float) -> Tensor:
    """The matrix that blurs a column."""
    span_nm = span(CPU, count, step_nm)
    weights = (-0.5 * ((span_nm[:, None] - span_nm) / sigma_nm) ** 2).softmax(1)
    return weights * (weights > 1e-12)  # Denormal numbers are slow.


def blur_along(device: torch.device, sigma_nm: float) -> Tensor:
    return gaussian(device, SIDE_PX, ALONG_NM, sigma_nm)


@table_on_device
def _parabolas() -> tuple[Tensor, ...]:
    ranges = (torch.linspace(*limits) for limits in (SHIFTS_NM, SLOPES, BENDS_PER_NM))
    shift_nm, slope, bend = torch.cartesian_prod(*ranges).T[..., None]
    along_nm, most = torch.arange(MIDDLE + 1) * ALONG_NM, MIDDLE - HALF_ROWS
    rows = ((shift_nm + slope * along_nm + bend * along_nm**2) / ACROSS_NM).round().clamp(-most, most).long()
    judged = torch.arange(0, 19, 2)
    weights = (-along_nm[judged] / RIDGE_REACH_NM).softmax(0)
    taps = (F.one_hot(rows[:, judged] + most, 2 * most + 1).mT * weights).flatten(1).T
    # In doubt the ridge is level and straight.
    costs = 0.15 * slope**2 + 0.04 * (bend / BENDS_PER_NM[1]) ** 2 + 0.05 * (shift_nm / SHIFTS_NM[1]) ** 2
    down = gaussian(CPU, SIDE_PX, ACROSS_NM, RIDGE_BLUR_NM)[HALF_ROWS:-HALF_ROWS]
    across = blur_along(CPU, 1.1 * ALONG_NM)[torch.cat([MIDDLE - judged, MIDDLE + judged])].T
    return down, across, taps, costs[:, 0], rows.unflatten(0, (SHIFTS_NM[2], -1))
