"""Turn patches so that the membrane through them lies level."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.kernels.devices import table_on_device
from synapse_detect.stages.layers import Layers, turn
from synapse_detect.stages.volume import Volume

WINDOW_PX = 13
WINDOW_NM_PER_PX = 22.0
WINDOW_SIGMA_NM = 70.0
CUBE_PX, CUBE_NM_PER_PX = 9, 32.0
POINTS_AT_ONCE = {"cpu": 8192, "cuda": 1 << 20}
CUBES_AT_ONCE = {"cpu": 512, "cuda": 65_536}


def membrane_angles(points: Tensor, smoothed: Layers) -> Tensor:
    """(m, 3) -> (m,) angles for `turn`, from the structure tensor. They are known up to a half turn."""
    return torch.cat([_angles(part, smoothed) for part in points.split(POINTS_AT_ONCE[points.device.type])])


def _angles(points: Tensor, smoothed: Layers) -> Tensor:
    upright, weights = _window(points.device)
    patches = smoothed.patches(points, WINDOW_PX, WINDOW_NM_PER_PX, upright).flatten(1)
    # Flat differences are the fast ones. Those that wrap around a row have no weight.
    down = patches[:, 2 * WINDOW_PX :] - patches[:, : -2 * WINDOW_PX]
    right = patches[:, WINDOW_PX + 1 : 1 - WINDOW_PX] - patches[:, WINDOW_PX - 1 : -1 - WINDOW_PX]
    weighted = down * weights
    return -0.5 * torch.atan2(
        2 * (weighted * right).sum(1), (weighted * down - right * right * weights).sum(1)
    )


@table_on_device
def _window() -> tuple[Tensor, Tensor]:
    span = (torch.arange(WINDOW_PX) - WINDOW_PX // 2) * WINDOW_NM_PER_PX / WINDOW_SIGMA_NM
    profile = torch.exp(-0.5 * span**2)
    profile[[0, -1]] = 0
    return torch.eye(2), (profile[1:-1, None] * profile).flatten()


def cleft_frames(places: Tensor, volume: Volume) -> Tensor:
    """(m, 3) -> (m, 3, 3) unit axes: along the membrane, across it, and along it within the section."""
    upright = torch.eye(3, device=places.device) * CUBE_NM_PER_PX
    span = (torch.arange(1, CUBE_PX - 1, device=places.device) - CUBE_PX // 2) * CUBE_NM_PER_PX
    profile = torch.exp(-0.25 * (span / WINDOW_SIGMA_NM) ** 2)
    root_weights, tensors = profile[:, None, None] * profile[:, None] * profile, []
    for batch in places.split(CUBES_AT_ONCE[places.device.type]):
        x, inner = volume.cubes(batch, (CUBE_PX,) * 3, upright), slice(1, -1)
        slopes = [
            x[:, 2:, inner, inner] - x[:, :-2, inner, inner],
            x[:, inner, 2:, inner] - x[:, inner, :-2, inner],
            x[:, inner, inner, 2:] - x[:, inner, inner, :-2],
        ]
        weighted = torch.stack(slopes, 1).mul_(root_weights).flatten(2)
        tensors.append(weighted @ weighted.mT)
    return frames_across(main_axis(torch.cat(tensors)))


def frames_across(across: Tensor) -> Tensor:
    """(m, 3) unit normals -> their `cleft_frames`."""
    # The small part keeps a membrane that lies in the section from having no direction at all.
    level = F.normalize(torch.stack([0 * across[:, 0], -across[:, 2], across[:, 1] + 1e-6], 1), dim=1)
    return torch.stack([torch.linalg.cross(across, level), across, level], 1)


def main_axis(tensors: Tensor) -> Tensor:
    """(m, 3, 3) positive semi-definite -> (m, 3) the eigenvector of the largest eigenvalue, by squaring."""
    tensors = tensors + 1e-12 * torch.eye(3, device=tensors.device)
    for _ in range(7):
        tensors = tensors / tensors.diagonal(0, 1, 2).sum(1)[:, None, None]
        tensors = tensors @ tensors
    longest = tensors.diagonal(0, 1, 2).argmax(1)
    return F.normalize(tensors.take_along_dim(longest[:, None, None], 1)[:, 0], dim=1)


def view_turns(angles: Tensor, views: int) -> Tensor:
    """(m,) -> (m, views, 2, 2): a patch and its half turn, their mirrors, then all quarter turned."""
    view = torch.arange(views, device=angles.device)
    return turn(angles[:, None] + math.pi * (view % 2 + view // 4 / 2), 1 - 2 * (view // 2 % 2))


def view_patches(patches: Tensor, views: Sequence[int]) -> Tensor:
    """(m, size, size) -> (m, views, size, size): what sampling at `view_turns` would give, by flipping."""
    if list(views) == [0]:
        return patches[:, None]
    flips = [(), (1, 2), (2,), (1,), (1,), (2,), (1, 2), ()]
    return torch.stack([(patches if view < 4 else patches.mT).flip(flips[view]) for view in views], 1)
