"""The U-Net peer: 16 to 128 channels, neighbouring layers as input, a disc at each mark as target."""

import itertools

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from benchmarks.peers.common import discs, peaks, rescale_points, to_working_scale

STEPS, BATCH, CROP_PX = 1200, 8, 96
HALO_PX = 32


def double_convolution(inputs, outputs):
    layers = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        widths = (16, 32, 64, 128)
        self.down = nn.ModuleList(double_convolution(*pair) for pair in itertools.pairwise((3, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[2::-1])
        self.merge = nn.ModuleList(double_convolution(2 * width, width) for width in widths[2::-1])
        self.head = nn.Conv2d(widths[0], 1, 1)
        nn.init.constant_(self.head.bias, -3)

    def forward(self, x):
        skips = []
        for down in self.down[:-1]:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)[:, 0]

    def fuse_normalisation(self):
        for block in [*self.eval().down, *self.merge]:
            for at in (0, 3):
                block[at], block[at + 1] = fuse_conv_bn_eval(block[at], block[at + 1]), nn.Identity()
        return self


def with_neighbours(layers, z):
    return layers[[max(z - 1, 0), z, min(z + 1, len(layers) - 1)]]


class UNet:
    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype
        self.tile_px = 2048 if device.type == "cuda" else 512

    def fit(self, stacks, points, pixel_size_nm, seed):
        torch.manual_seed(seed)
        random = np.random.default_rng(seed)
        planes, marks = [], []
        for stack, points_zyx in zip(stacks, points, strict=True):
            layers = to_working_scale(stack, pixel_size_nm)
            points_zyx = rescale_points(points_zyx, stack.shape, layers.shape)
            target = discs(layers.shape, points_zyx)
            marks += [(len(planes) + round(z), y, x) for z, y, x in points_zyx]
            for z in range(len(layers)):
                plane = np.concatenate([with_neighbours(layers, z), target[z, None]])
                planes.append(torch.from_numpy(plane).to(self.device))

        network = Network().to(self.device, memory_format=torch.channels_last)
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.01, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=STEPS)
        for _ in range(STEPS):
            batch = torch.cat([self._crop(planes, marks, random, at % 2 == 0) for at in range(BATCH)])
            gain, offset = torch.randn(2, BATCH, 1, 1, 1, device=self.device) * 0.15
            inputs = (batch[:, :3] * gain.exp() + offset).contiguous(memory_format=torch.channels_last)
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                logits = network(inputs)
            weight = torch.tensor(4.0, device=self.device)
            F.binary_cross_entropy_with_logits(logits.float(), batch[:, 3], pos_weight=weight).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        self.network = network.fuse_normalisation().to(self.dtype, memory_format=torch.channels_last)
        return self

    def _crop(self, planes, marks, random, near_mark):
        index, *centre = marks[random.integers(len(marks))]
        if not near_mark:
            index = random.integers(len(planes))
        height, width = planes[index].shape[1:]
        y, x = centre + random.uniform(-32, 32, 2) if near_mark else random.uniform(0, (height, width))
        angle, mirror = random.uniform(0, 2 * np.pi), random.choice([-1, 1])
        cos, sin = CROP_PX * np.exp(random.normal(0, 0.08)) * np.array([np.cos(angle), np.sin(angle)])
        theta = [
            [mirror * cos / width, -sin / width, (2 * x + 1) / width - 1],
            [mirror * sin / height, cos / height, (2 * y + 1) / height - 1],
        ]
        theta = torch.tensor([theta], dtype=torch.float32, device=self.device)
        grid = F.affine_grid(theta, [1, 1, CROP_PX, CROP_PX], align_corners=False)
        return F.grid_sample(planes[index][None], grid, align_corners=False)

    @torch.inference_mode()
    def detect(self, stack, pixel_size_nm, views=1):
        """Rows of z, y, x, score. `views` above 1 averages over quarter turns and mirrors."""
        layers = torch.from_numpy(to_working_scale(stack, pixel_size_nm)).to(self.device, self.dtype)
        _, height, width = layers.shape
        probability = torch.empty(layers.shape, device=self.device)
        tile = self.tile_px
        for z, top, left in itertools.product(
            range(len(layers)), range(0, height, tile), range(0, width, tile)
        ):
            above, before = min(top, HALO_PX), min(left, HALO_PX)
            window = layers[:, top - above : top + tile + HALO_PX, left - before : left + tile + HALO_PX]
            window = with_neighbours(window, z)[None]
            padded = F.pad(window, (0, -window.shape[3] % 8, 0, -window.shape[2] % 8))
            core = probability[z, top : top + tile, left : left + tile]
            result = sum(self._predict(padded, view) for view in range(views))[0] / views
            core[:] = result[above : above + core.shape[0], before : before + core.shape[1]]
        found = peaks(probability.cpu().numpy())
        found[:, :3] = rescale_points(found[:, :3], layers.shape, stack.shape)
        return found

    def _predict(self, inputs, view):
        mirror = (3,) if view >= 4 else ()
        inputs = inputs.flip(mirror).rot90(view, (2, 3)) if view else inputs
        result = self.network(inputs.contiguous(memory_format=torch.channels_last))[:, None].float().sigmoid()
        return (result.rot90(-view, (2, 3)).flip(mirror) if view else result)[:, 0]
