"""Marks, matched to their images."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from synapse_detect.io.images import Image

POINT_COLUMNS = {"image": "int64", "z": "int64", "y": "float64", "x": "float64", "is_synapse": "bool"}
REGION_COLUMNS = dict.fromkeys(["image", "z", "y0", "x0", "y1", "x1"], "int64")


@dataclass(frozen=True, eq=False)
class Marks:
    """What a user marked. `image` is an index into the list of images, and `z` a layer of that image.

    Attributes:
        points: Columns image, z, y, x, is_synapse; y and x are 0-based, whole at pixel centres.
        regions: Columns image, z, y0, x0, y1, x1; half-open boxes in which every synapse is marked.
    """

    points: pd.DataFrame
    regions: pd.DataFrame

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Marks)
            and self.points.equals(other.points)
            and self.regions.equals(other.regions)
        )


def tidy(table: pd.DataFrame, columns: dict[str, str]) -> pd.DataFrame:
    """Typed and sorted, so that the order of rows in a file never changes a result."""
    return (
        table[list(columns)].astype(columns).drop_duplicates().sort_values(list(columns), ignore_index=True)
    )


def marked_layers(points: pd.DataFrame, images: Sequence[Image], all_layers_marked: bool) -> pd.DataFrame:
    """One region for each whole layer that counts as marked."""
    if all_layers_marked:
        layers = [(number, z) for number, image in enumerate(images) for z in range(image.shape[0])]
    else:
        synapses = points[points["is_synapse"]]
        layers = list(set(zip(synapses["image"], synapses["z"], strict=True)))
    boxes = [(number, z, 0, 0, *images[number].shape[1:]) for number, z in layers]
    return tidy(pd.DataFrame(boxes, columns=list(REGION_COLUMNS)), REGION_COLUMNS)
