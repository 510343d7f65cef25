"""Answers from marks, as someone would give them who has counted the tissue before."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.evaluation.inputs import PLACE, are_in_regions, label
from synapse_detect.io.images import open_images
from synapse_detect.io.marks import read_marks
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS, MarkOptions
from synapse_detect.study.frame import ImageFrame
from synapse_detect.study.results import Results
from synapse_detect.study.sample import Draw, animal_numbers

LEAST_MARKED_SHARE = 0.7


class MarkedTissue:
    def __init__(
        self,
        results: Results,
        frames: Sequence[ImageFrame],
        source: Any,
        options: MarkOptions = DEFAULT_MARK_OPTIONS,
    ) -> None:
        self._results, self._frames, self._name = results, frames, label(source, "marks")
        marking = "synapses" if self._results.is_whole else "profiles"
        images = open_images([self._results.image(number) for number in range(len(self._frames))])
        self.marks = read_marks(source, images, options)
        if self.marks.marking != marking:
            raise InputError(
                f"{self._name}: marks {self.marks.marking}, but the model counts {marking}; "
                f"give such marks, or pass --marking {marking} if these are"
            )

    @cached_property
    def points(self) -> list[np.ndarray]:
        synapses = self.marks.synapses[PLACE].to_numpy(float)
        return [synapses[synapses[:, 0] == number, 1:] for number in range(len(self._frames))]

    def answered(self, draws: list[Draw]) -> list[Draw]:
        pieces = list({one.piece for one in draws if one.is_open})
        middles = [(image, *(np.add(box[:3], box[3:]) - 1) / 2) for image, _, box in pieces]
        places = pd.DataFrame(middles, columns=PLACE, dtype=float).astype({"image": int})
        is_marked = dict(zip(pieces, are_in_regions(places, self.marks.regions).tolist(), strict=True))
        self._check_cover([(one.image, is_marked.get(one.piece, not one.is_unmarked)) for one in draws])
        updates = {
            (image, candidate, box): (
                {"answer": int(self._frames[image].holds(candidate, box, self.points[image]).sum())}
                if is_inside or self.marks.is_area_inferred
                else {"is_unmarked": True}
            )
            for (image, candidate, box), is_inside in is_marked.items()
        }
        return [one.model_copy(update=updates[one.piece]) if one.is_open else one for one in draws]

    def _check_cover(self, draws: list[tuple[int, bool]]) -> None:
        images, is_marked = np.array(draws).T
        by_animal = pd.Series(is_marked).groupby(animal_numbers(self._results.summary)[images])
        has_bare_animal = ((by_animal.sum() == 0) & (by_animal.size() > 3)).any()
        if is_marked.mean() < LEAST_MARKED_SHARE or has_bare_animal:
            part = "leave out an animal" if has_bare_animal else f"cover {is_marked.mean():.0%} of the sample"
            raise InputError(
                f"{self._name}: the marks {part}; detect only in the marked tissue, answer in the window, "
                "or pass --all-layers-marked if the rest holds no synapse"
            )
