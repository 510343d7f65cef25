"""A narrower trunk that imitates the pretrained one on the user's tissue, for detection.

Grey patches of one tissue need few of ImageNet's channels. So each layer keeps those from which the rest are
best predicted, and is fitted by least squares to what the full trunk computes (He, Zhang and Sun 2017).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synapse_detect.model.projection import ridge_regression
from synapse_detect.model.resnet import BLOCKS, Trunk
from synapse_detect.stages.layers import Scene
from synapse_detect.stages.orient import membrane_angles

# For each block, the channels between its two convolutions and those that it passes on. The trunk has 64
# of each in the first two, and 128 in the others.
INNER_CHANNELS, OUTER_CHANNELS = (32, 32, 48, 48), (48, 48, 96, 96)
PATCHES, DARKEST_SHARE = 256, 0.25
MOST_CELLS, RIDGE = 12_000, 1e-3


@torch.no_grad()
def slimmed(trunk: Trunk, scene: Scene, keypoints: Tensor) -> Trunk:
    """It learns from the darker of the (m, 3) keypoints, so no mark has a part in it."""
    darkest = scene.smoothed.at(keypoints).argsort(stable=True)
    share = torch.linspace(0, DARKEST_SHARE, PATCHES, device=keypoints.device)
    points = keypoints[darkest[(share * len(darkest)).long()]]
    patches = trunk.patches(scene, points, membrane_angles(points, scene.smoothed))
    maps = [trunk.stem(patches)]
    for block in trunk.blocks:
        maps.append(block(maps[-1]))

    # Shortcuts add channel to channel, so a whole stage keeps the same ones.
    first, second = (
        _telling_channels(torch.cat(list(map(_cells, stage))), count)
        for stage, count in ((maps[:3], OUTER_CHANNELS[0]), (maps[3:], OUTER_CHANNELS[2]))
    )
    weights = {f"conv1.{name}": part[first] for name, part in trunk.conv1.named_parameters()}

    def imitate(name: str, layer: nn.Conv2d, inputs: Tensor, wanted: Tensor) -> Tensor:
        weights[f"{name}.weight"], weights[f"{name}.bias"] = fitted = _fitted(layer, inputs, wanted)
        return F.conv2d(inputs, *fitted, layer.stride, layer.padding)

    slim = maps[0][:, first]
    for number, (name, block) in enumerate(zip(BLOCKS, trunk.blocks, strict=True)):
        full, slim, kept = block.trimmed(maps[number]), block.trimmed(slim), first if number < 2 else second
        inner, shortcut = block.conv1(full), block.downsample(full)[:, kept]
        readers = block.conv2.weight.transpose(0, 1).flatten(1)
        chosen = _telling_channels(_cells(inner.relu()), INNER_CHANNELS[number], readers)
        slim_inner = imitate(f"{name}.conv1", block.conv1, slim, inner[:, chosen]).relu()
        for layer in block.downsample:
            slim = imitate(f"{name}.downsample.0", layer, slim, shortcut)
        wanted = block.conv2(inner.relu())[:, kept] + shortcut - slim
        slim = (imitate(f"{name}.conv2", block.conv2, slim_inner, wanted) + slim).relu()
    return Trunk.of(trunk.settings, weights)


def _cells(maps: Tensor) -> Tensor:
    """(m, channels, h, w) -> (m h w, channels)."""
    return maps.movedim(1, -1).flatten(0, -2)


def _telling_channels(cells: Tensor, count: int, readers: Tensor | None = None) -> list[int]:
    """One by one, the channel that explains most of what is left, as (channels, n) `readers` weigh that."""
    left = cells.T.cov().cpu().double()
    readers = torch.eye(len(left)) if readers is None else readers.cpu()
    importance, floor = (readers @ readers.T).double(), 1e-6 * left.diagonal().max() + 1e-30
    chosen: list[int] = []
    for _ in range(count):
        gains = ((left @ importance) * left).sum(1) / (left.diagonal() + floor)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        left = left - torch.outer(left[best], left[best]) / (left[best, best] + floor)
    return sorted(chosen)


def _fitted(layer: nn.Conv2d, inputs: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a convolution like `layer` that comes nearest to `wanted`."""
    side, stride = layer.kernel_size[0], layer.stride[0]
    windows = F.pad(inputs, (side // 2,) * 4).unfold(2, side, stride).unfold(3, side, stride)
    windows = windows.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(0, 2)
    step = -(-len(windows) // MOST_CELLS)
    line = ridge_regression(windows[::step], _cells(wanted)[::step], RIDGE).float()
    return line[:-1].T.reshape(-1, inputs.shape[1], side, side), line[-1]
