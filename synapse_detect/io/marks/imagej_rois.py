"""ImageJ ROIs. Points count from the centre of the first pixel, and outlines from its corner."""

import re
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from roifile import ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from synapse_detect.errors import InputError
from synapse_detect.geometry.polygons import midpoint, there_and_back
from synapse_detect.io.files import damaged
from synapse_detect.io.images.tiff_layout import open_tiff
from synapse_detect.io.marks.entries import (
    RECTANGLE,
    REGION,
    Entries,
    entry_table,
    label_from_name,
    type_from_name,
)

DECORATIONS = (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE)
LINES = (ROI_TYPE.LINE, ROI_TYPE.POLYLINE, ROI_TYPE.FREELINE, ROI_TYPE.ANGLE)
_SECOND_HEADER_LINK = 60  # the byte at which its offset is stored
_SECOND_HEADER_BYTES = 64
_NAME_WITH_PLANE = r"(\d{4,})-\d{4,}-\d{4,}(-\d+)?"  # the ROI Manager's plane-y-x


def read_rois(source: str, contents: Iterable[bytes]) -> Entries:
    """A mark for each point, at the middle of each line and outline, and a box for each rectangle."""
    rows: list[dict] = []
    for number, content in enumerate(contents, start=1):
        roi = parse_roi(source, number, content)
        is_rectangle = roi.roitype == ROI_TYPE.RECT and not roi.composite
        if label_from_name(roi.name, is_box=True) == REGION and not is_rectangle:
            raise InputError(f"{source}: ROI {number}: is named as a region; draw it as a rectangle")
        if roi.subtype not in DECORATIONS:
            shared = {"number": number, "label": label_from_name(roi.name, is_box=False), **position(roi)}
            # The ROI of a multi-point tool with several counters has one name for all of them.
            shared["type"] = (
                "" if roi.counters is not None and len(set(roi.counters)) > 1 else type_from_name(roi.name)
            )
            rows += [shared | row for row in _rows(roi)]
    return Entries(source, "ROI", entry_table(pd.DataFrame(rows)))


def parse_roi(source: str, number: int, content: bytes) -> ImagejRoi:
    if len(content) < _stated_size_bytes(content):
        raise damaged(source, f"ROI {number} ends early")
    return ImagejRoi.frombytes(content)


def rectangle_of(roi: ImagejRoi) -> tuple[float, float, float, float]:
    """The left, top, width and height of a rectangle or an oval."""
    if roi.subpixelrect:
        return roi.xd, roi.yd, roi.widthd, roi.heightd
    return roi.left, roi.top, roi.right - roi.left, roi.bottom - roi.top


def rois_in_tiff(path: Path) -> list[bytes]:
    """The overlay, and the selection if it is points. Any other selection is taken as left over."""
    with open_tiff(path) as tiff:
        metadata = tiff.imagej_metadata or {}
    overlay = metadata.get("Overlays", [])
    contents = [overlay] if isinstance(overlay, bytes) else list(overlay)
    if "ROI" in metadata and ImagejRoi.frombytes(metadata["ROI"]).roitype == ROI_TYPE.POINT:
        contents.append(metadata["ROI"])
    return contents


def _stated_size_bytes(content: bytes) -> int:
    """roifile reads on without a cut-off position or name, which would change what the ROI means."""
    (second_header,) = struct.unpack_from(">i", content, _SECOND_HEADER_LINK)
    if not content.startswith(b"Iout") or second_header <= 0:
        return 0
    name_offset, name_length = struct.unpack_from(">16xii", content, second_header)
    return max(second_header + _SECOND_HEADER_BYTES, name_offset + 2 * name_length)


def position(roi: ImagejRoi) -> dict[str, float]:
    """ImageJ counts from 1, and 0 means none."""
    named = re.fullmatch(_NAME_WITH_PLANE, roi.name)
    stated = {"z": roi.z_position, "channel": roi.c_position, "frame": roi.t_position}
    if not roi.z_position:
        stated["plane"] = roi.position if roi.position > 0 else int(named[1]) if named else 0
    return {column: value - 1 for column, value in stated.items() if value > 0}


def _rows(roi: ImagejRoi) -> list[dict]:
    if roi.roitype == ROI_TYPE.POINT:
        return _point_rows(roi)
    if roi.roitype in LINES:
        x, y = midpoint(line := np.asarray(roi.coordinates(), float))
        return [{"y": y, "x": x, "outline": there_and_back(line[:, ::-1])}]
    if roi.roitype in (ROI_TYPE.RECT, ROI_TYPE.OVAL) and not roi.composite:
        left, top, width, height = rectangle_of(roi)
        label = label_from_name(roi.name, is_box=True)
        if roi.roitype == ROI_TYPE.RECT and label in (REGION, RECTANGLE):
            return [{"label": label, "y": top, "x": left, "height": height, "width": width}]
        x, y = left + width / 2, top + height / 2
    elif roi.composite:  # several outlines with curves and holes, which roifile cannot always trace
        x, y = (roi.left + roi.right) / 2, (roi.top + roi.bottom) / 2
    else:
        x, y = _centroid(polygon := np.asarray(roi.coordinates(), float))
        return [{"y": y, "x": x, "is_edge": True, "outline": polygon[:, ::-1]}]
    return [{"y": y, "x": x, "is_edge": True}]


def _point_rows(roi: ImagejRoi) -> list[dict]:
    rows = [{"y": y, "x": x, "counter": 0} for x, y in np.asarray(roi.coordinates()).tolist()]
    if roi.counters is not None and roi.counter_positions is not None:
        for row, counter, plane in zip(rows, roi.counters, roi.counter_positions.tolist(), strict=True):
            row |= {"counter": int(counter)} | ({"plane": plane - 1} if plane else {})
    return rows


def _centroid(vertices: np.ndarray) -> list[float]:
    """Of the enclosed area, by the shoelace formula."""
    following = np.roll(vertices, -1, axis=0)
    double_areas = vertices[:, 0] * following[:, 1] - following[:, 0] * vertices[:, 1]
    if abs(double_areas.sum()) < 1:
        return vertices.mean(axis=0).tolist()
    return (double_areas @ (vertices + following) / (3 * double_areas.sum())).tolist()
