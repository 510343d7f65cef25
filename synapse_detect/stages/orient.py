"""Turn patches so that the membrane through them lies level."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from synapse_detect.stages.layers import Layers, turn

WINDOW_PX = 13
WINDOW_NM_PER_PX = 22.0
WINDOW_SIGMA_NM = 70.0


def membrane_angles(points: Tensor, smoothed: Layers) -> Tensor:
    """(m, 3) -> (m,) angles for `turn`, from the structure tensor. They are known up to a half turn."""
    upright, weights = _window(points.device)
    patches = smoothed.patches(points, WINDOW_PX, WINDOW_NM_PER_PX, upright).flatten(1)
    # Flat differences are the fast ones. Those that wrap around a row have no weight.
    down = patches[:, 2 * WINDOW_PX :] - patches[:, : -2 * WINDOW_PX]
    right = patches[:, WINDOW_PX + 1 : 1 - WINDOW_PX] - patches[:, WINDOW_PX - 1 : -1 - WINDOW_PX]
    weighted = down * weights
    return -0.5 * torch.atan2(
        2 * (weighted * right).sum(1), (weighted * down - right * right * weights).sum(1)
    )


@functools.cache
def _window(device: torch.device) -> tuple[Tensor, Tensor]:
    """Made on the CPU: the copy waits until it is done, so threads on other streams can share it."""
    span = (torch.arange(WINDOW_PX) - WINDOW_PX // 2) * WINDOW_NM_PER_PX / WINDOW_SIGMA_NM
    profile = torch.exp(-0.5 * span**2)
    profile[[0, -1]] = 0
    return torch.eye(2).to(device), (profile[1:-1, None] * profile).flatten().to(device)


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
