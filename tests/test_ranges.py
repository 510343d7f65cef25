"""Values in a wrong unit, or that would never finish, are refused however they arrive."""

from dataclasses import replace

import numpy as np
import pytest

from synapse_detect import (
    Detector,
    ImageOptions,
    InputError,
    Settings,
    evaluate,
    open_images,
    score_detections,
)
from synapse_detect.geometry.slabs import image_tiles

PIXELS, MARKS = np.zeros((2, 50, 50), np.uint8), np.array([[0, 5, 5]])


@pytest.mark.parametrize(
    "scale",
    [{"pixel_size_nm": 0.0046}, {"pixel_size_nm": 4600}, {"pixel_size_nm": 9, "section_thickness_nm": 0.05}],
)
@pytest.mark.parametrize("function", [Detector.fit, evaluate, score_detections])
def test_python_gets_the_checks_of_the_options(function, scale):
    with pytest.raises(InputError, match="implausible"):
        function(PIXELS, MARKS, **scale)


@pytest.mark.parametrize(
    "line",
    [
        "normalise.nm_per_px = 0.009",
        "features.encoder.nm_per_px = 14000",
        "smooth.steps = 1000000000",
        "first_pass.encoder.steps = 1000000000",
        "keypoints.first_sigma_nm = 14000",
        "converge.radius_nm = 140000",
        "cluster.distance_nm = 0.1575",
        "select.distinct_beyond_nm = 300000",
        "select.agreement_depth_nm = 50000",
        "blocks.side_nm = 12000000",
        "blocks.margin_nm = 450000",
    ],
)
def test_an_implausible_setting_is_named(tmp_path, line):
    (tmp_path / "own.toml").write_text(line)
    with pytest.raises(InputError, match=rf"own\.toml: {line.split()[0]} is .*; give \d"):
        Settings().changed_by_file(tmp_path / "own.toml")


def test_a_stored_model_opens_whatever_its_settings(detector, tmp_path):
    settings = Settings.model_validate(detector.settings.model_dump() | {"blocks": {"side_nm": 1e6}})
    model = replace(detector.model, settings=settings)
    replace(detector, model=model).save(tmp_path / "model")
    assert Detector.load(tmp_path / "model").settings == settings


@pytest.mark.parametrize("option", ["folds", "repeats"])
def test_an_endless_evaluation_is_refused(option):
    with pytest.raises(InputError, match=f"--{option} is"):
        evaluate(PIXELS, MARKS, pixel_size_nm=9, **{option: 10**6})


def test_a_huge_tile_size_does_not_read_a_whole_mosaic():
    mosaic = open_images(np.broadcast_to(np.uint8(0), (200_000, 200_000)), ImageOptions(4))[0]
    tile = next(image_tiles(mosaic, 0, Settings(), 10**6))
    assert sum(block.core_pixels for block in tile) < 300e6
