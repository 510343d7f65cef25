"""Points and outlines for napari and ImageJ."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from synapse_detect.geometry.coordinates import PARTNER_COLUMNS, px_to_edge
from synapse_detect.io.files import safe_file_name, write_table
from synapse_detect.io.images import Image

POINTS_PER_ROI = 30_000  # older readers take the count for a signed 16-bit number


def write_napari(detections: pd.DataFrame, image: Image, path: Path) -> None:
    axes = ["z", "y", "x"] if image.shape[0] > 1 else ["y", "x"]
    features = [name for name in ("type", *PARTNER_COLUMNS) if detections[name].notna().any()]
    table = detections[[*axes, "score", *features]].rename(
        columns={axis: f"axis-{n}" for n, axis in enumerate(axes)}
    )
    write_table(table.reset_index(drop=True).reset_index(), path)


def write_imagej(detections: pd.DataFrame, image: Image, path: Path) -> None:
    """A multi-point ROI for each layer and type, which keeps the ROI Manager quick."""
    with zipfile.ZipFile(path, "w") as archive:
        for (z, kind), layer in detections.groupby(
            [detections["z"].round(), detections["type"].fillna("synapses")]
        ):
            points_xy = layer[["x", "y"]].to_numpy(float)
            for part, start in enumerate(range(0, len(layer), POINTS_PER_ROI), start=1):
                name = f"{kind}-slice{int(z) + 1}" + (f"-part{part}" if part > 1 else "")
                _add_roi(archive, points_xy[start : start + POINTS_PER_ROI], name, "POINT", int(z), image)


def write_imagej_outlines(detections: pd.DataFrame, image: Image, path: Path) -> None:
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


def write_napari_outlines(detections: pd.DataFrame, image: Image, path: Path) -> None:
    """A shapes layer, with a row for each vertex."""
    vertices = detections.reset_index(drop=True).explode("outline")
    axes = np.column_stack([vertices["z"], np.reshape(vertices["outline"].tolist(), (-1, 2)).round(2)])
    columns = {f"axis-{n}": axis for n, axis in enumerate(axes.T[int(image.shape[0] == 1) :])}
    shapes = vertices.groupby(level=0)["outline"]
    kinds = np.where(shapes.transform("size") > 2, "polygon", "line")
    table = vertices[[]].assign(
        **{"shape-type": kinds, "vertex-index": shapes.cumcount().to_numpy()},
        **columns,
    )
    write_table(table.reset_index(), path)
