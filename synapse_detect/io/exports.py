"""Detections as files that napari, ImageJ and webKnossos open on top of the image."""

from __future__ import annotations

import hashlib
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import px_to_edge
from synapse_detect.io.files import PathLike, atomic_path, write_table
from synapse_detect.io.images import Image

if TYPE_CHECKING:
    import pandas as pd

OUTLINES = "outlines"
POINTS_PER_ROI = 30_000  # older readers take the count for a signed 16-bit number
MAX_NAME_BYTES = 240  # file systems allow 255, and a suffix follows
_UNSAFE_IN_FILE_NAMES = r'^\.|[\x00-\x1f/\\:*?"<>|%]'
_INVALID_IN_XML = "[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]"


def _write_napari(detections: pd.DataFrame, image: Image, path: Path) -> None:
    axes = ["z", "y", "x"] if image.shape[0] > 1 else ["y", "x"]
    features = ["type"] if "type" in detections and detections["type"].notna().any() else []
    table = detections[[*axes, "score", *features]].rename(
        columns={axis: f"axis-{n}" for n, axis in enumerate(axes)}
    )
    write_table(table.reset_index(drop=True).reset_index(), path)


def _write_imagej(detections: pd.DataFrame, image: Image, path: Path) -> None:
    """A multi-point ROI for each layer, which keeps the ROI Manager quick."""
    with zipfile.ZipFile(path, "w") as archive:
        for z, layer in detections.groupby("z"):
            points_xy = layer[["x", "y"]].to_numpy(float)
            for part, start in enumerate(range(0, len(layer), POINTS_PER_ROI), start=1):
                name = f"synapses-slice{int(z) + 1}" + (f"-part{part}" if part > 1 else "")
                _add_roi(archive, points_xy[start : start + POINTS_PER_ROI], name, "POINT", int(z), image)


def _write_imagej_outlines(detections: pd.DataFrame, image: Image, path: Path) -> None:
    """A polygon for each profile, named by its type and its id. These count from the first pixel's corner."""
    with zipfile.ZipFile(path, "w") as archive:
        for row in detections.itertuples():
            name = f"{row.type if isinstance(row.type, str) else 'outline'}-{row.id}"
            _add_roi(archive, px_to_edge(row.outline[:, ::-1]), name, "POLYGON", row.z, image)


def _add_roi(
    archive: zipfile.ZipFile, points_xy: np.ndarray, name: str, kind: str, z: int, image: Image
) -> None:
    from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi

    roi = ImagejRoi.frompoints(points_xy, name=name)
    roi.roitype, roi.options = ROI_TYPE[kind], ROI_OPTIONS.SUB_PIXEL_RESOLUTION
    # The whole-pixel bounds have 16 bits; ImageJ takes the points from the floats.
    roi.left, roi.top, roi.right, roi.bottom = (
        min(edge, 2**15 - 1) for edge in (roi.left, roi.top, roi.right, roi.bottom)
    )
    depth_letter, planes_per_layer = image.volumes[0].imagej_depth()
    if image.shape[0] > 1:
        setattr(roi, "position" if planes_per_layer == 1 else f"{depth_letter.lower()}_position", z + 1)
    # A ZipInfo has a fixed date, so that equal results are equal files.
    archive.writestr(zipfile.ZipInfo(f"{safe_file_name(name)}.roi"), roi.tobytes(), zipfile.ZIP_DEFLATED)


def _write_napari_outlines(detections: pd.DataFrame, image: Image, path: Path) -> None:
    """A shapes layer, with a row for each vertex."""
    vertices = detections.reset_index(drop=True).explode("outline")
    axes = np.column_stack([vertices["z"], np.reshape(vertices["outline"].tolist(), (-1, 2)).round(2)])
    columns = {f"axis-{n}": axis for n, axis in enumerate(axes.T[int(image.shape[0] == 1) :])}
    table = vertices[[]].assign(
        **{"shape-type": "polygon", "vertex-index": vertices.groupby(level=0).cumcount().to_numpy()},
        **columns,
    )
    write_table(table.reset_index(), path)


def _write_nml(detections: pd.DataFrame, image: Image, path: Path) -> None:
    """A tree of one node for each detection, with the score in its name. NML has whole voxels only."""
    root = ElementTree.Element("things")

    def add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(parent, tag, {key: str(value) for key, value in attributes.items()})

    parameters = add(root, "parameters")
    add(parameters, "experiment", name=re.sub(_INVALID_IN_XML, "?", image.name))
    size_nm = image.pixel_size_nm
    add(parameters, "scale", x=size_nm, y=size_nm, z=image.section_thickness_nm or size_nm)
    for number, (z, y, x, score) in enumerate(detections[["z", "y", "x", "score"]].to_numpy(float), start=1):
        tree = add(root, "thing", id=number, name=f"synapse {number}, score {score:.3f}")
        tree.attrib |= {"color.r": "1", "color.g": "1", "color.b": "0", "color.a": "1"}
        row, column = min(round(y), image.shape[1] - 1), min(round(x), image.shape[2] - 1)
        add(add(tree, "nodes"), "node", id=number, x=column, y=row, z=int(z), radius=1)
        add(tree, "edges")
    for tag in ("branchpoints", "comments", "groups"):
        add(root, tag)
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


class Export(NamedTuple):
    """A format: what follows the image's name in the file name, and what writes the file."""

    suffix: str
    write: Callable[[pd.DataFrame, Image, Path], None]
    write_outlines: Callable[[pd.DataFrame, Image, Path], None] | None = None


EXPORTS = {
    "napari": Export(".napari.csv", _write_napari, _write_napari_outlines),
    "imagej": Export(".RoiSet.zip", _write_imagej, _write_imagej_outlines),
    "nml": Export(".nml", _write_nml),
}


def safe_file_name(image_name: str) -> str:
    """`image_name` as one visible file name on any system; different names stay different."""
    name = re.sub(
        _UNSAFE_IN_FILE_NAMES, lambda match: quote(match[0], safe="").replace(".", "%2E"), image_name
    ).encode()
    if len(name) > MAX_NAME_BYTES:
        name = name[: MAX_NAME_BYTES - 16] + hashlib.sha256(name).hexdigest()[:16].encode()
    return name.decode(errors="ignore")


def readable_path(image_name: str) -> str:
    """`image_name` with its folders kept as folders."""
    return "/".join(safe_file_name(part) or "%" for part in image_name.split("/"))


def export_detections(format_name: str, detections: pd.DataFrame, image: Image, folder: PathLike) -> Path:
    """Write the detections of one image (columns z, y, x, score) atomically, and return the file.

    With the columns id, type and outline, the outlines go to a file of that name in a subfolder.
    """
    if format_name not in EXPORTS:
        raise InputError(f"there is no export format {format_name!r}; choose one of {', '.join(EXPORTS)}")
    export = EXPORTS[format_name]
    path = Path(folder) / f"{safe_file_name(image.name)}{export.suffix}"
    with atomic_path(path) as temporary:
        export.write(detections, image, temporary)
    if export.write_outlines and "outline" in detections:
        with atomic_path(path.parent / OUTLINES / path.name) as temporary:
            export.write_outlines(detections.dropna(subset="outline"), image, temporary)
    return path
