"""Read blocks of images into the scenes that the stages look at."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from synapse_detect.config import Settings
from synapse_detect.geometry.blocks import Block
from synapse_detect.io.images import Image
from synapse_detect.stages.chain import Stages, make_scene
from synapse_detect.stages.layers import Layers, Scene


def read_blocks(images: Sequence[Image], blocks: Iterable[Block], device: torch.device) -> list[Tensor]:
    """Each block's pixels on the device, in their stored type. Blocks of one layer are read as one window."""
    pixels = []
    for (image, z), group in itertools.groupby(blocks, lambda block: block[:2]):
        members = list(group)
        top, left = members[0].rows.start, members[0].columns.start
        window = images[image].read(
            z, slice(top, members[-1].rows.stop), slice(left, members[-1].columns.stop)
        )
        tensor = _to_device(window, device)
        pixels += [
            tensor[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
            for _, _, rows, columns in members
        ]
    return pixels


def _to_device(window: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.require(window, requirements=["C", "W"]))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def stacked_scene(image: Image, pixels: Sequence[Tensor], settings: Settings, stages: Stages) -> Scene:
    """Blocks of one shape, at the scale of `image`, as the layers of one scene."""
    stack = pixels[0][None] if len(pixels) == 1 else torch.stack(list(pixels))
    return make_scene(Layers(stack, image.pixel_size_nm), settings, stages)


def read_scene(
    images: Sequence[Image], block: Block, settings: Settings, stages: Stages, device: torch.device
) -> Scene:
    return stacked_scene(images[block.image], read_blocks(images, [block], device), settings, stages)
