"""Compare detections with one mark for each whole synapse, in 3D."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.evaluation.inputs import PLACE, Placed, are_in_regions
from synapse_detect.geometry.row_neighbours import row_pairs
from synapse_detect.training.ranking import WHOLE_MATCH_RADIUS_NM, claim


class Matched(NamedTuple):
    scores: np.ndarray
    is_hit: np.ndarray
    is_judged: np.ndarray
    marks: int


def match_whole(placed: Placed, owners: pd.Series) -> Matched:
    """Rows with the same owner are the profiles of one synapse. Only marks in the regions count."""
    rules = {"z": "mean", "y": "mean", "x": "mean", "score": "max"}
    found = (
        placed.detections.groupby(["image", owners]).agg(rules).reset_index("image").reset_index(drop=True)
    )
    voxels_nm, regions = np.array([image.voxel_nm for image in placed.images]), placed.regions
    found_nm, marks_nm = (
        np.column_stack([table["image"], table[PLACE[1:]].to_numpy(float) * voxels_nm[table["image"]]])
        for table in (found, placed.marks)
    )
    scores = found["score"].to_numpy(float)
    synapse, mark, gap_nm = row_pairs(found_nm, marks_nm, WHOLE_MATCH_RADIUS_NM, axes=3)
    claimed = claim(synapse, mark, gap_nm, scores)
    counts, is_inside = (
        np.ones(len(table), bool) if regions is None else are_in_regions(table, regions)
        for table in (placed.marks, found)
    )
    is_judged = np.where(claimed >= 0, counts[claimed], is_inside)
    return Matched(scores, (claimed >= 0) & is_judged, is_judged, int(counts.sum()))
