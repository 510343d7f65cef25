"""CPU bodies of the primitives, in OpenCV and Numba. `plain` says what each one computes.

They run on one thread and release the GIL: whole blocks are spread over the cores instead.
"""

from synapse_detect.kernels.cpu.extrema import scale_space_extrema
from synapse_detect.kernels.cpu.pixels import (
    blur,
    cell_greys,
    cell_moments,
    constant_runs,
    diffuse,
    relight,
    shrink,
    standardise,
)
from synapse_detect.kernels.cpu.points import link_completely, neighbours_within
from synapse_detect.kernels.cpu.sampling import climb, sample_cubes, sample_patches

__all__ = [
    "blur",
    "cell_greys",
    "cell_moments",
    "climb",
    "constant_runs",
    "diffuse",
    "link_completely",
    "neighbours_within",
    "relight",
    "sample_cubes",
    "sample_patches",
    "scale_space_extrema",
    "shrink",
    "standardise",
]
