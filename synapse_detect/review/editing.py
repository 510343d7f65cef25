"""The marks and regions of a review, and each change that the user can make to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.config import LabelSettings, Settings
from synapse_detect.errors import InputError
from synapse_detect.geometry.coordinates import in_image, in_span
from synapse_detect.io.marks import Marks
from synapse_detect.io.marks.marked_area import area_um2, inferred_regions
from synapse_detect.io.marks.records import BOX_COLUMNS
from synapse_detect.review.history import History
from synapse_detect.review.places import Place, nearest
from synapse_detect.training.ranking import MATCH_RADIUS_NM, WHOLE_MATCH_RADIUS_NM


class MarkEditor:
    """Each change is saved before the call returns."""

    def __init__(self, history: History, settings: Settings) -> None:
        self.images, self.settings, self._history = history.images, settings, history

    @property
    def marks(self) -> Marks:
        return self._history.notes.marks

    @property
    def is_whole(self) -> bool:
        """Whether a mark, a detection and a decision each stand for a whole synapse, through its layers.

        A guess is not enough for that, since a mark then replaces those just above and below it.
        """
        return self._history.marking == "synapses"

    @property
    def _reach_nm(self) -> float:
        return WHOLE_MATCH_RADIUS_NM if self.is_whole else MATCH_RADIUS_NM

    @property
    def _same_nm(self) -> float:
        return (self.settings.whole if self.is_whole else LabelSettings()).synapse_within_nm

    def mark(self, place: Place, is_synapse: bool = True) -> None:
        """Add a point by hand, in place of one that is very near.

        An inferred area follows the marks. Beside stated regions, a layer's first synapse makes the whole
        layer count as fully marked, unless its image has a box.
        """
        regions, whole = self.marks.regions, self._whole_layer(place)
        has_box = (regions.loc[regions["image"] == place.image, BOX_COLUMNS] != whole[2:]).any(axis=None)
        if is_synapse and not (has_box or self.is_whole) and not _has_point(self.marks.synapses, place):
            regions = _with_row(regions, whole)
        self._change_points(place, self._points_with(place, is_synapse), regions)

    def add_region(self, corner: Place, y: float, x: float) -> None:
        """Say that every synapse is marked between two corners. It replaces a whole or inferred layer.

        For whole synapses it holds in all layers from its first mark to its last, and in the corner's.
        """
        whole = self._whole_layer(corner)
        low, high = np.sort([corner[2:], (y, x)], axis=0).round() + np.array([[0], [1]])
        box = np.clip([*low, *high], 0, whole[4:] * 2)
        if not (box[2:] > box[:2]).all():
            raise InputError("the region lies outside the image; draw it on the tissue")
        regions, marks, layers = self.marks.regions, self.marks.synapses, range(corner.z, corner.z + 1)
        is_replaced = _in_layer(regions, corner)
        if self.is_whole:
            is_inside = in_span(marks[["y", "x"]].to_numpy(), box[:2], box[2:]).all(1)
            z = [corner.z, *marks.loc[is_inside & (marks["image"] == corner.image), "z"]]
            layers, is_replaced = range(min(z), max(z) + 1), regions["image"] == corner.image
        is_replaced &= self.marks.is_area_inferred | (regions[BOX_COLUMNS] == whole[2:]).all(axis=1)
        drawn = pd.DataFrame([(corner.image, z, *box) for z in layers], columns=regions.columns)
        self._history.change(corner, regions=pd.concat([regions[~is_replaced], drawn]))

    def erase(self, place: Place) -> None:
        """Delete the nearest point."""
        found, regions = self._nearest(place, self.marks.points, self._reach_nm), self.marks.regions
        if found is None:
            raise InputError("there is no mark here to erase")
        points, synapses = self.marks.points.drop(index=found.name), self.marks.synapses
        is_last = _has_point(synapses, place) and not _has_point(
            synapses.drop(found.name, errors="ignore"), place
        )
        if is_last and not self.is_whole:
            regions = regions[(regions != self._whole_layer(place)).any(axis=1)]
        self._change_points(place, points, regions)

    def erase_region(self, place: Place) -> None:
        """Delete the regions around `place`, or all that was inferred in its layer."""
        regions, is_inferred = self.marks.regions, self.marks.is_area_inferred
        boxes, in_layer = regions[BOX_COLUMNS].to_numpy(), _in_layer(regions, place)
        inside = in_layer & in_span(np.array(place[2:]), boxes[:, :2], boxes[:, 2:]).all(1)
        if not inside.any():
            raise InputError("there is no region here to erase")
        if self.is_whole and not is_inferred:  # A box goes from all of its layers.
            inside = (regions["image"] == place.image) & (boxes[:, None] == boxes[inside]).all(2).any(1)
        kept = regions[~(in_layer if is_inferred else inside)]
        is_drawn = not is_inferred and (regions != self._whole_layer(place)).any(axis=None)
        if kept.empty and not is_drawn and _has_point(self.marks.synapses, place):
            raise InputError("training needs one fully marked region; draw a box to replace this one")
        self._history.change(place, regions=kept)

    def accept(self, place: Place) -> None:
        """Record a detection as a synapse. Unlike `mark`, it says nothing about the tissue around it.

        So an inferred area that would grow is kept as it is, and counts as stated from then on.
        """
        self._accept(self._points_with(place, True), place)

    def _accept(self, points: pd.DataFrame, place: Place, details: pd.DataFrame | None = None) -> None:
        regions = self.marks.regions
        if self.marks.is_area_inferred:
            after = inferred_regions(points[points["is_synapse"]], self.images, self.marks.marking)
            if area_um2(after, self.images) <= area_um2(regions, self.images):
                regions = None
        self._history.change(place, points, regions, details=details)

    def reject(self, place: Place) -> None:
        self._history.change(place, self._points_with(place, False))

    def undo(self) -> Place | None:
        """Take back the last change, and tell where it was."""
        return self._history.undo()

    def _change_points(self, place: Place, points: pd.DataFrame, stated_regions: pd.DataFrame) -> None:
        self._history.change(place, points, None if self.marks.is_area_inferred else stated_regions)

    def _nearest(self, place: Place, table: pd.DataFrame, radius_nm: float) -> pd.Series | None:
        found = nearest(self.images, place.table(), table, radius_nm, self.is_whole)
        return table.iloc[found.at[0]] if found.is_found[0] else None

    def _whole_layer(self, place: Place) -> list[int]:
        return [place.image, place.z, 0, 0, *self.images[place.image].shape[1:]]

    def _points_with(self, place: Place, is_synapse: bool) -> pd.DataFrame:
        if not in_image(np.array(place[1:]), self.images[place.image].shape).all():
            raise InputError(f"z, y, x = {place.z}, {place.y:.0f}, {place.x:.0f} lies outside the image")
        points = self.marks.points
        others = points[~nearest(self.images, points, place.table(), self._same_nm, self.is_whole).is_found]
        replaced = self.marks.synapses.index.difference(others.index)
        # A mark that is only moved keeps its id, and so its details.
        new_id = replaced[0] if is_synapse and len(replaced) else points.index.to_numpy().max(initial=0) + 1
        return pd.concat([others, place.table().assign(is_synapse=is_synapse).set_axis([new_id])])


def _in_layer(table: pd.DataFrame, layer: Place) -> pd.Series:
    return (table["image"] == layer.image) & (table["z"] == layer.z)


def _has_point(points: pd.DataFrame, layer: Place) -> bool:
    return bool(_in_layer(points, layer).any())


def _with_row(table: pd.DataFrame, row: Sequence[Any]) -> pd.DataFrame:
    return pd.concat([table, pd.DataFrame([row], columns=table.columns)])
