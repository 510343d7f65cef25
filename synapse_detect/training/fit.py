"""Label the candidates and fit a model to them, on all marks or without some folds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.errors import InputError
from synapse_detect.geometry.neighbours import pairs_within
from synapse_detect.model import LabelledPoints, Model
from synapse_detect.stages.chain import Funnel
from synapse_detect.stages.orient import cleft_frames, membrane_angles
from synapse_detect.stages.votes import SHEET_REACH_NM
from synapse_detect.training.candidate_search import best_search
from synapse_detect.training.dataset import TrainingSet
from synapse_detect.training.folds import Box, clear_of, guard_nm

MIN_EXAMPLES_PER_CLASS = 2
MOST_BACKGROUND = 150_000
FARTHEST_SPACING_NM = 1000.0


class TooFewExamples(InputError):
    """There is not enough of one class to fit a model."""


class Fit(NamedTuple):
    model: Model
    funnel: Funnel
    """Local points of all the tissue, held-out folds included, under this model's darkness cut-off."""


def fit_model(data: TrainingSet, held_out: Sequence[Box] = ()) -> Fit:
    is_used = clear_of(held_out, data.to_global(data.marks), guard_nm(data.settings))
    if is_used.sum() < MIN_EXAMPLES_PER_CLASS:
        raise TooFewExamples("too few marks lie outside a fold; mark synapses that are farther apart")
    settings, converged, max_brightness, funnel, _ = best_search(data, is_used)
    if settings.is_whole and settings.whole.spacing_nm is None:
        settings = settings.changed(
            {"whole": {"spacing_nm": _spacing_nm(data.to_global(data.marks[is_used]))}}
        )
    labelled = _label(data, data.frames.in_cores(funnel.candidates), converged, is_used, held_out)
    model = Model.fit(data.scene, labelled, max_brightness, settings, data.stages, data.backbone, data.locate)
    return Fit(model, funnel)


def _spacing_nm(marks: Tensor) -> float:
    """The lower quartile of the distances from each mark to the next."""
    mark, other, gap_nm = pairs_within(marks, marks, FARTHEST_SPACING_NM, in_depth=True)
    nearest_nm = torch.full_like(marks[:, 0], FARTHEST_SPACING_NM)
    nearest_nm.scatter_reduce_(0, mark, gap_nm.where(mark != other, torch.inf), "amin")
    return max(round(float(nearest_nm.quantile(0.25))), 1)


def _label(
    data: TrainingSet, candidates: Tensor, converged_marks: Tensor, is_used: Tensor, held_out: Sequence[Box]
) -> LabelledPoints:
    """The marks, the rejected points and the candidates, without those that teach nothing."""
    settings = data.settings
    points = torch.cat([converged_marks, data.rejected, candidates])
    places, marks = data.to_global(points), data.to_global(converged_marks)
    reach = settings.whole if settings.is_whole else settings.label
    if settings.is_whole:
        normals, is_close = torch.zeros_like(points), data.nearest(places, marks, SHEET_REACH_NM).is_found
        volume = data.scene.in_depth
        normals[is_close] = cleft_frames(volume.to_places(points[is_close]), volume)[:, 1]
        labels = data.stages.label_whole(places, marks, normals, normals[: len(marks)], settings.whole)
    else:
        step = F.pad(data.steps_of(converged_marks)[:, None], (0, 2))
        labels = data.stages.label(places, marks, torch.cat([marks - step, marks + step]), settings.label)

    number = torch.arange(len(points), device=points.device)
    is_users = number < len(marks) + len(data.rejected)
    is_mark, is_rejected = number < len(marks), is_users & (number >= len(marks))
    nearest_mark = number.where(is_mark, labels.nearest_mark)
    is_by_rejected = data.nearest(places, places[is_rejected], reach.synapse_within_nm).is_found
    is_near = (nearest_mark >= 0) & is_used[nearest_mark] & ~is_by_rejected | is_mark
    is_background = is_rejected | labels.is_background & data.in_regions(places)
    is_clear = clear_of(held_out, places, guard_nm(settings))
    is_clear[: len(marks)] = is_used
    is_clear &= is_users | ~is_background | _sampled(is_background & is_clear, settings.seed)
    keep = ((is_near | is_background) & is_clear).nonzero()[:, 0]
    if is_background[keep].sum() < MIN_EXAMPLES_PER_CLASS:
        raise TooFewExamples("the marked regions hold too little background; mark a larger region")

    # Detection sees only candidates, so a mark without one nearby lends its label to the nearest.
    closest = data.nearest(marks, places[~is_users], reach.background_beyond_nm)
    is_closest = torch.isin(number, closest.at[closest.is_found] + len(points) - len(candidates))
    is_synapse = is_near & (labels.is_synapse | is_closest)
    to_mark_nm = data.to_global(data.marks)[nearest_mark] - places
    fields = (
        to_mark_nm,
        is_synapse,
        is_near & ~is_synapse,
        is_background,
        is_users,
        data.marks[nearest_mark],
    )
    angles = membrane_angles(points[keep], data.scene.smoothed)
    return LabelledPoints(points[keep], angles, *(field[keep] for field in fields))


def _sampled(is_member: Tensor, seed: int) -> Tensor:
    """(m,) bool: about `MOST_BACKGROUND` of the members, or all."""
    draws = torch.rand(len(is_member), generator=torch.Generator().manual_seed(seed)).to(is_member.device)
    return draws * is_member.sum() <= MOST_BACKGROUND
