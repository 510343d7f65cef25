"""All that the user has said, kept on disk after every change."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.io.files import atomic_path, reading
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks, read_marks, write_marks
from synapse_detect.io.marks.records import marked_layers, tidy_points, tidy_regions
from synapse_detect.io.options import MarkOptions
from synapse_detect.model import Origin
from synapse_detect.review.places import Place


class Notes(NamedTuple):
    marks: Marks
    removed: tuple[Origin, ...]
    """The training examples that the user took out."""


class History:
    """The marks lie in `path`, in our CSV, and the removed examples in a JSON file beside it."""

    def __init__(self, path: Path, images: Sequence[Image], marks: Any, options: MarkOptions) -> None:
        self.path, self.images = path, images
        self.removed_path = path.with_suffix(".removed.json")
        self._on_disk = self._read_bytes()
        self.was_resumed = self._on_disk is not None
        self.notes = Notes(
            read_marks(path, images) if self.was_resumed else read_marks(marks, images, options),
            self._read_removed() if self.was_resumed and self.removed_path.exists() else (),
        )
        self._steps: list[tuple[Notes, Place | None]] = []

    def change(
        self,
        place: Place | None,
        points: pd.DataFrame | None = None,
        regions: pd.DataFrame | None = None,
        removed: tuple[Origin, ...] | None = None,
    ) -> None:
        """One step that can be undone. Nothing changes unless it could be saved."""
        before = self.notes
        points = tidy_points(before.marks.points if points is None else points)
        regions = tidy_regions(before.marks.regions if regions is None else regions)
        marks = Marks(points, regions, before.marks.details.filter(points.index, axis=0))
        if regions.empty:  # This is how a file without regions is read.
            marks = replace(
                marks, regions=marked_layers(marks.synapses, self.images, all_layers_marked=False)
            )
        self._save(Notes(marks, before.removed if removed is None else removed))
        self._steps.append((before, place))

    def undo(self) -> Place | None:
        if not self._steps:
            raise InputError("there is nothing to undo")
        self._save(self._steps[-1][0])
        return self._steps.pop()[1]

    def _save(self, notes: Notes) -> None:
        if self._read_bytes() not in (self._on_disk, None):
            raise InputError(
                f"{self.path}: was changed by another window or program; open the review again to go on"
            )
        write_marks(self.path, notes.marks, self.images)
        self._on_disk = self._read_bytes()
        if notes.removed:
            with atomic_path(self.removed_path) as temporary:
                temporary.write_text(json.dumps([origin._asdict() for origin in notes.removed]))
        else:
            self.removed_path.unlink(missing_ok=True)
        self.notes = notes

    def _read_bytes(self) -> bytes | None:
        return self.path.read_bytes() if self.path.exists() else None

    def _read_removed(self) -> tuple[Origin, ...]:
        with reading(self.removed_path, "a list of removed examples"):
            return tuple(Origin(**entry) for entry in json.loads(self.removed_path.read_text()))
