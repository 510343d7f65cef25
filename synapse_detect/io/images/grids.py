"""The axes, voxel size and offset that the attributes of an array state, in each program's words."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from synapse_detect.io.images.calibration import Calibration, length_nm


class Grid(NamedTuple):
    """`names` are those of all stored axes. The lengths are those of the last few, or of x, y and z."""

    names: Sequence[str] = ()
    sizes: Sequence[float] = ()
    units: Sequence[str | None] = ()
    offsets: Sequence[float] = ()

    def letters(self, rank: int) -> str:
        if not any(self.names):
            return "Q" * (rank - 2) + "YX"
        if len(self.names) != rank:
            raise ValueError(f"its axes {', '.join(self.names)} and its shape of {rank} axes disagree")
        initials = (name.upper().rstrip("^").replace("CHANNEL", "C") for name in self.names)
        letters = "".join(initial if initial in tuple("TCZYX") else "Q" for initial in initials)
        return letters if set("YX") <= set(letters) else Grid().letters(rank)

    def calibration(self, letters: str) -> Calibration:
        measured = letters if len(self.sizes) == len(letters) else [a for a in letters if a not in "CT"]
        sizes_nm, offsets_nm = {}, {}
        for back, letter in enumerate(measured[::-1][: len(self.sizes)], start=1):
            axis = "Z" if letter == "Q" and back == 3 else letter
            unit = self.units[-min(back, len(self.units))] if self.units else "nm"
            sizes_nm[axis] = length_nm(self.sizes[-back], unit)
            offset = float(self.offsets[-back]) if back <= len(self.offsets) else 0.0
            offsets_nm[axis] = offset * (length_nm(1, unit) or 0)
        z, y, x = (offsets_nm.get(axis, 0.0) for axis in "ZYX")
        if not np.isfinite([z, y, x]).all():
            raise ValueError("its offset is no number")
        return Calibration(sizes_nm.get("Y"), sizes_nm.get("X"), sizes_nm.get("Z"), offset_nm=(z, y, x))

    def reversed(self) -> "Grid":
        return Grid(self.names[::-1], self.sizes[::-1], self.units[::-1], self.offsets[::-1])


def stated_grid(attributes: Mapping[str, Any]) -> Grid:
    """As CREMI, funlib, Fiji, ilastik and N5's tools write it, in the order of the stored axes."""

    def first(*keys: str) -> list[Any]:
        return next(
            (np.ravel(attributes[key]).tolist() for key in keys if attributes.get(key) is not None), []
        )

    names = first("axis_names", "axes", "_ARRAY_DIMENSIONS")
    if "axistags" in attributes:
        names = [axis["key"] for axis in json.loads(attributes["axistags"])["axes"]]
    names = [name if isinstance(name, str) else "" for name in names]
    if isinstance(fiji := attributes.get("pixelResolution"), dict):
        return Grid(names, fiji["dimensions"], [fiji.get("unit", "nm")], first("offset"))
    if sizes := first("voxel_size", "resolution", "pixelResolution"):
        units = [
            unit.decode() if isinstance(unit, bytes) else unit or "nm" for unit in first("units", "unit")
        ]
        return Grid(names, sizes, units, first("offset"))
    return Grid(names, first("element_size_um"), ["um"])
