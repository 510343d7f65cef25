"""The primitives that the stages are written over.

`plain` defines each one in PyTorch and serves every device. `cpu` (OpenCV, Numba) and `cuda` (Triton) hold
faster bodies under the same names, and the device of the first argument picks among them.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Concatenate

import torch
from torch import Tensor

from synapse_detect.kernels import plain


@functools.cache
def bodies_for(device_type: str) -> ModuleType:
    if device_type == "cuda" and triton_problem():
        warnings.warn("Triton does not run, so the GPU is slower; see `synapse-detect doctor`", stacklevel=1)
        return plain
    return importlib.import_module(f"{__name__}.{device_type}") if device_type in ("cpu", "cuda") else plain


@functools.cache
def triton_problem() -> str | None:
    """Why Triton cannot run on the current GPU: it may be missing, lack a C compiler or not know the GPU."""
    layers = torch.zeros(1, 1, 1, device="cuda")
    try:
        importlib.import_module(f"{__name__}.cuda").blur(layers, 1.0)
    except Exception as error:  # Triton passes on the errors of the driver and of several compilers.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
    return None


def _by_device[**Arguments, Result](
    body: Callable[Concatenate[Tensor, Arguments], Result],
) -> Callable[Concatenate[Tensor, Arguments], Result]:
    def dispatch(first: Tensor, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return getattr(bodies_for(first.device.type), body.__name__, body)(first, *args, **kwargs)

    dispatch.__doc__ = body.__doc__
    return dispatch


shrink = _by_device(plain.shrink)
constant_runs = _by_device(plain.constant_runs)
cell_moments = _by_device(plain.cell_moments)
cell_greys = _by_device(plain.cell_greys)
standardise = _by_device(plain.standardise)
relight = _by_device(plain.relight)
blur = _by_device(plain.blur)
diffuse = _by_device(plain.diffuse)
scale_space_extrema = _by_device(plain.scale_space_extrema)
climb = _by_device(plain.climb)
sample_patches = _by_device(plain.sample_patches)
sample_cubes = _by_device(plain.sample_cubes)
neighbours_within = _by_device(plain.neighbours_within)
link_completely = _by_device(plain.link_completely)
grid_keys = plain.grid_keys
