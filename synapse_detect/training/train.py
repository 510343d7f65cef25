"""The whole of training: a model from all marks, and a threshold from models that lacked some."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from synapse_detect.config import Settings
from synapse_detect.errors import InputError
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks
from synapse_detect.kernels.pools import map_in_order
from synapse_detect.model import Model, load_backbone
from synapse_detect.progress import Progress
from synapse_detect.stages.chain import Stages
from synapse_detect.training.dataset import TrainingSet
from synapse_detect.training.details import with_measurer
from synapse_detect.training.fit import Fit, TooFewExamples, fit_model
from synapse_detect.training.folds import Box, guard_nm, split
from synapse_detect.training.holdout import HeldOut
from synapse_detect.training.ranking import Ranking
from synapse_detect.training.reading import read_training_set
from synapse_detect.training.threshold import calibrate, choose_threshold

MIN_MARKS = 5
MARKS_FOR_CLARITY = 300


class Trained(NamedTuple):
    model: Model
    threshold: float
    summary: dict[str, float]


def prepare(
    images: Sequence[Image],
    marks: Marks,
    settings: Settings,
    stages: Stages,
    weights: str | Path | None,
    device: torch.device,
    progress: Progress,
) -> TrainingSet:
    count = len(marks.synapses)
    if count < MIN_MARKS:
        raise InputError(
            f"too few marks: {count} synapses are marked; mark at least {MIN_MARKS}, better 20 or more"
        )
    backbone = load_backbone(settings, stages, weights, device)
    data = read_training_set(images, marks, settings, stages, backbone, device, progress)
    if backbone and (data.settings.whole if data.settings.is_whole else data.settings.features).slim:
        return replace(data, backbone=backbone.with_slim(data.scene, data.keypoints))
    return data


def check_k(k: int, model: Model) -> None:
    """The default k serves even a handful of marks: a smaller class then gives all that it has."""
    if k > max(model.largest_k, Settings().classify.k):
        raise InputError(
            f"k is {k}, above the {model.largest_k} examples of the smaller class; "
            "lower --k or mark more synapses"
        )


def train(data: TrainingSet, progress: Progress) -> Trained:
    settings, k = data.settings, data.settings.classify.k
    marks = data.to_global(data.marks)
    count = (settings.whole if settings.is_whole else settings).threshold_folds
    boxes = [] if settings.threshold is not None else split(marks, count, guard_nm(settings))

    def work(box: Box | None) -> Fit | HeldOut | None:
        if box is None:
            return fit_model(data)
        try:
            return HeldOut.detect(data, fit_model(data, [box]), box, [k])
        except TooFewExamples:
            return None

    folds = []
    progress("Learning", 0, len(boxes) + 1)
    for done, result in enumerate(map_in_order(work, [None, *boxes], marks.device), start=1):
        if isinstance(result, Fit):
            fit = result
            check_k(k, fit.model)
        elif result is not None:
            folds.append(result)
        progress("Learning", done, len(boxes) + 1)

    # Without folds the model's own tissue has to serve, although it is a little too clear.
    judged_for_clarity = folds or [HeldOut.detect(data, fit, _sample_box(marks), [k])]
    clear, plausible = np.sum([fold.clarity(k) for fold in judged_for_clarity], 0)
    model, notes = with_measurer(data, fit.model)
    for note in notes:
        warnings.warn(note, stacklevel=1)
    model = replace(model, clear_share=round(float(clear / max(plausible, 1)), 3))
    summary: dict[str, float] = {"marks": len(marks)}
    if settings.threshold is not None:
        return Trained(model, settings.threshold, summary)
    if not folds:
        raise InputError(
            "the marks lie too close together to hold some out for choosing a threshold; "
            "mark synapses that are farther apart, or give --threshold"
        )
    judged = [fold.judge(k) for fold in folds]
    summary["held_out_ap"] = Ranking.pooled([fold.ranking for fold in judged]).average_precision()
    return Trained(replace(model, calibration=calibrate(judged)), choose_threshold(judged), summary)


def _sample_box(global_marks: torch.Tensor) -> Box:
    """All of the tissue, or a part with enough marks. Scoring it all would cost their number squared."""
    return split(global_marks, math.ceil(len(global_marks) / MARKS_FOR_CLARITY), 0)[0]
