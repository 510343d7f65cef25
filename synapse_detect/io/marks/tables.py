"""Tables of marks from files, DataFrames and arrays, in our dialect, napari's or Fiji's."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io.arrays import to_numpy
from synapse_detect.io.files import PathLike
from synapse_detect.io.marks.cells import read_cells
from synapse_detect.io.marks.columns import Columns
from synapse_detect.io.marks.entries import SYNAPSE, Entries, entry_table
from synapse_detect.io.marks.own_csv import read_own
from synapse_detect.io.table_names import IMAGE_KEYS

_FIJI_MEASUREMENTS = {"area", "mean", "stddev", "intden", "xm", "slice", "frame", "counter"}
_LENGTH_KEY = re.compile(r"([zyx])[\s_]*[(\[]?(nm|um|μm)[)\]]?")
_CONNECTOR_KEYS = {"connector_id", "connector id", "connectorid"}
_FIJI_SUMMARY = ["Mean", "SD", "Min", "Max"]  # the rows that Results > Summarize adds


def read_table(source: PathLike | pd.DataFrame) -> Entries:
    return _read_dialect(read_columns(source, "the table of marks"))


def read_array(array: Any) -> Entries:
    """Rows of (y, x) or (z, y, x)."""
    values = to_numpy(array)
    if values.ndim != 2 or values.shape[1] not in (2, 3) or values.dtype.kind not in "uif":
        raise InputError(
            f"the array of marks holds {values.dtype} in the shape {values.shape}; "
            "give one row of numbers (y, x) or (z, y, x) for each mark"
        )
    return read_table(pd.DataFrame(values.astype(float), columns=["z", "y", "x"][-values.shape[1] :]))


def read_points_table(
    source: PathLike | pd.DataFrame, between_layers: bool = False, with_details: bool = False
) -> pd.DataFrame:
    """The synapses in a CSV file or a table, without its images: image, z, y, x, and score if it has one.

    An absent image is "" and an absent z is 0. Background and region rows are left out. `between_layers`
    allows any z, as whole synapses have, and keeps a `synapse` column. `with_details` keeps any types and
    partners.
    """
    columns = read_columns(source, "the table")
    entries = _read_dialect(columns)
    if entries.usual_units != "px":
        raise InputError(f"{columns.source}: is in {entries.usual_units}, which needs its image; give pixels")
    if entries.units == "ask":
        raise InputError(
            f"{columns.source}: is a Fiji table, whose unit is unknown without its image; give image,z,y,x"
        )
    points = entries.table[["image", "z", "y", "x"]].fillna({"z": 0})
    replace(
        entries, table=entries.table.assign(z=points["z"].round() if between_layers else points["z"])
    ).check_numbers()
    if not between_layers:
        points = points.astype({"z": "int64"})
    elif "synapse" in columns.keys:
        points["synapse"] = columns.texts("synapse").to_numpy()
    if with_details:
        details = entries.table[["type", *PARTNER_COLUMNS]].replace({"type": {"": None}})
        points = points.join(details.dropna(axis=1, how="all"))
    is_synapse = entries.table["label"] == SYNAPSE
    if "score" in columns.keys:
        points["score"] = columns.numbers(score="score", y="y", x="x")["score"].to_numpy()
        entries.refuse(points["score"].isna() & is_synapse, "has no score; fill it in or delete the line")
    return points[is_synapse].reset_index(drop=True)


def read_columns(source: PathLike | pd.DataFrame, frame_name: str) -> Columns:
    if not isinstance(source, pd.DataFrame):
        return Columns(str(source), *read_cells(Path(source), _has_coordinates))
    columns = Columns(frame_name, source.reset_index(drop=True))
    if not _has_coordinates(set(columns.keys)):
        raise InputError(f"{frame_name}: has no columns y and x; name its columns image, z, y and x")
    return columns


def _has_coordinates(keys: set[str]) -> bool:
    keys = keys | {match[1] for key in keys if (match := _LENGTH_KEY.fullmatch(key))}
    return any(pair <= keys for pair in ({"y", "x"}, {"ym", "xm"}, {"axis-0", "axis-1"}))


def _read_dialect(columns: Columns) -> Entries:
    keys = set(columns.keys)
    if "axis-0" in keys:
        return _read_napari(columns)
    if not keys & {"x", "xm"} or (any(map(_LENGTH_KEY.fullmatch, keys)) and not keys & {"z", "slice", "xm"}):
        return _read_lengths(columns)
    if keys & _CONNECTOR_KEYS:  # CATMAID's, in which `type` may be that of a link
        entries = read_own(columns)
        table = entries.table.replace({"type": r"(?i)^((pre|post)synaptic(_to)?|\d)$"}, "", regex=True)
        return replace(entries, table=table, usual_units="nm", z_is="length")
    if "layer" in keys and "z" not in keys:
        return replace(read_own(_renamed(columns, {"layer": "z"})), z_is="layer")
    # Two of Fiji's three signs suffice: an unnamed first column, capitals, and one of its measurements.
    signs = [columns.keys[0] == "", "X" in columns.cells.columns, bool(keys & _FIJI_MEASUREMENTS)]
    is_fiji = not keys & {"z", *IMAGE_KEYS} and (sum(signs) >= 2 or "x" not in keys)
    return _read_fiji_results(columns) if is_fiji else read_own(columns)


def _renamed(columns: Columns, names: dict[str, str]) -> Columns:
    headers = [names.get(key, header) for key, header in zip(columns.keys, columns.cells, strict=True)]
    return replace(columns, cells=columns.cells.set_axis(headers, axis=1))


def _read_lengths(columns: Columns) -> Entries:
    """Headers such as `x_nm` or `z (µm)`, where there is no plain one."""
    stated = {
        key: match
        for key in columns.keys
        if (match := _LENGTH_KEY.fullmatch(key)) and match[1] not in columns.keys
    }
    names = {key: match[1] for key, match in stated.items()}
    if "layer" in columns.keys and "z" not in columns.keys:
        names = {key: axis for key, axis in names.items() if axis != "z"} | {"layer": "z"}
    entries = read_own(_renamed(columns, names))
    units = {"nm" if stated[key][2] == "nm" else "um" for key in names if key in stated}
    z_is = "layer" if "layer" in names else None if "z" in columns.keys else "length"
    if len(units) > 1:
        raise InputError(f"{columns.source}: has columns in both nm and µm; give all in one unit")
    if "x" in columns.keys and units:  # Only z has a unit.
        return replace(entries, units="lengths", usual_units=units.pop(), z_is=z_is)
    if not units:
        return replace(entries, z_is="layer")
    return replace(entries, usual_units=units.pop(), z_is=z_is)


def _read_napari(columns: Columns) -> Entries:
    """The axes are in (z, y, x) order. Features follow, so one named `label` works as in our own table."""
    if "shape-type" in columns.keys:
        raise InputError(f"{columns.source}: is a napari shapes layer; save a points layer")
    spatial = _spatial_axes(columns)
    axes = dict(zip(spatial, "zyx"[-len(spatial) :], strict=True))
    headers = [axes.get(key, "" if key in ("z", "y", "x") else key) for key in columns.keys]
    entries = read_own(replace(columns, cells=columns.cells.set_axis(headers, axis=1)))
    # Points that were placed in the 3D view lie between layers.
    return replace(entries, table=entries.table.assign(z=entries.table["z"].round()), z_is="layer")


def _spatial_axes(columns: Columns) -> list[str]:
    """Without those of channels or time, along which all points lie at one place."""
    axes = sorted(key for key in columns.keys if re.fullmatch(r"axis-\d", key))
    values = columns.numbers(**{key: key for key in axes})
    while len(axes) > 3:
        zeros = [key for key in (axes[-1], *axes[:-2]) if (values[key] == 0).all()]
        constant = [key for key in axes[:-2] if values[key].nunique() == 1]
        if not zeros and len(constant) != 1:
            raise InputError(
                f"{columns.source}: has more than three axes, and it is unclear which is z; "
                "delete the columns of channels and time"
            )
        axes.remove((zeros or constant)[0])
    return axes


def _read_fiji_results(columns: Columns) -> Entries:
    """X and Y, or else the centre of mass XM and YM, in a unit that is not stated; and a 1-based Slice."""
    if columns.texts("label").tail(len(_FIJI_SUMMARY)).tolist() == _FIJI_SUMMARY:
        columns = replace(columns, cells=columns.cells.iloc[: -len(_FIJI_SUMMARY)])
    y_key, x_key = ("y", "x") if "x" in columns.keys else ("ym", "xm")
    table = columns.numbers(
        y=y_key, x=x_key, area="area", z="slice", frame="frame", channel="ch", counter="counter"
    )
    table[["z", "frame", "channel"]] -= 1
    # A stack that is no hyperstack calls its layers slices, even if its file calls them frames.
    if not {"frame", "ch"} & set(columns.keys):
        table["frame"] = table["channel"] = table["z"]
    # Points have no area and count from the pixel's centre; centroids count from its corner.
    table["is_edge"] = (table["area"] > 0) | (x_key == "xm")
    table["image"] = columns.texts("label").str.replace(r":.*", "", regex=True)  # title:ROI:slice
    return Entries(columns.source, columns.item_name, entry_table(table), units="ask")
