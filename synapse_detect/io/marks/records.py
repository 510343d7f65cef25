"""Marks, matched to their images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.images import Image

POINT_COLUMNS = {"image": "int64", "z": "int64", "y": "float64", "x": "float64", "is_synapse": "bool"}
DETAIL_COLUMNS = ["type", "outline", *PARTNER_COLUMNS]
BOX_COLUMNS = ["y0", "x0", "y1", "x1"]
REGION_COLUMNS = ["image", "z", *BOX_COLUMNS]


@dataclass(frozen=True, eq=False)
class Marks:
    """What a user marked. `image` is an index into the list of images, and `z` a layer of that image.

    Attributes:
        points: By id, the columns image, z, y, x, is_synapse; y and x are 0-based, whole at pixel centres.
        regions: Columns image, z, y0, x0, y1, x1; half-open boxes in which every synapse is marked.
        details: By id, for the marks that have any: a type, an (n, 2) outline of y and x, and a point on
            either side. A line is an outline that runs there and back.
        is_area_inferred: The user stated no regions, so they follow from the synapse marks.
        marking: What one mark stands for: profiles or synapses.
        marking_reason: Why that was assumed; empty if it was stated.
    """

    points: pd.DataFrame
    regions: pd.DataFrame
    details: pd.DataFrame = field(default_factory=lambda: tidy_details(pd.DataFrame()))
    is_area_inferred: bool = False
    marking: str = "profiles"
    marking_reason: str = "nothing else was said"

    @property
    def synapses(self) -> pd.DataFrame:
        return self.points[self.points["is_synapse"]]

    @property
    def background(self) -> pd.DataFrame:
        return self.points[~self.points["is_synapse"]]

    def __eq__(self, other: object) -> bool:
        """The same points and regions, whatever their ids."""
        if not isinstance(other, Marks) or self.is_area_inferred != other.is_area_inferred:
            return False
        return np.array_equal(self.points, other.points) and np.array_equal(self.regions, other.regions)


def tidy_points(points: pd.DataFrame) -> pd.DataFrame:
    """Typed and sorted, so that the order of rows never changes a result. Each point keeps its id."""
    names = list(POINT_COLUMNS)
    return points[names].astype(POINT_COLUMNS).sort_values(names).rename_axis("id")


def tidy_details(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that have any. Types that differ only in letter case take their most common spelling."""
    details = table.reindex(columns=DETAIL_COLUMNS).astype({"type": object, "outline": object})
    names = details["type"].replace("", np.nan).dropna().astype(str)
    spellings = names.groupby(names.str.casefold()).transform(lambda same: same.mode()[0])
    details["type"] = spellings.astype(object)
    return details.astype(dict.fromkeys(PARTNER_COLUMNS, float)).dropna(how="all").rename_axis("id")


def tidy_regions(boxes: Any) -> pd.DataFrame:
    table = pd.DataFrame(boxes, columns=REGION_COLUMNS).astype("int64")
    return table.drop_duplicates().sort_values(REGION_COLUMNS, ignore_index=True)


def by_name(images: Sequence[Image], table: pd.DataFrame) -> pd.DataFrame:
    """Indices and layers of `images` -> file names, and the layers and pixels of those files."""
    files = [images[number].locate(z) for number, z in zip(table["image"], table["z"], strict=True)]
    named = table.assign(image=[name for name, _ in files], z=[z for _, z in files])
    corners = np.array([image.corner for image in images])[table["image"].to_numpy(int)]
    for name in set(named) & {"y", "x", *PARTNER_COLUMNS} - {"pre_z", "post_z"}:
        named[name] = named[name] + corners[:, "zyx".index(name[-1])]
    return named.assign(
        **{name: named[name] + named["z"] - table["z"] for name in ("pre_z", "post_z") if name in named}
    )
