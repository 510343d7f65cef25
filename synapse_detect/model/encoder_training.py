"""Train an encoder on jittered patches of single layers."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import EncoderSettings, LabelSettings
from synapse_detect.model.augmentation import augmented
from synapse_detect.model.encoder import Encoder
from synapse_detect.model.network_training import Batches, LabelledPoints, train_network
from synapse_detect.stages.layers import Scene, turn

BATCHES = Batches(synapses=16, fringe=6, background=42, soiled=3, steps_per_round=20)
JITTER_NM, JITTER_RAD, JITTER_SCALE = 22.0, 0.22, 0.22


def train_encoder(
    scene: Scene, labelled: LabelledPoints, settings: EncoderSettings, label: LabelSettings, seed: int
) -> Encoder:
    random = torch.Generator(labelled.points.device).manual_seed(seed)

    def jittered(drawn: Tensor, clean: int) -> tuple[Tensor, Tensor, Tensor]:
        noise = torch.randn(7, *drawn.shape, generator=random, device=drawn.device)
        tilt, half_turn, mirror = noise[2:5]
        move_nm, zooms = noise[:2].movedim(0, -1) * JITTER_NM, noise[5:].movedim(0, -1) * JITTER_SCALE
        turns = turn(labelled.angles[drawn] + tilt * JITTER_RAD + math.pi * (half_turn > 0), mirror.sign())
        # A cleft that is cut at a slant is wider, but no longer.
        turns *= zooms.exp()[..., None]
        centres = (labelled.points[drawn] + F.pad(move_nm, (1, 0))).flatten(0, 1)
        patches = scene.patches(centres, settings.patch_px, settings.nm_per_px, turns.flatten(0, 1))
        patches = augmented(patches.unflatten(0, drawn.shape), clean, settings.nm_per_px, random)
        return patches, turns, labelled.to_mark_nm[drawn, 1:] - move_nm

    odds = labelled.is_synapse, labelled.is_fringe, labelled.is_background
    return train_network(Encoder(settings), odds, jittered, BATCHES, settings.steps, label, random)
