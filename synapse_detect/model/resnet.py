"""Pretrained features: the first two stages of ResNet-18 (He et al. 2016), frozen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights

from synapse_detect.config import FeatureSettings
from synapse_detect.kernels.convolution import convolve_grey
from synapse_detect.model.network import PatchNetwork, weightless
from synapse_detect.stages.layers import Scene, turn

BLOCKS = ("layer1.0", "layer1.1", "layer2.0", "layer2.1")
BATCH_NORM_EPSILON = 1e-5
# Level and upright by turns, so that the first few already stand for all.
VIEWS = (0, 5, 1, 4, 2, 7, 3, 6)


def fold_resnet18(checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    """A timm or torchvision checkpoint -> the convolutions that `Trunk` needs, with batch norm folded in."""
    norms = {"conv1": "bn1", "layer2.0.downsample.0": "layer2.0.downsample.1"}
    norms |= {f"{block}.conv{n}": f"{block}.bn{n}" for block in BLOCKS for n in (1, 2)}
    checkpoint = {name: part.float() for name, part in checkpoint.items()}
    weights: dict[str, Tensor] = {}
    for convolution, norm in norms.items():
        mean, variance, gain, offset = (
            checkpoint[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")
        )
        weight, bias = fuse_conv_bn_weights(
            checkpoint[f"{convolution}.weight"], None, mean, variance, BATCH_NORM_EPSILON, gain, offset
        )
        weights |= {f"{convolution}.weight": weight.detach(), f"{convolution}.bias": bias.detach()}
    # Grey is the same value in red, green and blue.
    weights["conv1.weight"] = weights["conv1.weight"].sum(1, keepdim=True)
    return weights


class ResidualBlock(nn.Module):
    """`offsets_px` say where each row of its input looks, from the patch's centre."""

    pooling: Tensor

    def __init__(
        self, inputs: int, inner: int, outputs: int, offsets_px: list[float], trim: bool, pooling_px: float
    ) -> None:
        super().__init__()
        stride = 1 + (outputs > inputs)
        self.conv1 = weightless(nn.Conv2d, inputs, inner, 3, stride, 1)
        self.conv2 = weightless(nn.Conv2d, inner, outputs, 3, 1, 1)
        self.downsample: Any = nn.Sequential(
            *[weightless(nn.Conv2d, inputs, outputs, 1, stride)] * (stride > 1)
        )
        self.trims = trim and len(offsets_px) > 4
        self.offsets_px = (offsets_px[1:-1] if self.trims else offsets_px)[::stride]
        profile = (-0.5 * (torch.tensor(self.offsets_px) / pooling_px) ** 2).softmax(0)
        self.register_buffer("pooling", torch.outer(profile, profile).flatten(), persistent=False)

    def trimmed(self, x: Tensor) -> Tensor:
        return x[:, :, 1:-1, 1:-1].contiguous(memory_format=torch.channels_last) if self.trims else x

    def forward(self, x: Tensor) -> Tensor:
        x = self.trimmed(x)
        return self.conv2(self.conv1(x).relu_()).add_(self.downsample(x)).relu_()


class Trunk(PatchNetwork):
    def __init__(self, settings: FeatureSettings, channels: Sequence[tuple[int, int, int]]) -> None:
        """Those that enter each block, lie within it and leave it."""
        super().__init__()
        self.settings, self.conv1 = settings, weightless(nn.Conv2d, 1, channels[0][0], 7)
        # The stem has a stride of 4.
        offsets_px = [at - (settings.patch_px - 1) / 2 for at in range(0, settings.patch_px, 4)]
        self.blocks: list[ResidualBlock] = []
        for number, own in enumerate(channels):
            trim = settings.trim and number % 2 == 1
            self.blocks.append(ResidualBlock(*own, offsets_px, trim, settings.pooling_px))
            offsets_px = self.blocks[-1].offsets_px
        self.layer1, self.layer2 = nn.ModuleList(self.blocks[:2]), nn.ModuleList(self.blocks[2:])

    @classmethod
    def of(cls, settings: FeatureSettings, weights: dict[str, Tensor]) -> "Trunk":
        """As wide as its weights are."""
        shapes = (
            (weights[f"{block}.conv1.weight"].shape, weights[f"{block}.conv2.bias"]) for block in BLOCKS
        )
        return cls(settings, [(first[1], first[0], len(last)) for first, last in shapes]).freeze(weights)

    def stem(self, patches: Tensor) -> Tensor:
        return F.max_pool2d(convolve_grey(patches, self.conv1, 3), 3, 2, 1).relu_()

    def forward(self, x: Tensor) -> Tensor:
        """Each residual block's channels, pooled around the patch's centre."""
        x, pooled = self.stem(x), []
        for block in self.blocks:
            x = block(x)
            pooled.append(block.pooling @ x.permute(0, 2, 3, 1).flatten(1, 2))
        return torch.cat(pooled, 1)

    def patches(self, scene: Scene, points: Tensor, angles: Tensor) -> Tensor:
        return scene.patches(points, self.settings.patch_px, self.settings.nm_per_px, turn(angles))

    def features(self, scene: Scene, points: Tensor, angles: Tensor, views: Sequence[int] = VIEWS) -> Tensor:
        """(m, 3) points and their (m,) membrane angles -> (m, views, channels)."""
        return self.infer(self.patches(scene, points, angles), views)
