"""Files that a release wrote keep opening. Never rewrite those in stored/: add a folder for a new format.

Format 1 was trained on `synthetic_tissue(0, 300, 400)`, and its marks and results are those of its new.png.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from synapse_detect import (
    Detector,
    ImageOptions,
    Review,
    Settings,
    open_images,
    read_marks,
    score_detections,
    write_study_report,
)
from synapse_detect.io.marks import read_points_table

FORMATS = sorted((Path(__file__).parent / "stored").iterdir())


def tissue(folder):
    return open_images(folder / "new.png", ImageOptions(pixel_size_nm=9))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "copy"))


@pytest.mark.parametrize("kind", ["", "disk", "classic", "no-first-pass"])
def test_the_model_detects_what_it_did(stored, device, kind):
    before = pd.read_csv(stored / f"{kind}-detections.csv".lstrip("-"))
    now = Detector.load(stored / f"{kind or 'model'}.safetensors", device).detect(tissue(stored))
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


def test_a_review_goes_on_with_its_decisions_and_removed_example(stored):
    review = Review(
        tissue(stored), stored / "new.review.csv", model=stored / "model.safetensors", device="cpu"
    )
    assert review.settings.normalise == Settings().normalise and review.settings.label.dirt
    review.detect()
    before = pd.read_csv(stored / "proofread.csv")
    pd.testing.assert_frame_equal(review.results(), before, check_dtype=False, atol=1)
    trained = Detector.load(stored / "model.safetensors").model.origins
    assert len(review.detector.model.origins) == len(trained) + 2 - 1


def test_a_result_folder_opens(stored):
    review = Review(tissue(stored), stored / "other.csv", detections=stored / "results")
    assert len(review.detections) == pd.read_csv(stored / "results/summary.csv")["profiles"].item() > 3
    density = pd.read_csv(stored / "results/summary.csv")["profiles_per_um2"].item()
    assert write_study_report(stored / "results").table["estimate"][0] == pytest.approx(density, abs=1e-3)


@pytest.mark.parametrize("name", ["default", "fast"])
def test_the_released_models_of_real_tissue_detect_row_for_row(reference_data, name, device):
    """The rows were stored in bfloat16, which moves a score by up to 0.012, and so across the threshold."""
    folder, slack = reference_data / "released/format-1", 0.02
    detector = Detector.load(folder / f"{name}.safetensors", device)
    before = pd.read_csv(folder / f"{name}-detections.csv")
    now = detector.detect(reference_data / "data/vnc/b", detector.threshold - slack)
    columns = ["z", "y", "x", "score"]
    is_twin = (
        np.abs(before[columns].to_numpy()[:, None] - now[columns].to_numpy()) <= (0, 0.3, 0.3, slack)
    ).all(2)
    assert (is_twin.sum(1) == 1).all()
    assert (now["score"][~is_twin.any(0)] < detector.threshold + slack).all()
