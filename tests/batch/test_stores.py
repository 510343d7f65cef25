"""Detection in chunked volumes: any format, a box, a pyramid, a server, and gaps."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose

from benchmarks.agreement import agreement
from synapse_detect import Audit, ImageOptions, detect_to_folder, open_images
from synapse_detect.io.images import block_cache, chunked
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_volume
from tests.io.stores import WRITERS, ome, serving

VOXEL_NM = [50, PIXEL_SIZE_NM, PIXEL_SIZE_NM]
PLACE = ["z", "y", "x"]


@pytest.fixture(scope="module")
def volume():
    return synthetic_volume(1)[0]


def test_each_format_gives_the_same_synapses(tmp_path, whole_detector, volume):
    part = volume[:40, :100, :100]
    expected = whole_detector.detect_synapses(part, pixel_size_nm=24, section_thickness_nm=40)
    assert len(expected) >= 3
    for name, write in WRITERS.items():
        found = whole_detector.detect_synapses(write(tmp_path / name, part, [40, 24, 24]))
        pd.testing.assert_frame_equal(found.drop(columns="image"), expected.drop(columns="image"))


def test_each_chunk_is_fetched_about_once_where_a_layer_of_them_is_too_large(
    tmp_path, small_blocks, tissue, monkeypatch
):
    pixels = np.tile(tissue[0][:, :300], (2, 1, 3))
    expected = small_blocks.detect(pixels, pixel_size_nm=PIXEL_SIZE_NM, section_thickness_nm=50)
    ome(tmp_path / "v.zarr", pixels, VOXEL_NM, chunks=(8, 100, 100))
    monkeypatch.setattr(chunked, "LEAST_BRICK_PX", 100)
    monkeypatch.setattr(block_cache, "MAX_BUDGET_BYTES", pixels.size * 3 // 4)
    with serving(tmp_path) as server:
        found = small_blocks.detect(f"{server.url}/v.zarr", tile_size_px=500)
    pd.testing.assert_frame_equal(found.drop(columns="image"), expected.drop(columns="image"))
    assert np.mean([count for key, count in server.asked.items() if "/c/" in key]) < 1.3


def test_a_coarser_level_finds_the_same_at_full_resolution(tmp_path, small_blocks, tissue):
    fine = tissue[0][:2].repeat(3, 1).repeat(3, 2)
    path = ome(
        tmp_path / "v.zarr", fine, [50, *[PIXEL_SIZE_NM / 3] * 2], factors=(1, 3, 12), chunks=(1, 512, 512)
    )
    hidden = np.zeros(fine.shape[1:], bool)
    hidden[:400] = True
    expected = small_blocks.detect(open_images(path, ImageOptions(level=0)), exclude=hidden)
    shutil.rmtree(path / "0/c")
    found = small_blocks.detect(path, exclude=hidden)
    assert len(found) > 10 and found["y"].min() > 399 and agreement(found, expected) > 0.9


@pytest.mark.parametrize("kind", ["profiles", "synapses"])
def test_a_box_gives_what_its_crop_does_in_the_coordinates_of_the_whole(
    tmp_path, run_cli, small_blocks, whole_detector, tissue, volume, kind
):
    detector, pixels, voxel_nm = (
        (small_blocks, tissue[0], VOXEL_NM) if kind == "profiles" else (whole_detector, volume, [40, 24, 24])
    )
    corner, offset_nm = np.array([1, 30, 20]), np.multiply(voxel_nm, 10).tolist()
    ome(tmp_path / "v.zarr", pixels, voxel_nm, offset_nm)
    crop = ome(tmp_path / "crop.zarr", pixels[1:, 30:, 20:], voxel_nm)
    within = np.ones(pixels.shape[1:], np.uint8)
    within[:, -30:] = 0
    tifffile.imwrite(tmp_path / "within.tif", within)
    detector.save(model := tmp_path / "model")
    plain = detect_to_folder(detector, crop, tmp_path / "plain", within=within[30:, 20:], exports=["labels"])
    with serving(tmp_path) as server:
        options = (
            "--box",
            "1:,30:,20:",
            "--within",
            tmp_path / "within.tif",
            "--export",
            "labels",
            "--export",
            "napari",
        )
        code, _, err = run_cli("detect", model, f"{server.url}/v.zarr", "-o", tmp_path / "boxed", *options)
        assert code == 0, err
        assert json.loads((tmp_path / "boxed/run.json").read_text())["inputs"][0]["files"] == [
            f"{server.url}/v.zarr"
        ]
        for name in ("detections.csv", "synapses.csv"):
            ours, theirs = (pd.read_csv(tmp_path / folder / name) for folder in ("boxed", "plain"))
            assert len(ours) > 5
            assert_allclose(ours[PLACE], theirs[PLACE] + corner, atol=0.11)
            lengths = [f"{axis}_nm" for axis in PLACE]
            assert_allclose(ours[lengths], theirs[lengths] + corner * voxel_nm + offset_nm, atol=0.11)
        assert_allclose(pd.read_csv(tmp_path / "boxed/napari/v.zarr.napari.csv").iloc[:, 1:4], ours[PLACE])
        labels = [
            tifffile.imread(next((tmp_path / name / "labels").iterdir())) for name in ("boxed", "plain")
        ]
        assert (labels[0] != labels[1]).sum() < 0.01 * np.count_nonzero(labels[1])
        assert (
            pd.read_csv(tmp_path / "boxed/summary.csv")["synapses_per_um3"][0]
            == plain.summary["synapses_per_um3"][0]
        )
        boxed, cropped = (Audit(tmp_path / name).results.found for name in ("boxed", "plain"))
        assert_allclose(boxed[PLACE], cropped[PLACE], atol=0.11)


def test_an_incomplete_copy_says_how_much_is_absent(tmp_path, run_cli, model_path, detector, tissue):
    path = ome(tmp_path / "v.zarr", tissue[0], VOXEL_NM, chunks=(4, 300, 320))
    whole = detect_to_folder(detector, path, tmp_path / "whole")
    (path / "0/c/0/1/1").unlink()
    code, _, err = run_cli("detect", model_path, path, "-o", tmp_path / "out")
    summary = pd.read_csv(tmp_path / "out/summary.csv").iloc[0]
    assert code == 0 and "25% of v.zarr is absent" in err and summary["absent_share"] == 0.25
    assert not whole.absent
    assert summary["tissue_um2"] / whole.summary["tissue_um2"][0] == pytest.approx(0.75, abs=0.03)
    with pytest.warns(UserWarning, match="25% of v.zarr"):
        detector.detect(path)


def test_repeating_a_run_reads_a_server_again(tmp_path, detector, tissue):
    ome(tmp_path / "v.zarr", tissue[0][:1], VOXEL_NM, chunks=(1, 300, 320))
    with serving(tmp_path) as server:
        run = partial(detect_to_folder, detector, f"{server.url}/v.zarr", tmp_path / "out", overwrite=True)
        server.fault = lambda key, attempt: 404 if key.endswith("c/0/0/0") else None
        assert run().absent == {"v.zarr": 0.25}
        server.fault = lambda key, attempt: None
        assert not run().absent
        assert run(threshold=0.9).scored_pixels == 0
