"""napari's points layer as CSV: axis-0, axis-1 and perhaps axis-2, in (z, y, x) order."""

from dataclasses import replace

from synapse_detect.errors import InputError
from synapse_detect.io.marks.columns import Columns
from synapse_detect.io.marks.entries import Entries
from synapse_detect.io.marks.own_csv import read_own


def read_napari(columns: Columns) -> Entries:
    """The layer's features follow the axes, so one named `label` works as in our own table."""
    if "shape-type" in columns.keys:
        raise InputError(f"{columns.source}: is a napari shapes layer; save a points layer")
    if "axis-3" in columns.keys:
        raise InputError(f"{columns.source}: has more than three axes; mark on an image with only z, y and x")
    axes = {f"axis-{number}": name for number, name in enumerate("zyx" if "axis-2" in columns.keys else "yx")}
    headers = [axes.get(key, "" if key in ("z", "y", "x") else key) for key in columns.keys]
    entries = read_own(replace(columns, cells=columns.cells.set_axis(headers, axis=1)))
    # Points that were placed in the 3D view lie between layers.
    return replace(entries, table=entries.table.assign(z=entries.table["z"].round()))
