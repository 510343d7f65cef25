"""Edge-preserving smoothing."""

from synapse_detect import kernels
from synapse_detect.config import SmoothSettings
from synapse_detect.stages.layers import Layers


def smooth(layers: Layers, settings: SmoothSettings) -> Layers:
    """Normalised layers -> the layers in which candidates are sought: texture flattened, membranes kept.

    Perona and Malik 1990: dI/dt = div(g(|grad I|) grad I), with the conductance g(s) = 1 / (1 + (s/K)^2)
    (rational) or exp(-(s/K)^2) (exponential).
    """
    pixels, nm_per_px = layers.at_scale(settings.nm_per_px)
    rational = settings.conductance == "rational"
    return Layers(
        kernels.diffuse(pixels, settings.steps, settings.edge_contrast, settings.rate, rational), nm_per_px
    )
