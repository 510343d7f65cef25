"""The outlines of ImageJ's area ROIs."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi
from scipy.interpolate import BPoly, CubicSpline

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import edge_to_px
from synapse_detect.io.areas.outlines import ELLIPSE_CORNERS, Drawing, bounds, box, ellipse
from synapse_detect.io.marks.entries import REGION, Entries, entry_table
from synapse_detect.io.marks.imagej_rois import DECORATIONS, LINES, parse_roi, position, rectangle_of

CURVE_STEPS = 32
# The steps of Java's PathIterator are move, line, quadratic, cubic and close.
_MOVE = 0
_POINTS_IN_STEP = (1, 1, 2, 3, 0)


def read_roi_outlines(source: str, contents: Iterable[bytes]) -> Drawing:
    """Points and text are skipped. A line is refused, since it may be an outline that was never closed."""
    rows, outlines = [], []
    for number, content in enumerate(contents, start=1):
        roi = parse_roi(source, number, content)
        if roi.subtype in DECORATIONS or roi.roitype == ROI_TYPE.POINT:
            continue
        if roi.roitype in LINES:
            raise InputError(
                f"{source}: ROI {number}: is a line; use Edit > Selection > Line to Area, or delete it"
            )
        if rings := [edge_to_px(ring[:, ::-1]) for ring in _rings(roi) if len(ring) > 2]:
            outlines.append(rings)
            rows.append({"number": number, "label": REGION, **position(roi), **bounds(rings)})
    return Drawing(Entries(source, "ROI", entry_table(pd.DataFrame(rows))), outlines)


def _rings(roi: ImagejRoi) -> list[np.ndarray]:
    """Each (n, 2) x and y, from the image's corner."""
    if roi.multi_coordinates is not None:
        return _path_rings(roi.multi_coordinates.astype(float))
    if roi.roitype in (ROI_TYPE.RECT, ROI_TYPE.OVAL):
        corner, size = np.array(rectangle_of(roi), float).reshape(2, 2)
        if roi.roitype == ROI_TYPE.OVAL:
            return [ellipse(box(corner, corner + size))]
        return [_rounded_box(corner, size, roi.rounded_rect_arc_size)]
    corners = np.asarray(roi.coordinates(), float)
    return [_spline(corners) if roi.options & ROI_OPTIONS.SPLINE_FIT and len(corners) > 2 else corners]


def _rounded_box(corner: np.ndarray, size: np.ndarray, arc_px: int) -> np.ndarray:
    if arc_px <= 0:
        return box(corner, corner + size)
    arc = np.minimum(arc_px, size)
    quarters = ellipse(box(-arc / 2, arc / 2))
    return corner + size / 2 + quarters + np.copysign((size - arc) / 2, quarters)


def _spline(knots: np.ndarray) -> np.ndarray:
    """The file holds only the knots of a fitted spline."""
    closed = np.vstack([knots, knots[:1]])
    along = np.append(0, np.cumsum(np.linalg.norm(np.diff(closed, axis=0), axis=1).clip(1e-3) ** 0.5))
    steps = max(ELLIPSE_CORNERS, CURVE_STEPS * len(knots))
    return CubicSpline(along, closed, bc_type="periodic")(np.linspace(0, along[-1], steps, endpoint=False))


def _path_rings(path: np.ndarray) -> list[np.ndarray]:
    """The rings of a composite ROI. roifile traces no curves."""
    rings: list[list[np.ndarray]] = []
    at = 0
    while at < len(path):
        step = int(path[at])
        points = path[at + 1 :][: 2 * _POINTS_IN_STEP[step]].reshape(-1, 2)
        at += 1 + points.size
        if step == _MOVE:
            rings.append([])
        if len(points) > 1:
            controls = np.vstack([rings[-1][-1], points])
            points = BPoly(controls[:, None], [0, 1])(np.linspace(0, 1, CURVE_STEPS))
        rings[-1].extend(points)
    return [np.array(ring) for ring in rings]
