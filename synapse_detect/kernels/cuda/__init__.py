"""CUDA bodies of the primitives, in Triton. `plain` says what each one computes.

No kernel is specialised on a size, so a new shape never waits for the compiler. Offsets are 64-bit.
"""

from synapse_detect.kernels.cuda.extrema import scale_space_extrema
from synapse_detect.kernels.cuda.pixels import (
    blur,
    cell_greys,
    cell_moments,
    constant_runs,
    diffuse,
    relight,
    shrink,
    standardise,
)
from synapse_detect.kernels.cuda.sampling import climb, sample_cubes, sample_patches

__all__ = [
    "blur",
    "cell_greys",
    "cell_moments",
    "climb",
    "constant_runs",
    "diffuse",
    "relight",
    "sample_cubes",
    "sample_patches",
    "scale_space_extrema",
    "shrink",
    "standardise",
]
