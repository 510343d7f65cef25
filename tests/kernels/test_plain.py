"""The plain bodies against SciPy and against cases that can be worked out by hand."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.distance import cdist
from torch.testing import assert_close

from synapse_detect.kernels import plain


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_matches(tensor, array, atol=1e-5):
    np.testing.assert_allclose(tensor.cpu().numpy(), array, atol=atol)


@pytest.mark.parametrize(("numerator", "denominator"), [(1, 1), (2, 1), (3, 1), (3, 2), (7, 4), (13, 5)])
def test_shrink_is_binning_of_an_enlarged_layer(device, numerator, denominator):
    layers = noise(2, 17, 23)
    enlarged = layers.numpy().repeat(denominator, 1).repeat(denominator, 2)
    height, width = (side // numerator for side in enlarged.shape[1:])
    bins = enlarged[:, : height * numerator, : width * numerator].reshape(2, height, numerator, width, -1)
    assert_matches(plain.shrink(layers.to(device), numerator / denominator), bins.mean((2, 4)))


@pytest.mark.parametrize("length_px", [1, 2, 3, 5, 30])
def test_constant_runs_match_counting_by_hand(device, length_px):
    layers = (noise(2, 9, 14) > -0.8).float()
    expected = np.zeros(layers.shape, bool)
    for values, found in ((layers.numpy(), expected), (layers.mT.numpy(), expected.swapaxes(1, 2))):
        length = min(length_px, values.shape[2])
        for n, y, x in np.ndindex(*values.shape[:2], values.shape[2] - length + 1):
            found[n, y, x : x + length] |= len(set(values[n, y, x : x + length])) == 1
    assert (plain.constant_runs(layers.to(device), length_px).cpu().numpy() == expected).all()


def test_standardise_undoes_its_lighting(device):
    truth = noise(1, 6, 9) * 2
    y, x = torch.arange(6)[:, None], torch.arange(9)
    lit = 100 + 2 * y - 3 * x + truth * (10 + 0.5 * y + 0.25 * x)
    lighting = torch.tensor([[[100, 2, -3], [10, 0.5, 0.25]]], device=device)
    assert_matches(plain.standardise(lit.to(device), lighting, 2.5), truth.clamp(-2.5, 2.5))


@pytest.mark.parametrize("sigma_px", [0.4, 1.0, 2.7])
def test_blur_matches_scipy(device, sigma_px):
    layers = noise(2, 5, 31)
    expected = ndimage.gaussian_filter(
        layers, sigma_px, mode="nearest", radius=math.ceil(3 * sigma_px), axes=(1, 2)
    )
    assert_matches(plain.blur(layers.to(device), sigma_px), expected)


@pytest.mark.parametrize("rational", [True, False])
def test_diffusion_without_edges_is_scipys_laplacian(device, rational):
    expected = noise(12, 15).numpy()
    result = plain.diffuse(torch.tensor(expected[None], device=device), 3, 1e5, 0.2, rational)
    for _ in range(3):
        expected = expected + 0.2 * ndimage.laplace(expected, mode="nearest")
    assert_matches(result[0], expected)


def quadric(peak, curvatures=(0.05, 0.02, 0.02), height=1.0):
    grid = torch.stack(torch.meshgrid(*map(torch.arange, (5, 9, 11)), indexing="ij"), -1)
    cap = height - ((grid - torch.tensor(peak)) ** 2 * torch.tensor(curvatures)).sum(-1)
    return cap[None]


@pytest.mark.parametrize("sign", [1, -1])
def test_extrema_find_the_exact_peak_of_a_quadric(device, sign):
    differences = sign * torch.cat([torch.zeros(1, 5, 9, 11), quadric((2.3, 4.4, 6.8))])
    assert_matches(plain.scale_space_extrema(differences.to(device), 0.1, 10), [[1, 4.4, 6.8, 2.3]], 1e-4)


def test_extrema_test_the_refined_contrast_and_the_ratio_of_curvatures(device):
    ridge = quadric((2.4, 4.4, 6.4), (0.05, 0.06, 0.01)).to(device)
    assert ridge.max() < 0.99
    limits = [(0.99, 6.1), (1.01, 6.1), (0.99, 5.9)]
    assert [len(plain.scale_space_extrema(ridge, *limit)) for limit in limits] == [1, 0, 0]


def test_one_step_of_climb_is_scipys_centre_of_mass(device):
    mass, disk = noise(2, 12, 12).abs(), noise(5, 5, seed=1).abs()
    under_disk = (mass[1, 4:9, 1:6] * disk).numpy()
    start = torch.tensor([[1, 5.6, 3.4]], device=device)
    y, x = ndimage.center_of_mass(under_disk)
    moved = plain.climb(mass.to(device), start, disk.to(device), 1, 9)
    assert_matches(moved, [[1, 4 + y, 1 + x, under_disk.sum()]])


def test_patches_match_scipys_interpolation_across_the_edges(device):
    layers, axes = noise(2, 12, 15), noise(20, 2, 2, seed=1)
    points = torch.column_stack([torch.arange(20) % 2, noise(20, 2, seed=2) * 6 + 6])
    patches = plain.sample_patches(layers.to(device), points.to(device), axes.to(device), 6)
    offsets = np.indices((6, 6)) - 2.5
    for patch, point, steps in zip(patches, points.numpy(), axes.numpy(), strict=True):
        at = point[1:, None, None] + np.einsum("ac,aij->cij", steps, offsets)
        expected = ndimage.map_coordinates(layers[int(point[0])], at, order=1, mode="grid-constant")
        assert_matches(patch, expected, 1e-4)


@pytest.mark.parametrize(("queries", "points"), [(80, 120), (0, 5), (5, 0), (0, 0)])
@pytest.mark.parametrize("radius", [0.5, 5, 100])
def test_neighbours_match_a_distance_matrix(device, queries, points, radius):
    # Whole numbers put many pairs exactly on the radius, and on the borders of cells.
    one, other = (
        (noise(count, 3, seed=seed) * torch.tensor([0.6, 8, 8])).round()
        for seed, count in enumerate((queries, points))
    )
    expected = (cdist(one[:, 1:], other[:, 1:]) <= radius) & (one[:, :1] == other[:, 0]).numpy()
    pairs = plain.neighbours_within(one.to(device), other.to(device), radius)
    assert sorted(pairs.T.tolist()) == np.argwhere(expected).tolist()
    assert_close(pairs[0], pairs[0].sort().values)
