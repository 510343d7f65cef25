"""Fiji's Results table: X and Y in a unit that it does not state, and a 1-based Slice."""

from dataclasses import replace

from synapse_detect.io.marks.columns import Columns
from synapse_detect.io.marks.entries import Entries, entry_table
from synapse_detect.io.marks.own_csv import IMAGE_KEYS

_MEASUREMENTS = {"area", "mean", "stddev", "intden", "xm", "slice", "frame", "counter"}
_SUMMARY_LABELS = ["Mean", "SD", "Min", "Max"]  # the rows that Results > Summarize adds


def is_fiji_results(columns: Columns) -> bool:
    """Two of its three signs: an unnamed first column, capitals, and one of its measurements."""
    keys = set(columns.keys)
    signs = [columns.keys[0] == "", "X" in columns.cells.columns, bool(keys & _MEASUREMENTS)]
    return not keys & {"z", *IMAGE_KEYS} and (sum(signs) >= 2 or "x" not in keys)


def read_fiji_results(columns: Columns) -> Entries:
    """Without X and Y, the centre of mass XM and YM is taken."""
    if columns.texts("label").tail(len(_SUMMARY_LABELS)).tolist() == _SUMMARY_LABELS:
        columns = replace(columns, cells=columns.cells.iloc[: -len(_SUMMARY_LABELS)])
    y_key, x_key = ("y", "x") if "x" in columns.keys else ("ym", "xm")
    table = columns.numbers(
        y=y_key, x=x_key, area="area", z="slice", frame="frame", channel="ch", type="counter"
    )
    table[["z", "frame", "channel"]] -= 1
    # A stack that is no hyperstack calls its layers slices, even if its file calls them frames.
    if not {"frame", "ch"} & set(columns.keys):
        table["frame"] = table["channel"] = table["z"]
    # Points have no area and count from the pixel's centre; centroids count from its corner.
    table["is_edge"] = (table["area"] > 0) | (x_key == "xm")
    table["image"] = columns.texts("label").str.replace(r":.*", "", regex=True)  # title:ROI:slice
    return Entries(columns.source, columns.item_name, entry_table(table), units="ask")
