"""Estimate from the marks alone how well a detector will do on tissue that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from synapse_detect.config import Settings
from synapse_detect.errors import InputError, some_of
from synapse_detect.evaluation import controls, metrics, outcomes, stage_recall
from synapse_detect.evaluation.measuring import measuring_results
from synapse_detect.evaluation.nested import MIN_FOLDS, Fold, choose, run_folds
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.marks import Marks, read_marks
from synapse_detect.io.options import DEFAULT_MARK_OPTIONS, ImageOptions, MarkOptions
from synapse_detect.kernels.devices import choose_device, or_on_cpu
from synapse_detect.progress import Progress, silent
from synapse_detect.stages.chain import STANDARD_STAGES, Stages
from synapse_detect.training.train import prepare

FEW_MARKS = 30
MAX_FOLDS = MAX_REPEATS = 100


@dataclass(frozen=True, eq=False)
class Evaluation:
    """All that the report shows. docs/evaluating.md has the columns of the tables.

    Attributes:
        k, threshold: Recommended for `train`, from all folds.
        headline: The figures to quote. Each fold was tested with a k and a threshold chosen without it.
        tables: By the names of their CSV files. The funnel, the distances and the outcomes, like the
            gallery and the views, are those of the first repeat.
        warnings: What a reader must know before trusting the figures.
    """

    images: Sequence[Image]
    marks: Marks
    settings: Settings
    k: int
    threshold: float
    headline: dict[str, float]
    tables: dict[str, pd.DataFrame]
    gallery: list[outcomes.Case]
    views: list[outcomes.View]
    warnings: list[str]


def cross_validate(images: Any, marks: Any, settings: Settings | None = None, **options: Any) -> pd.DataFrame:
    """One row per k, with its precision, recall, f1 and ap. Takes the arguments of `evaluate`."""
    return evaluate(images, marks, settings, **options).tables["sweep"]


def evaluate(
    images: Any,
    marks: Any,
    settings: Settings | None = None,
    *,
    ks: Sequence[int] | None = None,
    folds: int = 5,
    repeats: int = 1,
    learning_curve: bool = False,
    shuffled_control: bool = False,
    pixel_size_nm: float | None = None,
    section_thickness_nm: float | None = None,
    stack: bool = False,
    mark_options: MarkOptions = DEFAULT_MARK_OPTIONS,
    weights: str | Path | None = None,
    stages: Stages = STANDARD_STAGES,
    device: str | torch.device = "auto",
    progress: Progress = silent,
) -> Evaluation:
    """Cross-validate on the inputs of `Detector.fit`.

    Args:
        ks: The numbers of neighbours to try; by default 1, 3, 5, 7, 9, 11, 15 and 19.
        folds: Into how many boxes the tissue is cut.
        repeats: How many different cuts are tested.
        learning_curve: Also test models that learned from fewer marks.
        shuffled_control: Also test with the labels dealt out at random.
    """
    settings = settings or Settings()
    ks = None if ks is None else [settings.changed({"classify": {"k": k}}, "--k").classify.k for k in ks]
    if ks == []:
        raise InputError("--k is empty; give numbers of neighbours, as in 1,5,9")
    if folds < MIN_FOLDS:
        raise InputError(f"--folds is {folds}; give at least {MIN_FOLDS}: to learn, to choose k and to test")
    if folds > MAX_FOLDS:
        raise InputError(f"--folds is {folds}; give at most {MAX_FOLDS}")
    if not 1 <= repeats <= MAX_REPEATS:
        raise InputError(f"--repeats is {repeats}; give 1 to {MAX_REPEATS}")
    device = choose_device(device)
    opened = open_images(images, ImageOptions(pixel_size_nm, section_thickness_nm, stack))
    marked = read_marks(marks, opened, mark_options.or_marking(settings.marking))
    read = partial(prepare, opened, marked, settings, stages, weights, progress=progress)
    tested = or_on_cpu(lambda where: run_folds(read(where), ks, folds, repeats, progress), device)
    first, data = tested[:folds], tested[0].trial.held_out.data
    recommended = choose([fold.trial for fold in tested], list(tested[0].choice.thresholds), settings)
    counts, gaps_nm = zip(*map(stage_recall.trace, first), strict=True)
    all_gaps_nm = pd.concat(gaps_nm, ignore_index=True)
    found = pd.concat(map(outcomes.outcomes_table, first, gaps_nm), ignore_index=True)
    measured, measured_tables, notes = measuring_results(first)
    headline = _headline(tested, folds, found) | measured
    tables = {
        "headline": pd.DataFrame([headline]),
        "sweep": metrics.sweep_table(tested, recommended),
        "folds": metrics.folds_table(tested),
        "precision-recall": metrics.curve_table(tested),
        "funnel": stage_recall.funnel_table(counts, all_gaps_nm, data.match_radius_nm),
        "distances": all_gaps_nm.add_suffix("_nm"),
        "outcomes": outcomes.without_internals(found),
        **measured_tables,
    }
    if learning_curve:
        tables["learning-curve"] = controls.learning_curve_table(data, first, recommended.k, progress)
    if shuffled_control:
        tables["shuffled-control"] = controls.shuffled_control_table(data, first, recommended.k, progress)
    return Evaluation(
        images=opened,
        marks=marked,
        settings=settings.changed({"marking": marked.marking}),
        k=recommended.k,
        threshold=recommended.threshold,
        headline=headline,
        tables=tables,
        gallery=outcomes.gallery(first, found),
        views=outcomes.busiest_views(first, found),
        warnings=_warnings(tested, len(marked.synapses)) + notes,
    )


def _headline(tested: Sequence[Fold], folds: int, found: pd.DataFrame) -> dict[str, float]:
    synapses, background = map(np.concatenate, zip(*map(stage_recall.candidate_scores, tested), strict=True))
    each_repeat = pd.DataFrame(
        metrics.nested_figures(tested[start : start + folds]) for start in range(0, len(tested), folds)
    )
    between_repeats = each_repeat[metrics.METRICS].std().add_suffix("_sd_between_repeats").dropna()
    return {
        "marks": len(tested[0].trial.held_out.data.marks),
        "folds": folds,
        "repeats": len(each_repeat),
        **metrics.nested_figures(tested),
        **metrics.nested_intervals(tested),
        **between_repeats.to_dict(),
        "concordance": metrics.concordance(synapses, background),
        "mean_distance_nm": float(found["to_mark_nm"].mean()),
    }


def _warnings(tested: Sequence[Fold], given_marks: int) -> list[str]:
    data = tested[0].trial.held_out.data
    used, warnings = len(data.marks), []
    if used < given_marks:
        warnings.append(
            f"Only {used} of {given_marks} marks were used; the rest lie off the tissue or past its limit."
        )
    if names := data.images_left_out():
        warnings.append(f"Left out, for want of marks and marked regions: {some_of(names)}.")
    if used < FEW_MARKS:
        warnings.append(f"With only {used} marks these figures are rough. Mark more before you quote them.")
    unchosen = [fold for fold in tested if not fold.choosing_marks]
    if unchosen and data.settings.threshold is None:
        warnings.append(
            f"For {len(unchosen)} of {len(tested)} folds too few marks were left to choose k and the "
            f"threshold, so they got k = {unchosen[0].choice.k} and {unchosen[0].choice.threshold}."
        )
    return warnings
