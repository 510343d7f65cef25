"""Our own table: image,z,y,x, and optionally label, depth, height and width."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.io.files import PathLike, unescape_cell, write_table
from synapse_detect.io.images import Image
from synapse_detect.io.marks.columns import Columns
from synapse_detect.io.marks.entries import BACKGROUND, REGION, SYNAPSE, Entries, entry_table
from synapse_detect.io.marks.records import Marks, by_name, tidy_regions

IMAGE_KEYS = ("image", "file", "filename", "file name", "file_name", "image name", "image_name")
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
    table = columns.numbers(z="z", y="y", x="x", **sizes)
    names = columns.texts(*IMAGE_KEYS)
    if columns.separator is not None:
        names = names.map({name: unescape_cell(name) for name in names.unique()})
    table = entry_table(table.assign(image=names, label=label))
    return Entries(columns.source, columns.item_name, table, units=None)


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
    return by_name(images, table)


def write_marks(path: PathLike, marks: Marks, images: Sequence[Image]) -> None:
    """Write our CSV atomically; `read_marks` gives the same marks back."""
    write_table(marks_table(marks, images), path)
