"""From candidates to the vectors that are compared with the examples."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import Settings
from synapse_detect.geometry.neighbours import gap_to_better, nearest_within
from synapse_detect.model.encoder import Encoder
from synapse_detect.model.projection import Projection, affine
from synapse_detect.model.resnet import VIEWS, Trunk
from synapse_detect.stages.chain import Stages, converge_marks
from synapse_detect.stages.disk import disk_pixels, distinct_rotations, with_quarter_turns
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.orient import membrane_angles

SAME_POINT_NM, CANDIDATE_REACH_NM = 10.0, 500.0


class Screened(NamedTuple):
    """Points with the first pass's prediction."""

    points: Tensor
    angles: Tensor
    log_odds: Tensor
    centres: Tensor
    embedding: Tensor

    def take(self, index: Tensor) -> "Screened":
        return Screened(*(values[index] for values in self))


class Wholes(NamedTuple):
    """What only whole synapses have."""

    support: Tensor
    below_nm: Tensor
    """From the layer of its centre to the centre itself."""


class Embedded(NamedTuple):
    """The candidates that the first pass lets through, or the whole synapses that they make up."""

    ids: Tensor
    """(m,) the row of each among all candidates."""
    centres: Tensor
    """(m, 3) where the synapse would be marked."""
    vectors: Tensor
    wholes: Wholes | None = None

    def take(self, index: Tensor) -> "Embedded":
        wholes = self.wholes and Wholes(*(values[index] for values in self.wholes))
        return Embedded(self.ids[index], self.centres[index], self.vectors[index], wholes)


@dataclass(frozen=True, eq=False)
class Embedder:
    settings: Settings
    stages: Stages
    first_pass: Encoder | None = None
    network: Trunk | Encoder | None = None
    slim: Trunk | None = None
    """What detects in place of a pretrained `network`."""
    projection: Projection | None = None
    estimator: Tensor | None = None
    """The affine map from the first pass's embedding to the vector that full features would give."""
    refiner: Tensor | None = None
    """The same from the `quick_features`, followed by that embedding."""
    log_odds_gain: float = 0.0
    passed_log_odds: float = 0.0
    described_log_odds: float = 0.0

    def screen(
        self, scene: Scene, points: Tensor, angles: Tensor | None = None, views: range | None = None
    ) -> Screened:
        """The first pass on (m, 3) points, by default with all of its views."""
        angles = membrane_angles(points, scene.smoothed) if angles is None else angles
        if self.first_pass is None:
            return Screened(points, angles, torch.zeros_like(angles), points, points[:, :0])
        log_odds, to_mark_nm, embedding = self.first_pass.predict(scene, points, angles, views)
        centres = points + F.pad(to_mark_nm, (1, 0)) if self.settings.first_pass.recentre else points
        return Screened(points, angles, log_odds, centres, embedding)

    def shortlist(self, scene: Scene, candidates: Tensor) -> tuple[Tensor, Screened]:
        """The rows that the first pass lets through: one view of all, then more of the better ones."""
        screened = self.screen(scene, candidates, views=range(1))
        if self.first_pass is None:
            return torch.arange(len(candidates), device=candidates.device), screened
        ids = (screened.log_odds >= self.passed_log_odds).nonzero()[:, 0]
        screened, views = screened.take(ids), self.first_pass.settings.views
        if views > 1:
            more = self.screen(scene, *screened[:2], range(1, views))
            means = (
                other.lerp(first, 1 / views) for first, other in zip(screened[2:], more[2:], strict=True)
            )
            screened = Screened(*screened[:2], *means)
        radius_nm = self.settings.first_pass.same_within_nm
        best = (gap_to_better(screened.centres, screened.log_odds, radius_nm) > radius_nm).nonzero()[:, 0]
        return ids[best], screened.take(best)

    def embed(self, scene: Scene, candidates: Tensor) -> Embedded:
        ids, screened = self.shortlist(scene, candidates)
        if self.estimator is None:
            return Embedded(ids, screened.centres, self.detection_vectors(scene, screened))
        vectors = affine(screened.embedding, self.estimator)
        if len(measured := (screened.log_odds >= self.described_log_odds).nonzero()[:, 0]):
            vectors[measured] = self.detection_vectors(scene, screened.take(measured))
        return Embedded(ids, screened.centres, vectors)

    @property
    def uses_disks(self) -> bool:
        return self.network is None and self.stages.features is None

    def features(self, scene: Scene, screened: Screened, rotation_rad: float = 0.0) -> Tensor:
        points, angles = screened.points, screened.angles
        if self.stages.features is not None:
            return self.stages.features(scene, points, angles)
        if isinstance(self.network, Trunk):
            return self.network.features(scene, points, angles).mean(1)
        if isinstance(self.network, Encoder):
            return self.network.predict(scene, points, angles).embedding
        return disk_pixels(scene, points, torch.full_like(angles, rotation_rad), self.settings.features)

    def vectors(self, features: Tensor, screened: Screened) -> Tensor:
        """The first pass errs differently from the features, so its score is one more dimension."""
        projected = features if self.projection is None else self.projection(features)
        return torch.column_stack([projected, screened.log_odds * self.log_odds_gain])

    def example_vectors(self, scene: Scene, screened: Screened, features: Tensor) -> Tensor:
        """(m, rotations, d). Only disks change with rotation; the other features average over it."""
        if not self.uses_disks:
            return self.vectors(features, screened)[:, None]
        settings = self.settings.features
        turns = range(1, distinct_rotations(settings))
        turned = [self.features(scene, screened, 2 * math.pi * turn / settings.rotations) for turn in turns]
        return self.in_all_rotations(
            torch.stack([self.vectors(view, screened) for view in (features, *turned)], 1)
        )

    def in_all_rotations(self, vectors: Tensor) -> Tensor:
        """From the examples' vectors as a model file has them."""
        is_complete = not self.uses_disks or vectors.shape[1] == self.settings.features.rotations
        return vectors if is_complete else with_quarter_turns(vectors, self.settings.features)

    def click_vectors(self, scene: Scene, clicks: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """The `example_vectors` of (m, 3) clicks, and the points that they describe."""
        points = converge_marks(scene, clicks, self.settings, self.stages)
        # A detection lies a little off its candidate, and it is the candidate that the user has judged.
        is_near = nearest_within(candidates, clicks, CANDIDATE_REACH_NM).is_found
        passed = self.shortlist(scene, candidates[is_near])[1]
        own = nearest_within(clicks, passed.centres, SAME_POINT_NM)
        points[own.is_found] = passed.points[own.at[own.is_found]]
        screened = self.screen(scene, points)
        return self.example_vectors(scene, screened, self.features(scene, screened)), points

    def quick_features(self, scene: Scene, screened: Screened) -> Tensor:
        """From a few views of the slim trunk, or of the full one where there is none."""
        trunk = self.slim or self.network
        assert isinstance(trunk, Trunk)
        return trunk.features(scene, *screened[:2], VIEWS[: self.settings.features.views]).mean(1)

    def detection_vectors(self, scene: Scene, screened: Screened) -> Tensor:
        """`vectors` of `features`, or the refiner's estimate of them."""
        if self.refiner is None:
            return self.vectors(self.features(scene, screened), screened)
        return affine(torch.cat([self.quick_features(scene, screened), screened.embedding], 1), self.refiner)
