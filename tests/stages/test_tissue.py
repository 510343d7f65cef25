"""Drawn tissue, with a known share of everything else."""

import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks import conditions
from synapse_detect.config import TissueSettings
from synapse_detect.stages.layers import Layers
from synapse_detect.stages.tissue import find_tissue

NM = 9.0


@pytest.fixture(scope="module")
def layer():
    return 130 + 30 * conditions.grain((1000, 1000), 3, np.random.default_rng(0))


@pytest.fixture
def find(device):
    def find(greys, **settings):
        pixels = torch.from_numpy(conditions.to_bytes(greys)[None]).to(device).float()
        return find_tissue(Layers(pixels, NM), TissueSettings(**settings), 1000).pixels[0].cpu().numpy()

    return find


def grid_bar(layer, nm, random):
    is_bar = np.indices(layer.shape)[1] > 150
    return conditions.Spoiled(np.where(is_bar, random.normal(12, 3, layer.shape), layer), ~is_bar, is_bar)


@pytest.mark.parametrize("name", [*conditions.SURROUNDINGS, "grid bar"])
def test_the_area_is_that_of_the_tissue(find, layer, name):
    pixels, is_tissue, _ = conditions.SURROUNDINGS.get(name, grid_bar)(layer, NM, np.random.default_rng(1))
    found = find(pixels)
    assert found.sum() == pytest.approx(is_tissue.sum(), rel=0.05)
    assert found[ndimage.binary_erosion(~is_tissue, iterations=10)].sum() <= 0.002 * found.size


@pytest.mark.parametrize("grey", [0, 255])
def test_a_scale_bar_and_its_text_are_left_out_and_little_else(find, layer, grey):
    drawn = np.zeros(layer.shape, np.uint8)
    drawn[900:908, 700:756] = 1
    cv2.putText(drawn, "500 nm", (690, 890), 0, 0.8, 1, 3)
    found = find(np.where(drawn, grey, layer))
    assert not found[drawn > 0].any()
    assert found[~ndimage.binary_dilation(drawn, iterations=12)].all()
    assert find(np.where(drawn, grey, layer), graphics=False).all()


def test_saturated_tissue_is_no_drawing(find, layer):
    assert find((layer - 130) * 2.5 + 130).mean() > 0.995


def test_a_sparse_stain_is_tissue(find):
    random = np.random.default_rng(0)
    spots = ndimage.gaussian_filter((random.random((1000, 1000)) < 3e-5).astype(float), 8)
    assert find(200 - 150 * spots / spots.max() + random.normal(0, 3, spots.shape)).mean() > 0.99


def test_shaded_resin_alone_is_not(find):
    assert not find(np.linspace(180, 220, 800) + np.random.default_rng(0).normal(0, 3, (800, 800))).any()


@pytest.mark.parametrize("bad", [0, 65535, np.nan])
def test_stuck_pixels_on_a_large_offset_remove_only_themselves(layer, bad):
    pixels = np.where(np.random.default_rng(0).random(layer.shape) < 0.001, bad, layer + 30_000)
    found = find_tissue(Layers(torch.from_numpy(pixels[None]).float(), NM), TissueSettings(), 1000)
    assert found.pixels.float().mean() > 0.99
