"""A changed image, once normalised, is the plain one again."""

import numpy as np
import pytest
import torch

from benchmarks import conditions
from synapse_detect import ImageOptions, Settings, Stages, open_images
from synapse_detect.geometry.blocks import Block, Span
from synapse_detect.stages.chain import make_scene
from synapse_detect.stages.layers import Layers
from synapse_detect.stages.seams import without_seams
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue
from synapse_detect.training.appearance import with_appearance

PLAIN = synthetic_tissue(3, 600, 600)[0].astype(np.float32)
# Synthetic tissue spans few greys, so a milder gamma bends it no more than real layers differ.
CHANGES = conditions.IMAGING | {"Gamma 2.5": lambda x, nm, random: 255 * (x / 255) ** 2.5}


@pytest.fixture
def look(device):
    def read(greys, settings):
        return make_scene(
            Layers(torch.from_numpy(greys).float().to(device), PIXEL_SIZE_NM), settings, Stages()
        )

    images, whole = open_images(PLAIN, ImageOptions(PIXEL_SIZE_NM)), Span(0, 600, 0, 600)
    trained = with_appearance(images, [Block(0, 0, whole, whole)], Settings(), Stages(), device)
    return lambda layers, **changes: read(layers, trained.changed({"normalise": changes}))


def error(one, other):
    return float((one.coarse.pixels - other.coarse.pixels)[:, 10:-10, 10:-10].std())


@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("Blur of 10 nm", {"spectrum": []}),
        ("Sharpened", {"spectrum": []}),
        ("Gamma 2.5", {"greys": []}),
        ("Inverted", {"ridges": 0}),
        ("Corners at 60% of the light", {"lighting": "plane"}),
    ],
)
def test_each_step_undoes_its_change(look, name, without):
    changed = CHANGES[name](PLAIN, PIXEL_SIZE_NM, None)
    assert error(look(changed), look(PLAIN)) < 0.6 * error(look(changed, **without), look(PLAIN, **without))


def test_only_the_inverted_layers_are_said_to_be(look):
    with_bodies = conditions.cell_bodies(PLAIN[0], PIXEL_SIZE_NM, np.random.default_rng(0)).pixels[None]
    scene = look(np.concatenate([PLAIN, 255 - PLAIN, with_bodies, 255 - with_bodies, 0 * PLAIN]))
    assert scene.is_inverted.tolist() == [False, True, False, True, False]


@pytest.mark.parametrize(
    "spoil", [lambda layer: 0.3 * layer, lambda layer: 0.3 * layer + 150], ids=["fold", "pale"]
)
def test_an_inverted_image_has_the_same_tissue(look, spoil):
    layers = PLAIN.copy()
    layers[0, 200:330] = spoil(layers[0, 200:330])
    assert (look(layers).tissue.pixels == look(255 - layers).tissue.pixels).float().mean() > 0.99


def test_a_sliver_is_no_tissue(look):
    layers = np.full_like(PLAIN, np.nan)
    layers[0, 100:125] = PLAIN[0, 100:125]
    assert not look(layers).tissue.pixels.any()


@pytest.mark.parametrize("turned", [False, True])
def test_a_step_between_tiles_becomes_a_slope_and_plain_tissue_stays(device, turned):
    plain = torch.from_numpy((PLAIN - PLAIN.mean()) / PLAIN.std()).to(device)
    stepped = plain + (torch.arange(600, device=device) >= 250)

    def mended(pixels):
        result = without_seams(Layers((pixels.mT if turned else pixels).clone(), PIXEL_SIZE_NM), None)
        return result.mT if turned else result

    assert torch.equal(mended(plain), plain)
    left = (mended(stepped) - plain).mean((0, 1))
    assert abs(left[255] - left[245]) < 0.2 and left[-1] - left[0] > 0.85
