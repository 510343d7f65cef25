"""Fit the search for candidates to the tissue: how bright a synapse may be, and what attracts points."""

from typing import NamedTuple

from torch import Tensor

from synapse_detect.config import Settings
from synapse_detect.stages.chain import Funnel, converge_marks, find_candidates
from synapse_detect.stages.filter import brightness_limit
from synapse_detect.training.dataset import TrainingSet

REACH_NM = 100.0
GOOD_REACH = 0.75
# Sloppy clicks miss dark candidates too, so pale has to win clearly.
REACH_HANDICAP = 0.15


class CandidateSearch(NamedTuple):
    settings: Settings
    """The training set's, with `converge.towards` settled."""
    converged_marks: Tensor
    max_brightness: float
    funnel: Funnel
    reach: float
    """The share of the used marks that have a candidate within `REACH_NM`."""


def best_search(data: TrainingSet, is_used: Tensor) -> CandidateSearch:
    """Learn from the marks that `is_used` picks. Most synapses are dark, but not in all tissue."""
    if (towards := data.settings.converge.towards) != "auto":
        return _search(data, is_used, towards)
    dark = _search(data, is_used, "dark")
    if dark.reach >= GOOD_REACH:
        return dark
    pale = _search(data, is_used, "pale")
    return pale if pale.reach >= dark.reach + REACH_HANDICAP else dark


def _search(data: TrainingSet, is_used: Tensor, towards: str) -> CandidateSearch:
    settings, scene = data.settings.changed({"converge": {"towards": towards}}), data.scene
    converged = converge_marks(scene, data.marks, settings, data.stages)
    max_brightness = brightness_limit(scene.smoothed.at(converged[is_used]), settings.filter)
    funnel = find_candidates(scene, data.keypoints, max_brightness, settings, data.stages)
    marks, candidates = map(data.to_global, (data.marks[is_used], funnel.candidates))
    reached = data.nearest(marks, candidates, REACH_NM).is_found
    if settings.is_whole:
        # The centre of a curved synapse lies beside it, and voters come from the margins too.
        converged = data.marks
    else:
        funnel = funnel._replace(candidates=data.frames.in_cores(funnel.candidates))
    return CandidateSearch(settings, converged, max_brightness, funnel, float(reached.float().mean()))
