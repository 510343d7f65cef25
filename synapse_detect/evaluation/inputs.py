"""Bring marks and detections from any source into the same images and layers."""

import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import in_image, in_span
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.limits import MAX_LAYERS, MAX_SIDE_PX
from synapse_detect.io.marks import read_points_table
from synapse_detect.io.marks.entries import REGION, SYNAPSE
from synapse_detect.io.marks.image_lookup import ImageFinder
from synapse_detect.io.marks.marked_area import marked_layers, marking_with_boxes, stated_regions
from synapse_detect.io.marks.tables import read_table
from synapse_detect.io.options import ImageOptions, MarkOptions
from synapse_detect.io.run_record import whole_table
from synapse_detect.io.table_names import TABLE_SUFFIXES

PLACE = ["image", "z", "y", "x"]


class Placed(NamedTuple):
    """Both tables have the columns of `PLACE`; `image` is an index into `images`."""

    marks: pd.DataFrame
    detections: pd.DataFrame
    """Also has `score`, and `is_judged`: whether it lies where every synapse is marked."""
    images: Sequence[Image]
    regions: pd.DataFrame | None
    """None if everything counts as marked."""
    marking: str


def label(source: Any, kind: str) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else f"the {kind}"


def read_detections(source: Any, marking: str) -> pd.DataFrame:
    """Rows without a score column all tie."""
    is_whole = marking == "synapses"
    if is_whole and isinstance(source, str | os.PathLike):
        source = whole_table(Path(source))
    table = read_points_table(source, between_layers=is_whole)
    if "score" in table and not np.isfinite(table["score"]).all():
        raise InputError(f"{label(source, 'detections')}: has a score that is not finite; correct it")
    return table if "score" in table else table.assign(score=1.0)


def place_by_name(
    marks: Any, detections: Any, image_options: ImageOptions, mark_options: MarkOptions
) -> Placed:
    """Without the images no area can be inferred, so only stated regions narrow what is judged."""
    is_file, source = isinstance(marks, str | os.PathLike), label(marks, "marks")
    if not isinstance(marks, pd.DataFrame) and not (is_file and Path(marks).suffix.lower() in TABLE_SUFFIXES):
        raise InputError(f"{source}: is no CSV table; give its images with --image")
    points, entries = read_points_table(marks)[PLACE], read_table(marks).table
    said = pd.concat([points.assign(label=SYNAPSE), entries[entries["label"] == REGION]], ignore_index=True)
    alone = said.assign(image=pd.factorize(said["image"])[0])
    images = _blank_images(source, [alone], image_options)
    marking = marking_with_boxes(*_points_and_boxes(alone), images, mark_options.marking)[0]

    said, found = _with_image_numbers(
        said, read_detections(detections, marking), f"{source} and {label(detections, 'detections')}"
    )
    images, (points, boxes) = _blank_images(source, [said, found], image_options), _points_and_boxes(said)
    if boxes.empty:
        return Placed(points, found.assign(is_judged=True), images, None, marking)
    layers = marked_layers(points, images, marking, mark_options.all_layers_marked)
    regions = stated_regions(boxes, layers, images)
    return Placed(points, found.assign(is_judged=are_in_regions(found, regions)), images, regions, marking)


def _points_and_boxes(said: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    is_box = said["label"] == REGION
    return said.loc[~is_box, PLACE].astype({"z": int}).drop_duplicates(), said[is_box]


def _blank_images(name: str, tables: Sequence[pd.DataFrame], options: ImageOptions) -> list[Image]:
    """In place of those that the tables refer to: stacks of the given scale that hold any place."""
    last = pd.concat([table[["image", "z"]].astype(float) for table in tables]).max().fillna(0)
    layers = int(np.clip(np.ceil(last["z"]) + 1, 2, MAX_LAYERS))
    blank = np.broadcast_to(np.uint8(0), (layers, MAX_SIDE_PX, MAX_SIDE_PX))
    return [*open_images({name: blank}, options)] * (int(last["image"]) + 1)


def _with_image_numbers(
    marked: pd.DataFrame, found: pd.DataFrame, sources: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    names = [set(table["image"]) for table in (marked, found)]
    # Folders tell images apart only where a table needs them to; on its own, a lone image needs no name.
    shortened = [{name: PureWindowsPath(name).name.strip() for name in group} for group in names]
    if "" in names[0] | names[1] and max(len(group - {""}) for group in names) <= 1:
        marked, found = marked.assign(image=""), found.assign(image="")
    elif all(len(set(group.values())) == len(group) for group in shortened):
        marked, found = (
            table.assign(image=table["image"].map(short))
            for table, short in zip((marked, found), shortened, strict=True)
        )
    if len(marked) and len(found) and not found["image"].isin(marked["image"]).any():
        raise InputError(
            f"{sources} share no image name "
            f"({marked['image'][0][:100]!r} against {found['image'][0][:100]!r}); correct the image column"
        )
    numbers = pd.factorize(pd.concat([marked["image"], found["image"]]))[0]
    return marked.assign(image=numbers[: len(marked)]), found.assign(image=numbers[len(marked) :])


def place_in_images(
    marks: pd.DataFrame, regions: pd.DataFrame, marking: str, detections: Any, images: Sequence[Image]
) -> Placed:
    """The first three are as in `Marks`."""
    source, finder = label(detections, "detections"), ImageFinder(images)
    found = read_detections(detections, marking)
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
    return Placed(marks, found.assign(is_judged=are_in_regions(found, regions)), images, regions, marking)


def are_in_regions(points: pd.DataFrame, regions: pd.DataFrame) -> np.ndarray:
    """(n,) bool. A point between layers goes by the nearer."""
    placed = points[PLACE].assign(z=points["z"].round().astype(int), row=np.arange(len(points)))
    pairs = placed.merge(regions, on=["image", "z"])
    is_inside = in_span(pairs["y"], pairs["y0"], pairs["y1"]) & in_span(pairs["x"], pairs["x0"], pairs["x1"])
    return np.isin(np.arange(len(points)), pairs["row"][is_inside])
