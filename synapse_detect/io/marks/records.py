"""Marks, matched to their images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.io.images import Image

POINT_COLUMNS = {"image": "int64", "z": "int64", "y": "float64", "x": "float64", "is_synapse": "bool"}
DETAIL_COLUMNS = ["type", "outline", "pre_z", "pre_y", "pre_x", "post_z", "post_y", "post_x"]
REGION_COLUMNS = ["image", "z", "y0", "x0", "y1", "x1"]


@dataclass(frozen=True, eq=False)
class Marks:
    """What a user marked. `image` is an index into the list of images, and `z` a layer of that image.

    Attributes:
        points: By id, the columns image, z, y, x, is_synapse; y and x are 0-based, whole at pixel centres.
        regions: Columns image, z, y0, x0, y1, x1; half-open boxes in which every synapse is marked.
        details: By id, for the marks that have any: a type, an (n, 2) outline, and a point on either side.
    """

    points: pd.DataFrame
    regions: pd.DataFrame
    details: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=DETAIL_COLUMNS))

    @property
    def synapses(self) -> pd.DataFrame:
        return self.points[self.points["is_synapse"]]

    @property
    def background(self) -> pd.DataFrame:
        return self.points[~self.points["is_synapse"]]

    def __eq__(self, other: object) -> bool:
        """The same points and regions, whatever their ids."""
        return isinstance(other, Marks) and all(
            map(np.array_equal, (self.points, self.regions), (other.points, other.regions))
        )


def tidy_points(points: pd.DataFrame) -> pd.DataFrame:
    """Typed and sorted, so that the order of rows never changes a result. Each point keeps its id."""
    return (
        points[list(POINT_COLUMNS)].astype(POINT_COLUMNS).sort_values(list(POINT_COLUMNS)).rename_axis("id")
    )


def tidy_regions(boxes: Any) -> pd.DataFrame:
    table = pd.DataFrame(boxes, columns=REGION_COLUMNS).astype("int64")
    return table.drop_duplicates().sort_values(REGION_COLUMNS, ignore_index=True)


def marked_layers(synapses: pd.DataFrame, images: Sequence[Image], all_layers_marked: bool) -> pd.DataFrame:
    """One region for each whole layer that counts as marked."""
    if all_layers_marked:
        layers = [(number, z) for number, image in enumerate(images) for z in range(image.shape[0])]
    else:
        layers = list(set(zip(synapses["image"], synapses["z"], strict=True)))
    boxes = [(number, z, 0, 0, *images[number].shape[1:]) for number, z in layers]
    return tidy_regions(boxes)
