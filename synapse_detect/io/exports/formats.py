"""The table of export formats."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.exports import catmaid, imod, neuroglancer, nml, viewers
from synapse_detect.io.files import PathLike, atomic_path, safe_file_name
from synapse_detect.io.images import Image

OUTLINES = "outlines"


class Export(NamedTuple):
    """A format: what follows the image's name in the file name, and what writes the file."""

    suffix: str
    write: Callable[[pd.DataFrame, Image, Path], None]
    write_outlines: Callable[[pd.DataFrame, Image, Path], None] | None = None


EXPORTS = {
    "napari": Export(".napari.csv", viewers.write_napari, viewers.write_napari_outlines),
    "imagej": Export(".RoiSet.zip", viewers.write_imagej, viewers.write_imagej_outlines),
    "nml": Export(".nml", nml.write_nml),
    "neuroglancer": Export(f"{neuroglancer.FOLDER_SUFFIX}/info", neuroglancer.write_annotations),
    "catmaid": Export(".connectors.csv", catmaid.write_connectors),
    "imod": Export(".mod", imod.write_model),
}


def export_detections(
    format_name: str,
    points: pd.DataFrame,
    image: Image,
    folder: PathLike,
    profiles: pd.DataFrame | None = None,
) -> Path:
    """Write the synapses of one image atomically, and return the file.

    Args:
        points: The columns z, y, x and score, and any of id, type, the partners' points and their ids.
        profiles: The columns z, id, type and outline. They go to a file of the same name in a subfolder.
    """
    if format_name not in EXPORTS:
        raise InputError(f"there is no export format {format_name!r}; choose one of {', '.join(EXPORTS)}")
    export, points = EXPORTS[format_name], points.reset_index(drop=True)
    path = Path(folder) / f"{safe_file_name(image.name)}{export.suffix}"
    details = points.reindex(columns=["type", *PARTNER_COLUMNS])
    points = points.assign(
        id=points["id"] if "id" in points else points.index + 1,
        type=details["type"].astype(object),
        **{name: details[name].to_numpy(float, na_value=np.nan) for name in PARTNER_COLUMNS},
    )
    with atomic_path(path) as temporary:
        export.write(points, image, temporary)
    if export.write_outlines and profiles is not None:
        with atomic_path(path.parent / OUTLINES / path.name) as temporary:
            export.write_outlines(profiles.dropna(subset="outline"), image, temporary)
    return path
