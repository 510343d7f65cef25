"""Our own table: image,z,y,x, and optionally a label, a region's size, and a synapse's details."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.files import PathLike, unescape_cell, write_table
from synapse_detect.io.images import Image
from synapse_detect.io.marks.cells import column_key
from synapse_detect.io.marks.columns import Columns
from synapse_detect.io.marks.entries import BACKGROUND, REGION, SYNAPSE, Entries, entry_table
from synapse_detect.io.marks.records import Marks, by_name, tidy_regions
from synapse_detect.io.table_names import IMAGE_KEYS

TYPE_KEYS = ("type", "synapse type", "synapse_type")
# As R, MATLAB and people write an empty cell.
NOTHING = ("na", "n/a", "nan", "null", "none", "?", "-", "unknown")
_LABELS = {"": SYNAPSE, SYNAPSE: SYNAPSE, BACKGROUND: BACKGROUND, REGION: REGION}
_IS_SYNAPSE = {"true": SYNAPSE, "1": SYNAPSE, "false": BACKGROUND, "0": BACKGROUND}


def read_own(columns: Columns) -> Entries:
    """Also takes `is_synapse`, as `Marks.points` has it, in place of `label`."""
    label_key, labels = ("is_synapse", _IS_SYNAPSE) if "is_synapse" in columns.keys else ("label", _LABELS)
    words = columns.texts(label_key)
    label = words.str.casefold().map(labels)
    if label.isna().any():
        number = label.isna().idxmax()
        raise InputError(
            f"{columns.source}: {columns.item_name} {number}: {label_key} {words[number][:40]!r} is none of "
            f"{', '.join(filter(None, labels))}; correct it, or rename the column if it means something else"
        )
    has_size = (columns.texts("height") != "") & (columns.texts("width") != "")
    if (is_unclear := has_size & (words == "")).any() and not has_size.all():
        raise InputError(
            f"{columns.source}: {columns.item_name} {is_unclear.idxmax()}: has a height and a width but no "
            "label; label it region or synapse"
        )
    sizes = {name: name for name in ("depth", "height", "width")} if (label == REGION).any() else {}
    columns = _with_plain_details(columns)
    sides = {name: name for name in PARTNER_COLUMNS if name in columns.keys}
    table = columns.numbers(z="z", y="y", x="x", **sizes, **sides)
    texts = {"image": columns.texts(*IMAGE_KEYS), "type": columns.texts(*TYPE_KEYS).str.strip()}
    if columns.separator is not None:
        texts = {
            key: cells.map({cell: unescape_cell(cell) for cell in cells.unique()})
            for key, cells in texts.items()
        }
    table = entry_table(table.assign(label=label, outline=_outlines(columns), **texts))
    return Entries(columns.source, columns.item_name, table, units=None, z_is=None)


def _with_plain_details(columns: Columns) -> Columns:
    """With our headers for the partners, and with empty cells where a detail is said to be missing."""

    def emptied(cell: object) -> object:
        return "" if isinstance(cell, str) and cell.strip().casefold() in NOTHING else cell

    cells = columns.cells.rename(columns=_partner_header)
    for at, header in enumerate(cells.columns):
        if column_key(header) in (*TYPE_KEYS, "outline", *PARTNER_COLUMNS):
            cells.isetitem(at, cells.iloc[:, at].astype(object).map(emptied))
    return replace(columns, cells=cells)


def _partner_header(header: object) -> object:
    match = re.fullmatch(r"(pre|post)[\s_.-]?([zyx])", column_key(header))
    return f"{match[1]}_{match[2]}" if match else header


def _outlines(columns: Columns) -> pd.Series:
    """Arrays in a DataFrame, and in a file y and x by turns, between spaces."""

    def parsed(number: object, cell: object) -> np.ndarray | None:
        values = cell.replace(",", ".").split() if isinstance(cell, str) else cell
        if not isinstance(values, list | np.ndarray) or not len(values):
            return None
        with suppress(ValueError):
            if len(outline := np.array(values, float).reshape(-1, 2)) > 1 and np.isfinite(outline).all():
                return outline
        raise InputError(
            f"{columns.source}: {columns.item_name} {number}: its outline is not two or more points; "
            "give y and x by turns, between spaces, or rename the column if it means something else"
        )

    cells = columns.cells.iloc[:, columns.keys.index("outline")] if "outline" in columns.keys else pd.Series()
    return pd.Series([parsed(*cell) for cell in cells.items()], cells.index, dtype=object)


def marks_table(marks: Marks, images: Sequence[Image]) -> pd.DataFrame:
    """`marks` in our columns. Inferred regions are left out, so that they go on following the marks."""
    points, regions = marks.points, tidy_regions(marks.regions)
    if unknown := {*points["image"], *regions["image"]} - set(range(len(images))):
        raise InputError(
            f"the marks refer to image {min(unknown)} of {len(images)}; give the images they are for"
        )
    table = points[["image", "z", "y", "x"]]
    has_own_regions = not marks.is_area_inferred
    if has_own_regions or len(marks.background):
        table = table.assign(label=np.where(points["is_synapse"], SYNAPSE, BACKGROUND))
    if has_own_regions:
        boxes = regions[["image", "z"]].assign(
            y=regions["y0"],
            x=regions["x0"],
            label=REGION,
            height=(regions["y1"] - regions["y0"]).astype("Int64"),
            width=(regions["x1"] - regions["x0"]).astype("Int64"),
        )
        table = pd.concat([table, boxes], ignore_index=True)
    details = marks.details.reindex(points.index).reset_index(drop=True)
    named = by_name(
        images, table.reset_index(drop=True).join(details.drop(columns="outline").dropna(axis=1, how="all"))
    )
    if len(outlines := details["outline"].dropna()):
        corners = (images[number].corner[1:] for number in points["image"].iloc[outlines.index])
        named["outline"] = pd.Series(map(outline_cell, map(np.add, outlines, corners)), outlines.index)
    return named


def outline_cell(points_yx: np.ndarray) -> str:
    return " ".join(f"{at:.10g}" for at in points_yx.astype(float).round(2).flat)


def write_marks(path: PathLike, marks: Marks, images: Sequence[Image]) -> None:
    """Write our CSV atomically; `read_marks` gives the same marks back."""
    write_table(marks_table(marks, images), path)
