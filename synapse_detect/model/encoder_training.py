"""Train an encoder on labelled points."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import EncoderSettings, LabelSettings
from synapse_detect.model.augmentation import reimaged, soiled
from synapse_detect.model.encoder import SHIFT_UNIT_NM, Encoder, shift_nm
from synapse_detect.stages.label import looks_unmarked
from synapse_detect.stages.layers import Scene, turn

SYNAPSES_PER_STEP, FRINGE_PER_STEP, BACKGROUND_PER_STEP = 16, 6, 42
SOILED_PER_STEP = 3  # Of the background.
STEPS_PER_ROUND = 20
LEARNING_RATE, WEIGHT_DECAY, SHIFT_LOSS_WEIGHT = 8e-3, 0.05, 0.3
JITTER_NM, JITTER_RAD, JITTER_SCALE = 22.0, 0.22, 0.22


class LabelledPoints(NamedTuple):
    """What a model learns from. The masks are (m,)."""

    points: Tensor
    angles: Tensor
    to_mark_nm: Tensor
    """(m, 2) from a point to its mark; unused for background."""
    is_synapse: Tensor
    is_fringe: Tensor
    """Near a mark, but not near enough to count as the synapse. These teach only where the mark is."""
    is_background: Tensor
    is_users: Tensor
    """The user placed it, so its label is never doubted."""


def train_encoder(
    scene: Scene, labelled: LabelledPoints, settings: EncoderSettings, label: LabelSettings, seed: int
) -> Encoder:
    """Train on jittered patches, drawing most often the background that it finds hardest."""
    random = torch.Generator(labelled.points.device).manual_seed(seed)
    encoder = _untrained(settings, random)
    optimiser = torch.optim.AdamW(
        encoder.parameters(), betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True
    )
    rounds = math.ceil(settings.steps / STEPS_PER_ROUND)
    hardness = labelled.is_background * 0.3
    counts = (SYNAPSES_PER_STEP, FRINGE_PER_STEP, BACKGROUND_PER_STEP)
    near, device = SYNAPSES_PER_STEP + FRINGE_PER_STEP, hardness.device
    truth = torch.repeat_interleave(torch.tensor([1.0, 0, 0]), torch.tensor(counts)).to(device)
    counted = torch.repeat_interleave(torch.tensor([1.0, 0, 1]), torch.tensor(counts)).to(device)
    clean = sum(counts) - SOILED_PER_STEP * label.dirt
    for done in range(rounds):
        odds = (labelled.is_synapse.float(), labelled.is_fringe + 0.01 * labelled.is_synapse, hardness)
        drawn = torch.cat([_draw(*pair, random) for pair in zip(odds, counts, strict=True)], 1)
        patches, turns, to_mark_nm = _jittered(scene, labelled, drawn, clean, settings, random)
        progress = (done + 0.5) / rounds
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(
            5 * progress, math.cos(math.pi / 2 * progress) ** 2
        )
        log_odds = []
        for step in range(STEPS_PER_ROUND):
            outputs = encoder(patches[step])
            miss_nm = shift_nm(outputs[:near], turns[step, :near]) - to_mark_nm[step, :near]
            loss = F.binary_cross_entropy_with_logits(outputs[:, 0], truth, counted)
            loss = loss + SHIFT_LOSS_WEIGHT / SHIFT_UNIT_NM * miss_nm.abs().mean()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            log_odds.append(outputs[:, 0].detach())
        synapses, _, background = torch.stack(log_odds).split(counts, 1)
        difficulty = background.sigmoid() + 0.01
        if label.doubt_unmarked:
            difficulty = difficulty.masked_fill(looks_unmarked(synapses, background), 0.01)
        seen, difficulty = drawn[:, near:clean].flatten(), difficulty[:, : clean - near]
        hardness.scatter_reduce_(
            0, seen, (hardness[seen] + difficulty.flatten()) / 2, "amax", include_self=False
        )
    return encoder.freeze(encoder.state_dict())


def _untrained(settings: EncoderSettings, random: torch.Generator) -> Encoder:
    encoder, weights = Encoder(settings), {}
    for name, part in encoder.state_dict().items():
        weights[name] = torch.zeros(part.shape, device=random.device)
        if part.ndim > 1:
            weights[name].normal_(generator=random).div_(math.prod(part.shape[1:]) ** 0.5)
    encoder.load_state_dict(weights, assign=True)
    return encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _draw(odds: Tensor, per_step: int, random: torch.Generator) -> Tensor:
    return torch.multinomial(odds, STEPS_PER_ROUND * per_step, True, generator=random).view(-1, per_step)


def _jittered(
    scene: Scene,
    labelled: LabelledPoints,
    drawn: Tensor,
    clean: int,
    settings: EncoderSettings,
    random: torch.Generator,
) -> tuple[Tensor, Tensor, Tensor]:
    """(steps, batch) indices -> their patches, turns and shifts to the mark, each led by those two axes.

    Those of each batch from `clean` on are soiled.
    """
    index = drawn.flatten()
    noise = torch.randn(7, len(index), generator=random, device=index.device)
    move_y, move_x, tilt, half_turn, mirror, zoom_across, zoom_along = noise
    move_nm = torch.stack([move_y, move_x], 1) * JITTER_NM
    turns = turn(labelled.angles[index] + tilt * JITTER_RAD + math.pi * (half_turn > 0), mirror.sign())
    # A cleft that is cut at a slant is wider, but no longer.
    turns *= (torch.stack([zoom_across, zoom_along], 1) * JITTER_SCALE).exp()[:, :, None]
    centres = labelled.points[index] + F.pad(move_nm, (1, 0))
    patches = scene.patches(centres, settings.patch_px, settings.nm_per_px, turns)
    patches = patches.unflatten(0, drawn.shape)
    dirty = soiled(patches[:, clean:].flatten(0, 1), settings.nm_per_px, random)
    patches[:, clean:] = dirty.view_as(patches[:, clean:])
    patches = reimaged(patches.flatten(0, 1), settings.nm_per_px, random)
    to_mark_nm = labelled.to_mark_nm[index] - move_nm
    return (
        patches.unflatten(0, drawn.shape),
        turns.unflatten(0, drawn.shape),
        to_mark_nm.unflatten(0, drawn.shape),
    )
