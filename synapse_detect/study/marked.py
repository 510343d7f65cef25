"""Answers from marks, as someone would give them who has counted the tissue before."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.detection.linking import link_profiles
from synapse_detect.errors import InputError
from synapse_detect.evaluation.inputs import PLACE, are_in_regions, label
from synapse_detect.geometry.coordinates import in_span
from synapse_detect.io.images import open_images
from synapse_detect.io.marks import read_marks
from synapse_detect.io.marks.records import BOX_COLUMNS
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS, MarkOptions
from synapse_detect.study.frame import Box, ImageFrame, Subset
from synapse_detect.study.results import Results
from synapse_detect.study.sample import Draw, animal_numbers

LEAST_MARKED_SHARE = 0.7
# The frame's coarse cells may stand a little over a region that `--within` has too.
LEAST_SHARE_OF_PIECE, SAMPLES_A_SIDE = 0.9, 8


class MarkedImage:
    """(n, 3) points that are all the synapses of an image, and the counts that follow."""

    def __init__(self, frame: ImageFrame, points: np.ndarray) -> None:
        self.frame, self.points = frame, points

    @cached_property
    def first_layers(self) -> np.ndarray:
        """(n,) of each profile's synapse. A second piece in one layer has none, so that it is never new."""
        layers, y_nm, x_nm = (self.points * (1, *self.frame.voxel_nm[1:])).T
        owners = link_profiles(
            {"layer": layers, "y_nm": y_nm, "x_nm": x_nm}, self.frame.thickness_nm or np.inf
        )
        table = pd.DataFrame({"synapse": owners, "layer": layers})
        return table.groupby("synapse")["layer"].transform("min").mask(table.duplicated()).to_numpy()

    def count(self, candidate: int, box: Box, subset: Subset | None = None) -> int:
        is_held = self.frame.holds(candidate, box, self.points)
        if subset and is_held.any():
            is_held[is_held] = self.frame.subsets[subset].clears(self.points[is_held])
            if subset == "new":
                is_held &= self.first_layers > box[0] - self.frame.look_backs[box[0]]
        return int(is_held.sum())


class MarkedTissue:
    def __init__(
        self,
        results: Results,
        frames: Sequence[ImageFrame],
        source: Any,
        options: MarkOptions = DEFAULT_MARK_OPTIONS,
    ) -> None:
        self._results, self._name = results, label(source, "marks")
        marking = "synapses" if self._results.is_whole else "profiles"
        images = open_images([self._results.image(number) for number in range(len(frames))])
        self.marks = read_marks(source, images, options)
        if self.marks.marking != marking:
            raise InputError(
                f"{self._name}: marks {self.marks.marking}, but the model counts {marking}; "
                f"give such marks, or pass --marking {marking} if these are"
            )
        synapses = self.marks.synapses[PLACE].to_numpy(float)
        self.images = [
            MarkedImage(frame, synapses[synapses[:, 0] == number, 1:]) for number, frame in enumerate(frames)
        ]
        self._regions = {
            place: boxes[BOX_COLUMNS].to_numpy()
            for place, boxes in self.marks.regions.groupby(["image", "z"])
        }

    def answered(self, draws: list[Draw]) -> list[Draw]:
        """Outside the marked area, be it stated or inferred, a lack of marks is no answer."""
        self._check_cover(draws)
        pieces = {one.piece: one for one in draws}
        answered = {piece: self._answered(one) for piece, one in pieces.items()}
        return [answered[one.piece] for one in draws]

    def _answered(self, one: Draw) -> Draw:
        one, image = one.model_copy(deep=True), self.images[one.image]
        points = _samples(one.box)
        if (is_held := image.frame.holds(one.candidate, one.box, points)).any():
            points = points[is_held]
        is_marked = self._is_marked(one.image, points)
        for subset, count in one.counts.items():
            if not count.is_open:
                continue
            before = points - (image.frame.look_backs[one.box[0]] if subset == "new" else 0, 0, 0)
            if is_marked and (subset != "new" or self._shows_the_start(one.image, before)):
                count.answer = image.count(one.candidate, one.box, subset)
            else:
                count.is_unmarked = True
        return one

    def _shows_the_start(self, image: int, before: np.ndarray) -> bool:
        """Whether the marks tell what lay in an earlier layer, or else before that lost one."""
        if before[0, 0] < 0 or self._is_marked(image, before):
            return True
        return not self.images[image].frame.counts(before).any() and self._is_marked(
            image, before - (1, 0, 0)
        )

    def _is_marked(self, image: int, points: np.ndarray) -> bool:
        """A piece that lies partly outside the regions would count too few."""
        inside = 0
        for z in np.unique(points[:, 0]):
            boxes = self._regions.get((image, int(z)), np.empty((0, 4)))
            inside += (
                in_span(points[points[:, 0] == z, None, 1:], boxes[:, :2], boxes[:, 2:]).all(2).any(1).sum()
            )
        return inside >= LEAST_SHARE_OF_PIECE * len(points)

    def _check_cover(self, draws: list[Draw]) -> None:
        places = pd.DataFrame([(one.image, *one.middle) for one in draws], columns=PLACE)
        is_inside = are_in_regions(places, self.marks.regions)
        is_marked = pd.Series(
            [
                inside if one.is_open else not one.is_unmarked
                for one, inside in zip(draws, is_inside, strict=True)
            ]
        )

        def is_any_bare(*kinds: Any) -> bool:
            groups = is_marked.groupby([animal_numbers(self._results.summary)[places["image"]], *kinds])
            return ((groups.sum() == 0) & (groups.size() > 3)).any()

        if is_any_bare():
            fault = "leave out an animal"
        elif is_marked.mean() < LEAST_MARKED_SHARE:
            fault = f"cover {is_marked.mean():.0%} of the sample"
        elif is_any_bare(np.array([one.is_trained for one in draws])):
            fault = "do not cover both the tissue that trained the model and the rest"
        else:
            return
        raise InputError(
            f"{self._name}: the marks {fault}; detect only in the marked tissue, answer in the window, "
            "or pass --all-layers-marked if the rest holds no synapse"
        )


def _samples(box: Box) -> np.ndarray:
    """(n, 3) pixels that are spread evenly through a box."""
    shares = (np.arange(SAMPLES_A_SIDE) + 0.5) / SAMPLES_A_SIDE
    axes = (
        np.unique(np.floor(start + shares * (stop - start)))
        for start, stop in zip(box[:3], box[3:], strict=True)
    )
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
