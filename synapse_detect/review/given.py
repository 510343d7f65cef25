"""Detections that a review is given as a table."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import in_image
from synapse_detect.io.files import PathLike
from synapse_detect.io.images import Image
from synapse_detect.io.marks import read_points_table
from synapse_detect.io.run_record import whole_table
from synapse_detect.review.live import DETECTION_COLUMNS
from synapse_detect.review.places import by_number


def read_detections(path: PathLike | None, images: Sequence[Image]) -> pd.DataFrame:
    """Those that lie in `images`. A run may have covered many more."""
    if path is None:
        return pd.DataFrame(columns=list(DETECTION_COLUMNS)).astype(DETECTION_COLUMNS)
    table = read_points_table(whole_table(Path(path)), between_layers=True, with_details=True)
    table["z"] = table["z"].round()
    if "score" not in table:
        raise InputError(f"{path}: has no score column; give the output of detect, or pass it as --marks")
    found = by_number(images, table)
    found = found[found["image"] >= 0].astype(DETECTION_COLUMNS)
    if found.empty and not table.empty:
        raise InputError(
            f"{path}: names {table['image'][0]!r} but not {images[0].name!r}; "
            "give the images that detect was given"
        )
    shapes = np.array([image.shape for image in images])[found["image"]]
    if not in_image(found[["z", "y", "x"]].to_numpy(), shapes).all():
        raise InputError(f"{path}: has detections outside the image; give the images that detect was given")
    return found
