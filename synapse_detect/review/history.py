"""All that the user has said, kept on disk after every change."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.io.files import atomic_path
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks, read_marks, write_marks
from synapse_detect.io.marks.marked_area import inferred_regions
from synapse_detect.io.marks.marking import recognise_marking
from synapse_detect.io.marks.records import tidy_details, tidy_points, tidy_regions
from synapse_detect.io.options import MarkOptions
from synapse_detect.model import Origin
from synapse_detect.review.places import Place
from synapse_detect.training.removed import read_removed, removed_path


class Notes(NamedTuple):
    marks: Marks
    removed: tuple[Origin, ...]
    """The training examples that the user took out."""


class History:
    """The marks lie in `path`, in our CSV, and the removed examples in a JSON file beside it."""

    def __init__(self, path: Path, images: Sequence[Image], marks: Any, options: MarkOptions) -> None:
        self.path, self.images = path, images
        self.removed_path = removed_path(path)
        self._on_disk = self._read_bytes()
        self.was_resumed = self._on_disk is not None
        self.marking = options.marking
        removed = read_removed(path if self.was_resumed else marks)
        marks = (
            read_marks(path, images, MarkOptions(marking=options.marking))
            if self.was_resumed
            else read_marks(marks, images, options)
        )
        self.notes = Notes(marks, tuple(removed))
        self._steps: list[tuple[Notes, Place | None]] = []

    def change(
        self,
        place: Place | None,
        points: pd.DataFrame | None = None,
        regions: pd.DataFrame | None = None,
        removed: tuple[Origin, ...] | None = None,
        details: pd.DataFrame | None = None,
    ) -> None:
        """One step that can be undone. Nothing changes unless it could be saved.

        An inferred area follows the points, until `regions` are given.
        """
        before = self.notes
        points = tidy_points(before.marks.points if points is None else points)
        if regions is None and not before.marks.is_area_inferred:
            regions = before.marks.regions
        is_inferred = regions is None or regions.empty  # This is how a file without regions is read.
        synapses = points[points["is_synapse"]]
        stated = tidy_regions([] if is_inferred else regions)
        marking = recognise_marking(synapses, stated, self.images, self.marking)
        regions = inferred_regions(synapses, self.images, marking[0]) if is_inferred else stated
        details = tidy_details(
            (before.marks.details if details is None else details).filter(synapses.index, axis=0)
        )
        marks = Marks(points, regions, details, is_inferred, *marking)
        self._save(Notes(marks, before.removed if removed is None else removed))
        self._steps.append((before, place))

    def undo(self) -> Place | None:
        if not self._steps:
            raise InputError("there is nothing to undo")
        self._save(self._steps[-1][0])
        return self._steps.pop()[1]

    def keep(self) -> None:
        """Save the notes although nothing has changed, so that the review is resumed."""
        if self._on_disk is None:
            self._save(self.notes)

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
