import numpy as np
import pytest
import torch
from scipy import ndimage

from synapse_detect import kernels
from synapse_detect.config import NormaliseSettings
from synapse_detect.stages.layers import Layers
from synapse_detect.stages.normalise import LIMIT, normalise

SETTINGS = NormaliseSettings(nm_per_px=9, blank_run_nm=450)
SHAPE = (200, 260)


def texture(seed=0):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), 1.5)
    return (values - values.mean()) / values.std()


@pytest.fixture(params=["tuned", "plain"])
def run(request, device, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(kernels, "bodies_for", lambda device_type: kernels.plain)

    def run(*layers, nm_per_px=9.0, lighting="local"):
        stored = Layers(torch.from_numpy(np.stack(layers)).to(device), nm_per_px)
        return [
            part.pixels.cpu().numpy()
            for part in normalise(stored, SETTINGS.model_copy(update={"lighting": lighting}))
        ]

    return run


def error(result, truth):
    return np.sqrt(np.mean((result - truth) ** 2))


@pytest.mark.parametrize("nm_per_px", [9.0, 4.5, 6.0])
@pytest.mark.parametrize(
    ("dtype", "gain", "offset"),
    [
        ("uint8", 25, 128),
        ("uint16", 3000, 40000),
        ("int16", 500, -9000),
        ("uint32", 1e8, 3e9),
        ("float32", 1e-6, 0),
        ("float64", 1, 1e4),
    ],
)
def test_gain_offset_and_stored_type_make_no_difference(run, dtype, gain, offset, nm_per_px):
    result, tissue = run((texture() * gain + offset).astype(dtype), nm_per_px=nm_per_px)
    assert error(result, run(texture(), nm_per_px=nm_per_px)[0]) < 0.02
    assert tissue.all()
    assert result.dtype == np.float32


def test_each_layer_gets_mean_0_and_deviation_1(run):
    result, _ = run(texture(0) * 3 + 50, texture(1) * 40 - 7)
    assert error(result, np.stack([texture(0), texture(1)])) < 0.1


@pytest.mark.parametrize(("lighting", "left"), [("plane", 0.1), ("local", 0.15)])
def test_sloping_brightness_and_contrast_are_taken_out(run, lighting, left):
    y, x = np.indices(SHAPE) / np.array(SHAPE)[:, None, None]
    assert (
        error(run((texture() + 6) * (1 + 0.5 * y - 0.3 * x) + 4 * x, lighting=lighting)[0], texture()) < left
    )


@pytest.mark.parametrize("stuck", [0, 65535])
def test_stuck_pixels_do_not_set_the_contrast(run, stuck):
    layer = (texture() * 50 + 20000).astype(np.uint16)
    is_stuck = np.random.default_rng(1).random(SHAPE) < 0.002
    layer[is_stuck] = stuck
    (result,), tissue = run(layer)
    assert error(result[~is_stuck], texture()[~is_stuck]) < 0.1
    assert 0.9 * LIMIT < np.abs(result).max() <= LIMIT
    assert tissue.all()


@pytest.mark.parametrize("nm_per_px", [9.0, 4.5, 6.0])
@pytest.mark.parametrize("fill", [0, 255, np.nan, np.inf])
def test_padding_is_not_tissue_and_leaves_the_rest_as_it_was(run, fill, nm_per_px):
    layer = texture() * 20 + 120
    padded = np.pad(layer, ((60, 0), (0, 90)), constant_values=fill)
    (alone,), _ = run(layer, nm_per_px=nm_per_px)
    (result,), (tissue,) = run(padded, nm_per_px=nm_per_px)
    top, right = round(60 * nm_per_px / 9), alone.shape[1]
    assert not tissue[:top].any() and not tissue[:, right + 1 :].any()
    assert not result[~tissue].any()
    assert tissue[top + 2 :, : right - 2].all()
    assert error(result[top + 2 :, : right - 2], alone[2:, :-2]) < 0.12


@pytest.mark.parametrize("nm_per_px", [9.0, 4.5])
def test_a_hole_of_missing_values_does_not_look_like_dense_stain(run, nm_per_px):
    layer = texture() * 20 + 120
    layer[100:120, 100:120] = np.nan
    (result,), (tissue,) = run(layer, nm_per_px=nm_per_px)
    hole = (slice(round(100 * nm_per_px / 9), round(120 * nm_per_px / 9)),) * 2
    assert np.isfinite(result).all()
    assert not result[hole].any() and not tissue[hole].any()
    assert tissue.mean() > 0.98


@pytest.mark.parametrize("nm_per_px", [9.0, 4.5, 7.0])
def test_blank_and_pure_noise_layers_hold_no_tissue(run, nm_per_px):
    grain = np.random.default_rng(2).normal(100, 5, SHAPE)
    result, tissue = run(np.full(SHAPE, 7.0), grain, np.full(SHAPE, np.nan), texture(), nm_per_px=nm_per_px)
    assert tissue.mean((1, 2)).tolist() == [0, 0, 0, 1]
    assert not result[:3].any()


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (2, 3)])
@pytest.mark.parametrize("nm_per_px", [9.0, 2.0])
def test_tiny_layers_stay_finite(run, shape, nm_per_px):
    assert np.isfinite(run(texture()[: shape[0], : shape[1]], nm_per_px=nm_per_px)[0]).all()
