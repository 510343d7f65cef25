import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
import typer

from synapse_detect import Detector, ImageOptions, MarkOptions
from synapse_detect.cli import app
from synapse_detect.cli.options import ImageGroup, MarkGroup, with_groups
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


def test_train_shows_an_inferred_area_only_while_there_is_one(train):
    pixels, _ = synthetic_tissue(0, 400, 700)
    tifffile.imwrite("a.tif", np.tile(pixels[0], (2, 3)))
    code, out, _ = train("--threshold", 0.5)
    assert code == 0 and "around the marks" in out and "model.area.png" in out
    green = (cv2.imread("model.area.png") == (0, 255, 0)).all(2)
    assert green.any() and not green[:, -50:].any()
    code, out, _ = train("--threshold", 0.5, "--all-layers-marked", "--overwrite")
    assert code == 0 and "as you gave it" in out and not Path("model.area.png").exists()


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


@pytest.mark.parametrize("command", ["train", "detect", "evaluate", "score", "review", "info"])
def test_each_image_option_has_a_flag(command):
    flags = {flag for option in typer.main.get_command(app).commands[command].params for flag in option.opts}
    missing = {f"--{field.name}".replace("_", "-") for field in fields(ImageOptions)} - flags
    assert missing == {"info": {"--stack", "--box"}, "score": {"--box"}, "review": {"--box"}}.get(
        command, set()
    )


def test_a_group_of_options_arrives_as_one_record():
    received, program = [], typer.Typer()

    def command(image_options: ImageGroup, mark_options: MarkGroup):
        received.extend([image_options, mark_options])

    program.command()(with_groups(command))
    arguments = "--level 0 --dataset raw --stack --mark-units nm --synapse-type 1 --synapse-type 3"
    program(arguments.split(), standalone_mode=False)
    assert received == [
        ImageOptions(stack=True, dataset="raw", level=0),
        MarkOptions(units="nm", synapse_types=(1, 3)),
    ]


def test_help_shows_the_common_options_first(run_cli):
    text = run_cli("train", "--help")[1]
    places = [
        text.index(word) for word in ("--marks", "--overwrite", "--pixel-size-nm", "--marking", "--preset")
    ]
    assert places == sorted(places) and text.index("--threshold") > text.index("--marking")
