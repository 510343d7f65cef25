"""From candidates in a volume to one vector for each whole synapse."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from synapse_detect.geometry.neighbours import nearest_within
from synapse_detect.model.embedder import Embedded, Embedder, Screened, Wholes
from synapse_detect.model.resnet import VIEWS, Trunk
from synapse_detect.model.voter import Voter
from synapse_detect.stages import votes as voting
from synapse_detect.stages.disk import disk_pixels
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.orient import cleft_frames, membrane_angles
from synapse_detect.stages.sections import has_layer_beside
from synapse_detect.stages.votes import Sites, Votes

# One view of the voter drops a candidate below the first, and settles its weak vote below the second.
LEAST_LOG_ODDS, MORE_VIEWS_LOG_ODDS = -2.0, -1.0
# A vote counts for this much depth of tissue, however far apart the searched layers lie.
VOTE_DEPTH_NM = 60.0
# Many lukewarm votes along a plain membrane must not add up to a synapse.
CONFIDENCE_POWER = 3
VOTES_POWER, LIKELIHOOD_POWER = 0.75, 2
SAME_POINT_NM, CANDIDATE_REACH_NM = 45.0, 900.0


class Described(NamedTuple):
    ids: Tensor
    """(m,) the row of each vote among all candidates."""
    sites: Sites
    vectors: Tensor
    """(s, d) of the sites."""


@dataclass(frozen=True, eq=False)
class WholeEmbedder(Embedder):
    voter: Voter | None = None
    discriminant: tuple[float, float] = (0.0, 0.0)
    """The gain and the offset that turn a vector's first dimension into log-odds."""

    @property
    def uses_disks(self) -> bool:
        return False  # They are turned with the membrane, and so need no rotations.

    def passing(self, scene: Scene, candidates: Tensor) -> Tensor:
        """(m,) bool: what the first pass lets through."""
        log_odds = Embedder.screen(self, scene, candidates, views=range(1)).log_odds
        return log_odds >= self.passed_log_odds

    def vote(
        self, scene: Scene, points: Tensor, least_log_odds: float = LEAST_LOG_ODDS
    ) -> tuple[Tensor, Votes]:
        """The rows of the (m, 3) points that may lie on a synapse, and their votes."""
        assert self.voter is not None
        volume, views = scene.in_depth, self.settings.whole.voter.views
        places = volume.to_places(points)
        frames = cleft_frames(places, volume)
        log_odds, shift_nm, _ = self.voter.predict(volume, places, frames, range(1))
        ids = (log_odds >= least_log_odds).nonzero()[:, 0]
        places, frames, log_odds, shift_nm = places[ids], frames[ids], log_odds[ids], shift_nm[ids]
        if views > 1:
            likely = (log_odds >= MORE_VIEWS_LOG_ODDS).nonzero()[:, 0]
            more = self.voter.predict(volume, places[likely], frames[likely], range(1, views))
            log_odds[likely] = more.log_odds.lerp(log_odds[likely], 1 / views)
            shift_nm[likely] = more.to_mark_nm.lerp(shift_nm[likely], 1 / views)
        spacing_nm = volume.spacing_nm[points[ids, 0].long()]
        depth_nm = spacing_nm * (self.settings.whole.search_nm // spacing_nm).clamp(min=1)
        return ids, Votes(
            places + shift_nm,
            frames[:, 1],
            log_odds.sigmoid() ** CONFIDENCE_POWER * depth_nm / VOTE_DEPTH_NM,
        )

    def describe(self, scene: Scene, candidates: Tensor) -> Described:
        passed = (self.passing(scene, candidates) & has_layer_beside(scene, candidates)).nonzero()[:, 0]
        ids, votes = self.vote(scene, candidates[passed])
        sites = voting.pool(votes, self.settings.whole.least_votes)
        screened = self.screen(scene, scene.in_depth.to_points(sites.places))
        return Described(passed[ids], sites, self.detection_vectors(scene, screened))

    def embed(self, scene: Scene, candidates: Tensor) -> Embedded:
        return self.gather(scene, self.describe(scene, candidates))

    def gather(self, scene: Scene, described: Described) -> Embedded:
        """Join the sites into synapses. Each gets the mean of its sites' vectors."""
        (ids, sites, vectors), volume = described, scene.in_depth
        likelihood = (vectors[:, 0] * self.discriminant[0] + self.discriminant[1]).sigmoid() + 1e-4
        weights = sites.votes**VOTES_POWER * likelihood**LIKELIHOOD_POWER
        owners, leaders, support = voting.join(sites, weights, self.settings.whole.crowding)
        places, count = sites.places[leaders], len(leaders)
        places = places + voting.mean_by(owners, sites.places - places[owners], weights.sqrt(), count)

        has_site = sites.owners >= 0
        ids, site = ids[has_site], sites.owners[has_site]
        first_ids = torch.zeros_like(leaders).scatter_reduce_(
            0, owners[site], ids, "amin", include_self=False
        )
        centres = volume.to_points(places)
        below_layer_nm = places[:, 0] - volume.to_places(centres)[:, 0]
        wholes = Wholes(support, below_layer_nm)
        return Embedded(first_ids, centres, voting.mean_by(owners, vectors, weights, count), wholes)

    def screen(
        self, scene: Scene, points: Tensor, angles: Tensor | None = None, views: range | None = None
    ) -> Screened:
        """The first pass has no part in a site's vector."""
        angles = membrane_angles(points, scene.smoothed) if angles is None else angles
        return Screened(points, angles, torch.zeros_like(angles), points, points[:, :0])

    def features(self, scene: Scene, screened: Screened, rotation_rad: float = 0.0) -> Tensor:
        if self.stages.features is None and self.settings.features.kind == "learned":
            assert self.voter is not None
            places = (volume := scene.in_depth).to_places(screened.points)
            return self.voter.predict(volume, places, cleft_frames(places, volume), range(8)).embedding
        return self._over_layers(scene, screened, self.network)

    def quick_features(self, scene: Scene, screened: Screened) -> Tensor:
        return self._over_layers(scene, screened, self.slim)

    def _over_layers(self, scene: Scene, screened: Screened, network: object) -> Tensor:
        """The mean over layers above and below. A trunk takes another view in each."""
        volume, whole = scene.in_depth, self.settings.whole
        places, angles = volume.to_places(screened.points), screened.angles

        def in_layer(number: int) -> Tensor:
            step_nm = (number - (whole.feature_layers - 1) / 2) * whole.feature_step_nm
            points = volume.to_points(torch.column_stack([places[:, 0] + step_nm, places[:, 1:]]))
            if self.stages.features is not None:
                return self.stages.features(scene, points, angles)
            if isinstance(network, Trunk):
                return network.features(scene, points, angles, [VIEWS[number % len(VIEWS)]])[:, 0]
            return disk_pixels(scene, points, angles, self.settings.features)

        return torch.stack([in_layer(number) for number in range(whole.feature_layers)]).mean(0)

    def click_vectors(self, scene: Scene, clicks: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """A click on a detection stands for all of it, and any other for the site that it would be."""
        screened, volume = self.screen(scene, clicks), scene.in_depth
        vectors, places = self.vectors(self.features(scene, screened), screened), volume.to_places(clicks)
        is_near = nearest_within(
            volume.to_places(candidates), places, CANDIDATE_REACH_NM, in_depth=True
        ).is_found
        found = self.embed(scene, candidates[is_near])
        own = nearest_within(places, volume.to_places(found.centres), SAME_POINT_NM, in_depth=True)
        vectors[own.is_found] = found.vectors[own.at[own.is_found]]
        return vectors[:, None], clicks
