import subprocess
import sys

import cv2
import pandas as pd
import pytest
import tifffile
import torch

from synapse_detect import Detector
from synapse_detect.report.pictures import CROP_PX
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue

QUICK = """
threshold_folds = 2
[first_pass.encoder]
steps = 60
[features]
kind = "disk"
[classify]
k = 3
"""


@pytest.fixture
def train(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels, marks = synthetic_tissue(0, 400, 700)
    tifffile.imwrite("a.tif", pixels[0], resolution=(72, 72))
    pd.DataFrame(marks[:, 1:], columns=["y", "x"]).to_csv("marks.csv", index=False)
    pd.DataFrame(marks[:, 1:], columns=["x", "y"]).to_csv("swapped.csv", index=False)
    pd.DataFrame(marks[:, 1:], columns=["y", "x"]).assign(image="b.tif").to_csv("other.csv", index=False)
    (tmp_path / "quick.toml").write_text(QUICK)
    (tmp_path / "typo.toml").write_text("[smooth]\nstep = 3")

    def run(*options, marks="marks.csv", scale=("--pixel-size-nm", PIXEL_SIZE_NM)):
        return run_cli(
            "train", "a.tif", "--marks", marks, "-o", "model", "--config", "quick.toml", *scale, *options
        )

    return run


def test_options_override_the_file_and_info_reads_the_model(train, run_cli):
    code, out, _ = train("--k", 5, "--clustering", "mean", "--seed", 4)
    assert code == 0
    assert "held-out" in out
    settings = Detector.load("model").settings
    assert (settings.classify.k, settings.cluster.method, settings.features.kind) == (5, "mean", "disk")
    assert "k = 5" in run_cli("info", "model")[1]
    assert "700" in run_cli("info", "a.tif")[1]


def test_the_contact_sheet_has_the_synapse_in_the_middle(train):
    train("--threshold", 0.5)
    first = cv2.imread("model.marks.png", cv2.IMREAD_GRAYSCALE)[:CROP_PX, :CROP_PX]
    assert first[CROP_PX // 2, CROP_PX // 2] < 50


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ((), {"scale": ()}, "--pixel-size-nm"),
        ((), {"marks": "swapped.csv"}, "swap"),
        ((), {"marks": "other.csv"}, "b.tif"),
        ((), {"marks": "absent.csv"}, "absent.csv"),
        (("--k", 0), {}, "--k"),
        (("--k", 1000), {}, "lower --k"),
        (("--threshold", 7), {}, "--threshold"),
        (("--features", "sift"), {}, "'pretrained', 'learned' or 'disk'"),
        (("--preset", "best"), {}, "classic"),
        (("--config", "typo.toml"), {}, "smooth.step: no such setting"),
        (("--config", "a.tif"), {}, "TOML"),
        (("--device", f"cuda:{torch.cuda.device_count()}"), {}, "--device cpu"),
        (("-o", "marks.csv", "--overwrite"), {}, "is an input"),
        (("-o", "other.csv"), {}, "--overwrite"),
        (("-o", "other.csv/model"), {}, "not a folder"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(train, tmp_path, options, changes, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, _, err = train(*options, **changes)
    assert code == 1
    assert message in err
    assert err.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "synapse_detect", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pandas"}
