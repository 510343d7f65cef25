"""Marks, matched to their images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from synapse_detect.io.images import Image

POINT_COLUMNS = {"image": "int64", "z": "int64", "y": "float64", "x": "float64", "is_synapse": "bool"}
DETAIL_COLUMNS = {"type": "string", "outline": "object"} | {
    f"{side}_{axis}": "float64" for side in ("pre", "post") for axis in "zyx"
}
REGION_COLUMNS = ["image", "z", "y0", "x0", "y1", "x1"]


@dataclass(frozen=True, eq=False)
class Marks:
    """What a user marked. `image` is an index into the list of images, and `z` a layer of that image.

    Attributes:
        points: Columns image, z, y, x, is_synapse; y and x are 0-based, whole at pixel centres. The index is
            each mark's id. Where known, a mark also has a type, an outline of (n, 2) y and x, and a point
            on either side in pre_z to post_x.
        regions: Columns image, z, y0, x0, y1, x1; half-open boxes in which every synapse is marked.
    """

    points: pd.DataFrame
    regions: pd.DataFrame

    @classmethod
    def of(cls, points: pd.DataFrame, regions: pd.DataFrame) -> "Marks":
        """Typed and sorted, so that the order of rows never changes a result. Each point keeps its index."""
        columns = POINT_COLUMNS | DETAIL_COLUMNS
        points = points.reindex(columns=list(columns)).astype(columns).sort_values(list(POINT_COLUMNS))
        return cls(points.rename_axis("id"), tidy_regions(regions))

    @property
    def synapses(self) -> pd.DataFrame:
        return self.points[self.points["is_synapse"]]

    @property
    def background(self) -> pd.DataFrame:
        return self.points[~self.points["is_synapse"]]

    def __eq__(self, other: object) -> bool:
        """Whatever their ids."""
        return (
            isinstance(other, Marks)
            and self.points.reset_index(drop=True).equals(other.points.reset_index(drop=True))
            and self.regions.equals(other.regions)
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
