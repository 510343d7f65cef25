"""A small 3D network that says whether a candidate lies on a synapse, and where that one's centre is."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from synapse_detect.config import VoterSettings
from synapse_detect.kernels.pools import with_idle_cores
from synapse_detect.model.encoder import EMBEDDING, Prediction, shift_nm
from synapse_detect.model.network import PatchNetwork, weightless
from synapse_detect.stages.volume import Volume

# The axes that each view reverses.
FLIPS = ((), (1, 2, 3), (2,), (1, 3), (3,), (1, 2), (1,), (2, 3))
CUBES_AT_ONCE = {"cpu": 256, "cuda": 16_384}


class Voter(PatchNetwork):
    """A cube's middle axis crosses the cleft. Channels are pooled along the cleft, but not across it."""

    pooling: Tensor
    voxel_order: Tensor
    memory_format = torch.channels_last_3d

    def __init__(self, settings: VoterSettings) -> None:
        super().__init__()
        self.settings, width = settings, settings.width
        self.convolutions: Any = nn.ModuleList(
            [
                weightless(nn.Conv3d, 8, width, (1, 2, 2)),
                weightless(nn.Conv3d, width, 2 * width, (2, 3, 3), (1, 2, 2)),
                weightless(nn.Conv3d, 2 * width, 2 * width, 2),
            ]
        )
        self.norms = nn.ModuleList(nn.Identity() for _ in self.convolutions)
        depth, *sides = (side // 2 for side in settings.cube_px)
        across, along = ((side - 4) // 2 for side in sides)
        u, v = torch.meshgrid(torch.linspace(-1, 1, depth - 2), torch.linspace(-1, 1, along), indexing="ij")
        # The middle, the whole, and how far each channel leans to either side.
        near = (-(u**2 + v**2) / 0.7).flatten().softmax(0).view_as(u)
        pooling = torch.stack([near, *(part / u.numel() for part in (torch.ones_like(u), u, v))])
        self.register_buffer("pooling", pooling, persistent=False)
        voxels = torch.arange(math.prod(settings.cube_px)).view(depth, 2, sides[0], 2, sides[1], 2)
        self.register_buffer("voxel_order", voxels.permute(0, 2, 4, 1, 3, 5).flatten(), persistent=False)
        self.embed = weightless(nn.Linear, len(pooling) * across * 2 * width, EMBEDDING)
        self.head = weightless(nn.Linear, EMBEDDING, 4)

    def forward(self, x: Tensor) -> Tensor:
        """(m, *cube) -> (m, 4 + EMBEDDING): log-odds, the shift to the centre, the embedding."""
        count, depth, height, width = x.shape
        # Convolution libraries are slow on one channel, so each 2 x 2 x 2 voxels become eight.
        x = x.flatten(1).gather(1, self.voxel_order.expand(count, -1))
        x = x.view(count, depth // 2, height // 2, width // 2, 8).permute(0, 4, 1, 2, 3)
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = norm(convolution(x)).relu_()
        x = F.leaky_relu(self.embed(torch.einsum("mcdhw,kdw->mkhc", x, self.pooling).flatten(1)), 0.2)
        return torch.cat([self.head(x), x], 1)

    def cubes(self, volume: Volume, places: Tensor, frames: Tensor) -> Tensor:
        steps_nm = frames * frames.new_tensor(self.settings.nm_per_px)[:, None]
        return volume.cubes(places, self.settings.cube_px, steps_nm)

    def predict(self, volume: Volume, places: Tensor, frames: Tensor, views: range) -> Prediction:
        """(m, 3) places and their (m, 3, 3) `cleft_frames` -> the mean over `views`."""
        signs = frames.new_tensor(
            [[-1 if axis in FLIPS[view] else 1 for axis in (1, 2, 3)] for view in views]
        )
        batches = zip(
            *(part.split(CUBES_AT_ONCE[places.device.type]) for part in (places, frames)), strict=True
        )
        outputs = torch.cat(
            with_idle_cores(lambda at: self.infer(self.cubes(volume, *at), views), list(batches))
        )
        outputs[..., 1:4] = shift_nm(outputs, frames[:, None] * signs[..., None])
        mean = outputs.mean(1)
        return Prediction(mean[:, 0], mean[:, 1:4], mean[:, 4:])

    def viewed(self, patches: Tensor, views: Sequence[int]) -> Tensor:
        return torch.stack([patches.flip(FLIPS[view]) for view in views], 1)
