"""Outlines from tables: napari's shapes layer, and the regions of our own table."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import edge_to_px, px_to_index
from synapse_detect.io.areas.outlines import Drawing, bounds, box, ellipse
from synapse_detect.io.marks.columns import Columns
from synapse_detect.io.marks.entries import REGION, Entries, entry_table
from synapse_detect.io.marks.own_csv import read_own
from synapse_detect.io.marks.tables import read_columns

_CLOSED_SHAPES = ("rectangle", "ellipse", "polygon")


def read_table_outlines(source: Path | pd.DataFrame, name: str) -> Drawing:
    columns = read_columns(source, name)
    return _napari_shapes(columns) if "shape-type" in columns.keys else _regions(read_own(columns))


def _regions(entries: Entries) -> Drawing:
    """Other rows are skipped, so a table of marks can serve."""
    entries = replace(entries, table=entries.table[entries.table["label"] == REGION].reset_index(drop=True))
    entries.check_numbers()
    first, size = (entries.table[names].to_numpy() for names in (["y", "x"], ["height", "width"]))
    low, high = (edge_to_px(px_to_index(corner)) for corner in (first, first + size))
    return Drawing(entries, [[box(*corners)] for corners in zip(low, high, strict=True)])


def _napari_shapes(columns: Columns) -> Drawing:
    """A row for each corner. An ellipse has those of its box."""
    if "axis-3" in columns.keys:
        raise InputError(f"{columns.source}: has more than three axes; draw on an image with only z, y and x")
    axes = {name: f"axis-{number}" for number, name in enumerate("zyx" if "axis-2" in columns.keys else "yx")}
    table = columns.numbers(index="index", corner="vertex-index", **axes)
    table["kind"] = columns.texts("shape-type").str.casefold()

    def refusal(rows: pd.DataFrame, problem: str) -> InputError:
        return InputError(f"{columns.source}: {columns.item_name} {rows['number'].min()}: {problem}")

    if len(gaps := table[~np.isfinite(table[["index", "corner", *axes]]).all(axis=1)]):
        raise refusal(gaps, "lacks its index, its vertex-index or a coordinate; save the layer again")
    rows, outlines = [], []
    for _, shape in table.sort_values("corner").groupby("index"):
        kind, corners = shape["kind"].iloc[0], shape[["y", "x"]].to_numpy()
        if kind not in _CLOSED_SHAPES:
            raise refusal(shape, f"{kind[:40]!r} encloses no area; draw a polygon, rectangle or ellipse")
        is_whole = len(corners) > 2 if kind == "polygon" else len(corners) == 4
        if not is_whole or shape["corner"].tolist() != list(range(len(shape))):
            raise refusal(shape, f"this {kind} lacks or repeats a corner; save the layer again")
        layers = shape["z"].round().unique() if "z" in axes else [np.nan]
        if len(layers) > 1:
            raise refusal(shape, f"this {kind} crosses layers; draw it within one")
        outlines.append([ellipse(corners) if kind == "ellipse" else corners])
        rows.append(
            {"number": shape["number"].min(), "label": REGION, "z": layers[0], **bounds(outlines[-1])}
        )
    return Drawing(Entries(columns.source, columns.item_name, entry_table(pd.DataFrame(rows))), outlines)
