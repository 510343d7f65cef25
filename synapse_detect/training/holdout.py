"""Detect in a fold that a model has not seen, and judge the detections."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synapse_detect.detection.candidates import new_candidates, scored, selected
from synapse_detect.detection.familiarity import clear_and_plausible
from synapse_detect.detection.whole_synapses import VOTER_REACH_NM, embed_in_cores
from synapse_detect.model import Embedded
from synapse_detect.training.dataset import TrainingSet
from synapse_detect.training.fit import Fit
from synapse_detect.training.folds import Box
from synapse_detect.training.ranking import Ranking, match


class Judged(NamedTuple):
    ranking: Ranking
    rows: np.ndarray
    """(d,) the row of each detection among the held-out candidates."""
    claimed: np.ndarray
    """(d,) index of its mark in the training set, or -1."""
    places_nm: np.ndarray
    """(d, 2) y and x of its mark, or else its own."""
    marks_nm: np.ndarray
    """(s, 2) the fold's marks."""
    is_whole: bool = False
    """Each row is a synapse of its own, and not one of its profiles."""


class HeldOut(NamedTuple):
    """One fold's candidates, scored by a model that has not seen it."""

    data: TrainingSet
    fit: Fit
    box: Box
    embedded: Embedded
    """Its ids are rows of the fit's candidates."""
    candidates: dict[int, np.ndarray]
    """For each k, records of type `CANDIDATE` after selection."""

    @classmethod
    def detect(cls, data: TrainingSet, fit: Fit, box: Box, ks: Sequence[int]) -> "HeldOut":
        # Candidates just outside the box compete with those inside, as they would in a whole image.
        model, points = fit.model, fit.funnel.candidates
        reach_nm = 2 * VOTER_REACH_NM if data.settings.is_whole else data.settings.select.distinct_beyond_nm
        near = box.holds(data.to_global(points), reach_nm).nonzero()[:, 0]
        embedded = embed_in_cores(model, data.scene, points[near], data.frames)
        embedded = embedded._replace(ids=near[embedded.ids])
        layers = data.to_global(embedded.centres)[:, 0].cpu().numpy()
        steps = data.steps_of(embedded.centres).cpu().numpy()
        sweep = scored(model, new_candidates(embedded, data.frames), embedded.vectors, ks)
        by_k = {
            k: selected(model, candidates, layers, steps) for k, candidates in zip(ks, sweep, strict=True)
        }
        return cls(data, fit, box, embedded, by_k)

    def counts(self, global_points: Tensor) -> Tensor:
        """(m,) bool: in this fold, and in tissue where every synapse is marked."""
        return self.box.holds(global_points) & self.data.in_regions(global_points)

    @property
    def weights(self) -> np.ndarray:
        """(m,) how many candidates each stands for."""
        return self.data.weights[self.embedded.centres[:, 0].long().cpu().numpy()]

    def clarity(self, k: int) -> np.ndarray:
        """The fold's `clear_and_plausible` detections."""
        is_ours = self.box.holds(self.data.to_global(self.embedded.centres)).cpu().numpy()
        return clear_and_plausible(self.candidates[k], is_ours * self.weights)

    def judge(self, k: int) -> Judged:
        rows = np.flatnonzero(~self.candidates[k]["is_suppressed"])
        scores = self.candidates[k]["final_score"][rows]
        is_whole = self.data.settings.is_whole
        centres, marks = map(self.data.to_global, (self.embedded.centres[rows], self.data.marks))
        claimed = match(centres, torch.from_numpy(scores), marks, self.data.match_radius_nm, is_whole)
        # A hit belongs to the fold of its mark, even from across the border.
        is_ours = self.counts(marks).cpu().numpy()
        counted = np.where(claimed >= 0, is_ours[claimed], self.counts(centres).cpu().numpy())
        weights = np.where(claimed >= 0, 1, self.weights[rows])
        ranking = Ranking(scores[counted], claimed[counted] >= 0, int(is_ours.sum()), weights[counted])
        centres_nm, marks_nm = (points[:, 1:].cpu().numpy() for points in (centres, marks))
        places_nm = np.where(claimed[:, None] >= 0, marks_nm[claimed], centres_nm)[counted]
        return Judged(ranking, rows[counted], claimed[counted], places_nm, marks_nm[is_ours], is_whole)
