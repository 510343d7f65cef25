"""All that is learned from marks, and how it scores candidates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import Settings
from synapse_detect.model.encoder import Encoder
from synapse_detect.model.projection import Projection, affine
from synapse_detect.model.resnet import Trunk
from synapse_detect.stages.chain import Funnel, Stages, find_candidates, find_keypoints
from synapse_detect.stages.classify import Neighbours
from synapse_detect.stages.disk import disk_pixels
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.normalise import LIMIT
from synapse_detect.stages.orient import membrane_angles
from synapse_detect.stages.select import gap_to_better

PICTURE_PX, PICTURE_NM_PER_PX = 72, 9.0


class Sites(NamedTuple):
    """Points that the first pass has looked at."""

    points: Tensor
    angles: Tensor
    log_odds: Tensor
    centres: Tensor
    """(m, 3) where the synapse would be marked."""
    embedding: Tensor

    def take(self, index: Tensor) -> "Sites":
        return Sites(*(values[index] for values in self))


class Examples(NamedTuple):
    """What the classifier compares with. Row i of each tensor is example i."""

    vectors: Tensor
    """(n, rotations, d)"""
    is_synapse: Tensor
    pictures: Tensor
    """(n, PICTURE_PX, PICTURE_PX) uint8"""
    origins: Tensor
    """(n, 4): the index of a file in `Model.image_names`, then z, y and x in it. For a synapse, its mark."""

    def take(self, index: Tensor) -> "Examples":
        return Examples(*(values[index] for values in self))


@dataclass(frozen=True, eq=False)
class Describer:
    """From points to feature vectors."""

    settings: Settings
    stages: Stages
    first_pass: Encoder | None = None
    network: Trunk | Encoder | None = None
    projection: Projection | None = None
    log_odds_gain: float = 0.0
    estimator: Tensor | None = None
    """The affine map from the first pass's embedding to the vector that full features would give."""
    refiner: Tensor | None = None
    """The same from a few views of the trunk, followed by that embedding."""

    def look(self, scene: Scene, points: Tensor, angles: Tensor | None = None, views: int = 0) -> Sites:
        """The first pass's verdict on (m, 3) points, by default from all of its views."""
        angles = membrane_angles(points, scene.smoothed) if angles is None else angles
        if self.first_pass is None:
            return Sites(points, angles, torch.zeros_like(angles), points, points[:, :0])
        verdict = self.first_pass(scene, points, angles, views or self.first_pass.settings.views)
        log_odds, to_mark_nm, embedding = verdict
        centres = points + F.pad(to_mark_nm, (1, 0)) if self.settings.first_pass.recentre else points
        return Sites(points, angles, log_odds, centres, embedding)

    @property
    def uses_disks(self) -> bool:
        return self.network is None and self.stages.features is None

    def features(self, scene: Scene, sites: Sites, rotation_rad: float = 0.0) -> Tensor:
        if self.stages.features is not None:
            return self.stages.features(scene, sites.points, sites.angles)
        if isinstance(self.network, Trunk):
            return self.network(scene, sites.points, sites.angles).mean(1)
        if isinstance(self.network, Encoder):
            return self.network(scene, sites.points, sites.angles, self.network.settings.views).embedding
        angles = torch.full_like(sites.angles, rotation_rad)
        return disk_pixels(scene, sites.points, angles, self.settings.features)

    def vectors(self, features: Tensor, sites: Sites) -> Tensor:
        """The first pass errs differently from the features, so its score is one more dimension."""
        projected = features if self.projection is None else self.projection(features)
        return torch.column_stack([projected, sites.log_odds * self.log_odds_gain])

    def detection_vectors(self, scene: Scene, sites: Sites) -> Tensor:
        """`vectors` of `features`, from fewer views of the trunk where a refiner makes up for the rest."""
        if self.refiner is None or not isinstance(self.network, Trunk):
            return self.vectors(self.features(scene, sites), sites)
        views = self.network(scene, sites.points, sites.angles, self.settings.features.views)
        return affine(torch.cat([views.mean(1), sites.embedding], 1), self.refiner)

    def example_vectors(self, scene: Scene, sites: Sites, features: Tensor) -> Tensor:
        """(m, rotations, d). Only disks change with rotation; the other features average over it."""
        count = self.settings.features.rotations if self.uses_disks else 1
        turned = [self.features(scene, sites, 2 * math.pi * turn / count) for turn in range(1, count)]
        return torch.stack([self.vectors(view, sites) for view in (features, *turned)], 1)


@dataclass(frozen=True, eq=False)
class Model:
    describer: Describer
    max_brightness: float
    passed_log_odds: float
    described_log_odds: float
    examples: Examples
    image_names: tuple[str, ...]

    def funnel(self, scene: Scene) -> Funnel:
        """The points after each stage, up to the candidates."""
        settings, stages = self.describer.settings, self.describer.stages
        keypoints = find_keypoints(scene, settings, stages)
        return find_candidates(scene, keypoints, self.max_brightness, settings, stages)

    def screen(self, scene: Scene, candidates: Tensor) -> Sites:
        """The candidates that the first pass lets through: one view of all, then more of the better ones."""
        sites = self.describer.look(scene, candidates, views=1)
        if self.describer.first_pass is None:
            return sites
        passed = (sites.log_odds >= self.passed_log_odds).nonzero()[:, 0]
        sites = self.describer.look(scene, sites.points[passed], sites.angles[passed])
        radius_nm = self.describer.settings.first_pass.same_within_nm
        return sites.take(
            (gap_to_better(sites.centres, sites.log_odds, radius_nm) > radius_nm).nonzero()[:, 0]
        )

    def is_described(self, sites: Sites) -> Tensor:
        return sites.log_odds >= self.described_log_odds

    def vectors(self, scene: Scene, sites: Sites) -> Tensor:
        """(m, d). Only the promising sites are described; the long shots get an estimate."""
        describer = self.describer
        if describer.estimator is None:
            return describer.detection_vectors(scene, sites)
        vectors = affine(sites.embedding, describer.estimator)
        promising = self.is_described(sites).nonzero()[:, 0]
        if len(promising):
            vectors[promising] = describer.detection_vectors(scene, sites.take(promising))
        return vectors

    def neighbours(self, vectors: Tensor, k: int) -> Neighbours:
        rotations = self.examples.vectors.shape[1]
        found = self.describer.stages.classify(vectors, *self._index, k)
        return found._replace(
            synapse_ids=found.synapse_ids // rotations, background_ids=found.background_ids // rotations
        )

    @property
    def _index(self) -> tuple[Tensor, Tensor]:
        vectors = self.examples.vectors
        return vectors.flatten(0, 1), self.examples.is_synapse.repeat_interleave(vectors.shape[1])

    @property
    def largest_k(self) -> int:
        """The size of the smaller class."""
        synapses = int(self._index[1].sum())
        return min(synapses, len(self._index[1]) - synapses)


def pictures(scene: Scene, points: Tensor) -> Tensor:
    """(m, 3) -> (m, PICTURE_PX, PICTURE_PX) uint8 patches for people to look at."""
    patches = scene.patches(points, PICTURE_PX, PICTURE_NM_PER_PX, torch.eye(2, device=points.device))
    return patches.mul_(220 / LIMIT).add_(140).clamp_(0, 255).byte()
