"""Marks as a format's reader finds them, before they are matched to images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError

SYNAPSE = "synapse"
BACKGROUND = "background"
REGION = "region"
RECTANGLE = "rectangle"  # a box that may be a region or a synapse

# All positions are 0-based; NaN or "" stands for "not stated".
_DEFAULTS = {
    "number": 0,  # of the line, ROI or node, for messages
    "image": "",
    "label": SYNAPSE,
    "type": np.nan,  # a Cell Counter type or multi-point counter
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
}


@dataclass(frozen=True)
class Entries:
    """One row per point or box, with the columns of `_DEFAULTS`."""

    source: str
    item_name: str
    table: pd.DataFrame
    units: str | None = "px"  # None: pixels unless the user says otherwise; "ask": the user must say
    pixel_size_nm: float | None = None  # of the image that was marked, if the file says
    image_shape: tuple[int, int, int] | None = None  # likewise

    def error(self, row: Any, problem: str) -> InputError:
        """An error about the row with the index `row`."""
        return InputError(f"{self.source}: {self.item_name} {self.table['number'][row]}: {problem}")


def entry_table(columns: Mapping[str, Any] | pd.DataFrame) -> pd.DataFrame:
    """A table with every column, and the default wherever `columns` has no value."""
    given = pd.DataFrame(columns).reset_index(drop=True)
    table = given.assign(**{name: value for name, value in _DEFAULTS.items() if name not in given})
    types = {name: type(value) for name, value in _DEFAULTS.items()}
    return table[list(_DEFAULTS)].fillna(_DEFAULTS).astype(types)


def label_from_name(name: str, is_box: bool) -> str:
    """What an ROI, tree or bounding box stands for, by the start of its name."""
    name = name.strip().casefold()
    if name.startswith(BACKGROUND) or name == "bg":
        return BACKGROUND
    if not is_box or name.startswith(SYNAPSE):
        return SYNAPSE
    return REGION if name.startswith(REGION) else RECTANGLE
