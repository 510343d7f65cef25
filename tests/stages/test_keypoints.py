import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.feature import SIFT

from synapse_detect.config import KeypointSettings
from synapse_detect.stages.keypoints import CAMERA_BLUR_PX, find_keypoints
from synapse_detect.stages.layers import Layers

# Lowe's values, at 1 nm per pixel.
LOWE = KeypointSettings(
    first_sigma_nm=1.6, octaves=2, levels_per_octave=3, min_contrast=0.04, max_edge_ratio=10
)
SIDE, BORDER_PX = 320, 24


@pytest.fixture(scope="module")
def image():
    values = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(SIDE, SIDE)), 2.5)
    return (values / values.std() * 35 + 128).clip(0, 255).round().astype(np.uint8)


def keypoints(image, device):
    """Rows of y, x and sigma in pixels."""
    found = find_keypoints(Layers(torch.tensor(image[None], device=device).float(), 1.0), LOWE)
    return found[:, 1:].cpu().numpy() - [0.5, 0.5, 0]


def assert_same_keypoints(ours, theirs, share, median_px):
    for one, other in ((ours, theirs), (theirs, ours)):
        # The libraries differ at the image's edge, and search more octaves.
        one = one[(np.abs(one[:, :2] - SIDE / 2) < SIDE / 2 - BORDER_PX).all(1) & (np.abs(one[:, 2] - 4) < 2)]
        gap_px, nearest = KDTree(other[:, :2]).query(one[:, :2])
        assert len(one) > 200
        assert np.mean((gap_px < 0.5) & (np.abs(other[nearest, 2] / one[:, 2] - 1) < 0.1)) > share
        assert np.median(gap_px) < median_px


def test_keypoints_match_opencv(device, image):
    sift = cv2.SIFT_create(0, 3, 0.04, 10, 1.6, enable_precise_upscale=True)
    theirs = np.unique([(*point.pt[::-1], point.size / 2) for point in sift.detect(image)], axis=0)
    assert_same_keypoints(keypoints(image / 255, device), theirs, 0.85, 0.06)


def test_keypoints_match_scikit_image(device, image):
    sift = SIFT(upsampling=1, n_octaves=2, sigma_min=1.6, sigma_in=CAMERA_BLUR_PX, c_dog=0.04 / 3)
    sift.detect(image)
    theirs = np.unique(np.column_stack([sift.positions, sift.sigmas]), axis=0)
    assert_same_keypoints(keypoints(image / 255, device), theirs, 0.85, 0.06)


@pytest.mark.parametrize("sigma_px", [2.6, 5.2])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_blob_is_found_at_its_centre_and_scale(device, sigma_px, sign):
    y, x = np.indices((64, 80))
    blob = sign * np.exp(-((y - 30.3) ** 2 + (x - 41.8) ** 2) / (2 * sigma_px**2))
    # A difference is named by its finer level, half a level below the scale that it answers to.
    np.testing.assert_allclose(keypoints(blob, device), [[30.3, 41.8, sigma_px * 2 ** (-1 / 6)]], atol=0.1)


@pytest.mark.parametrize("shape", [(1, 1), (2, 50), (5, 5), (40, 40)])
def test_flat_and_tiny_layers_have_none(device, shape):
    assert keypoints(np.ones(shape), device).shape == (0, 3)
