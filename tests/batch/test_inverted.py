"""Saying which images the stages inverted."""

import warnings

import numpy as np
import pandas as pd
import pytest

from synapse_detect import detect_to_folder
from synapse_detect.detection import scenes


@pytest.fixture
def folder(tmp_path, write_tiff, tissue, monkeypatch):
    """The stages claim to have inverted each layer whose first pixel is 0."""
    make_scene = scenes.make_scene

    def claiming(stored, *rest):
        return make_scene(stored, *rest)._replace(is_inverted=stored.pixels[:, 0, 0] == 0)

    monkeypatch.setattr(scenes, "make_scene", claiming)
    for name, corners in {"all": 0, "half": (0, 1), "none": 1}.items():
        pixels = tissue[0][:2, :200, :200].copy()
        pixels[:, 0, 0] = corners
        write_tiff(tmp_path / f"images/{name}.tif", pixels)
    write_tiff(tmp_path / "images/blank.tif", np.zeros((1, 200, 200), np.uint8))
    return tmp_path / "images"


def test_the_summary_and_the_command_say_it_also_from_stored_scores(folder, model_path, run_cli, tmp_path):
    out = tmp_path / "out"
    code, _, err = run_cli("detect", model_path, folder, "-o", out)
    assert code == 0 and "swapped in all.tif, half.tif," in err
    run = detect_to_folder(model_path, folder, out, threshold=0.9, overwrite=True)
    assert run.scored_pixels == 0 and run.inverted == ["all.tif", "half.tif"]
    shares = pd.read_csv(out / "summary.csv")["inverted_share"].tolist()
    assert shares == pytest.approx([1, np.nan, 0.5, 0], abs=0.01, nan_ok=True)


def test_detect_warns_once_and_only_then(folder, detector):
    with pytest.warns(UserWarning, match=r"swapped in all\.tif, half\.tif,") as caught:
        detector.detect(folder)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        detector.detect(folder / "none.tif")
