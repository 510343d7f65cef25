"""The original features: the pixels of a disk."""

import torch
from torch import Tensor

from synapse_detect.config import FeatureSettings
from synapse_detect.stages.clefts import span
from synapse_detect.stages.layers import Scene, turn


def disk_pixels(scene: Scene, points: Tensor, angles: Tensor, settings: FeatureSettings) -> Tensor:
    """(m, 3) points -> (m, pixels in the disk), each disk turned by its one of the (m,) angles."""
    side = settings.disk_px
    return scene.patches(points, side, settings.disk_nm / side, turn(angles))[:, _inside(side, points.device)]


def with_quarter_turns(vectors: Tensor, settings: FeatureSettings) -> Tensor:
    """(m, n, d) -> (m, 4 n, d). A quarter turn only reorders a disk's pixels, which lead each vector."""
    inside = _inside(settings.disk_px, vectors.device)
    numbers = inside.flatten().cumsum(0).view_as(inside) - 1
    rest = torch.arange(int(inside.sum()), vectors.shape[2], device=vectors.device)
    return torch.cat([vectors[..., torch.cat([numbers.rot90(turns)[inside], rest])] for turns in range(4)], 1)


def distinct_rotations(settings: FeatureSettings) -> int:
    """Those of the examples that `with_quarter_turns` cannot give."""
    return settings.rotations if settings.rotations % 4 else settings.rotations // 4


def _inside(side: int, device: torch.device) -> Tensor:
    offsets_px = span(device, side, 1)
    return offsets_px[:, None] ** 2 + offsets_px**2 <= (side / 2) ** 2
