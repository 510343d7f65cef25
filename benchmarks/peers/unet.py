"""The U-Net peer: 16 to 128 channels, neighbouring layers as input, a disc at each mark as target."""

import itertools
import math
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from benchmarks.peers.common import discs, marked_layers, peaks, rescale_points, working_layer
from synapse_detect import open_images
from synapse_detect.kernels.convolution import fastest_dtype
from synapse_detect.kernels.devices import map_in_order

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
    def __init__(self, device, weights=None):
        """Untrained unless given `weights`. Its speed does not depend on them."""
        self.device, self.dtype = device, fastest_dtype(device)
        self.tile_px = 4096 if device.type == "cuda" else 576
        self.network = (
            Network().fuse_normalisation().to(device, self.dtype, memory_format=torch.channels_last)
        )
        if weights is not None:
            self.network.load_state_dict(weights)

    def fit(self, images, marks, seed):
        torch.manual_seed(seed)
        random = np.random.default_rng(seed)
        planes, centres = [], []
        for layers, points_zyx in marked_layers(images, marks):
            target = discs(layers.shape, points_zyx)
            centres += [(len(planes) + round(z), y, x) for z, y, x in points_zyx]
            for z in range(len(layers)):
                plane = np.concatenate([with_neighbours(layers, z), target[z, None]])
                planes.append(torch.from_numpy(plane).to(self.device))

        network = Network().to(self.device, memory_format=torch.channels_last)
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.01, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=STEPS)
        for _ in range(STEPS):
            batch = torch.cat([self._crop(planes, centres, random, at % 2 == 0) for at in range(BATCH)])
            gain, offset = torch.randn(2, BATCH, 1, 1, 1, device=self.device) * 0.15
            inputs = (batch[:, :3] * gain.exp() + offset).contiguous(memory_format=torch.channels_last)
            # bfloat16 needs no loss scaling.
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype != torch.float32):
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

    def detect(self, image, views=1):
        """Rows of z, y, x, score. `views` above 1 averages over quarter turns and mirrors.

        Every step runs on the product's own thread pool, which is also this network's fastest.
        """

        def on_pool(work, items):
            return list(map_in_order(torch.inference_mode()(work), items, self.device))

        def load(z):
            return torch.from_numpy(working_layer(image, z)).to(self.device, self.dtype)

        layers = torch.stack(on_pool(load, range(image.shape[0])))
        probability = torch.empty(layers.shape, device=self.device)
        tile = [math.ceil(side / math.ceil(side / self.tile_px)) for side in layers.shape[1:]]

        def predict(corner):
            z, top, left = corner
            above, before = min(top, HALO_PX), min(left, HALO_PX)
            window = layers[
                :, top - above : top + tile[0] + HALO_PX, left - before : left + tile[1] + HALO_PX
            ]
            window = with_neighbours(window, z)[None]
            padded = F.pad(window, (0, -window.shape[3] % 8, 0, -window.shape[2] % 8))
            core = probability[z, top : top + tile[0], left : left + tile[1]]
            result = sum(self._predict(padded, view) for view in range(views))[0] / views
            core[:] = result[above : above + core.shape[0], before : before + core.shape[1]]

        starts = (range(0, side, step) for side, step in zip(layers.shape, (1, *tile), strict=True))
        on_pool(predict, itertools.product(*starts))
        found = np.concatenate(on_pool(lambda z: peaks(probability[z], z), range(len(layers))))
        found[:, :3] = rescale_points(found[:, :3], layers.shape, image.shape)
        return found

    def detect_all(self, images):
        """Several images run side by side; one image is shared out by tiles."""
        return list(
            map_in_order(self.detect, images, self.device) if len(images) > 1 else map(self.detect, images)
        )

    def _predict(self, inputs, view):
        mirror = (3,) if view >= 4 else ()
        inputs = inputs.flip(mirror).rot90(view, (2, 3)) if view else inputs
        result = self.network(inputs.contiguous(memory_format=torch.channels_last))[:, None].float().sigmoid()
        return (result.rot90(-view, (2, 3)).flip(mirror) if view else result)[:, 0]


if __name__ == "__main__":
    UNet(torch.device(sys.argv[2])).detect_all(open_images(sys.argv[1]))
