"""Train a small network on labelled points: whether each is a synapse, and the way to its mark."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights

from synapse_detect.config import LabelSettings
from synapse_detect.kernels.graphs import Replayed, can_record
from synapse_detect.model.encoder import SHIFT_UNIT_NM, Encoder, shift_nm
from synapse_detect.model.voter import Voter
from synapse_detect.stages.label import looks_unmarked

LEARNING_RATE, WEIGHT_DECAY, SHIFT_LOSS_WEIGHT = 8e-3, 0.05, 0.3
FIRST_HARDNESS, LEAST_HARDNESS = 0.3, 0.01
INITIAL_GAIN = 0.58


class LabelledPoints(NamedTuple):
    """What a model learns from. The masks are (m,)."""

    points: Tensor
    angles: Tensor
    to_mark_nm: Tensor
    """(m, 3) z, y and x from a point to its mark; unused for background."""
    is_synapse: Tensor
    is_fringe: Tensor
    """Near a mark, but not near enough to count as the synapse. These teach only where the mark is."""
    is_background: Tensor
    is_users: Tensor
    """The user placed it, so its label is never doubted."""
    marks: Tensor
    """(m, 3) the point of its mark; unused for background."""

    def take(self, index: Tensor) -> "LabelledPoints":
        return LabelledPoints(*(values[index] for values in self))


class Batches(NamedTuple):
    """How many of each kind a step sees, and the steps whose patches are made together."""

    synapses: int
    fringe: int
    background: int
    soiled: int
    """Of the background."""
    steps_per_round: int


Jitter = Callable[[Tensor, int], tuple[Tensor, Tensor, Tensor]]
"""(steps, batch) indices, and where the soiled ones begin -> their patches, turns and shifts to the mark."""


def train_network[Network: (Encoder, Voter)](
    network: Network,
    odds: tuple[Tensor, Tensor, Tensor],
    jittered: Jitter,
    batches: Batches,
    steps: int,
    label: LabelSettings,
    random: torch.Generator,
) -> Network:
    """`odds` are those of being drawn as each kind. The background's then follow how hard it turns out."""
    _initialise(network, random)
    rounds, counts = math.ceil(steps / batches.steps_per_round), list(batches[:3])
    hardness = odds[2].double() * FIRST_HARDNESS
    # In float64 the order in which a GPU sums the odds changes no draw.
    odds = (odds[0].double(), (odds[1] + 0.01 * odds[0]).double(), hardness)
    near, clean = batches.synapses + batches.fringe, sum(counts) - batches.soiled * label.dirt
    learn = _learner(network, batches, random.device)
    for done in range(rounds):
        drawn = torch.cat([_draw(*pair, batches, random) for pair in zip(odds, counts, strict=True)], 1)
        progress = (done + 0.5) / rounds
        rate = LEARNING_RATE * min(5 * progress, math.cos(math.pi / 2 * progress) ** 2)
        synapses, _, background = learn(rate, *jittered(drawn, clean)).split(counts, 1)
        difficulty = background.sigmoid() + LEAST_HARDNESS
        if label.doubt_unmarked:
            difficulty = difficulty.masked_fill(looks_unmarked(synapses, background), LEAST_HARDNESS)
        seen, difficulty = drawn[:, near:clean].flatten(), difficulty[:, : clean - near]
        hardness.scatter_reduce_(
            0, seen, (hardness[seen] + difficulty.flatten()) / 2, "amax", include_self=False
        )
    _fold_norms(network)
    return network.freeze(network.state_dict())


def _learner(network: Encoder | Voter, batches: Batches, device: torch.device) -> Callable[..., Tensor]:
    """From a learning rate and a round's `Jitter` to its (steps, batch) log-odds, learning as it goes."""
    rate = torch.zeros((), device=device)
    optimiser = torch.optim.AdamW(
        network.parameters(),
        rate,
        betas=(0.9, 0.99),
        weight_decay=WEIGHT_DECAY,
        fused=True,
        capturable=can_record(device),
    )
    near, counts = batches.synapses + batches.fringe, torch.tensor(batches[:3])
    truth, counted = torch.tensor([[1.0, 0, 0], [1, 0, 1]]).repeat_interleave(counts, 1).to(device)

    def steps(patches: Tensor, turns: Tensor, to_mark_nm: Tensor) -> Tensor:
        log_odds = []
        for step in range(batches.steps_per_round):
            outputs = network(patches[step])
            miss_nm = shift_nm(outputs[:near], turns[step, :near]) - to_mark_nm[step, :near]
            loss = F.binary_cross_entropy_with_logits(outputs[:, 0], truth, counted)
            loss = loss + SHIFT_LOSS_WEIGHT / SHIFT_UNIT_NM * miss_nm.abs().mean()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            log_odds.append(outputs[:, 0].detach())
        return torch.stack(log_odds)

    replayed = Replayed(steps)

    def learn(new_rate: float, *jittered: Tensor) -> Tensor:
        rate.fill_(new_rate)
        # Otherwise the backward passes of all folds would queue for one thread.
        with torch.autograd.set_multithreading_enabled(False):
            return replayed(*jittered)

    return learn


def _draw(odds: Tensor, per_step: int, batches: Batches, random: torch.Generator) -> Tensor:
    count = batches.steps_per_round * per_step
    return torch.multinomial(odds, count, True, generator=random).view(-1, per_step)


def _initialise(network: Encoder | Voter, random: torch.Generator) -> None:
    """Random weights, and a batch norm after each convolution, with which so short a training gets far."""
    weights = {}
    for name, part in network.state_dict().items():
        weights[name] = torch.zeros(part.shape, device=random.device)
        if part.ndim > 1:
            weights[name].normal_(generator=random).mul_(INITIAL_GAIN / math.prod(part.shape[1:]) ** 0.5)
    network.load_state_dict(weights, assign=True)
    norm = nn.BatchNorm3d if isinstance(network, Voter) else nn.BatchNorm2d
    network.norms = nn.ModuleList(
        norm(len(layer.weight), momentum=0.03, device=random.device) for layer in network.convolutions
    )
    network.to(random.device, memory_format=network.memory_format)  # type: ignore[call-overload]


def _fold_norms(network: Encoder | Voter) -> None:
    norms: Any = network.norms
    for layer, norm in zip(network.convolutions, norms, strict=True):
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        layer.weight, layer.bias = fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)
    network.norms = nn.ModuleList(nn.Identity() for _ in network.convolutions)
