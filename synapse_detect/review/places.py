"""Points in a list of images, alone or as tables with the columns image, z, y and x."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.geometry.row_neighbours import Nearest, nearest_row
from synapse_detect.io.images import Image


class Place(NamedTuple):
    """As in `Marks`: `image` is an index into the images, and `z` a layer of that image."""

    image: int
    z: int
    y: float
    x: float

    @classmethod
    def of(cls, row: Any) -> "Place":
        return cls(int(row.image), int(row.z), float(row.y), float(row.x))

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([self])


def nearest(
    images: Sequence[Image],
    queries: pd.DataFrame,
    points: pd.DataFrame,
    radius_nm: float,
    in_depth: bool = False,
) -> Nearest:
    """For each query, the row of the nearest point in reach: of its layer, or `in_depth` of its image."""
    sizes_nm = np.array([image.pixel_size_nm for image in images])
    steps = np.array([(image.section_thickness_nm or 1e6) if in_depth else 1 for image in images])

    def in_nm(table: pd.DataFrame) -> np.ndarray:
        image, z, y, x = table[list(Place._fields)].to_numpy(float).T
        size_nm = sizes_nm[image.astype(int)]
        return np.column_stack([image, z * steps[image.astype(int)], y * size_nm, x * size_nm])

    return nearest_row(in_nm(queries), in_nm(points), radius_nm, 3 if in_depth else 2)


def by_number(images: Sequence[Image], table: pd.DataFrame) -> pd.DataFrame:
    """The reverse of `by_name`; a stack of files also has its own name. Other files get the index -1."""
    starts = pd.DataFrame(
        [
            (name, number, first)
            for number, image in enumerate(images)
            for name, first in (
                {image.name: 0} | dict(zip(image.volume_names, image.first_layers, strict=True))
            ).items()
        ],
        columns=["name", "number", "first"],
    ).set_index("name")
    found = starts.reindex(table["image"]).fillna({"number": -1, "first": 0}).to_numpy(int)
    partners = {
        name: table[name].astype(float) + found[:, 1] for name in ("pre_z", "post_z") if name in table
    }
    return table.assign(image=found[:, 0], z=table["z"].to_numpy(int) + found[:, 1], **partners)
