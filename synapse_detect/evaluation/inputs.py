"""Bring marks and detections from any source into the same images and layers."""

import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import in_image, in_span
from synapse_detect.io.images import Image
from synapse_detect.io.marks import read_points_table
from synapse_detect.io.marks.image_lookup import ImageFinder
from synapse_detect.io.table_names import TABLE_SUFFIXES

PLACE = ["image", "z", "y", "x"]


class Placed(NamedTuple):
    """Both tables have the columns of `PLACE`; `image` is an index into the two lists."""

    marks: pd.DataFrame
    detections: pd.DataFrame
    """Also has `score`, and `is_judged`: whether it lies where every synapse is marked."""
    pixel_sizes_nm: list[float]
    section_thicknesses_nm: list[float | None]


def label(source: Any, kind: str) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else f"the {kind}"


def read_detections(source: Any, between_layers: bool) -> pd.DataFrame:
    """Rows without a score column all tie."""
    table = read_points_table(source, between_layers)
    if "score" in table and not np.isfinite(table["score"]).all():
        raise InputError(f"{label(source, 'detections')}: has a score that is not finite; correct it")
    return table if "score" in table else table.assign(score=1.0)


def place_by_name(
    marks: Any, detections: Any, pixel_size_nm: float, section_thickness_nm: float | None, is_whole: bool
) -> Placed:
    """Without the images, every detection is judged."""
    is_file = isinstance(marks, str | os.PathLike)
    if not isinstance(marks, pd.DataFrame) and not (is_file and Path(marks).suffix.lower() in TABLE_SUFFIXES):
        raise InputError(f"{label(marks, 'marks')}: is no CSV table; give its images with --image")
    tables = [read_points_table(marks), read_detections(detections, is_whole)]
    names = [set(table["image"]) for table in tables]
    # Folders tell images apart only where a table needs them to; on its own, a lone image needs no name.
    shortened = [{name: PureWindowsPath(name).name.strip() for name in group} for group in names]
    if {""} in names and max(map(len, names)) == 1:
        tables = [table.assign(image="") for table in tables]
    elif all(len(set(group.values())) == len(group) for group in shortened):
        tables = [
            table.assign(image=table["image"].map(short))
            for table, short in zip(tables, shortened, strict=True)
        ]
    marked, found = tables
    if len(marked) and len(found) and not found["image"].isin(marked["image"]).any():
        raise InputError(
            f"{label(marks, 'marks')} and {label(detections, 'detections')} share no image name "
            f"({marked['image'][0][:100]!r} against {found['image'][0][:100]!r}); correct the image column"
        )
    numbers, known = pd.factorize(pd.concat([marked["image"], found["image"]]))
    return Placed(
        marked.assign(image=numbers[: len(marked)])[PLACE].drop_duplicates(),
        found.assign(image=numbers[len(marked) :], is_judged=True),
        [pixel_size_nm] * len(known),
        [section_thickness_nm] * len(known),
    )


def place_in_images(
    marks: pd.DataFrame, regions: pd.DataFrame, detections: Any, images: Sequence[Image], is_whole: bool
) -> Placed:
    """`marks` and `regions` are as in `Marks`."""
    source, found, finder = (
        label(detections, "detections"),
        read_detections(detections, is_whole),
        ImageFinder(images),
    )
    targets = finder.find_all(source, [name for name in found["image"].unique() if name])
    if (found["image"] == "").any():
        if finder.only_image is None:
            raise InputError(f"{source}: does not say which image each row is in; add an image column")
        targets[""] = finder.only_image
    facts = {
        name: (at.image_number, at.first_layer, at.layer_count, *images[at.image_number].shape[1:])
        for name, at in targets.items()
    }
    table = np.array([facts[name] for name in found["image"]], int).reshape(-1, 5)
    points = found[["z", "y", "x"]].to_numpy(float)
    if (is_outside := ~in_image(points, table[:, 2:]).all(1)).any():
        name, z, y, x = found[PLACE][is_outside].iloc[0]
        raise InputError(
            f"{source}: z = {z}, y = {y:g}, x = {x:g} is outside {targets[name].name}; "
            "give pixels, counted from 0, and check the order of x and y"
        )
    found = found.assign(image=table[:, 0], z=found["z"] + table[:, 1])
    return Placed(
        marks,
        found.assign(is_judged=are_in_regions(found, regions)),
        [image.pixel_size_nm for image in images],
        [image.section_thickness_nm for image in images],
    )


def are_in_regions(points: pd.DataFrame, regions: pd.DataFrame) -> np.ndarray:
    """(n,) bool. A point between layers goes by the nearer."""
    placed = points[PLACE].assign(z=points["z"].round().astype(int), row=np.arange(len(points)))
    pairs = placed.merge(regions, on=["image", "z"])
    is_inside = in_span(pairs["y"], pairs["y0"], pairs["y1"]) & in_span(pairs["x"], pairs["x0"], pairs["x1"])
    return np.isin(np.arange(len(points)), pairs["row"][is_inside])
