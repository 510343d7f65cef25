"""Files that a release wrote keep opening. Never rewrite those in stored/: add a folder for a new format.

Format 1 was trained on `synthetic_tissue(0, 300, 400)`, and its marks and results are those of its new.png.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from synapse_detect import Detector, ImageOptions, open_images, read_marks, score_detections
from synapse_detect.io.marks import read_points_table

FORMATS = sorted((Path(__file__).parent / "stored").iterdir())


def tissue(folder):
    return open_images(folder / "new.png", ImageOptions(pixel_size_nm=9))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "copy"))


def test_the_model_detects_what_it_did(stored, device):
    before = pd.read_csv(stored / "detections.csv")
    now = Detector.load(stored / "model.safetensors", device).detect(tissue(stored))
    assert len(before) == len(now) > 3
    # Processors differ in their reduced precision.
    before, now = (table.sort_values("x")[["y", "x", "score"]].to_numpy() for table in (before, now))
    assert (np.abs(before - now) <= (1, 1, 0.05)).all()


def test_marks_and_results_open(stored):
    marks = read_marks(stored / "marks.csv", tissue(stored))
    assert marks.points["is_synapse"].value_counts()[False] == 1
    assert marks.regions.to_numpy().tolist() == [[0, 0, 0, 0, 300, 400]]
    assert read_points_table(stored / "detections.csv")["image"].eq("new.png").all()
    assert score_detections(marks, stored / "detections.csv", tissue(stored))["f1"] == 1
