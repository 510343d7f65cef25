"""Detect in a fold that a model has not seen, and judge the detections."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from synapse_detect.model.core import Sites
from synapse_detect.stages.classify import Neighbours
from synapse_detect.training.dataset import Material
from synapse_detect.training.fit import Fit, Fitter
from synapse_detect.training.folds import Box
from synapse_detect.training.ranking import Ranking, match


class Judged(NamedTuple):
    ranking: Ranking
    sites: np.ndarray
    """(d,) index of each detection among the held-out sites."""
    claimed: np.ndarray
    """(d,) index of its mark in the material, or -1."""


class HeldOut(NamedTuple):
    """One fold's candidates and their neighbours: all that is needed to score it at any k."""

    material: Material
    box: Box
    sites: Sites
    neighbours: Neighbours

    @classmethod
    def search(cls, fitter: Fitter, fit: Fit, box: Box, largest_k: int) -> "HeldOut":
        material, candidates = fitter.material, fit.funnel.candidates
        # Candidates just outside the box compete with those inside, as they would in a whole image.
        is_near = box.holds(material.to_global(candidates), material.settings.select.distinct_beyond_nm)
        sites = fit.model.screen(material.scene, candidates[is_near])
        vectors = fit.model.vectors(material.scene, sites)
        return cls(material, box, sites, fit.model.neighbours(vectors, largest_k))

    def counts(self, global_points: Tensor) -> Tensor:
        """(m,) bool: in this fold, and in tissue where every synapse is marked."""
        return self.box.holds(global_points) & self.material.in_regions(global_points)

    def judge(self, k: int) -> Judged:
        material, settings = self.material, self.material.settings
        centres, marks = material.to_global(self.sites.centres), material.to_global(material.marks)
        scores = self.neighbours.scores(k, settings.classify.rule)
        scores = material.stages.select(
            centres, scores, material.steps_of(self.sites.points), settings.select
        )
        kept = (scores >= 0).nonzero()[:, 0]
        claimed = torch.from_numpy(match(centres[kept], scores[kept], marks)).to(kept.device)
        # A hit belongs to the fold of its mark, even from across the border.
        is_ours = self.counts(marks)
        counted = torch.where(claimed >= 0, is_ours[claimed], self.counts(centres[kept]))
        kept, claimed = kept[counted], claimed[counted].cpu()
        ranking = Ranking(scores[kept].cpu().numpy(), (claimed >= 0).numpy(), int(is_ours.sum()))
        return Judged(ranking, kept.cpu().numpy(), claimed.numpy())
