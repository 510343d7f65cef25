"""The whole of training: a model from all marks, and a threshold from models that lacked some."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from synapse_detect.config import Settings
from synapse_detect.errors import InputError
from synapse_detect.io.images import Image
from synapse_detect.io.marks import Marks
from synapse_detect.kernels.devices import map_in_order
from synapse_detect.model import Model, load_backbone
from synapse_detect.progress import Progress
from synapse_detect.stages.chain import Stages
from synapse_detect.training.dataset import TrainingSet, read_training_set
from synapse_detect.training.fit import TooFewExamples, fit_model
from synapse_detect.training.folds import Box, guard_nm, split
from synapse_detect.training.holdout import HeldOut
from synapse_detect.training.ranking import Ranking

MIN_MARKS = 5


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
    return read_training_set(images, marks, settings, stages, backbone, device, progress)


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
    boxes = (
        [] if settings.threshold is not None else split(marks, settings.threshold_folds, guard_nm(settings))
    )

    def work(box: Box | None) -> Model | Ranking | None:
        if box is None:
            return fit_model(data).model
        try:
            return HeldOut.detect(data, fit_model(data, [box]), box, [k]).judge(k).ranking
        except TooFewExamples:
            return None

    results = []
    progress("Learning", 0, len(boxes) + 1)
    for result in map_in_order(work, [None, *boxes], marks.device):
        if isinstance(result, Model):
            model = result
            check_k(k, model)
        results.append(result)
        progress("Learning", len(results), len(boxes) + 1)

    summary: dict[str, float] = {"marks": len(marks)}
    if settings.threshold is not None:
        return Trained(model, settings.threshold, summary)
    rankings = [result for result in results if isinstance(result, Ranking)]
    if not rankings:
        raise InputError(
            "the marks lie too close together to hold some out for choosing a threshold; "
            "mark synapses that are farther apart, or give --threshold"
        )
    held_out = Ranking.pooled(rankings)
    summary["held_out_ap"] = held_out.average_precision()
    return Trained(model, held_out.best_threshold(), summary)
