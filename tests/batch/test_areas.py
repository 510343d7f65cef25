"""--within and --exclude, from the sources to the tables, maps and overlays."""

import json

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from pandas.testing import assert_frame_equal

from synapse_detect import ImageOptions, InputError, detect_to_folder
from synapse_detect.detection import tiles
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue

PIXEL_UM2 = PIXEL_SIZE_NM**2 / 1e6
SCALE = {"pixel_size_nm": PIXEL_SIZE_NM}
Y, X = np.indices((600, 640))
DISC = np.hypot(Y - 190, X - 200) < 170


@pytest.fixture
def run(small_blocks, tmp_path):
    def detect(pixels, name="out", thickness_nm=None, **options):
        options["image_options"] = ImageOptions(PIXEL_SIZE_NM, thickness_nm)
        return detect_to_folder(small_blocks, pixels, tmp_path / name, **options)

    return detect


def lie_in(table, mask):
    y, x = (np.floor(table[axis].to_numpy() + 0.5).astype(int) for axis in "yx")
    return mask[y, x] if mask.ndim == 2 else mask[table["layer"], y, x]


@pytest.mark.parametrize(
    ("thickness_nm", "mask"), [(None, DISC), (50, DISC), (50, DISC & (np.arange(4) == 1)[:, None, None])]
)
def test_within_gives_the_plain_detections_that_lie_inside(small_blocks, tissue, thickness_nm, mask):
    options = SCALE | {"section_thickness_nm": thickness_nm, "threshold": 0}
    plain = small_blocks.detect(tissue[0], **options).drop(columns="id")
    found = small_blocks.detect(tissue[0], within=mask, **options).drop(columns="id")
    assert 0 < len(found) < len(plain)
    assert_frame_equal(found, plain[lie_in(plain, mask)].reset_index(drop=True))


def test_blocks_far_outside_or_wholly_excluded_are_not_read(run, tissue, monkeypatch):
    read, read_blocks = [], tiles.read_blocks
    monkeypatch.setattr(tiles, "read_blocks", lambda *args: read.extend(args[1]) or read_blocks(*args))
    corner = (Y < 100) & (X < 100)
    for name, source in {"within": corner, "exclude": ~corner}.items():
        read.clear()
        result = run(tissue[0][0], name, **{name: source})
        assert len(read) == 1 and result.scored_pixels == read[0].core_pixels
    read.clear()
    summary = run(tissue[0], "none", 50, within=np.zeros_like(corner), exports=["overlay", "napari"]).summary
    assert not read and summary[["profiles", "tissue_um2", "counted_volume_um3"]].sum(axis=None) == 0


@pytest.mark.parametrize("pixel_size_nm", [9, 4.6, 6.5])
@pytest.mark.parametrize("option", ["within", "exclude"])
def test_a_small_area_is_exact(small_blocks, tissue, tmp_path, pixel_size_nm, option):
    mask = np.hypot(Y - 203, X - 322) < (35 if option == "within" else 70)
    options = {"image_options": ImageOptions(pixel_size_nm), option: mask if option == "within" else ~mask}
    area_um2 = detect_to_folder(small_blocks, tissue[0][0], tmp_path, **options).summary["tissue_um2"].item()
    assert area_um2 == pytest.approx(mask.sum() * pixel_size_nm**2 / 1e6, rel=0.005)


def test_excluded_pixels_have_no_say(run, small_blocks, tissue, tmp_path):
    layer = tissue[0][0]
    spoiled = np.where(DISC, np.random.default_rng(0).integers(0, 30, DISC.shape), layer).astype(np.uint8)
    found = small_blocks.detect(spoiled, exclude=DISC, **SCALE)
    assert len(found) and not lie_in(found, DISC).any()
    assert_frame_equal(found, small_blocks.detect(layer, exclude=DISC, **SCALE))
    floats = layer.astype(np.float32)
    summary = run(floats, within=X < 500, exclude=DISC).summary
    assert not np.isnan(floats).any()
    assert summary["tissue_um2"].item() == pytest.approx(((X < 500) & ~DISC).sum() * PIXEL_UM2, rel=0.01)
    assert (
        summary["profiles"].item()
        == len(pd.read_csv(tmp_path / "out/detections.csv"))
        == (found["x"] < 499.5).sum()
    )


def test_the_parts_of_a_stack_add_up_to_the_whole(run, tmp_path):
    # Each scene lasts two layers, so synapses begin inside the stack.
    stack = np.concatenate([synthetic_tissue(seed, 600, 640, layers=2)[0] for seed in (1, 2, 3)])
    moving = np.stack([np.roll(DISC, 40 * z + 20, (0, 1)) for z in range(6)])
    sources = {"whole": None, "in": moving, "out": ~moving}
    whole, inside, outside = (
        run(stack, name, 50, within=mask).summary.iloc[0] for name, mask in sources.items()
    )
    assert inside["counted_synapses"] and outside["counted_synapses"]
    for column in ("profiles", "counted_synapses", "tissue_um2", "counted_volume_um3"):
        assert inside[column] + outside[column] == pytest.approx(whole[column], rel=0.002)
    assert inside["counted_volume_um3"] == pytest.approx(5 * DISC.sum() * PIXEL_UM2 * 0.05, rel=0.005)
    synapses = pd.read_csv(tmp_path / "in/synapses.csv")
    assert len(synapses) == inside["synapses"] < whole["synapses"]
    assert lie_in(synapses[synapses["counted"]].rename(columns={"first_layer": "layer"}), moving).all()
    density = tifffile.imread(tmp_path / "in/density/0.density.tif")
    assert np.nanmax(density) > inside["synapses_per_um3"]


@pytest.mark.parametrize(("excluded", "layers_counted"), [([2], 5), ([2, 3], 2)])
def test_one_excluded_layer_is_bridged_in_the_volume(run, tissue, tmp_path, excluded, layers_counted):
    mask = np.isin(np.arange(6), excluded)[:, None, None] & np.ones_like(DISC)
    corner = (abs(Y - 100) < 50) & (abs(X - 100) < 50)
    summary = run(tissue[0][[0] * 6], thickness_nm=50, within=corner, exclude=mask).summary
    expected_um3 = layers_counted * corner.sum() * PIXEL_UM2 * 0.05
    assert summary["counted_volume_um3"].item() == pytest.approx(expected_um3, rel=0.01)
    assert np.isfinite(tifffile.imread(tmp_path / "out/density/0.density.tif")).sum() == 1


def test_tiles_and_workers_change_nothing(run, tissue, tmp_path, contents):
    pytest.importorskip("distributed")
    tifffile.imwrite(tmp_path / "mask.tif", DISC)
    area = {"within": tmp_path / "mask.tif", "exclude": abs(X - 150) < 20, "exports": ["overlay"]}
    for name, options in {"plain": {}, "tiles": {"tile_size_px": 300}, "dask": {"workers": 1}}.items():
        run(tissue[0][:2], name, 50, **area, **options)
        assert contents(tmp_path / name) == contents(tmp_path / "plain")


def test_a_changed_mask_is_another_run(run, tissue, tmp_path):
    images, mask = {"a": tissue[0][0], "b": tissue[0][1]}, tmp_path / "a.tif"
    tifffile.imwrite(mask, DISC)
    first = run(images, exclude=mask)
    inputs = json.loads((tmp_path / "out/run.json").read_text())["inputs"]
    assert inputs[0]["area"]["exclude"] == [str(mask)] and inputs[1]["area"] is None
    assert run(images, exclude=mask).scored_pixels == 0
    tifffile.imwrite(mask, ~DISC)
    for options in ({"exclude": mask}, {}):
        with pytest.raises(InputError, match="another --within or --exclude"):
            run(images, **options)
    second = run(images, exclude=mask, overwrite=True)
    assert second.reused_pixels == DISC.size
    assert second.summary["tissue_um2"][0] < first.summary["tissue_um2"][0] / 2


@pytest.mark.parametrize("is_restricted", [False, True])
def test_overlays_shade_what_did_not_count(run, tissue, tmp_path, is_restricted):
    padding, excluded = Y > 520, abs(X - 300) < 30
    area = {"within": X < 400, "exclude": excluded} if is_restricted else {}
    run(np.where(padding, 0, tissue[0][0]), exports=["overlay"], **area)
    picture = cv2.imread(str(tmp_path / "out/overlay/0.z0.png")).astype(int)
    left_out = padding | (excluded | (X >= 400)) & is_restricted
    is_blue = picture[..., 0] - picture[..., 2] > 45
    assert (is_blue == left_out).mean() > 0.97


def test_the_command_takes_several_sources(run_cli, model_path, write_tiff, tissue, tmp_path):
    image = write_tiff(tmp_path / "s1.tif", tissue[0][:1])
    tifffile.imwrite(tmp_path / "a.tif", (Y < 100) & (X < 100))
    (tmp_path / "b.csv").write_text("y,x,label,height,width\n300,300,region,100,100\n")
    command = ("detect", model_path, image, "-o", tmp_path / "out")
    code, out, _ = run_cli(*command, "--within", tmp_path / "a.tif", "--within", tmp_path / "b.csv")
    assert code == 0 and "in 1.62 µm²" in out
    code, _, err = run_cli(*command, "--exclude", tmp_path / "missing.png")
    assert code == 1 and err.count("\n") == 1 and "missing.png" in err
