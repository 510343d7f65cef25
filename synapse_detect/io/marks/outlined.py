"""Give a click the outline that another file holds for the same synapse, so that it is marked only once."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from synapse_detect.geometry.row_neighbours import nearest_row
from synapse_detect.io.images import Image
from synapse_detect.io.marks.entries import SYNAPSE

# From a click to the nearest point of its outline, and to those of its synapse in other layers.
IN_LAYER_NM, IN_DEPTH_NM = 80.0, 400.0


def split_outlined(points: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The synapses that are plain clicks, and those that have an outline."""
    synapses = points[points["label"] == SYNAPSE]
    return synapses[synapses["outline"].isna()], synapses[synapses["outline"].notna()]


def with_outlines_joined(points: pd.DataFrame, images: Sequence[Image], are_whole: bool) -> pd.DataFrame:
    """Where clicks `are_whole` synapses, an outline in another of their layers is no further mark."""
    clicks, drawn = split_outlined(points)
    voxels_nm = np.array([image.voxel_nm for image in images])

    def in_nm(table: pd.DataFrame) -> np.ndarray:
        return np.column_stack([table["image"], table[["z", "y", "x"]] * voxels_nm[table["image"]]])

    points, repeats = points.copy(), list[int]()
    for (image, z), own in drawn.groupby(["image", "z"]):
        beside = clicks[(clicks["image"] == image) & (clicks["z"] == z)]
        for row in own.itertuples():
            corners = np.vstack([row.outline, (row.y, row.x), (row.outline + np.roll(row.outline, 1, 0)) / 2])
            gaps_px = np.linalg.norm(beside[["y", "x"]].to_numpy()[:, None] - corners, axis=2).min(1)
            if len(beside) and gaps_px.min() * voxels_nm[image, 1] <= IN_LAYER_NM:
                click = beside.index[gaps_px.argmin()]
                points.at[click, "outline"] = row.outline
                points.at[click, "type"] = points.at[click, "type"] or row.type
                beside, repeats = beside.drop(click), [*repeats, row.Index]
    if are_whole:
        repeats += drawn.index[nearest_row(in_nm(drawn), in_nm(clicks), IN_DEPTH_NM, 3).is_found].tolist()
    return points.drop(index=list(set(repeats)))
