"""Move points onto the dark structure beside them."""

import torch
from torch import Tensor

from synapse_detect import kernels
from synapse_detect.config import ConvergeSettings
from synapse_detect.stages.layers import Layers

# Normalised brightness at and above which a pixel has no pull.
WHITE = 1.0


def converge(points: Tensor, smoothed: Layers, settings: ConvergeSettings) -> Tensor:
    """(m, 3) -> (m, 4): where the darkness-weighted centroid of the disk around each point comes to rest.

    The last column is the darkness within the disk there. `towards = "pale"` reverses light and dark.
    """
    radius_px = max(settings.radius_nm / smoothed.nm_per_px, 1.0)
    span = torch.arange(-int(radius_px), int(radius_px) + 1, device=points.device) / radius_px
    squared = span[:, None] ** 2 + span**2
    disk = (squared <= 1) * (torch.exp(-2 * squared) if settings.weights == "gaussian" else 1.0)
    brightness = -smoothed.pixels if settings.towards == "pale" else smoothed.pixels
    darkness = (WHITE - brightness).clamp_(min=0).square_()
    max_travel_px = settings.max_travel_nm / smoothed.nm_per_px
    moved = kernels.climb(darkness, smoothed.to_px(points), disk, settings.max_steps, max_travel_px)
    return torch.column_stack([smoothed.to_nm(moved[:, :3]), moved[:, 3]])


def merge_duplicates(points: Tensor, cell_nm: float) -> Tensor:
    """(m, 3 or more) -> the first point in each square of `cell_nm`, in raster order."""
    keys, order = kernels.grid_keys(points[:, :3], cell_nm).sort(stable=True)
    return points[order[keys.diff(prepend=keys[:1] - 1) != 0]]
