"""Pretrained features: the first two stages of ResNet-18 (He et al. 2016), frozen."""

import torch
from torch import Tensor
from torch.nn import functional as F

from synapse_detect.config import FeatureSettings
from synapse_detect.kernels.inference import convolve_grey, fastest_dtype, in_batches
from synapse_detect.stages.layers import Scene, turn

BLOCK_STRIDES = {"layer1.0": 1, "layer1.1": 1, "layer2.0": 2, "layer2.1": 1}
BATCH_NORM_EPSILON = 1e-5
# Level and upright by turns, so that the first few already stand for all.
VIEWS = (0, 5, 1, 4, 2, 7, 3, 6)


def fold_resnet18(checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    """A timm or torchvision checkpoint -> the convolutions that `Trunk` needs, with batch norm folded in."""
    norms = {"conv1": "bn1", "layer2.0.downsample.0": "layer2.0.downsample.1"}
    norms |= {f"{block}.conv{n}": f"{block}.bn{n}" for block in BLOCK_STRIDES for n in (1, 2)}
    weights = {}
    for convolution, norm in norms.items():
        mean, variance = checkpoint[f"{norm}.running_mean"], checkpoint[f"{norm}.running_var"]
        gain = checkpoint[f"{norm}.weight"] / (variance + BATCH_NORM_EPSILON).sqrt()
        weights[f"{convolution}.weight"] = checkpoint[f"{convolution}.weight"] * gain[:, None, None, None]
        weights[f"{convolution}.bias"] = checkpoint[f"{norm}.bias"] - mean * gain
    # Grey is the same value in red, green and blue.
    weights["conv1.weight"] = weights["conv1.weight"].sum(1, keepdim=True)
    return weights


class Trunk:
    def __init__(self, settings: FeatureSettings, weights: dict[str, Tensor]) -> None:
        self.settings, self.weights = settings, weights
        device = weights["conv1.weight"].device
        dtype = fastest_dtype(device)
        self._convolutions = {
            name: (weight.to(dtype, memory_format=torch.channels_last), weights[f"{name}.bias"].to(dtype))
            for key, weight in weights.items()
            if (name := key.removesuffix(".weight")) != key
        }
        # Follow where each cell looks, from the patch's centre. The stem has a stride of 4.
        offsets_px = torch.arange(0, settings.patch_px, 4, device=device) - (settings.patch_px - 1) / 2
        self._blocks = []
        for block, stride in BLOCK_STRIDES.items():
            trims = settings.trim and block.endswith(".1") and len(offsets_px) > 4
            offsets_px = (offsets_px[1:-1] if trims else offsets_px)[::stride]
            profile = (-0.5 * (offsets_px / settings.pooling_px) ** 2).softmax(0)
            self._blocks.append((block, stride, trims, torch.outer(profile, profile).flatten().to(dtype)))

    def __call__(self, scene: Scene, points: Tensor, angles: Tensor, views: int = len(VIEWS)) -> Tensor:
        """(m, 3) points and their (m,) membrane angles -> (m, views, 384)."""
        patches = scene.patches(points, self.settings.patch_px, self.settings.nm_per_px, turn(angles))
        return in_batches(self._forward, patches, VIEWS[:views])

    def _forward(self, x: Tensor) -> Tensor:
        """Each residual block's channels, pooled around the patch's centre."""
        convolution = self._convolutions
        x = F.max_pool2d(convolve_grey(x, *convolution["conv1"], 3), 3, 2, 1).relu_()
        pooled = []
        for block, stride, trims, pooling in self._blocks:
            if trims:
                x = x[:, :, 1:-1, 1:-1].contiguous(memory_format=torch.channels_last)
            shortcut = x if stride == 1 else F.conv2d(x, *convolution[f"{block}.downsample.0"], stride)
            x = F.conv2d(x, *convolution[f"{block}.conv1"], stride, 1).relu_()
            x = F.conv2d(x, *convolution[f"{block}.conv2"], 1, 1).add_(shortcut).relu_()
            pooled.append(pooling @ x.permute(0, 2, 3, 1).flatten(1, 2))
        return torch.cat(pooled, 1)
