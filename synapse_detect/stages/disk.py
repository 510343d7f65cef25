"""The original features: the pixels of a disk."""

import torch
from torch import Tensor

from synapse_detect.config import FeatureSettings
from synapse_detect.stages.layers import Scene, turn


def disk_pixels(scene: Scene, points: Tensor, angles: Tensor, settings: FeatureSettings) -> Tensor:
    """(m, 3) points -> (m, pixels in the disk), each disk turned by its one of the (m,) angles."""
    side = settings.disk_px
    span = torch.arange(side, device=points.device) - (side - 1) / 2
    inside = span[:, None] ** 2 + span**2 <= (side / 2) ** 2
    return scene.patches(points, side, settings.disk_nm / side, turn(angles))[:, inside]
