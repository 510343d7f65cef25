"""A threshold of 0 lists more, and counts the same."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from synapse_detect import InputError, Review, detect_to_folder

EXPORTS = ["napari", "imagej", "nml", "overlay"]


@pytest.fixture(scope="module")
def strict(detector, images):
    """Its threshold cuts through real synapses, so that low profiles lie beside accepted ones."""
    return replace(detector, threshold=round(detector.detect(images / "stack.tif")["score"].median(), 4))


@pytest.mark.parametrize("rows_at_once", [1, 20_000])
def test_only_the_two_tables_gain_rows(strict, images, contents, tmp_path, monkeypatch, rows_at_once):
    monkeypatch.setattr("synapse_detect.batch.tables.ROWS_AT_ONCE", rows_at_once)
    default, low = tmp_path / "default", tmp_path / "low"
    detect_to_folder(strict, images, default, exports=EXPORTS)
    run = detect_to_folder(strict, images, low, 0, exports=EXPORTS)
    differing = {name for name, _ in contents(default).items() ^ contents(low).items()}
    assert differing == {"detections.csv", "synapses.csv", "run.json"}
    for name in ("detections.csv", "synapses.csv"):
        table = pd.read_csv(low / name)
        accepted = table[table["score"] >= strict.threshold].reset_index(drop=True)
        assert 0 < len(accepted) < len(table)
        pd.testing.assert_frame_equal(accepted, pd.read_csv(default / name))
    assert table["counted"].sum() == run.summary["counted_synapses"].sum()
    assert table["profiles"].sum() == (pd.read_csv(low / "detections.csv")["image"] == "stack.tif").sum()
    record = json.loads((low / "run.json").read_text())
    assert (record["threshold"], record["counted_threshold"]) == (0, strict.threshold)
    assert set(run.summary["threshold"]) == {strict.threshold}


def test_another_threshold_is_counted_at(run_cli, model_path, images, tmp_path):
    said = run_cli("detect", model_path, images / "=flat.tif", "-o", tmp_path, "--threshold", 0.01)[1]
    summary = pd.read_csv(tmp_path / "summary.csv").iloc[0]
    assert (summary["threshold"], summary["profiles"]) == (
        0.01,
        len(pd.read_csv(tmp_path / "detections.csv")),
    )
    assert "scores of 0.01 or more" in said


def test_later_commands_know_what_was_counted(strict, detector, images, tmp_path):
    image = images / "=flat.tif"
    run = detect_to_folder(strict, image, tmp_path, 0)
    review = Review(image, tmp_path / "review.csv", detections=tmp_path)
    assert len(review.results()) == run.summary["profiles"][0] < len(review.detections)
    with pytest.raises(InputError, match="another threshold"):
        detect_to_folder(detector, image, tmp_path, 0)
