"""IMOD models, and the text that `model2point` makes of them.

x and y count from the lower left corner as 3dmod draws the image, and z from the middle of the first layer.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from skimage.measure import centroid

from synapse_detect.errors import InputError
from synapse_detect.geometry.polygons import midpoint, there_and_back, window_of
from synapse_detect.io.exports.imod import PARTNERS_OBJECT
from synapse_detect.io.images.calibration import length_nm
from synapse_detect.io.marks.entries import Entries, entry_table, label_from_name, type_from_name

# 3dmod joins all clicks into one contour unless told otherwise. Those of an outline lie closer than this.
MOST_STEP_NM = 300.0
MOST_OUTLINE_NM = 5000.0
# model2point right-aligns its columns, which tells its text from a table that has lost its header.
_POINT_LINE = re.compile(r"(?: +\d+){0,2}(?: +-?\d+(?:\.\d+)?){3} *")


def read_model(path: Path, pixel_size_nm: float) -> Entries:
    from imodmodel import ImodModel

    with path.open("rb") as file:
        if file.read(4) != b"IMOD":
            raise InputError(
                f"{path}: is no binary IMOD model; save it with 3dmod, or convert it with model2point"
            )
    model, shift, size_nm = ImodModel.from_file(path), np.zeros(3), None
    if model.minx is not None and min(model.minx.cscale) > 0:
        size_nm = length_nm(model.minx.cscale[0], "angstrom") if model.minx.cscale[0] != 1 else None
        if model.header.flags.otrans_has_image_origin_values:  # 3dmod may have loaded only a part.
            shift = np.subtract(model.minx.otrans, model.minx.ctrans) / model.minx.cscale
    rows = [
        row | {"label": label_from_name(part.header.name, False), "type": type_from_name(part.header.name)}
        for part in model.objects
        if part.header.name != PARTNERS_OBJECT
        for contour in part.contours
        for row in _marks(contour.points + shift, pixel_size_nm, part.header.flags)
    ]
    return _entries(path, rows, size_nm)


def is_point_list(path: Path) -> bool:
    with path.open(encoding="ascii", errors="replace") as file:
        return bool(_POINT_LINE.fullmatch(file.readline(200).rstrip("\n")))


def read_point_list(path: Path, pixel_size_nm: float) -> Entries:
    """x, y and z, perhaps after the numbers of the object and the contour."""
    table = pd.DataFrame(np.loadtxt(path, ndmin=2))
    names = list(table.columns[:-3])
    contours = (rows for _, rows in table.groupby(names, sort=False)) if names else [table]
    rows = [row for own in contours for row in _marks(own.to_numpy()[:, -3:], pixel_size_nm, None, not names)]
    return _entries(path, rows, None)


def _marks(points_xyz: np.ndarray, size_nm: float, flags: Any, are_loose: bool = False) -> Iterator[dict]:
    """A mark for each point, or one for a contour that outlines or traces a profile."""
    layers, points = np.floor(points_xyz[:, 2] + 0.5), points_xyz[:, 1::-1]
    steps_nm = np.linalg.norm(np.diff(points, axis=0), axis=1) * size_nm
    is_line = bool(flags and flags.open)
    are_loose = are_loose or (flags and flags.scattered) or len(points) < 3 - is_line or np.ptp(layers)
    if are_loose or not (
        steps_nm.sum() < MOST_OUTLINE_NM and (is_line or np.median(steps_nm) < MOST_STEP_NM)
    ):
        yield from ({"z": z, "y": y, "x": x} for z, (y, x) in zip(layers, points, strict=True))
        return
    outline = there_and_back(points) if is_line else points
    corner, inside = window_of(outline)
    if is_line or not inside.any():
        y, x = midpoint(points)
    else:
        y, x = centroid(inside) + corner
    yield {"z": layers[0], "y": y, "x": x, "outline": outline}


def _entries(path: Path, rows: list[dict], size_nm: float | None) -> Entries:
    table = entry_table(pd.DataFrame(rows).assign(is_edge=True, number=np.arange(len(rows)) + 1))
    return Entries(str(path), "point or contour", table, pixel_size_nm=size_nm, is_y_up=True)
