import time

import numpy as np
import tifffile

from synapse_detect import ImageOptions, open_images
from synapse_detect.viewer import pyramid as module


def test_each_level_is_every_nth_pixel(monkeypatch):
    monkeypatch.setattr(module, "OVERVIEW_SIDE_PX", 20)
    monkeypatch.setattr(module, "BAND_PIXELS", 10_000)
    pixels = np.random.default_rng(0).integers(0, 999, (2, 301, 203), np.uint16)
    pyramid = module.Pyramid(open_images(pixels, ImageOptions(5))[0])
    assert [level.step for level in pyramid.levels] == [1, 2, 4, 8, 16]
    for level in pyramid.levels[:3]:
        expected = pixels[:, :: level.step, :: level.step]
        assert level.shape == expected.shape
        assert np.array_equal(level[1:2, 3:, 5:40], expected[1:2, 3:, 5:40])
    deadline = time.monotonic() + 60
    while not np.array_equal(pyramid.levels[4][1], pixels[1, ::16, ::16]):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert np.array_equal(pyramid.levels[3][1][::2, ::2], pixels[1, ::16, ::16])


def test_a_file_that_vanishes_gives_a_message(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((9, 9), np.uint8))
    pyramid = module.Pyramid(open_images(tmp_path / "a.tif", ImageOptions(5))[0])
    (tmp_path / "a.tif").unlink()
    assert not pyramid.levels[0][0].any() and "a.tif" in pyramid.problem
