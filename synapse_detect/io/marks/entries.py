"""Marks as a format's reader finds them, before they are matched to images."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.limits import MAX_LAYERS

SYNAPSE = "synapse"
BACKGROUND = "background"
REGION = "region"
RECTANGLE = "rectangle"  # a box that may be a region or a synapse

# All positions are 0-based; NaN or "" stands for "not stated".
_DEFAULTS = {
    "number": 0,  # of the line, ROI or node, for messages
    "image": "",
    "label": SYNAPSE,
    "counter": np.nan,  # a Cell Counter type or multi-point counter
    "type": "",
    "z": np.nan,
    "y": np.nan,  # a point's position, or a box's first pixel
    "x": np.nan,
    "depth": 1.0,
    "height": np.nan,
    "width": np.nan,
    "plane": np.nan,  # ImageJ's running number over channels, slices and frames
    "channel": np.nan,
    "frame": np.nan,
    "is_edge": False,  # whether y and x count from the corner of the first pixel, not its centre
    **dict.fromkeys(PARTNER_COLUMNS, np.nan),
}


@dataclass(frozen=True)
class Entries:
    """A row per point or box: the columns of `_DEFAULTS`, and an `outline` of (n, 2) y and x, or None."""

    source: str
    item_name: str
    table: pd.DataFrame
    units: str | None = "px"  # None: pixels unless the user says otherwise; "ask": the user must say
    pixel_size_nm: float | None = None  # of the image that was marked, if the file says
    image_shape: tuple[int, int, int] | None = None  # likewise

    def refuse(self, is_bad: pd.Series, problem: str) -> None:
        """Raise `problem` for the first bad row, if there is one."""
        if is_bad.any():
            number = self.table["number"][is_bad.idxmax()]
            raise InputError(f"{self.source}: {self.item_name} {number}: {problem}")

    def check_numbers(self) -> None:
        """Every mark needs y and x, a whole z if it has one, and a size if it is a box."""
        table, z = self.table, self.table["z"]
        has_place = np.isfinite(table[["y", "x"]]).all(axis=1)
        self.refuse(~has_place, "has no y or no x; fill it in or delete it")
        is_no_layer = z.notna() & ((z % 1 != 0) | (z.abs() > MAX_LAYERS))
        self.refuse(is_no_layer, "z is not a layer's number; give a whole number, counted from 0")
        is_box, sizes = table["label"].isin([REGION, RECTANGLE]), table[["depth", "height", "width"]]
        has_size = ((sizes > 0) & np.isfinite(sizes)).all(axis=1)
        self.refuse(is_box & ~has_size, "is a region without a size; give a height and a width above 0")


def entry_table(columns: Mapping[str, Any] | pd.DataFrame) -> pd.DataFrame:
    """A table with every column, and the default wherever `columns` has no value."""
    given = pd.DataFrame(columns).reset_index(drop=True)
    table = given.assign(**{name: value for name, value in _DEFAULTS.items() if name not in given})
    types = {name: type(value) for name, value in _DEFAULTS.items()}
    outlines = [part if isinstance(part, np.ndarray) else None for part in given.get("outline", [])]
    table = table[list(_DEFAULTS)].fillna(_DEFAULTS).astype(types)
    return table.assign(outline=pd.Series(outlines or None, table.index, dtype=object))


def label_from_name(name: str, is_box: bool) -> str:
    """What an ROI, tree or bounding box stands for, by the start of its name."""
    name = name.strip().casefold()
    if name.startswith(BACKGROUND) or name == "bg":
        return BACKGROUND
    if not is_box or name.startswith(SYNAPSE):
        return SYNAPSE
    return REGION if name.startswith(REGION) else RECTANGLE


def type_from_name(name: str) -> str:
    """What is left of a name without the word synapse, its numbering, and what programs call things."""
    kind = re.sub(r"(?i)\b(synapses?|outlines?)(?![a-z])|[\s_-]synapses?(?![a-z])", " ", name)
    kind = re.sub(r"(?i)(?<!type)(?<!type[\s_-])([\s_#.,:()-]*(slice|part|score)?\s?\d+)+\)?\s*$", "", kind)
    kind = " ".join(kind.split()).strip("_#.,:- ")
    return "" if re.fullmatch(r"(?i)roi|points?|tree|group|selection", kind) else kind
