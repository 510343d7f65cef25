"""Arrays and tensors as NumPy arrays, without importing torch."""

from typing import Any

import numpy as np


def is_array(value: object) -> bool:
    """Whether `value` is a NumPy array or a tensor."""
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def to_numpy(array: Any) -> np.ndarray:
    """`array` in host memory, copied only if it must be."""
    if not hasattr(array, "detach"):
        return np.asarray(array)
    tensor = array.detach().cpu()
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
