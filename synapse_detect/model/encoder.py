"""A small network trained on the user's marks: the first pass, and the learned features."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import EncoderSettings
from synapse_detect.kernels.inference import convolve_grey, fastest_dtype, in_batches
from synapse_detect.stages.label import looks_unmarked
from synapse_detect.stages.layers import Scene, turn
from synapse_detect.stages.orient import view_turns

EMBEDDING = 32
SHIFT_UNIT_NM = 100.0
SYNAPSES_PER_STEP, FRINGE_PER_STEP, BACKGROUND_PER_STEP = 16, 6, 42
STEPS_PER_ROUND = 20
LEARNING_RATE, WEIGHT_DECAY, SHIFT_LOSS_WEIGHT = 8e-3, 0.05, 0.3
JITTER_NM, JITTER_RAD, JITTER_SCALE, JITTER_BRIGHTNESS, JITTER_GAMMA = 22.0, 0.22, 0.22, 0.12, 0.04


class Lesson(NamedTuple):
    """The labelled points that an encoder learns from. The three masks are (m,)."""

    points: Tensor
    angles: Tensor
    to_mark_nm: Tensor
    """(m, 2) from a point to its mark; unused for background."""
    is_synapse: Tensor
    is_fringe: Tensor
    """Near a mark, but not near enough to count as the synapse. These teach only where the mark is."""
    is_background: Tensor


class Verdict(NamedTuple):
    log_odds: Tensor
    to_mark_nm: Tensor
    embedding: Tensor


class Encoder:
    """Unpadded convolutions, the first two of stride 2, then two dense layers."""

    def __init__(self, settings: EncoderSettings, weights: dict[str, Tensor]) -> None:
        self.settings, self.weights = settings, weights
        self._fast_weights = {
            name: _channels_last(weight.to(fastest_dtype(weight.device))) for name, weight in weights.items()
        }

    def __call__(self, scene: Scene, points: Tensor, angles: Tensor, views: int = 1) -> Verdict:
        """(m, 3) points and their (m,) membrane angles -> the verdict, averaged over `views`."""
        turns = view_turns(angles, views)
        patches = scene.patches(points, self.settings.patch_px, self.settings.nm_per_px, turns[:, 0])
        outputs = in_batches(lambda batch: _forward(self._fast_weights, batch), patches, range(views))
        outputs[..., 1:3] = _shift_nm(outputs, turns)
        mean = outputs.mean(1)
        return Verdict(mean[:, 0], mean[:, 1:3], mean[:, 3:])

    @classmethod
    def fit(
        cls, scene: Scene, lesson: Lesson, settings: EncoderSettings, doubt_unmarked: bool, seed: int
    ) -> "Encoder":
        """Train on jittered patches, drawing most often the background that it finds hardest."""
        random = torch.Generator(lesson.points.device).manual_seed(seed)
        weights = _initial_weights(settings, random)
        optimiser = torch.optim.AdamW(
            weights.values(), betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True
        )
        rounds = math.ceil(settings.steps / STEPS_PER_ROUND)
        hardness = lesson.is_background * 0.3
        counts = (SYNAPSES_PER_STEP, FRINGE_PER_STEP, BACKGROUND_PER_STEP)
        near, device = SYNAPSES_PER_STEP + FRINGE_PER_STEP, hardness.device
        truth = torch.repeat_interleave(torch.tensor([1.0, 0, 0]), torch.tensor(counts)).to(device)
        counted = torch.repeat_interleave(torch.tensor([1.0, 0, 1]), torch.tensor(counts)).to(device)
        for done in range(rounds):
            odds = (lesson.is_synapse.float(), lesson.is_fringe + 0.01 * lesson.is_synapse, hardness)
            drawn = torch.cat([_draw(*pair, random) for pair in zip(odds, counts, strict=True)], 1)
            patches, turns, to_mark_nm = _jittered(scene, lesson, drawn, settings, random)
            progress = (done + 0.5) / rounds
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(
                5 * progress, math.cos(math.pi / 2 * progress) ** 2
            )
            log_odds = []
            for step in range(STEPS_PER_ROUND):
                outputs = _forward(weights, patches[step])
                miss_nm = _shift_nm(outputs[:near], turns[step, :near]) - to_mark_nm[step, :near]
                loss = F.binary_cross_entropy_with_logits(outputs[:, 0], truth, counted)
                loss = loss + SHIFT_LOSS_WEIGHT / SHIFT_UNIT_NM * miss_nm.abs().mean()
                loss.backward()
                optimiser.step()
                optimiser.zero_grad()
                log_odds.append(outputs[:, 0].detach())
            synapses, _, background = torch.stack(log_odds).split(counts, 1)
            difficulty = background.sigmoid() + 0.01
            if doubt_unmarked:
                difficulty = difficulty.masked_fill(looks_unmarked(synapses, background), 0.01)
            seen = drawn[:, near:].flatten()
            hardness.scatter_reduce_(
                0, seen, (hardness[seen] + difficulty.flatten()) / 2, "amax", include_self=False
            )
        return cls(settings, {name: weight.detach() for name, weight in weights.items()})


def _forward(weights: dict[str, Tensor], x: Tensor) -> Tensor:
    """(m, size, size) -> (m, 3 + EMBEDDING): log-odds, the shift to the mark, the embedding."""
    x = convolve_grey(x, weights["0.weight"], weights["0.bias"]).relu_()
    for depth in range(1, len(weights) // 2 - 2):
        x = F.conv2d(x, weights[f"{depth}.weight"], weights[f"{depth}.bias"], 2 if depth < 2 else 1).relu_()
    x = F.linear(x.permute(0, 2, 3, 1).flatten(1), weights["embed.weight"], weights["embed.bias"])
    x = F.leaky_relu(x, 0.2)  # With so few units, none may die.
    return torch.cat([F.linear(x, weights["head.weight"], weights["head.bias"]), x], 1)


def _shift_nm(outputs: Tensor, turns: Tensor) -> Tensor:
    return (outputs[..., 1:3, None] * turns).sum(-2) * SHIFT_UNIT_NM


def _channels_last(weight: Tensor) -> Tensor:
    return weight.to(memory_format=torch.channels_last) if weight.ndim == 4 else weight


def _initial_weights(settings: EncoderSettings, random: torch.Generator) -> dict[str, Tensor]:
    channels = [1, settings.width] + [2 * settings.width] * (settings.depth - 1)
    shapes: dict[str, tuple[int, ...]] = {}
    side = settings.patch_px
    for depth, (inputs, outputs) in enumerate(itertools.pairwise(channels)):
        kernel = min(4 if depth == 0 else 3, side)
        shapes[str(depth)] = (outputs, inputs, kernel, kernel)
        side = (side - kernel) // (2 if depth < 2 else 1) + 1
    shapes |= {"embed": (EMBEDDING, channels[-1] * side**2), "head": (3, EMBEDDING)}
    weights = {}
    for name, shape in shapes.items():
        weight = torch.randn(shape, generator=random, device=random.device) / math.prod(shape[1:]) ** 0.5
        weights[f"{name}.weight"] = _channels_last(weight).requires_grad_()
        weights[f"{name}.bias"] = torch.zeros(shape[0], device=random.device, requires_grad=True)
    return weights


def _draw(odds: Tensor, per_step: int, random: torch.Generator) -> Tensor:
    return torch.multinomial(odds, STEPS_PER_ROUND * per_step, True, generator=random).view(-1, per_step)


def _jittered(
    scene: Scene, lesson: Lesson, drawn: Tensor, settings: EncoderSettings, random: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """(steps, batch) indices -> their patches, turns and shifts to the mark, each led by those two axes."""
    index = drawn.flatten()
    noise = torch.randn(10, len(index), generator=random, device=index.device)
    move_y, move_x, tilt, half_turn, mirror, zoom_across, zoom_along, gain, offset, gamma = noise
    move_nm = torch.stack([move_y, move_x], 1) * JITTER_NM
    turns = turn(lesson.angles[index] + tilt * JITTER_RAD + math.pi * (half_turn > 0), mirror.sign())
    # A cleft that is cut at a slant is wider, but no longer.
    turns *= (torch.stack([zoom_across, zoom_along], 1) * JITTER_SCALE).exp()[:, :, None]
    centres = lesson.points[index] + F.pad(move_nm, (1, 0))
    patches = scene.patches(centres, settings.patch_px, settings.nm_per_px, turns)
    patches *= (gain * JITTER_BRIGHTNESS).exp()[:, None, None] + (gamma * JITTER_GAMMA)[
        :, None, None
    ] * patches
    patches += (offset * JITTER_BRIGHTNESS)[:, None, None]
    to_mark_nm = lesson.to_mark_nm[index] - move_nm
    return (
        patches.unflatten(0, drawn.shape),
        turns.unflatten(0, drawn.shape),
        to_mark_nm.unflatten(0, drawn.shape),
    )
