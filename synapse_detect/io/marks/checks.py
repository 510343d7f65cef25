"""Checks on marks that need no image."""

import numpy as np

from synapse_detect.io.limits import MAX_LAYERS
from synapse_detect.io.marks.entries import RECTANGLE, REGION, Entries


def check_numbers(entries: Entries) -> None:
    """Every mark needs y and x, a whole z if it has one, and a size if it is a box."""
    table = entries.table
    is_box = table["label"].isin([REGION, RECTANGLE])
    sizes = table[["depth", "height", "width"]]
    problems = {
        "has no y or no x; fill it in or delete it": ~np.isfinite(table[["y", "x"]]).all(axis=1),
        "z is not a layer's number; give a whole number, counted from 0": table["z"].notna()
        & ((table["z"] % 1 != 0) | (table["z"].abs() > MAX_LAYERS)),
        "is a region without a size; give a height and a width above 0": is_box
        & ~((sizes > 0) & np.isfinite(sizes)).all(axis=1),
    }
    for problem, is_bad in problems.items():
        if is_bad.any():
            raise entries.error(is_bad.idxmax(), problem)
