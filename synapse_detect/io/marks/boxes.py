"""Marks of whole images, in the boxes that `--box` cuts from them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from synapse_detect.geometry.coordinates import PARTNER_COLUMNS, in_image
from synapse_detect.io.images import Image
from synapse_detect.io.marks.records import BOX_COLUMNS, Marks, tidy_regions


def in_boxes(marks: Marks, images: Sequence[Image]) -> Marks:
    """Those outside are dropped."""
    if all(image.options.box is None for image in images):
        return marks
    corners, shapes = (np.array([getattr(image, name) for image in images]) for name in ("corner", "shape"))
    points, regions = marks.points.copy(), marks.regions.copy()
    points[["z", "y", "x"]] -= corners[points["image"]]
    points = points[in_image(points[["z", "y", "x"]], shapes[points["image"]]).all(axis=1)].astype({"z": int})
    details = marks.details[marks.details.index.isin(points.index)].copy()
    moves = corners[points.loc[details.index, "image"]]
    details[PARTNER_COLUMNS] -= np.tile(moves, 2)
    outlines = zip(details["outline"], moves, strict=True)
    details["outline"] = pd.Series(
        [part - by[1:] if isinstance(part, np.ndarray) else None for part, by in outlines],
        details.index,
        object,
    )
    moves, limits = corners[regions["image"]], shapes[regions["image"]]
    regions["z"] -= moves[:, 0]
    edges = (regions[BOX_COLUMNS].to_numpy() - np.tile(moves[:, 1:], 2)).clip(0, np.tile(limits[:, 1:], 2))
    regions[BOX_COLUMNS] = edges
    is_left = in_image(regions["z"], limits[:, 0]) & (edges[:, 2:] > edges[:, :2]).all(1)
    return replace(marks, points=points, details=details, regions=tidy_regions(regions[is_left]))
