"""OME-Zarr 0.1 to 0.5 on a file system, at full resolution, and bare Zarr arrays."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from synapse_detect.errors import InputError
from synapse_detect.io.images.calibration import Calibration, length_nm
from synapse_detect.io.images.reader import Index, Reader, check_block_size

_AXES_BEFORE_0_3 = "tczyx"
_LETTERS_BY_TYPE = {"channel": "C", "time": "T"}


class ZarrReader(Reader):
    """The first level of the first multiscale image."""

    format_name = "OME-Zarr"
    can_slice_any_axis = True

    def __init__(self, path: Path) -> None:
        node: Any = zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")
        if isinstance(node, zarr.Array):
            self.format_name = "Zarr"
            self._array = node
            self.axes = "Q" * (node.ndim - 2) + "YX"
        else:
            self._open_multiscale(path, node)
        self.shape = tuple(self._array.shape)
        self.dtype = np.dtype(self._array.dtype)
        check_block_size(path, "chunk", prod(self._array.chunks) * self.dtype.itemsize)

    def _open_multiscale(self, path: Path, group: Any) -> None:
        attributes = group.attrs.get("ome", group.attrs)
        if "bioformats2raw.layout" in attributes and "0" in group and "1" not in group:
            self._open_multiscale(path, group["0"])
            return
        if "multiscales" not in attributes:
            raise InputError(f"{path}: is a Zarr group but no single image; give an image's folder within it")
        multiscale = attributes["multiscales"][0]
        level = multiscale["datasets"][0]
        self._array = group[level["path"]]
        axes = [
            axis if isinstance(axis, dict) else {"name": axis}
            for axis in multiscale.get("axes", _AXES_BEFORE_0_3)
        ]
        self.axes = "".join(map(_axis_letter, axes))
        scale = np.ones(len(axes))
        for owner in (level, multiscale):
            for transformation in owner.get("coordinateTransformations", []):
                scale *= transformation.get("scale", 1)
        sizes_nm = {
            letter: length_nm(size, axis.get("unit"))
            for letter, size, axis in zip(self.axes, scale, axes, strict=True)
        }
        self.calibration = Calibration(sizes_nm.get("Y"), sizes_nm.get("X"), sizes_nm.get("Z"))

    def read(self, index: Index) -> np.ndarray:
        return np.asarray(self._array[index])


def _axis_letter(axis: dict[str, str]) -> str:
    name = axis["name"].upper()
    return _LETTERS_BY_TYPE.get(axis.get("type", ""), name if name in tuple("TCZYX") else "Q")
