"""Matches the sources of `--within` and `--exclude` to their images."""

import copy
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError, some_of
from synapse_detect.io.addresses import located
from synapse_detect.io.areas.formats import AREA_SUFFIXES, read_drawing
from synapse_detect.io.areas.masks import Mask
from synapse_detect.io.areas.outlines import Drawing, Outlines
from synapse_detect.io.areas.tables import read_table_outlines
from synapse_detect.io.arrays import is_array
from synapse_detect.io.files import list_folder
from synapse_detect.io.images import Image
from synapse_detect.io.images.area import Area, Selection
from synapse_detect.io.images.formats import is_image, is_plain_folder
from synapse_detect.io.images.volume import absolute
from synapse_detect.io.marks.image_lookup import ImageFinder, Target
from synapse_detect.io.marks.units import place
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS

_ROI_MANAGER_NAME = r"\d{4,}(-\d+)+\.roi"  # as in an unzipped RoiSet
Matches = Iterator[tuple[Target, Selection]]


def with_areas(images: Sequence[Image], within: Any, exclude: Any, lacks_images: bool = False) -> list[Image]:
    """Copies of the images, each with its `area`.

    Args:
        within: None, a file, a folder of files named after the images, a mask as an array or tensor, a
            DataFrame, a mapping from the images' names to these, or a sequence of any of them.
        exclude: The same.
        lacks_images: Some images could not be opened, so their files will match none.
    """
    # A misnamed file of --within leaves an image without any, which is refused. Nothing would show that
    # one of --exclude was missed.
    wholes = [image.whole for image in images]
    inside = _Matcher("--within", wholes, may_skip=True).selections(within)
    excluded = _Matcher("--exclude", wholes, may_skip=lacks_images).selections(exclude)
    bare = [image.name for image, parts in zip(images, inside, strict=True) if not parts]
    if within is not None and bare:
        raise InputError(
            f"--within has nothing for {some_of(bare)}; give each image a mask or ROI named after it, "
            "or leave the image out"
        )
    restricted = [copy.copy(image) for image in images]
    for image, parts, others in zip(restricted, inside, excluded, strict=True):
        image.area = Area(parts, others, image.corner) if parts or others else None
    return restricted


class _Matcher:
    def __init__(self, flag: str, images: Sequence[Image], may_skip: bool) -> None:
        self._flag, self._images, self._may_skip = flag, images, may_skip
        self._finder = ImageFinder(images)
        self._image_paths = {path.resolve() for image in images for path in image.paths}
        self._skipped: list[str] = []

    def selections(self, source: Any) -> list[list[Selection]]:
        """Those of each image."""
        found: list[list[Selection]] = [[] for _ in self._images]
        for target, selection in () if source is None else self._match(source, None):
            found[target.image_number].append(selection)
        if self._skipped:
            logging.getLogger(__name__).warning(
                "Warning: %s: skipped %s, for which there is no image.", self._flag, some_of(self._skipped)
            )
        return found

    def _match(self, source: Any, given: Target | None) -> Matches:
        """`given` is the target that the caller named."""
        if isinstance(source, str | os.PathLike):
            path = located(source)
            yield from self._folder(path, given) if is_plain_folder(path) else self._file(path, given)
        elif isinstance(source, pd.DataFrame):
            yield from self._outlines(read_table_outlines(source, f"the table of {self._flag}"), None, given)
        elif is_array(source):
            target = self._or_only_image(given, f"the array of {self._flag}", None)
            yield target, Mask(source, f"of {self._flag}", target, self._images[target.image_number])
        elif isinstance(source, Mapping):
            members = {str(name): member for name, member in source.items()}
            for name, target in self._named(self._flag, list(members)).items():
                yield from self._match(members[name], target)
        elif isinstance(source, Sequence):
            for member in source:
                yield from self._match(member, given)
        else:
            raise InputError(
                f"{self._flag} is a {type(source).__name__}; give a path, an array or a DataFrame"
            )

    def _folder(self, folder: Path, given: Target | None) -> Matches:
        # The images may lie among their masks. An overlay counts only in an image that is given by name.
        paths = [
            path for path in list_folder(folder, AREA_SUFFIXES) if path.resolve() not in self._image_paths
        ]
        paths += self._finder.named_files(folder, (".txt",), self._image_paths)
        if not paths:
            raise InputError(f"{folder}: holds no mask, ROI or CSV file; subfolders are not searched")
        targets = [self._finder.find_by_file(path) for path in paths]
        if not any(targets) and all(re.fullmatch(_ROI_MANAGER_NAME, path.name) for path in paths):
            targets = [self._or_only_image(given, str(folder), folder)] * len(paths)
        for path, target in zip(paths, targets, strict=True):
            if target := target or given:
                yield from self._file(path, target)
            elif path.suffix.lower() in (".csv", ".tsv") and _names_images(drawing := read_drawing(path)):
                yield from self._outlines(drawing, path, None)
            else:
                self._skip(path.name, self._unnamed(str(path), path))

    def _file(self, path: Path, given: Target | None) -> Matches:
        if is_image(path) and path.resolve() not in self._image_paths:
            target = self._or_only_image(given, str(path), path)
            yield target, Mask(path, path.name, target, self._images[target.image_number])
        else:
            yield from self._outlines(read_drawing(path), path, given)

    def _outlines(self, drawing: Drawing, path: Path | None, given: Target | None) -> Matches:
        entries = drawing.entries
        if not drawing.outlines:
            raise InputError(
                f"{entries.source}: holds no area; give ImageJ ROIs that enclose one, napari shapes, "
                "rows with the label region, or a mask"
            )
        rows_by_name = entries.table.groupby("image").indices
        targets = self._named(entries.source, [name for name in rows_by_name if name])
        if "" in rows_by_name:
            targets[""] = self._or_only_image(given, entries.source, path)
        for name, target in targets.items():
            rows, image = rows_by_name[name], self._images[target.image_number]
            placed = place(
                replace(entries, table=entries.table.iloc[rows]), target, image, DEFAULT_MARK_OPTIONS
            )
            z, end = placed["z"], target.first_layer + target.layer_count
            layers = np.column_stack(
                [z.fillna(target.first_layer), (z + placed["depth"]).fillna(end)]
            ).astype(int)
            yield target, Outlines(path and absolute(path), [drawing.outlines[row] for row in rows], layers)

    def _named(self, source: str, names: Sequence[str]) -> dict[str, Target]:
        known: list[str] = []
        for name in names:
            try:
                known += self._finder.find_all(source, [name])
            except InputError as error:
                self._skip(name, error)
        return self._finder.find_all(source, known)

    def _or_only_image(self, given: Target | None, source: str, path: Path | None) -> Target:
        target = given or (path and self._finder.find_by_file(path)) or self._finder.only_image
        if target is None:
            raise self._unnamed(source, path)
        return target

    def _unnamed(self, source: str, path: Path | None) -> InputError:
        fix = "name the file after its image, or give that too" if path else "give a dictionary by image name"
        return InputError(f"{source}: does not say which image it is for ({self._finder.examples()}); {fix}")

    def _skip(self, name: str, error: InputError) -> None:
        if not self._may_skip:
            raise error
        self._skipped.append(name)


def _names_images(drawing: Drawing) -> bool:
    return bool(drawing.outlines) and (drawing.entries.table["image"] != "").all()
