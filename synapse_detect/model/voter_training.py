"""Train a voter on jittered cubes."""

import torch
from torch import Tensor

from synapse_detect.config import LabelSettings, VoterSettings
from synapse_detect.model.augmentation import augmented
from synapse_detect.model.network_training import Batches, LabelledPoints, train_network
from synapse_detect.model.voter import Voter
from synapse_detect.stages.volume import Volume

BATCHES = Batches(synapses=12, fringe=4, background=16, soiled=2, steps_per_round=8)
JITTER_NM, JITTER_RAD, JITTER_SCALE = 25.0, 0.25, 0.15


def train_voter(
    volume: Volume,
    labelled: LabelledPoints,
    frames: Tensor,
    settings: VoterSettings,
    label: LabelSettings,
    seed: int,
) -> Voter:
    random = torch.Generator(frames.device).manual_seed(seed)
    voter, places = Voter(settings), volume.to_places(labelled.points)

    def jittered(drawn: Tensor, clean: int) -> tuple[Tensor, Tensor, Tensor]:
        move, tilt, flip, zoom = torch.randn(4, *drawn.shape, 3, generator=random, device=drawn.device)
        turns = (
            _rotated(frames[drawn], tilt * JITTER_RAD)
            * (flip.sign() * (zoom * JITTER_SCALE).exp())[..., None]
        )
        cubes = voter.cubes(volume, (places[drawn] + move * JITTER_NM).flatten(0, 1), turns.flatten(0, 1))
        cubes = augmented(cubes.unflatten(0, drawn.shape), clean, settings.nm_per_px[1], random)
        return cubes, turns, labelled.to_mark_nm[drawn] - move * JITTER_NM

    # A large synapse has more candidates, but is no more of a lesson.
    mark = labelled.marks.unique(dim=0, return_inverse=True)[1]
    synapse_odds = labelled.is_synapse / mark.bincount(labelled.is_synapse.float())[mark].clamp(min=1)
    odds = synapse_odds, labelled.is_fringe, labelled.is_background
    return train_network(voter, odds, jittered, BATCHES, settings.steps, label, random)


def _rotated(frames: Tensor, rotations_rad: Tensor) -> Tensor:
    """(..., 3, 3) axes, turned about (..., 3) vectors by their length. Rodrigues' formula."""
    angle = rotations_rad.norm(dim=-1)[..., None, None]
    axis = rotations_rad[..., None, :] / angle.clamp(min=1e-9)
    along = axis * (axis * frames).sum(-1, keepdim=True)
    return along + (frames - along) * angle.cos() + torch.linalg.cross(axis, frames) * angle.sin()
