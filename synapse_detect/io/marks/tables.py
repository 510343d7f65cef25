"""Tables of marks from files, DataFrames and arrays, each passed to the reader of its dialect."""

from pathlib import Path
from typing import Any

import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.io.arrays import to_numpy
from synapse_detect.io.files import PathLike
from synapse_detect.io.marks.cells import read_cells
from synapse_detect.io.marks.checks import check_numbers
from synapse_detect.io.marks.columns import Columns
from synapse_detect.io.marks.entries import SYNAPSE, Entries
from synapse_detect.io.marks.fiji_results import is_fiji_results, read_fiji_results
from synapse_detect.io.marks.napari_csv import read_napari
from synapse_detect.io.marks.own_csv import read_own


def read_table_file(path: Path) -> Entries:
    """Our CSV, napari's or Fiji's."""
    return _read_dialect(file_columns(path))


def read_frame(frame: pd.DataFrame) -> Entries:
    """A DataFrame with the columns of any of the three."""
    return _read_dialect(frame_columns(frame, "the table of marks"))


def frame_columns(frame: pd.DataFrame, name: str) -> Columns:
    columns = Columns(name, frame.reset_index(drop=True))
    if not _has_coordinates(set(columns.keys)):
        raise InputError(f"{columns.source}: has no columns y and x; name its columns image, z, y and x")
    return columns


def read_array(array: Any) -> Entries:
    """Rows of (y, x) or (z, y, x)."""
    values = to_numpy(array)
    if values.ndim != 2 or values.shape[1] not in (2, 3) or values.dtype.kind not in "uif":
        raise InputError(
            f"the array of marks holds {values.dtype} in the shape {values.shape}; "
            "give one row of numbers (y, x) or (z, y, x) for each mark"
        )
    return read_frame(pd.DataFrame(values.astype(float), columns=["z", "y", "x"][-values.shape[1] :]))


def read_points_table(source: PathLike | pd.DataFrame) -> pd.DataFrame:
    """The synapses in a CSV file or a table, without its images: image, z, y, x, and score if it has one.

    An absent image is "" and an absent z is 0. Background and region rows are left out.
    """
    columns = (
        frame_columns(source, "the table") if isinstance(source, pd.DataFrame) else file_columns(Path(source))
    )
    entries = _read_dialect(columns)
    if entries.units == "ask":
        raise InputError(
            f"{columns.source}: is a Fiji table, whose unit is unknown without its image; give image,z,y,x"
        )
    check_numbers(entries)
    points = entries.table[["image", "z", "y", "x"]].fillna({"z": 0}).astype({"z": "int64"})
    is_synapse = entries.table["label"] == SYNAPSE
    if "score" in columns.keys:
        points["score"] = columns.numbers(score="score", y="y", x="x")["score"].to_numpy()
        if (has_no_score := points["score"].isna() & is_synapse).any():
            raise entries.error(has_no_score.idxmax(), "has no score; fill it in or delete the line")
    return points[is_synapse].reset_index(drop=True)


def file_columns(path: Path) -> Columns:
    return Columns(str(path), *read_cells(path, _has_coordinates))


def _has_coordinates(keys: set[str]) -> bool:
    return any(pair <= keys for pair in ({"y", "x"}, {"ym", "xm"}, {"axis-0", "axis-1"}))


def _read_dialect(columns: Columns) -> Entries:
    if "axis-0" in columns.keys:
        return read_napari(columns)
    return read_fiji_results(columns) if is_fiji_results(columns) else read_own(columns)
