"""Reads marks from any source and merges them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.io.addresses import located
from synapse_detect.io.arrays import is_array
from synapse_detect.io.files import list_folder
from synapse_detect.io.images import Image
from synapse_detect.io.images.formats import is_plain_folder
from synapse_detect.io.marks.boxes import in_boxes
from synapse_detect.io.marks.entries import REGION, SYNAPSE, Entries, entry_table
from synapse_detect.io.marks.formats import MARK_SUFFIXES, read_file
from synapse_detect.io.marks.image_lookup import ImageFinder, Target
from synapse_detect.io.marks.marked_area import (
    inferred_regions,
    marked_layers,
    marking_with_boxes,
    stated_regions,
)
from synapse_detect.io.marks.meanings import with_meanings
from synapse_detect.io.marks.outlined import split_outlined, with_outlines_joined
from synapse_detect.io.marks.own_csv import marks_table
from synapse_detect.io.marks.records import Marks, tidy_details, tidy_points
from synapse_detect.io.marks.tables import read_array, read_table
from synapse_detect.io.marks.units import place
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS, MarkOptions


def read_marks(source: Any, images: Sequence[Image], options: MarkOptions = DEFAULT_MARK_OPTIONS) -> Marks:
    """Read marks and match them to `images` by name.

    Args:
        source: A file, a folder of files named after the images, a DataFrame, an array or tensor with rows
            of (y, x) or (z, y, x), Marks, or a sequence of these. Where one point has two labels, the
            later one wins.
        images: From `open_images`.
        options: What the files leave open.
    """
    if not images:
        raise InputError("no images were given; marks need the images that they lie on")
    if isinstance(source, Marks) and source.marking_reason == "":
        options = options.or_marking(source.marking)
    boxed, images = images, [image.whole for image in images]
    finder = ImageFinder(images)
    image_paths = {path.resolve() for image in images for path in image.paths}
    placed = [entry_table({}).astype({"image": int})]
    for found, path, must_match in _entries(source, boxed, image_paths, options):
        found.check_numbers(found.z_is != "layer" and found.units_given(options.units) in ("nm", "um"))
        entries = with_meanings(found, options)
        names = entries.table["image"].unique()
        targets = finder.find_all(entries.source, [name for name in names if name])
        # An empty mask is checked too: it may belong to another image.
        if "" in names or entries.image_shape is not None:
            targets[""] = _unnamed_target(entries, path, must_match, finder)
        rows_by_name = entries.table.groupby("image").indices
        tables = []
        for name, target in targets.items():
            own = replace(entries, table=entries.table.iloc[rows_by_name.get(name, [])])
            tables.append(place(own, target, images[target.image_number], options))
        placed += [pd.concat(tables).sort_index()] if tables else []
    merged = in_boxes(_merge(pd.concat(placed, ignore_index=True), images, options), boxed)
    if isinstance(source, Marks):  # Its ids do not pass through a table.
        return replace(merged, points=tidy_points(source.points), details=source.details)
    return merged


def _entries(
    source: Any, images: Sequence[Image], image_paths: set[Path], options: MarkOptions
) -> Iterator[tuple[Entries, Path | None, bool]]:
    """Each set of entries, its file, and whether that file must be named after an image."""
    if isinstance(source, Marks):
        yield replace(read_table(marks_table(source, images)), units="px"), None, False
    elif isinstance(source, pd.DataFrame):
        yield read_table(source), None, False
    elif isinstance(source, str | os.PathLike):
        yield from _file_entries(located(source), images, image_paths, options)
    elif is_array(source):
        yield read_array(source), None, False
    elif not isinstance(source, Sequence):
        raise InputError(f"the marks are a {type(source).__name__}; give a path, a DataFrame or an array")
    elif source and all(isinstance(row, list | tuple) and len(row) == len(source[0]) for row in source):
        yield read_array(source), None, False
    else:
        for member in source:
            yield from _entries(member, images, image_paths, options)


def _file_entries(
    source: Path, images: Sequence[Image], image_paths: set[Path], options: MarkOptions
) -> Iterator[tuple[Entries, Path, bool]]:
    is_folder, paths = is_plain_folder(source), [source]
    if is_folder:
        finder = ImageFinder([image.whole for image in images])
        paths = [
            *list_folder(source, MARK_SUFFIXES),
            *finder.named_files(source, (".txt", ".json"), image_paths),
        ]
    found = [
        # An unzipped RoiSet names its files after the ROIs.
        (entries, path, is_folder and path.suffix.lower() != ".roi")
        for path in paths
        for entries in read_file(path, images, path.resolve() in image_paths, options)
    ]
    if not found:
        raise InputError(f"{source}: holds no marks; give a CSV, ROI, XML or NML file, an overlay or a mask")
    yield from found


def _unnamed_target(entries: Entries, path: Path | None, must_match: bool, finder: ImageFinder) -> Target:
    target = (path and finder.find_by_file(path)) or (None if must_match else finder.only_image)
    if target is None:
        fix = "name the file after its image, or add an image column" if path else "add an image column"
        raise InputError(f"{entries.source}: does not say which image it marks ({finder.examples()}); {fix}")
    return target


def _merge(table: pd.DataFrame, images: Sequence[Image], options: MarkOptions) -> Marks:
    is_region = table["label"] == REGION
    place = ["image", "z", "y", "x"]
    points, boxes = table[~is_region].astype({"z": int}), table[is_region]
    clicks, drawn = split_outlined(points)
    if len(clicks) and len(drawn):
        are_whole = marking_with_boxes(clicks, boxes, images, options.marking)[0] == "synapses"
        points = with_outlines_joined(points, images, are_whole)
    # Where a point comes twice, the later label wins, and no detail is lost.
    points = points.replace({"type": {"": None}}).groupby(place, as_index=False).last()
    details = tidy_details(points[points["label"] == SYNAPSE])
    points = tidy_points(points.assign(is_synapse=points["label"] == SYNAPSE))
    synapses = points[points["is_synapse"]]
    marking = marking_with_boxes(synapses, boxes, images, options.marking)
    if boxes.empty and not options.all_layers_marked:
        return Marks(points, inferred_regions(synapses, images, marking[0]), details, True, *marking)
    layers = marked_layers(synapses, images, marking[0], options.all_layers_marked)
    return Marks(
        points, layers if boxes.empty else stated_regions(boxes, layers, images), details, False, *marking
    )
