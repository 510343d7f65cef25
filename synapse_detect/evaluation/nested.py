"""Nested cross-validation: each fold is tested with a k and a threshold that were chosen without it.

The folds stand in a ring. A model fitted without two neighbours gives each of them a test on the other, so
n folds take 2n fits in place of n².
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from synapse_detect.config import Settings
from synapse_detect.errors import InputError
from synapse_detect.evaluation.intervals import interval
from synapse_detect.kernels.pools import map_in_order
from synapse_detect.progress import Progress
from synapse_detect.training.dataset import TrainingSet
from synapse_detect.training.fit import TooFewExamples, fit_model
from synapse_detect.training.folds import Box, clear_of, guard_nm, split
from synapse_detect.training.holdout import HeldOut, Judged
from synapse_detect.training.ranking import Ranking
from synapse_detect.training.threshold import choose_threshold
from synapse_detect.training.train import check_k

DEFAULT_KS = (1, 3, 5, 7, 9, 11, 15, 19)
MIN_FOLDS = 3  # One to test, one to choose on and one to learn from.
LEAST_AP_GAIN = 0.01
NOTHING = Ranking(np.empty(0), np.empty(0, bool), 0)


class Plan(NamedTuple):
    """One model to fit: the boxes that it may not see, and those of them in which it is tested."""

    hidden: tuple[Box, ...]
    tested: tuple[Box, ...]


class Trial(NamedTuple):
    """One model, tested in one box."""

    held_out: HeldOut
    judged: dict[int, Judged]
    """For each k."""
    training_marks: int


class Choice(NamedTuple):
    k: int
    thresholds: dict[int, float]
    """For each k."""

    @property
    def threshold(self) -> float:
        return self.thresholds[self.k]


class Fold(NamedTuple):
    repeat: int
    number: int
    trial: Trial
    choice: Choice
    choosing_marks: int
    """How many marks of other folds the choice rests on."""

    @property
    def judged(self) -> Judged:
        return self.trial.judged[self.choice.k]


def run_plans(
    data: TrainingSet, plans: Sequence[Plan], ks: Sequence[int], task: str, progress: Progress
) -> Iterator[dict[Box, Trial]]:
    """For each plan, the trial in each tested box; none where too little was left to learn from."""
    marks = data.to_global(data.marks)

    def run(plan: Plan) -> dict[Box, Trial]:
        try:
            fit = fit_model(data, plan.hidden)
        except TooFewExamples:
            return {}
        used = int(clear_of(plan.hidden, marks, guard_nm(data.settings)).sum())
        searched = [HeldOut.detect(data, fit, box, ks) for box in plan.tested]
        return {part.box: Trial(part, {k: part.judge(k) for k in ks}, used) for part in searched}

    progress(task, 0, len(plans))
    for done, trials in enumerate(map_in_order(run, plans, marks.device), start=1):
        yield trials
        progress(task, done, len(plans))


def split_marks(data: TrainingSet, count: int, repeat: int = 0) -> list[Box]:
    boxes = split(data.to_global(data.marks), count, guard_nm(data.settings), shuffle=repeat)
    if len(boxes) < count:
        raise InputError(
            f"the marks lie at too few places for {count} folds; lower --folds or mark more synapses"
        )
    return boxes


def run_folds(
    data: TrainingSet, ks: Sequence[int] | None, count: int, repeats: int, progress: Progress
) -> list[Fold]:
    """Of the default `ks`, those above the number of examples are left out; the user's are an error."""
    settings = data.settings
    usable = sorted(set(ks or DEFAULT_KS))
    rings = [split_marks(data, count, repeat) for repeat in range(repeats)]
    hidden: list[tuple[Box, ...]] = [(box,) for ring in rings for box in ring]
    if settings.threshold is None or len(usable) > 1:
        hidden += [(ring[number - 1], box) for ring in rings for number, box in enumerate(ring)]
    plans = [Plan(boxes, boxes) for boxes in dict.fromkeys(hidden)]

    results: dict[tuple[Box, ...], dict[Box, Trial]] = {}
    for plan, trials in zip(plans, run_plans(data, plans, usable, "Testing folds", progress), strict=True):
        results[plan.hidden] = trials
        if len(plan.hidden) == 1:
            usable = _usable_ks(usable, trials.get(plan.hidden[0]), must_keep_all=ks is not None)

    folds = []
    for repeat, ring in enumerate(rings):
        for number, box in enumerate(ring):
            before, after = ring[number - 1], ring[(number + 1) % count]
            pairs = (((before, box), before), ((box, after), after))
            inner = [results[pair][other] for pair, other in pairs if results.get(pair)]
            marks = sum(trial.judged[usable[0]].ranking.marks for trial in inner)
            folds.append(Fold(repeat, number, results[box,][box], choose(inner, usable, settings), marks))
    return folds


def _usable_ks(ks: list[int], trial: Trial | None, must_keep_all: bool) -> list[int]:
    if trial is None:
        raise InputError(
            "too little marked tissue is left to learn from once a fold is held out; "
            "mark more synapses, farther apart"
        )
    try:
        check_k(ks[-1], trial.held_out.fit.model)
    except InputError:
        if must_keep_all:
            raise
        return _usable_ks(ks[:-1], trial, must_keep_all)
    return ks


def pooled(trials: Sequence[Trial], k: int) -> Ranking:
    return Ranking.pooled([trial.judged[k].ranking for trial in trials])


def choose(trials: Sequence[Trial], ks: Sequence[int], settings: Settings) -> Choice:
    """The k nearest to the settings', unless another wins by more than noise; and each k's threshold."""
    rankings = {k: pooled(trials, k) if trials else NOTHING for k in ks}
    usual = min(ks, key=lambda k: abs(k - settings.classify.k))
    best = max(ks, key=lambda k: rankings[k].average_precision())

    def gain(one: Ranking, other: Ranking) -> list[float]:
        return [one.average_precision() - other.average_precision()]

    tests = ([trial.judged[k] for trial in trials] for k in (best, usual))
    if gain(rankings[best], rankings[usual])[0] < LEAST_AP_GAIN or interval(gain, *tests)[0, 0] <= 0:
        best = usual
    if settings.threshold is not None:
        return Choice(best, dict.fromkeys(ks, settings.threshold))
    return Choice(best, {k: choose_threshold([trial.judged[k] for trial in trials]) for k in ks})
