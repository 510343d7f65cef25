"""One real scene, however it is stored or framed, gives the same detections."""

from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile

from benchmarks import conditions
from benchmarks.reference import independent_score_3d
from synapse_detect import Detector, ImageOptions, Settings, open_images, score_detections

SIZE_NM = 4.6


@pytest.fixture(scope="module")
def vnc(reference_data):
    return reference_data / "data/vnc"


@pytest.fixture(scope="module")
def trained(train_on):
    return train_on("vnc")


@pytest.fixture(scope="module")
def scene(vnc):
    return tifffile.imread(vnc / "unmarked.tif")[:10]


def detect(detector, pixels, size_nm=SIZE_NM):
    return detector.detect(pixels, pixel_size_nm=size_nm, section_thickness_nm=50)


@pytest.fixture(scope="module")
def expected(trained, scene):
    found = detect(trained, scene)
    assert len(found) > 50
    return found


def agreement(expected, found):
    f1 = score_detections(expected[["image", "z", "y", "x"]], found, pixel_size_nm=SIZE_NM)["f1"]
    print(f"F1 {f1:.3f}")
    return f1


@pytest.mark.parametrize(("name", "ap", "f1"), [("vnc", 0.886, 0.809), ("epfl", 0.900, 0.840)])
def test_accuracy_is_about_as_published(reference_data, train_on, name, ap, f1):
    """On half b alone, to keep it short. The figures are its means over three seeds."""
    folder, detector = reference_data / "data" / name, train_on(name)
    images = open_images(folder / "b")
    scale = {"pixel_size_nm": images[0].pixel_size_nm, "threshold": detector.threshold}
    figures = score_detections(folder / "b.csv", detector.detect(images, 0), **scale)
    assert figures["ap"] > ap - 0.03 and figures["f1"] > f1 - 0.03


@pytest.mark.parametrize(
    "store",
    [
        lambda x: x.astype(np.uint16) * 257,
        lambda x: x.astype(np.uint16) * 16 + 30_000,
        lambda x: x.astype(np.int16) - 128,
        lambda x: x.astype(np.uint32) << 24,
        lambda x: x.astype(np.float32) / 255,
    ],
    ids=["16 bits", "12 bits on an offset", "signed", "32 bits", "float"],
)
def test_bit_depth_and_range_change_nothing(trained, scene, expected, store):
    assert agreement(expected, detect(trained, store(scene))) >= 0.99


@pytest.mark.parametrize("zoom", [0.4, 0.7, 1.5])
def test_another_pixel_size(trained, scene, expected, zoom):
    method = cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
    resized = np.stack([cv2.resize(layer, None, fx=zoom, fy=zoom, interpolation=method) for layer in scene])
    found = detect(trained, resized, SIZE_NM / zoom)
    found[["y", "x"]] = (found[["y", "x"]] + 0.5) / zoom - 0.5
    assert agreement(expected, found) >= 0.9


def test_stuck_pixels(trained, scene, expected):
    stuck = scene.astype(np.uint16) * 4 + 2000
    chance = np.random.default_rng(0).random(scene.shape[1:])
    stuck[:, chance < 0.0005], stuck[:, chance > 0.9995] = 0, 65535
    assert agreement(expected, detect(trained, stuck)) >= 0.9


@pytest.mark.parametrize(("grey", "width_px"), [(0, 301), (255, 301), (0, 7), (255, 1200)])
def test_padding(trained, scene, expected, grey, width_px):
    found = detect(trained, np.pad(scene, ((0, 0), (width_px,) * 2, (width_px,) * 2), constant_values=grey))
    found[["y", "x"]] -= width_px
    assert agreement(expected, found) >= 0.9
    assert found[["y", "x"]].stack().between(-15, 1024 + 15).all()


def test_blocks_leave_no_seam(trained, scene, expected):
    settings = trained.settings.changed({"blocks": {"side_nm": 2400}})
    model = replace(trained.model, settings=settings)
    found = detect(replace(trained, model=model), scene)
    assert not found.equals(expected)
    assert agreement(expected, found) >= 0.9


def test_blank_and_noisy_layers_give_nothing(trained):
    noise = np.random.default_rng(0).normal(120, 20, (1024, 1024))
    layers = np.stack([noise * 0, noise * 0 + 255, noise]).astype(np.uint8)
    assert trained.detect(layers, 0, pixel_size_nm=SIZE_NM).empty


def test_pale_synapses_are_found_too(vnc):
    a, b = (255 - tifffile.imread(vnc / f"{half}/vnc-{half}.tif") for half in "ab")
    scale = {"pixel_size_nm": SIZE_NM, "section_thickness_nm": 50}
    marks = pd.read_csv(vnc / "a.csv")
    detector = Detector.fit({"vnc-a.tif": a}, marks, Settings(threshold=0.5), device="cpu", **scale)
    found = detector.detect({"vnc-b.tif": b}, 0, **scale)
    assert score_detections(vnc / "b.csv", found, pixel_size_nm=SIZE_NM)["ap"] > 0.8


def test_padding_in_the_layers_beside_costs_nothing(trained, scene, expected):
    torn = scene.copy()
    torn[1::2, :, :700] = 0
    found, before = (table.query("z % 2 == 0 and x < 450") for table in (detect(trained, torn), expected))
    assert len(found) >= 0.8 * len(before) > 10


def test_unaligned_layers_are_treated_one_by_one(trained, scene):
    shuffled = np.stack([np.rot90(layer, z) for z, layer in enumerate(scene)])
    assert agreement(trained.detect(shuffled, pixel_size_nm=SIZE_NM), detect(trained, shuffled)) >= 0.9


@pytest.mark.parametrize("grey", [215, 8], ids=["resin", "grid bar"])
def test_empty_areas_are_not_tissue(trained, scene, expected, grey):
    empty = np.random.default_rng(0).normal(grey, 4, scene.shape).clip(0, 255).astype(np.uint8)
    both = np.concatenate([scene, empty], 2)
    assert agreement(expected, detect(trained, both)) >= 0.85
    area_um2 = sum(block.tissue_um2 for block in trained.score(open_images(both, ImageOptions(SIZE_NM))))
    assert area_um2 == pytest.approx(scene.size * SIZE_NM**2 / 1e6, rel=0.1)


@pytest.mark.filterwarnings("ignore:light and dark")
@pytest.mark.parametrize("name", conditions.IMAGING)
def test_the_imaging_hardly_moves_the_count(trained, scene, expected, name):
    changed = conditions.IMAGING[name](scene.astype(np.float32), SIZE_NM, np.random.default_rng(0))
    assert len(detect(trained, conditions.to_bytes(changed))) == pytest.approx(len(expected), rel=0.14)


def test_painting_out_half_of_the_detections_halves_the_count(trained, scene, expected):
    painted = conditions.painted_out(
        scene.astype(np.float32), expected[expected["x"] <= expected["x"].median()], SIZE_NM
    )
    assert len(detect(trained, painted)) == pytest.approx(len(expected) / 2, rel=0.15)


def test_an_inverted_file_gives_the_same_rows_and_says_so(trained, scene, expected):
    with pytest.warns(UserWarning, match="light and dark"):
        assert agreement(expected, detect(trained, 255 - scene)) >= 0.98


def test_whole_synapses_in_cortex(reference_data):
    """One direction, and without the folds that would choose a threshold, to keep it short."""
    folder = reference_data / "data/cortex"
    detector = Detector.fit(folder / "a", folder / "a.csv", Settings(threshold=0.45), device="cpu")
    found = detector.detect_synapses(folder / "b", 0)
    figures = score_detections(folder / "b.csv", found, folder / "b", threshold=0.45)
    assert figures["ap"] == pytest.approx(
        independent_score_3d(folder / "b.csv", found, 9, 30)["ap"], abs=0.005
    )
    assert figures["ap"] > 0.9 and figures["f1"] > 0.82
