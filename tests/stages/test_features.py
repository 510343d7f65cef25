import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close

from synapse_detect import kernels
from synapse_detect.config import EncoderSettings, FeatureSettings, LabelSettings
from synapse_detect.model.encoder_training import train_encoder
from synapse_detect.model.network_training import LabelledPoints
from synapse_detect.model.projection import Projection, affine, logistic_regression, ridge_regression
from synapse_detect.model.resnet import Trunk, fold_resnet18
from synapse_detect.model.slimming import slimmed
from synapse_detect.stages.disk import disk_pixels, with_quarter_turns
from synapse_detect.stages.layers import Layers, Scene

NM_PER_PX = 10.0


def scene_of(pixels):
    layers = Layers(pixels, NM_PER_PX)
    return Scene(layers, layers, layers, Layers(torch.ones_like(pixels, dtype=torch.bool), NM_PER_PX))


def centres(pixels):
    """The middle of each layer."""
    return pixels.new_tensor([(n, *[pixels.shape[1] / 2 * NM_PER_PX] * 2) for n in range(len(pixels))])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet(nn.Module):
    """The start of ResNet-18 as He et al. describe it, under the names of its checkpoints."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Residual(64, 64), Residual(64, 64))
        self.layer2 = nn.Sequential(Residual(64, 128), Residual(128, 128))

    def forward(self, grey):
        x = nn.MaxPool2d(3, 2, 1)(self.bn1(self.conv1(grey[:, None].expand(-1, 3, -1, -1))).relu())
        return [x := block(x) for block in (*self.layer1, *self.layer2)]


@pytest.fixture(scope="module")
def resnet():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = ResNet().eval().requires_grad_(False)
        for norm in network.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.weight.uniform_(1, 3), norm.running_var.uniform_(0.5, 2)
                norm.bias.normal_(0, 0.2), norm.running_mean.normal_(0, 0.2)
    return network


def trunk_of(resnet, device, **changes):
    weights = {name: part.to(device) for name, part in fold_resnet18(resnet.state_dict()).items()}
    return Trunk.of(FeatureSettings(nm_per_px=NM_PER_PX, pooling_px=5, trim=False, **changes), weights)


def relative_error(result, expected):
    return float((result.cpu() - expected.cpu()).norm() / expected.norm())


@pytest.mark.parametrize(("patch_px", "views"), [(33, 1), (41, 8), (36, 8)])
def test_the_trunk_matches_a_plain_resnet(device, resnet, patch_px, views):
    patches = noise(3, patch_px, patch_px)
    flipped = [patches, patches.flip(1, 2), patches.flip(2), patches.flip(1)]
    maps = resnet(torch.cat([*flipped, *(view.mT for view in flipped)] if views == 8 else [patches]))
    pooled = []
    for cells, stride in zip(maps, (4, 4, 8, 8), strict=True):
        offsets = torch.arange(cells.shape[2]) * stride - (patch_px - 1) / 2
        weights = torch.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * 5**2))
        pooled.append((cells * weights).sum((2, 3)) / weights.sum())
    expected = torch.cat(pooled, 1).unflatten(0, (views, 3)).mean(0)

    patches = patches.to(device)
    trunk = trunk_of(resnet, device, patch_px=patch_px)
    result = trunk.features(scene_of(patches), centres(patches), patches.new_zeros(3), range(views)).mean(1)
    # Wide enough for reduced precision, and far below the difference between two patches.
    assert relative_error(result, expected) < 0.015 < relative_error(expected.roll(1, 0), expected) / 2


def test_the_trunk_takes_no_points(device, resnet):
    pixels = noise(1, 9, 9).to(device)
    assert trunk_of(resnet, device).features(
        scene_of(pixels), pixels.new_zeros(0, 3), pixels.new_zeros(0)
    ).shape == (
        0,
        8,
        384,
    )


def test_disk_features_are_the_pixels_of_a_turned_disk(device):
    pixels = noise(1, 5, 5).to(device)
    settings = FeatureSettings(disk_px=5, disk_nm=5 * NM_PER_PX)
    angles = pixels.new_tensor([0, math.pi / 2])
    result = disk_pixels(scene_of(pixels), centres(pixels).expand(2, 3), angles, settings)
    without_corners = [i for i in range(25) if i not in (0, 4, 20, 24)]
    assert_close(result, torch.stack([pixels[0], pixels[0].rot90()]).flatten(1)[:, without_corners])


def test_the_encoder_learns_what_a_spot_is_and_where_its_centre_lies(device):
    """Even layers hold a dark spot, and each point lies a little off the middle."""
    span = torch.arange(48) - 23.5
    has_spot = (torch.arange(400) % 2 == 0).to(device)
    spot = torch.exp(-(span[:, None] ** 2 + span**2) / 18).to(device)
    pixels = kernels.blur(noise(400, 48, 48).to(device), 1.0) - 3 * spot * has_spot[:, None, None]
    off_nm, angles = (noise(400, 3) * torch.tensor([30, 30, 3])).to(device).split([2, 1], 1)
    points, angles = centres(pixels) + nn.functional.pad(off_nm, (1, 0)), angles[:, 0]
    labelled = LabelledPoints(
        points,
        angles,
        nn.functional.pad(-off_nm, (1, 0)),
        has_spot,
        torch.zeros_like(has_spot),
        ~has_spot,
        has_spot,
        centres(pixels),
    )
    settings = EncoderSettings(patch_px=24, nm_per_px=NM_PER_PX, width=8, depth=3, steps=200)
    encoder = train_encoder(
        scene_of(pixels),
        LabelledPoints(*(part[:300] for part in labelled)),
        settings,
        LabelSettings(doubt_unmarked=False, dirt=False),
        seed=0,
    )

    for views in (1, 8):
        verdict = encoder.predict(scene_of(pixels), points[300:], angles[300:], range(views))
        assert ((verdict.log_odds > 0) == has_spot[300:]).float().mean() > 0.95
        assert relative_error(verdict.to_mark_nm[::2], -off_nm[300::2]) < 0.5
    assert encoder.predict(scene_of(pixels), points[:0], angles[:0]).log_odds.shape == (0,)


def two_classes(separation):
    random = np.random.default_rng(0)
    truth = np.arange(400) < 40
    features = random.normal(size=(400, 12)) @ random.normal(size=(12, 12)) / 3
    return (features + separation * truth[:, None] * random.normal(size=12)).astype(np.float32), truth


@pytest.mark.parametrize(("separation", "regularisation"), [(0.3, 100), (0.3, 1), (3, 100), (3, 1)])
def test_logistic_regression_matches_scikit_learn(device, separation, regularisation):
    features, truth = two_classes(separation)
    theirs = LogisticRegression(C=1 / regularisation, class_weight="balanced", tol=1e-9, max_iter=1000)
    theirs.fit(features.astype(float), truth)
    ours = logistic_regression(
        torch.tensor(features).to(device), torch.tensor(truth).to(device), regularisation
    )
    assert relative_error(ours, torch.tensor([*theirs.coef_[0], *theirs.intercept_])) < 0.01


def test_the_projection_is_a_discriminant_and_principal_components_of_equal_variance(device):
    features, truth = two_classes(1)
    features /= features.std(0)
    given = torch.tensor(features).to(device)
    projection = Projection.fit(given, torch.tensor(truth).to(device), FeatureSettings(components=3))
    projected = projection(given).cpu().numpy()
    variances = projected.var(0, ddof=1)
    assert [variances[0], variances[1:].sum()] == pytest.approx([1, 1], abs=1e-3)
    assert projected[truth, 0].mean() > projected[~truth, 0].mean() + 2
    for ours, theirs in zip(projected.T[1:], PCA(3).fit_transform(features).T, strict=True):
        assert abs(np.corrcoef(ours, theirs)[0, 1]) > 0.999


@pytest.mark.parametrize("side_px", [5, 8])
def test_quarter_turns_of_a_disk_are_what_turned_sampling_gives(device, side_px):
    pixels, settings = noise(2, 15, 15).to(device), FeatureSettings(disk_px=side_px, disk_nm=60)
    sampled = torch.stack(
        [
            disk_pixels(
                scene_of(pixels), centres(pixels), pixels.new_full((2,), turns * math.pi / 2), settings
            )
            for turns in range(4)
        ],
        1,
    )
    with_score = torch.nn.functional.pad(sampled, (0, 1), value=7)
    assert_close(with_quarter_turns(with_score[:, :1], settings), with_score, atol=1e-4, rtol=0)


def test_the_slim_trunk_predicts_the_full_ones_features_in_other_tissue(device, resnet):
    trunk, random = trunk_of(resnet, device, patch_px=25), torch.Generator().manual_seed(0)
    scenes = [scene_of(kernels.blur(noise(2, 200, 200).to(device), 2.0)[at, None] * 6) for at in (0, 1)]
    points = (torch.rand(600, 3, generator=random) * torch.tensor([0, 200, 200]) * NM_PER_PX).to(device)
    slim = slimmed(trunk, scenes[0], points)
    (ours, theirs), (new_ours, new_theirs) = (
        [network.features(scene, points, points[:, 1], [0])[:, 0] for network in (slim, trunk)]
        for scene in scenes
    )
    miss = affine(new_ours, ridge_regression(ours, theirs, 1e-3)) - new_theirs
    assert miss.square().sum() < 0.1 * (new_theirs - new_theirs.mean(0)).square().sum()
    assert sum(map(torch.numel, slim.parameters())) < 0.4 * sum(map(torch.numel, trunk.parameters()))
