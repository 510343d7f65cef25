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
MOST_PAIR_NM = 600.0  # between the two sides of one synapse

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
    # None: `usual_units` unless the user says otherwise; "ask": the user must say; "lengths": must confirm
    units: str | None = "px"
    pixel_size_nm: float | None = None  # of the image that was marked, if the file says
    image_shape: tuple[int, int, int] | None = None  # likewise
    usual_units: str = "px"
    z_is: str | None = "layer"  # or "length", in the unit of y and x; None if the file does not say
    is_y_up: bool = False  # as in IMOD
    has_offset: bool = False  # pixels count from the dataset's origin, not from the image's corner

    def units_given(self, stated: str | None) -> str:
        """`stated` is the user's word."""
        return self.units if self.units in ("px", "nm") else stated or self.usual_units

    def refuse(self, is_bad: pd.Series, problem: str) -> None:
        """Raise `problem` for the first bad row, if there is one."""
        if is_bad.any():
            number = self.table["number"][is_bad.idxmax()]
            raise InputError(f"{self.source}: {self.item_name} {number}: {problem}")

    def check_numbers(self, z_may_be_length: bool = False) -> None:
        """Every mark needs y and x, a whole z if it has one, and a size if it is a box."""
        table, z = self.table, self.table["z"]
        has_place = np.isfinite(table[["y", "x"]]).all(axis=1)
        self.refuse(~has_place, "has no y or no x; fill it in or delete it")
        is_no_layer = z.notna() & (np.isinf(z) if z_may_be_length else (z % 1 != 0) | (z.abs() > MAX_LAYERS))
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


def paired(pre: np.ndarray, post: np.ndarray) -> pd.DataFrame:
    """(m, 3) z, y and x -> marks midway, with their partners. Where `post` is NaN or the same, at `pre`."""
    is_pair = (np.isfinite(post) & (pre != post).any(1, keepdims=True)).all(1, keepdims=True)
    columns = [np.where(is_pair, (pre + post) / 2, pre), np.where(is_pair, np.hstack([pre, post]), np.nan)]
    return pd.DataFrame(np.hstack(columns), columns=["z", "y", "x", *PARTNER_COLUMNS])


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
    return "" if re.fullmatch(r"(?i)roi|points?|tree|group|selection|annotations?|new layer", kind) else kind
