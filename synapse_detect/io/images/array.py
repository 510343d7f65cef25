"""An array or tensor that the caller holds in memory."""

import hashlib
from typing import Any

import numpy as np

from synapse_detect.io.arrays import to_numpy
from synapse_detect.io.images.stored import Index, StoredArray

MAX_COLOURS = 4


class MemoryArray(StoredArray):
    """A tensor stays on its device, and only the windows that are read are copied."""

    format_name = "array"
    can_slice_any_axis = True

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape = tuple(array.shape)
        self.dtype = to_numpy(array[(slice(0, 0),) * array.ndim]).dtype
        has_colours_last = array.ndim == 3 and self.shape[-1] <= MAX_COLOURS < self.shape[0]
        self.axes = "YXS" if has_colours_last else "Q" * (array.ndim - 2) + "YX"

    def read(self, index: Index) -> np.ndarray:
        return to_numpy(self._array[index])

    def content_hash(self) -> str:
        """A hash of every pixel, since an array has no modification time."""
        digest = hashlib.sha256(repr((self.shape, self.dtype)).encode())
        for part in self._array if len(self.shape) > 2 else [self._array]:
            digest.update(np.ascontiguousarray(to_numpy(part)).data)
        return digest.hexdigest()
