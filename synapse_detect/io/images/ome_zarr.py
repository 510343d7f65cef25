"""OME-Zarr 0.1 to 0.5 and bare Zarr arrays, on a file system.

ome-zarr-models and yaozarrs refuse 0.1 to 0.3 and untyped axes; ngff-zarr needs Dask and WebAssembly.
"""

from math import prod
from typing import Any

import numpy as np
import zarr

from synapse_detect.errors import InputError
from synapse_detect.io.files import natural_key
from synapse_detect.io.images.calibration import Calibration, length_nm
from synapse_detect.io.images.reader import Index, Reader, Source, check_block_size

DATASETS_SHOWN = 5
_AXES_BEFORE_0_3 = "tczyx"
_LETTERS_BY_TYPE = {"channel": "C", "time": "T"}


class ZarrReader(Reader):
    """An array, or a level of a group's first multiscale image."""

    can_slice_any_axis = True

    def __init__(self, source: Source) -> None:
        node: Any = zarr.open(zarr.storage.LocalStore(source.path, read_only=True), mode="r")
        for name in filter(None, (source.dataset or "").split("/")):
            if isinstance(node, zarr.Array) or name in (".", "..") or name not in node:
                raise InputError(f"{source.path}: has no dataset {source.dataset!r}; {_choices(node)}")
            node = node[name]
        if isinstance(node, zarr.Array):
            self.variant = "Zarr"
            self._array = source.pick_level([node])
            self.axes = "Q" * (node.ndim - 2) + "YX"
        else:
            self._open_multiscale(source, node)
        self.shape = tuple(self._array.shape)
        self.dtype = np.dtype(self._array.dtype)
        check_block_size(source.path, "chunk", prod(self._array.chunks) * self.dtype.itemsize)

    def _open_multiscale(self, source: Source, group: Any) -> None:
        attributes = group.attrs.get("ome", group.attrs)
        if "bioformats2raw.layout" in attributes and "0" in group and "1" not in group:
            self._open_multiscale(source, group["0"])
            return
        if "multiscales" not in attributes:
            raise InputError(f"{source.path / group.path}: is a Zarr group, not an image; {_choices(group)}")
        multiscale = attributes["multiscales"][0]
        level, self.level_count = source.pick_level(multiscale["datasets"]), len(multiscale["datasets"])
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


def _choices(node: Any) -> str:
    """The fix for a wrong or missing dataset. Only folders are listed: zarr warns of other files."""
    folders = (path for path in (node.store.root / node.path).iterdir() if path.is_dir())
    names = [] if isinstance(node, zarr.Array) else sorted((path.name for path in folders), key=natural_key)
    shown = ", ".join(f"{node.path}/{name}".lstrip("/") for name in names[:DATASETS_SHOWN])
    return f"choose one with --dataset, such as {shown}" if names else "give an array or an image's group"
