"""Densities by group, with the animal as the unit, corrected by an audit where there is one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from synapse_detect.io.files import PathLike
from synapse_detect.io.images.study import ALL_GROUPS
from synapse_detect.study.audit import stored_audits
from synapse_detect.study.frame import Subset
from synapse_detect.study.intervals import Interval, around, mean_of, of_count, ratio_of
from synapse_detect.study.measures import Measure, measures
from synapse_detect.study.results import Results
from synapse_detect.study.sample import Answers, Estimate, animal_numbers

REFERENCE_NAMES = (
    "control",
    "controls",
    "ctrl",
    "wt",
    "wildtype",
    "wild type",
    "wild-type",
    "sham",
    "vehicle",
)
ESTIMATE_COLUMNS = ["group", "measure", *Interval._fields, "raw", "raw_low", "raw_high", "covers", "animals"]
COMPARISON_COLUMNS = ["group", "reference", "measure", "ratio", "low", "high"]
DETECTOR_FACTOR = "true_per_detected"


@dataclass(frozen=True)
class Estimates:
    """docs/studies.md has the columns.

    Attributes:
        table: estimates.csv.
        animals: animals.csv.
        comparisons: comparisons.csv.
    """

    table: pd.DataFrame
    animals: pd.DataFrame
    comparisons: pd.DataFrame


def first_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Those of the measure that leads the report."""
    return table[table["measure"].isin(table["measure"][:1])]


def estimate(folder: PathLike | Results) -> Estimates:
    """The densities of a finished run, corrected by its latest audit."""
    results = folder if isinstance(folder, Results) else Results(folder)
    audits = stored_audits(results)
    return Study(
        results.summary, measures(results), audits[-1].answers(results) if audits else {}
    ).estimates()


class Study:
    def __init__(
        self, summary: pd.DataFrame, measures: Sequence[Measure], answers: Mapping[Subset | None, Answers]
    ) -> None:
        self._summary, self._answers, self._animals = summary, answers, animal_numbers(summary)
        self._main = next((own for own in measures if own.subset is None and own.audited is None), None)
        self._measures = [self._with_any_factor(measure) for measure in measures]
        names = [name for name in summary["group"].unique() if name]
        self._named = sorted(names, key=lambda name: name.casefold() not in REFERENCE_NAMES)
        self._groups = {ALL_GROUPS: np.ones(len(summary), bool)}
        self._groups |= {name: (summary["group"] == name).to_numpy() for name in self._named}

    def estimates(self) -> Estimates:
        rows = [row for group in self._groups for row in self._rows(group)]
        return Estimates(
            pd.DataFrame(rows, columns=ESTIMATE_COLUMNS),
            self._animal_table(),
            pd.DataFrame(self.comparisons(), columns=COMPARISON_COLUMNS),
        )

    def _with_any_factor(self, measure: Measure) -> Measure:
        """An audit of format 1 has no count of the frame, which then takes the factor of all profiles."""
        if measure.subset == "framed" and "framed" not in self._answers and self._main:
            return measure._replace(subset=None, audited=self._main.counts)
        return measure

    def _density(self, measure: Measure, images: np.ndarray, is_raw: bool = False) -> Estimate:
        """In these images together. A part of the audited count is corrected by the factor of the whole."""
        extent, count = measure.extents[images].sum(), measure.counts[images].sum()
        if is_raw or not (answers := self._answers.get(measure.subset)):
            return Estimate(count / extent, math.nan, math.nan)
        images = images & (measure.extents > 0)
        if measure.audited is None:
            return answers.total(images / extent)
        detected = max(measure.audited[images].sum(), 1)
        part = answers.total(images * count / detected / extent)
        # Its share of the detections is only a sample of its share of the synapses.
        return part._replace(variance=part.variance + count * max(1 - count / detected, 0) / extent**2)

    def _members(self, measure: Measure, group: str) -> list[np.ndarray]:
        """The images of each animal that gives this measure."""
        animals = np.unique(self._animals[self._groups[group] & (measure.extents > 0)])
        return [self._animals == animal for animal in animals]

    def _mean(self, measure: Measure, group: str, is_raw: bool = False) -> Estimate:
        """The spread of the animals' corrected densities holds the audit's error too."""
        return mean_of(
            np.array([self._density(measure, own, is_raw).value for own in self._members(measure, group)])
        )

    def _rows(self, group: str) -> Iterator[tuple[Any, ...]]:
        images = self._groups[group]
        for measure in self._measures:
            if not (animals := len(self._members(measure, group))):
                continue
            is_corrected = measure.subset in self._answers
            if animals > 1 and (group != ALL_GROUPS or len(self._named) < 2):
                raw = around(self._mean(measure, group, is_raw=True))
                best, covers = around(self._mean(measure, group)), "animals" + " and detector" * is_corrected
            else:
                extent = measure.extents[images].sum()
                raw = Interval(*(end / extent for end in of_count(measure.counts[images].sum())))
                best = around(self._density(measure, images)) if is_corrected else raw
                covers = "detector" if is_corrected else "counting"
            # Finding none does not show that there are none.
            least = of_count(0).high / measure.extents[images].sum()
            best, raw = (ends._replace(high=max(ends.high, least)) for ends in (best, raw))
            yield group, measure.name, *best, *raw, covers, animals
        if self._main and None in self._answers:
            detected, animals = self._main.counts[images].sum(), len(self._members(self._main, group))
            count = around(self._answers[None].total(images * 1.0))
            name = "counted_synapses" if self._main.name.startswith("synapses") else "profiles"
            yield group, name, *count, detected, math.nan, math.nan, "detector", animals
            if detected:
                yield (
                    group,
                    DETECTOR_FACTOR,
                    *around(self._factor(group)),
                    *[math.nan] * 3,
                    "detector",
                    animals,
                )

    def _factor(self, group: str) -> Estimate:
        assert self._main is not None
        images = self._groups[group]
        return self._answers[None].total(images / (self._main.counts[images].sum() or math.inf))

    def _animal_table(self) -> pd.DataFrame:
        rows = [
            (
                *self._summary.loc[own, ["group", "animal"]].iloc[0],
                measure.name,
                self._density(measure, own).value,
                measure.counts[own].sum() / measure.extents[own].sum(),
                own.sum(),
            )
            for measure in self._measures
            for group in self._named or [ALL_GROUPS]
            for own in self._members(measure, group)
        ]
        return pd.DataFrame(rows, columns=["group", "animal", "measure", "estimate", "raw", "images"])

    def comparisons(self) -> Iterator[tuple[Any, ...]]:
        for group in self._named[1:]:
            pair = group, self._named[0]
            for measure in self._measures:
                if min(len(self._members(measure, name)) for name in pair) > 1:
                    yield *pair, measure.name, *ratio_of(*(self._mean(measure, name) for name in pair))
            if self._main and None in self._answers:
                yield *pair, DETECTOR_FACTOR, *ratio_of(*map(self._factor, pair))
