"""The 3D U-Net peer: 16, 32 and 64 channels, with a ball at each whole synapse's mark as its target."""

import itertools
import math

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from benchmarks.peers.common import LOWEST_PEAK, rescale_points, working_layers
from synapse_detect.kernels.convolution import fastest_dtype
from synapse_detect.kernels.pools import map_in_order

STEPS, BATCH, CROP = 800, 4, np.array([16, 40, 40])
FINEST_NM, THINNEST_NM = 18.0, 30.0
BALL_NM, BACKGROUND_BEYOND_NM, BALL_WEIGHT = 100, 220, 8
SMOOTHING_NM, TRUNCATE, PEAK_BOX_NM = 45, 2.5, 400
LONGEST_TILE, HALO = {"cpu": 200, "cuda": 320}, 20


def convolutions(*channels):
    layers = []
    for inputs, outputs in itertools.pairwise(channels):
        layers += [nn.Conv3d(inputs, outputs, 3, padding=1), nn.BatchNorm3d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(convolutions(i, o, o) for i, o in itertools.pairwise((1, 16, 32, 64)))
        self.merge = nn.ModuleList(convolutions(3 * width, width) for width in (32, 16))
        self.head = nn.Conv3d(16, 1, 1)
        nn.init.constant_(self.head.bias, -3)

    def forward(self, x):
        skips = []
        for down in self.down[:-1]:
            skips.append(down(x))
            x = F.max_pool3d(skips[-1], 2)
        x = self.down[-1](x)
        for merge in self.merge:
            x = merge(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)[:, 0]

    def fuse_normalisation(self):
        for block in [*self.eval().down, *self.merge]:
            for at in range(0, len(block), 3):
                block[at], block[at + 1] = fuse_conv_bn_eval(block[at], block[at + 1]), nn.Identity()
        return self


def working_volume(image, device):
    """Standardised layers of at least 18 nm per pixel, about 30 nm apart; and their voxel in nanometres."""
    stride = max(1, round(THINNEST_NM / image.section_thickness_nm))
    nm_per_px = max(FINEST_NM, image.pixel_size_nm)
    layers = working_layers(image, range(0, image.shape[0], stride), device, nm_per_px)
    return layers, np.array([stride * image.section_thickness_nm, nm_per_px, nm_per_px])


class UNet3D:
    def __init__(self, device):
        """Untrained. Its speed does not depend on its weights."""
        self.device, self.dtype = device, fastest_dtype(device)
        self._keep(Network())

    def _keep(self, network):
        self.network = network.fuse_normalisation().to(
            self.device, self.dtype, memory_format=torch.channels_last_3d
        )

    def fit(self, image, marks, seed, steps=STEPS):
        torch.manual_seed(seed)
        random = np.random.default_rng(seed)
        layers, voxel_nm = working_volume(image, self.device)
        layers = layers.cpu().numpy()
        centres = rescale_points(marks.synapses[["z", "y", "x"]].to_numpy(float), image.shape, layers.shape)
        is_marked = np.zeros(layers.shape, bool)
        for _, z, *box in marks.regions.itertuples(index=False):
            y0, x0, y1, x1 = np.rint(np.multiply(box, layers.shape[1] / image.shape[1])).astype(int)
            is_marked[z * len(layers) // image.shape[0], y0:y1, x0:x1] = True
        marks_nm, offsets = KDTree(centres * voxel_nm), np.indices(CROP).reshape(3, -1).T

        def crop(near_mark):
            centre = random.choice(centres) + random.uniform(-0.3, 0.3, 3) * CROP
            while not near_mark and not is_marked[tuple(centre := random.integers(layers.shape))]:
                pass
            corner = np.clip(np.rint(centre - CROP / 2).astype(int), 0, layers.shape - CROP)
            window = tuple(map(slice, corner, corner + CROP))
            gap_nm = marks_nm.query((corner + offsets) * voxel_nm, distance_upper_bound=BACKGROUND_BEYOND_NM)
            is_ball, is_far = (part.reshape(CROP) for part in (gap_nm[0] < BALL_NM, np.isinf(gap_nm[0])))
            parts = np.stack([layers[window], is_ball, BALL_WEIGHT * is_ball + (is_far & is_marked[window])])
            parts = np.flip(parts, 1 + np.flatnonzero(random.random(3) < 0.5))
            return parts.swapaxes(2, 3) if random.random() < 0.5 else parts

        network = Network().to(self.device, memory_format=torch.channels_last_3d)
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.01, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
        for _ in range(steps):
            crops = np.stack([crop(at % 2 == 0) for at in range(BATCH)], 1).astype(np.float32)
            greys, truth, weights = torch.from_numpy(crops).to(self.device)
            gain, offset = torch.randn(2, BATCH, 1, 1, 1, device=self.device) * 0.15
            inputs = (greys * gain.exp() + offset)[:, None].contiguous(memory_format=torch.channels_last_3d)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype != torch.float32):
                logits = network(inputs)
            F.binary_cross_entropy_with_logits(logits.float(), truth, weights).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        self._keep(network)
        return self

    def detect(self, image):
        """Rows of z, y, x, score."""
        layers, voxel_nm = working_volume(image, self.device)
        volume, probability, longest = (
            layers.to(self.dtype),
            torch.empty_like(layers),
            LONGEST_TILE[layers.device.type],
        )
        tile = [4 * math.ceil(side / math.ceil(side / longest) / 4) for side in layers.shape]

        @torch.inference_mode()
        def predict(corner):
            core = tuple(slice(at, at + side) for at, side in zip(corner, tile, strict=True))
            window = volume[tuple(slice(max(at.start - HALO, 0), at.stop + HALO) for at in core)]
            padded = F.pad(window, [end for side in window.shape[::-1] for end in (0, -side % 4)])
            logits = self.network(padded[None, None].contiguous(memory_format=torch.channels_last_3d))[0]
            inner = (slice(min(at, HALO), None) for at in corner)
            kept = logits[tuple(inner)][tuple(map(slice, probability[core].shape))]
            probability[core] = kept.float().sigmoid()

        corners = itertools.product(*map(range, (0, 0, 0), layers.shape, tile))
        list(map_in_order(predict, corners, self.device))
        found = _peaks(probability, SMOOTHING_NM / voxel_nm, (PEAK_BOX_NM / voxel_nm).astype(int) | 1)
        found[:, :3] = rescale_points(found[:, :3], layers.shape, image.shape)
        return found


def _peaks(probability, sigmas_px, box_px):
    """Rows of z, y, x, score. On a CPU SciPy's filters are the faster ones."""
    if probability.is_cuda:
        smooth = probability[None, None]
        for along, sigma_px in zip(np.eye(3, dtype=int), sigmas_px, strict=True):
            radius = int(TRUNCATE * sigma_px + 0.5)
            taps = (-0.5 * (torch.arange(-radius, radius + 1, device=smooth.device) / sigma_px) ** 2).softmax(
                0
            )
            smooth = F.conv3d(
                smooth, taps.view(1, 1, *(2 * radius * along + 1)), padding=(radius * along).tolist()
            )
        highest = smooth
        for reach in np.diag(box_px // 2).tolist():
            highest = F.max_pool3d(highest, [2 * side + 1 for side in reach], 1, reach)
        smooth, highest = smooth[0, 0], highest[0, 0]
    else:
        smooth = torch.from_numpy(ndimage.gaussian_filter(probability.numpy(), sigmas_px, truncate=TRUNCATE))
        highest = torch.from_numpy(ndimage.maximum_filter(smooth.numpy(), box_px))
    at = (smooth >= highest.clamp_(min=LOWEST_PEAK)).nonzero()
    return torch.column_stack([at, smooth[tuple(at.T)]]).double().cpu().numpy()
