"""The draws of an audit, and what they say about a count.

Pieces are drawn with replacement at known odds. The count is the sum of the probabilities, plus the mean
weighted difference between answer and probability: the estimator of Hansen and Hurwitz, with the detector as
its control variate. It is unbiased however wrong the detector is.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel

from synapse_detect.study.frame import NO_CANDIDATE, Box, ImageFrame, Subset

# Of every ten draws, these are fields. Each part of a sequence is then a fair sample too.
FIELD_TURNS, TURNS = (2, 5, 8), 10
# A detector can be confidently wrong, so no candidate is taken to be surer than this.
SUREST = 0.93


class Count(BaseModel):
    """Of the synapses in one piece."""

    expected: float
    answer: int | None = None
    is_unmarked: bool = False
    """The marks that gave the answers do not cover it."""
    is_asked: bool = False
    """A person answered it."""
    scale: float = 1
    """What one of them adds to the total."""

    @property
    def is_open(self) -> bool:
        return self.answer is None and not self.is_unmarked


_NONE = Count(expected=0, answer=0)


class Draw(Count):
    image: int
    candidate: int
    box: Box
    weight: float
    """One over the chance of this piece in a draw of its kind."""
    is_trained: bool = False
    subsets: dict[Subset, Count] = {}

    @property
    def piece(self) -> tuple[int, int, Box]:
        return self.image, self.candidate, self.box

    @property
    def middle(self) -> np.ndarray:
        return (np.add(self.box[:3], self.box[3:]) - 1) / 2

    @property
    def counts(self) -> dict[Subset | None, Count]:
        """That of all its synapses, then those of the subsets."""
        return dict([(None, self), *self.subsets.items()])


def animal_numbers(summary: pd.DataFrame) -> np.ndarray:
    """(images,) from 0. Animals of one name in two groups are two animals."""
    return summary.groupby(["group", "animal"], sort=False).ngroup().to_numpy()


def draw(frames: Sequence[ImageFrame], summary: pd.DataFrame, seed: int, turns: range) -> list[Draw]:
    """Groups get equal shares of the draws, and so do the animals of a group."""
    animals = animal_numbers(summary)
    shares = 1 / summary.groupby("group")["animal"].transform("nunique").to_numpy()

    def chances(odds: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        images = np.arange(len(odds)).repeat([len(part) for part in odds])
        joined = np.concatenate(odds)
        joined = joined / np.bincount(animals[images], joined)[animals[images]] * shares[images]
        return joined / joined.sum(), images, np.arange(len(images)) - images.searchsorted(images)

    clipped = (frame.probabilities.clip(1 - SUREST, SUREST) for frame in frames)
    rings = chances([np.sqrt(part * (1 - part)) for part in clipped])
    slabs = chances([frame.slab_odds for frame in frames])
    ends = {False: rings[0].cumsum(), True: slabs[0].cumsum()}
    fields = functools.cache(lambda image, slab: frames[image].fields(slab))
    drawn: list[Draw] = []
    known: dict[tuple[int, int, Box], Draw] = {}
    for turn, (first, second) in zip(
        turns, np.random.default_rng(seed).random((turns.stop, 2))[turns.start :], strict=True
    ):
        is_field = turn % TURNS in FIELD_TURNS or not len(rings[0])
        at = ends[is_field][:-1].searchsorted(first, "right")
        chance, image, row = (column[at].item() for column in (slabs if is_field else rings))
        if is_field:
            boxes, within = fields(image, row)
            cell = within.cumsum()[:-1].searchsorted(second, "right")
            row, box, chance = NO_CANDIDATE, tuple(boxes[cell].tolist()), chance * within[cell]
        else:
            box = frames[image].ring_box(row)
        if (piece := (image, row, box)) not in known:
            known[piece] = _new_draw(frames[image], *piece, 1 / chance)
        drawn.append(known[piece])
    return drawn


def _new_draw(frame: ImageFrame, image: int, candidate: int, box: Box, weight: float) -> Draw:
    def own(probabilities: np.ndarray) -> float:
        return 0.0 if candidate == NO_CANDIDATE else probabilities[candidate]

    one = Draw(image=image, candidate=candidate, box=box, weight=weight, expected=own(frame.probabilities))
    one.is_trained = frame.are_trained(one.middle[None]).item()
    for subset, probabilities in frame.subset_probabilities.items():
        one.subsets[subset] = Count(expected=own(probabilities), scale=frame.scale(subset, box[0]))
    return one


class Estimate(NamedTuple):
    value: float
    variance: float
    freedom: float
    """The variance's degrees of freedom."""


class Answers:
    """The draws up to the first open one. Later answers would favour what was easy to answer."""

    def __init__(
        self,
        draws: Sequence[Draw],
        expected: Sequence[float],
        animals: np.ndarray,
        subset: Subset | None = None,
    ) -> None:
        counts = [one.counts.get(subset, _NONE) for one in draws]
        done = next((number for number, count in enumerate(counts) if count.is_open), len(draws))
        rows = [
            (
                *(one.image, one.candidate == NO_CANDIDATE, one.is_trained, one.weight * count.scale),
                *((count.answer or 0) - count.expected, count.is_unmarked),
            )
            for one, count in zip(draws[:done], counts, strict=False)
        ]
        images, kinds, is_trained, weights, self._errors, is_unmarked = np.array(rows, float).reshape(-1, 6).T
        self._images, self._kinds, self._expected = images.astype(int), kinds.astype(int), np.array(expected)
        # The detector is taken to err outside the marked regions as it does in like tissue inside them.
        pools = 4 * animals[self._images] + 2 * is_trained.astype(int) + self._kinds
        answered = np.bincount(pools, 1 - is_unmarked).clip(1) / np.bincount(pools).clip(1)
        self._weights = weights * (1 - is_unmarked) / answered[pools]
        self.count, self.unmarked = int(done - is_unmarked.sum()), int(is_unmarked.sum())

    def total(self, coefficients: np.ndarray) -> Estimate:
        """Of the sum of the images' true counts, each times its coefficient."""
        value, variance = float(coefficients @ self._expected), 0.0
        for kind in np.unique(self._kinds):
            scales = (self._weights * coefficients[self._images])[self._kinds == kind]
            terms = scales * self._errors[self._kinds == kind]
            value += terms.mean()
            # One more mistake is allowed for, as a sample may by chance hold none.
            unseen = np.median(scales[scales != 0] ** 2) if scales.any() else 0
            variance += (np.square(terms - terms.mean()).sum() + unseen) / (
                len(terms) * max(len(terms) - 1, 1)
            )
        return Estimate(value, variance, max(int(np.count_nonzero(coefficients[self._images])) - 2, 1))
