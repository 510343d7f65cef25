"""Fit the networks that find whole synapses, and turn labelled candidates into labelled sites."""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from synapse_detect.geometry.neighbours import nearest_within
from synapse_detect.model.embedder import Embedder
from synapse_detect.model.encoder_training import train_encoder
from synapse_detect.model.examples import Examples
from synapse_detect.model.fitting import fit_examples, shuffled, with_trunks
from synapse_detect.model.network_training import LabelledPoints
from synapse_detect.model.pretrained import Backbone
from synapse_detect.model.voter_training import train_voter
from synapse_detect.model.whole import LEAST_LOG_ODDS, WholeEmbedder
from synapse_detect.stages import votes as voting
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.orient import cleft_frames, membrane_angles

# Beyond these, more examples cost time and memory and add little.
MOST_SYNAPSE_SITES, MOST_BACKGROUND_CANDIDATES = 600, 40_000
BACKGROUND_SITES, EASY_SHARE = 800, 0.03
# The log-odds that the mean synapse gets, and the mean background the opposite.
TYPICAL_LOG_ODDS = 2.5


def fit(
    scene: Scene,
    labelled: LabelledPoints,
    embedder: WholeEmbedder,
    backbone: Backbone | None,
    locate: Callable[[Tensor], pd.DataFrame],
) -> tuple[Embedder, Examples]:
    settings, volume = embedder.settings, scene.in_depth
    if settings.first_pass.enabled:
        encoder = train_encoder(scene, labelled, settings.first_pass.encoder, settings.label, settings.seed)
        log_odds = encoder.predict(scene, labelled.points, labelled.angles, views=range(1)).log_odds
        passed = log_odds[~labelled.is_users].sort(descending=True).values
        cut_off = float(passed[int(settings.whole.passed_share * (len(passed) - 1))]) if len(passed) else 0.0
        embedder = replace(embedder, first_pass=encoder, passed_log_odds=cut_off)
        # The voter only ever meets what passes, but a little of the rest keeps it sane on other tissue.
        is_easy = torch.arange(len(log_odds), device=log_odds.device) % round(1 / EASY_SHARE) == 0
        labelled = labelled.take((log_odds >= cut_off) | labelled.is_synapse | labelled.is_users | is_easy)
    is_certain = ~labelled.is_background | labelled.is_users
    background = shuffled(~is_certain, settings.seed)[:MOST_BACKGROUND_CANDIDATES]
    labelled = labelled.take(torch.cat([is_certain.nonzero()[:, 0], background]))

    frames = cleft_frames(volume.to_places(labelled.points), volume)
    voter = train_voter(volume, labelled, frames, settings.whole.voter, settings.label, settings.seed + 1)
    embedder = with_trunks(replace(embedder, voter=voter), backbone)
    sites, votes = _labelled_sites(scene, labelled, embedder)
    fitted, examples = fit_examples(scene, sites, votes, embedder, None, locate, BACKGROUND_SITES)
    assert isinstance(fitted, WholeEmbedder)
    synapse, other = (
        float(examples.vectors[examples.is_synapse == kind, 0, 0].mean()) for kind in (True, False)
    )
    gain = 2 * TYPICAL_LOG_ODDS / max(synapse - other, 1e-6)
    return replace(fitted, discriminant=(gain, -gain * (synapse + other) / 2)), examples


def _labelled_sites(
    scene: Scene, labelled: LabelledPoints, embedder: WholeEmbedder
) -> tuple[LabelledPoints, Tensor]:
    """The user's points, and the places that candidates vote for; with how many votes each has."""
    volume, seed = scene.in_depth, embedder.settings.seed
    users = labelled.take(labelled.is_users)
    room = max(MOST_SYNAPSE_SITES - int(users.is_synapse.sum()), 0)
    synapses = labelled.take(shuffled(labelled.is_synapse & ~labelled.is_users, seed)[:room])
    synapses = synapses._replace(
        points=volume.to_points(embedder.vote(scene, synapses.points, -torch.inf)[1].targets)
    )

    background = labelled.take(labelled.is_background & ~labelled.is_users)
    ids, votes = embedder.vote(scene, background.points, LEAST_LOG_ODDS - 3)
    sites = voting.pool(votes, 0)
    # A vote may lead from the background on to a synapse.
    marks = volume.to_places(users.points[users.is_synapse])
    reach_nm = embedder.settings.whole.background_beyond_nm
    is_far = ~nearest_within(sites.places, marks, reach_nm, in_depth=True).is_found
    voted = background.take(ids[:1].expand(int(is_far.sum())))._replace(
        points=volume.to_points(sites.places[is_far])
    )
    unvoted = background.take(shuffled(background.is_background, seed)[: BACKGROUND_SITES // 8])

    parts = LabelledPoints(*map(torch.cat, zip(users, synapses, unvoted, voted, strict=True)))
    counts = torch.nn.functional.pad(sites.votes[is_far], (len(parts.points) - len(voted.points), 0))
    return parts._replace(angles=membrane_angles(parts.points, scene.smoothed)), counts
