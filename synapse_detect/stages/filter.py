"""Drop keypoints where no synapse can be."""

from torch import Tensor

from synapse_detect.config import FilterSettings
from synapse_detect.stages.layers import Layers


def filter_keypoints(points: Tensor, smoothed: Layers, tissue: Layers, max_brightness: float) -> Tensor:
    """(m, 3) -> the points that lie on tissue no brighter than `max_brightness`."""
    return points[tissue.at(points) & (smoothed.at(points) <= max_brightness)]


def brightness_limit(mark_brightness: Tensor, settings: FilterSettings) -> float:
    """The cut-off for this tissue, from the smoothed brightness at its (m,) converged marks."""
    return max(
        float(mark_brightness.quantile(settings.mark_quantile)) + settings.margin, settings.lowest_cut_off
    )
