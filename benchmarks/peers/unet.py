"""The U-Net peer: an ImageNet ResNet-18 as encoder, neighbouring layers as input, a disc at each mark.

It trains with hard negatives, and with the product's changes of the imaging and its drawn dirt.
"""

import itertools
import math
import sys

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from benchmarks.peers.common import WORKING_NM, discs, marked_layers, peaks, rescale_points, working_layers
from synapse_detect import open_images
from synapse_detect.kernels.convolution import fastest_dtype
from synapse_detect.kernels.pools import map_in_order, read_side_by_side
from synapse_detect.model.augmentation import reimaged, soiled
from synapse_detect.model.pretrained import download

STEPS, BATCH, CROP_PX = 1200, 8, 96
# An output depends on the pixels up to 60 away.
HALO_PX = 64
# On a GPU, small layers and small images share a batch of this many working pixels.
GPU_BATCH_PIXELS = 1 << 24
# Hard negatives are sought at these steps, and then fill a quarter of each batch.
MINING_STEPS, HARD_NEGATIVES, NEGATIVE_BEYOND_NM = (300, 600, 900), 60, 300


class Normalised(nn.Sequential):
    """A convolution and its batch norm."""

    def __init__(self, inputs, outputs, kernel=3, stride=1):
        super().__init__(
            nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)
        )


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.conv2 = Normalised(inputs, outputs, 3, stride), Normalised(outputs, outputs)
        self.downsample = Normalised(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.conv2(self.conv1(x).relu_()) + self.downsample(x)).relu_()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = Normalised(3, 64, 7, 2)
        self.layer1 = nn.Sequential(Residual(64, 64), Residual(64, 64))
        self.layer2 = nn.Sequential(Residual(64, 128), Residual(128, 128))
        self.merge = nn.ModuleList([Normalised(128 + 64, 32), Normalised(32 + 64, 16)])
        self.head = nn.Conv2d(16, 1, 1)
        nn.init.constant_(self.head.bias, -3)

    def forward(self, x):
        skips = [self.conv1(x).relu_()]
        skips.append(self.layer1(F.max_pool2d(skips[0], 3, 2, 1)))
        x = self.layer2(skips[1])
        for merge in self.merge:
            x = merge(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1)).relu_()
        return F.interpolate(self.head(x), scale_factor=2, mode="bilinear")[:, 0]

    def pretrained(self):
        checkpoint = safetensors.torch.load_file(download())
        for name, part in self.named_modules():
            if isinstance(part, Normalised) and not name.startswith("merge"):
                stored = (f"{name}.0", f"{name}.1") if "down" in name else (name, name.replace("conv", "bn"))
                for layer, prefix in zip(part, stored, strict=True):
                    layer.load_state_dict({key: checkpoint[f"{prefix}.{key}"] for key in layer.state_dict()})
        return self

    def fuse_normalisation(self):
        for part in [part for part in self.eval().modules() if isinstance(part, Normalised)]:
            part[0], part[1] = fuse_conv_bn_eval(*part), nn.Identity()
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

        network = Network().pretrained().to(self.device, memory_format=torch.channels_last)
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.01, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=STEPS)
        generator, hard = torch.Generator(self.device).manual_seed(seed), None
        for step in range(STEPS):
            if step in MINING_STEPS:
                hard = self._hard_negatives(network, planes, centres)
            places = [centres, None, centres, hard] * (BATCH // 4)
            batch = torch.cat([self._crop(planes, among, random) for among in places])
            greys = batch[:, :3].clone()
            if step % 2 and not batch[1, 3].any():
                greys[1, 1] = soiled(greys[1, 1:2], WORKING_NM, generator)[0]
            greys = reimaged(greys.flatten(0, 1), WORKING_NM, generator).view_as(greys)
            inputs = greys.contiguous(memory_format=torch.channels_last)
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

    @torch.no_grad()
    def _hard_negatives(self, network, planes, centres):
        """The best peaks that are far from every mark."""
        network.eval()
        found = []
        for index, plane in enumerate(planes):
            padded = F.pad(plane[None, :3], (0, -plane.shape[2] % 8, 0, -plane.shape[1] % 8))
            found.append(peaks(network(padded).sigmoid(), index))
        network.train()
        found, layers_apart = np.concatenate(found), np.array([1e4, 1, 1])
        gaps_px = np.linalg.norm((found[:, None, :3] - centres) * layers_apart, axis=2).min(1)
        found = found[gaps_px * WORKING_NM > NEGATIVE_BEYOND_NM]
        return [(int(z), y, x) for z, y, x, _ in found[np.argsort(-found[:, 3])[:HARD_NEGATIVES]]]

    def _crop(self, planes, among, random):
        """Near one of some places, or anywhere."""
        index, *centre = among[random.integers(len(among))] if among else [random.integers(len(planes))]
        height, width = planes[index].shape[1:]
        y, x = centre + random.uniform(-32, 32, 2) if among else random.uniform(0, (height, width))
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
        """Rows of z, y, x, score. `views` above 1 averages over quarter turns and mirrors."""
        return self._detect([image], views)[0]

    def detect_all(self, images):
        """Several images run side by side; one image is shared out by tiles."""
        groups = []
        for (shape, size_nm), run in itertools.groupby(images, lambda one: (one.shape, one.pixel_size_nm)):
            alike, count = list(run), self._at_once(math.prod(shape) * (size_nm / WORKING_NM) ** 2)
            groups += [alike[first : first + count] for first in range(0, len(alike), count)]
        found = (
            map_in_order(self._detect, groups, self.device) if len(groups) > 1 else map(self._detect, groups)
        )
        return list(itertools.chain(*found))

    def _at_once(self, pixels):
        return max(1, int(GPU_BATCH_PIXELS // pixels)) if self.device.type == "cuda" else 1

    def _detect(self, images, views=1):
        """For images of one shape. Every step runs on the product's pools, which are also its fastest."""

        def on_pool(work, items):
            return list(map_in_order(torch.inference_mode()(work), items, self.device))

        depth = images[0].shape[0]
        parts = read_side_by_side(
            lambda one: working_layers(one, range(depth), self.device), images, self.device
        )
        layers = torch.cat(parts).to(self.dtype)
        z = torch.arange(len(layers), device=self.device)[:, None]
        neighbours = z - z % depth + (z % depth + torch.arange(-1, 2, device=self.device)).clamp(0, depth - 1)
        probability = torch.empty(layers.shape, device=self.device)
        tile = [math.ceil(side / math.ceil(side / self.tile_px)) for side in layers.shape[1:]]
        count = self._at_once(math.prod(tile))

        def predict(corner):
            z, top, left = corner
            above, before = min(top, HALO_PX), min(left, HALO_PX)
            window = layers[
                :, top - above : top + tile[0] + HALO_PX, left - before : left + tile[1] + HALO_PX
            ][neighbours[z : z + count]]
            padded = F.pad(window, (0, -window.shape[3] % 8, 0, -window.shape[2] % 8))
            core = probability[z : z + count, top : top + tile[0], left : left + tile[1]]
            result = sum(self._predict(padded, view) for view in range(views)) / views
            core[:] = result[:, above : above + core.shape[1], before : before + core.shape[2]]

        starts = [range(0, side, step) for side, step in zip(layers.shape, (count, *tile), strict=True)]
        on_pool(predict, itertools.product(*starts))
        found = np.concatenate(on_pool(lambda z: peaks(probability[z : z + count], z), starts[0]))
        owners, found[:, 0] = np.divmod(found[:, 0], depth)
        found[:, :3] = rescale_points(found[:, :3], (depth, *layers.shape[1:]), images[0].shape)
        return [found[owners == number] for number in range(len(images))]

    def _predict(self, inputs, view):
        mirror = (3,) if view >= 4 else ()
        inputs = inputs.flip(mirror).rot90(view, (2, 3)) if view else inputs
        result = self.network(inputs.contiguous(memory_format=torch.channels_last))[:, None].float().sigmoid()
        return (result.rot90(-view, (2, 3)).flip(mirror) if view else result)[:, 0]


if __name__ == "__main__":
    UNet(torch.device(sys.argv[2])).detect_all(open_images(sys.argv[1]))
