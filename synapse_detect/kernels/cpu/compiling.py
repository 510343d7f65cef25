"""What the CPU bodies share."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from torch import Tensor

FAST_MATH = {"nsz", "arcp", "contract", "afn", "reassoc"}  # All but the promise of no NaN and no infinity.
F32, U64 = np.float32, np.uint64  # An unsigned index spares Numba the check for a negative one.


def compiled(body: Callable[..., Any]) -> Any:
    kernel = numba.njit(body, nogil=True, error_model="numpy", fastmath=FAST_MATH)
    # Numba refuses to cache where both the install and the home folder are read-only.
    with suppress(RuntimeError):
        kernel.enable_caching()
    return kernel


def as_array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy())
