import cv2
import pandas as pd


def test_demo_runs_twice_and_leaves_files_to_try(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert run_cli("demo", "-o", tmp_path)[0] == 0
    (tmp_path / "train-marks.csv").write_text("edited")
    code, out, _ = run_cli("demo", "-o", tmp_path)
    assert code == 0
    assert [path.read_text() for path in tmp_path.glob("**/kept-*/*")] == ["edited"]
    assert "synthetic" in out
    drawn = pd.read_csv(tmp_path / "study-marks.csv")["image"].str.partition("/")[0].value_counts()
    ratio = pd.read_csv(tmp_path / "study-results/comparisons.csv").iloc[0]
    assert ratio["low"] < drawn["treated"] / drawn["control"] < ratio["high"] < 1
    assert "detector" in pd.read_csv(tmp_path / "study-results/estimates.csv")["covers"][0]
    marks = pd.read_csv(tmp_path / "new-marks.csv")
    picture = cv2.imread(str(tmp_path / "overlay.png"))
    assert (picture[marks["y"], marks["x"]] == (40, 40, 255)).all()
    assert (picture == (0, 230, 255)).all(2).sum() > 20 * len(marks)

    assert (
        run_cli("detect", tmp_path / "model.safetensors", tmp_path / "new.tif", "-o", tmp_path / "own")[0]
        == 0
    )
    assert (tmp_path / "own/detections.csv").read_bytes() == (
        tmp_path / "detected/detections.csv"
    ).read_bytes()


def test_demo_keeps_files_that_it_did_not_make(run_cli, tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    code, _, err = run_cli("demo", "-o", tmp_path)
    assert code == 1
    assert "--overwrite" in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
