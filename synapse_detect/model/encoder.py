"""A small network trained on the user's marks: the first pass, and the learned features."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synapse_detect.config import EncoderSettings
from synapse_detect.kernels.convolution import convolve_grey
from synapse_detect.model.network import PatchNetwork
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.orient import view_turns

EMBEDDING = 32
SHIFT_UNIT_NM = 100.0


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
            self.convolutions.append(nn.Conv2d(inputs, outputs, kernel, stride, device="meta"))
            self.add_module(str(depth), self.convolutions[-1])  # As model files name them.
            side = (side - kernel) // stride + 1
        self.embed = nn.Linear(channels[-1] * side**2, EMBEDDING, device="meta")
        self.head = nn.Linear(EMBEDDING, 3, device="meta")

    def forward(self, x: Tensor) -> Tensor:
        """(m, size, size) -> (m, 3 + EMBEDDING): log-odds, the shift to the mark, the embedding."""
        x = convolve_grey(x, self.convolutions[0]).relu_()
        for convolution in self.convolutions[1:]:
            x = convolution(x).relu_()
        x = F.leaky_relu(
            self.embed(x.permute(0, 2, 3, 1).flatten(1)), 0.2
        )  # With so few units, none may die.
        return torch.cat([self.head(x), x], 1)

    def predict(self, scene: Scene, points: Tensor, angles: Tensor, views: int | None = None) -> Prediction:
        """(m, 3) points and their (m,) membrane angles -> the mean over `views`, by default the settings'."""
        turns = view_turns(angles, views or self.settings.views)
        patches = scene.patches(points, self.settings.patch_px, self.settings.nm_per_px, turns[:, 0])
        outputs = self.infer(patches, range(turns.shape[1]))
        outputs[..., 1:3] = shift_nm(outputs, turns)
        mean = outputs.mean(1)
        return Prediction(mean[:, 0], mean[:, 1:3], mean[:, 3:])


def shift_nm(outputs: Tensor, turns: Tensor) -> Tensor:
    """From the network's outputs for turned patches to the way to the mark in the image."""
    return (outputs[..., 1:3, None] * turns).sum(-2) * SHIFT_UNIT_NM
