import io
import json
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile

from synapse_detect import (
    ImageOptions,
    __version__,
    detect_to_folder,
    open_images,
    read_marks,
)
from synapse_detect.detection.familiarity import UNFAMILIAR_BELOW, are_unfamiliar
from synapse_detect.detection.tiles import plan_tiles
from synapse_detect.io.files import unescape_cell


def table(files, name):
    return pd.read_csv(io.BytesIO(files[name]), converters={"image": unescape_cell, "resembles_image": str})


def test_detections_are_those_of_the_detector(unbroken, small_blocks, images):
    expected = small_blocks.detect(images)
    assert len(expected) > 20
    pd.testing.assert_frame_equal(table(unbroken, "detections.csv"), expected, check_dtype=False)


def test_tile_size_changes_no_file(unbroken, small_blocks, images, tmp_path, contents):
    sizes_px = (256, 700, 2048)
    plans = {tuple(plan_tiles(open_images(images), small_blocks.settings, size)) for size in sizes_px}
    assert len(plans) == len(sizes_px)
    for size in sizes_px:
        detect_to_folder(small_blocks, images, tmp_path / str(size), tile_size_px=size)
        assert contents(tmp_path / str(size)) == unbroken


def test_writing_in_small_batches_gives_the_same_rows(unbroken, small_blocks, images, tmp_path, monkeypatch):
    monkeypatch.setattr("synapse_detect.batch.tables.ROWS_AT_ONCE", 1)
    detect_to_folder(small_blocks, images, tmp_path)
    for name in ("detections.csv", "summary.csv", "synapses.csv"):
        assert sorted((tmp_path / name).read_bytes().splitlines()) == sorted(unbroken[name].splitlines())


def test_summary(unbroken):
    summary = table(unbroken, "summary.csv").set_index("image")
    counts = table(unbroken, "detections.csv")["image"].value_counts()
    assert summary["profiles"].to_dict() == counts.to_dict() | {"blank.tif": 0}
    areas_um2 = {"stack.tif": 4 * 600 * 640 * 81e-6, "=flat.tif": 400 * 500 * 81e-6, "blank.tif": 0}
    assert summary["tissue_um2"].to_dict() == pytest.approx(areas_um2, rel=0.02)
    assert summary["profiles_per_um2"]["=flat.tif"] == pytest.approx(counts["=flat.tif"] / 16.2, rel=0.02)
    assert summary["synapses_per_um3"].dropna().index.tolist() == ["stack.tif"]
    assert summary["familiarity"].isna().to_dict() == {name: not area for name, area in areas_um2.items()}
    assert b"\n'=flat.tif," in unbroken["summary.csv"]


def test_record(unbroken, small_blocks, images):
    record = json.loads(unbroken["run.json"])
    assert (record["version"], record["threshold"]) == (__version__, small_blocks.threshold)
    assert record["model"]["fingerprint"] == small_blocks.fingerprint
    assert record["model"]["settings"]["blocks"]["side_nm"] == 2000
    assert record["inputs"][-1]["files"] == [str(images / "stack.tif")]
    assert {*record["files"], "run.json"} == set(unbroken)


def test_synapses_are_linked_across_a_lost_section(detector, tissue, write_tiff, tmp_path):
    pixels, marks = tissue
    blank = np.zeros_like(pixels[:1])
    stack = np.concatenate([pixels[:2], blank, pixels[2:]])
    run = detect_to_folder(detector, write_tiff(tmp_path / "s.tif", stack, 50), tmp_path / "out")
    synapses = pd.read_csv(tmp_path / "out/synapses.csv")
    whole = synapses.query("first_layer == 0 and last_layer == 4")
    drawn = marks[marks[:, 0] == 0, 1:]
    gaps_px = np.linalg.norm(drawn[:, None] - whole[["y", "x"]].to_numpy(), axis=2)
    assert (gaps_px.min(1) < 12).mean() > 0.8
    assert set(whole["depth_nm"]) == {250}
    assert not whole["counted"].any()
    assert synapses["profiles"].sum() == run.summary["profiles"][0]
    assert run.summary["counted_volume_um3"][0] == pytest.approx((5.4 - 0.5) * (5.76 - 0.5) * 0.2, rel=0.02)
    with tifffile.TiffFile(tmp_path / "out/density/s.tif.density.tif") as density:
        assert density.asarray().shape == (3, 3)
        assert density.pages[0].resolution == pytest.approx((3 / 5.76, 3 / 5.4))


def test_unknown_thickness_gives_nothing_per_volume(detector, tissue, tmp_path):
    run = detect_to_folder(detector, tissue[0][:2], tmp_path, image_options=ImageOptions(pixel_size_nm=9))
    assert run.summary["profiles"][0] > 0
    assert run.summary[["synapses", "synapses_per_um3"]].isna().all(axis=None)
    assert not (tmp_path / "synapses.csv").exists()


def test_exports_land_on_the_detections(run_cli, model_path, tissue, write_tiff, tmp_path):
    for z in range(2):
        write_tiff(tmp_path / f"layers/{z}.tif", tissue[0][z : z + 1])
    exports = [f"--export={name}" for name in ("napari", "imagej", "nml", "overlay")]
    out = tmp_path / "out"
    assert run_cli("detect", model_path, tmp_path / "layers", "--stack", "-o", out, *exports)[0] == 0
    expected = pd.read_csv(out / "detections.csv")[["layer", "y", "x"]].to_numpy()
    stack = open_images(tmp_path / "layers", ImageOptions(stack=True))
    for name in ("napari/layers.napari.csv", "imagej/layers.RoiSet.zip", "nml/layers.nml"):
        points = read_marks(out / name, stack).points[["z", "y", "x"]].to_numpy()
        assert len(points) == len(expected) > 0
        assert np.abs(points[:, None] - expected).max(2).min(0).max() <= 0.5
    picture = cv2.imread(str(out / "overlay/layers.z1.png")).astype(int)
    rings = np.argwhere(picture[..., 2] - picture[..., 0] > 200)
    assert np.linalg.norm(rings[:, None] - expected[expected[:, 0] == 1, 1:], axis=2).min(1).max() < 18


def test_an_image_without_synapses_is_an_empty_result(run_cli, model_path, write_tiff, tmp_path):
    blank = write_tiff(tmp_path / "blank.tif", np.zeros((2, 200, 200), np.uint8), 50)
    exports = [f"--export={name}" for name in ("napari", "imagej", "nml", "overlay")]
    code, out, err = run_cli("detect", model_path, blank, "-o", tmp_path / "out", *exports)
    assert (code, err) == (0, "")
    assert "Found 0 synapse profiles" in out
    for name in ("detections.csv", "synapses.csv"):
        found = pd.read_csv(tmp_path / "out" / name)
        assert found.empty
        assert found.columns[:5].tolist() == ["image", "z", "y", "x", "score"]


def test_detecting_imports_nothing_that_it_does_not_need(model_path, images, tmp_path):
    script = (
        "import sys, synapse_detect; synapse_detect.detect_to_folder(*sys.argv[1:]);"
        "print(sorted({'dask', 'distributed', 'matplotlib', 'sklearn'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, model_path, images / "=flat.tif", tmp_path]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("figures", "patches", "expected"),
    [
        ([0.3, 1.0], [5, 500], [False, False]),
        ([0.3, 1.0], [50, 500], [True, False]),
        ([0.3] * 10 + [1.0], [5] * 11, [True] * 10 + [False]),
        ([0.7], [100_000], [False]),
        ([np.nan], [0], [False]),
    ],
)
def test_a_few_strange_patches_are_no_reason_to_warn(figures, patches, expected):
    assert are_unfamiliar(pd.Series(figures), pd.Series(patches)).tolist() == expected


def test_a_model_that_was_clearer_at_home_gets_a_warning(run_cli, detector, images, tmp_path):
    figures = []
    for factor in (1, 3):
        model, out = tmp_path / f"{factor}.safetensors", tmp_path / str(factor)
        replace(
            detector, model=replace(detector.model, clear_share=factor * detector.model.clear_share)
        ).save(model)
        code, _, err = run_cli("detect", model, images / "stack.tif", images / "blank.tif", "-o", out)
        assert (code, "stack.tif is unfamiliar" in err) == (0, factor == 3)
        figures.append(pd.read_csv(out / "summary.csv")["familiarity"].fillna(-1).tolist())
    assert figures == [pytest.approx([1, -1], abs=0.25), pytest.approx([1 / 3, -1], abs=0.09)]


@pytest.mark.parametrize(("home", "away"), [("vnc", "epfl"), ("epfl", "vnc")])
def test_familiarity_separates_real_tissues(reference_data, train_on, home, away, run_cli, tmp_path):
    data = reference_data / "data"
    train_on(home).save(tmp_path / "model")
    for name in (home, away):
        _, _, err = run_cli("detect", tmp_path / "model", data / name / "b", "-o", tmp_path / name)
        figure = pd.read_csv(tmp_path / name / "summary.csv")["familiarity"].mean()
        assert (figure < UNFAMILIAR_BELOW) == ("unfamiliar" in err) == (name == away)
