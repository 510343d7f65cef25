"""A small network trained on the user's marks: the first pass, and the learned features."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synapse_detect.config import EncoderSettings
from synapse_detect.kernels.convolution import convolve_grey
from synapse_detect.model.network import PatchNetwork, weightless
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.orient import view_turns

EMBEDDING = 32
SHIFT_UNIT_NM = 100.0
PATCHES_AT_ONCE = {"cpu": 8192, "cuda": 262_144}


class Prediction(NamedTuple):
    log_odds: Tensor
    to_mark_nm: Tensor
    embedding: Tensor


class Encoder(PatchNetwork):
    """Unpadded convolutions, the first two of stride 2, then two dense layers."""

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        self.settings, side = settings, settings.patch_px
        channels = [1, settings.width] + [2 * settings.width] * (settings.depth - 1)
        self.convolutions = []
        for depth, (inputs, outputs) in enumerate(itertools.pairwise(channels)):
            kernel, stride = min(4 if depth == 0 else 3, side), 2 if depth < 2 else 1
            self.convolutions.append(weightless(nn.Conv2d, inputs, outputs, kernel, stride))
            self.add_module(str(depth), self.convolutions[-1])  # As model files name them.
            side = (side - kernel) // stride + 1
        self.norms = nn.ModuleList(nn.Identity() for _ in self.convolutions)
        self.embed = weightless(nn.Linear, channels[-1] * side**2, EMBEDDING)
        self.head = weightless(nn.Linear, EMBEDDING, 3)

    def forward(self, x: Tensor) -> Tensor:
        """(m, size, size) -> (m, 3 + EMBEDDING): log-odds, the shift to the mark, the embedding."""
        for number, (convolution, norm) in enumerate(zip(self.convolutions, self.norms, strict=True)):
            x = norm(convolution(x) if number else convolve_grey(x, convolution)).relu_()
        # With so few units, none may die.
        x = F.leaky_relu(self.embed(x.permute(0, 2, 3, 1).flatten(1)), 0.2)
        return torch.cat([self.head(x), x], 1)

    def predict(self, scene: Scene, points: Tensor, angles: Tensor, views: range | None = None) -> Prediction:
        """(m, 3) points and their (m,) membrane angles -> the mean over `views`, by default the settings'."""
        views = views or range(self.settings.views)
        turns = view_turns(angles, views.stop)
        size, count = (self.settings.patch_px, self.settings.nm_per_px), PATCHES_AT_ONCE[points.device.type]
        batches = zip(points.split(count), turns[:, 0].split(count), strict=True)
        outputs = torch.cat([self.infer(scene.patches(at, *size, turn), views) for at, turn in batches])
        outputs[..., 1:3] = shift_nm(outputs, turns[:, views.start :])
        mean = outputs.mean(1)
        return Prediction(mean[:, 0], mean[:, 1:3], mean[:, 3:])


def shift_nm(outputs: Tensor, turns: Tensor) -> Tensor:
    """From the network's outputs for turned patches to the way to the mark in the image."""
    return (outputs[..., 1 : 1 + turns.shape[-1], None] * turns).sum(-2) * SHIFT_UNIT_NM
