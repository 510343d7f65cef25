"""Outlines and lengths of profiles, their exports, and what follows from linking them."""

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from read_roi import read_roi_zip
from skimage.draw import polygon2mask

from synapse_detect import Detector, ImageOptions, detect_to_folder, open_images
from synapse_detect.detection.linking import link_profiles
from synapse_detect.detection.sizes import lengths_nm, linked_areas_um2
from synapse_detect.geometry import polygons
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS
from synapse_detect.io import label_images
from synapse_detect.stages.clefts import Clefts
from synapse_detect.stages.layers import Layers, Scene
from synapse_detect.stages.ribbons import VERTICES, Tracing, trace
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_discs, synthetic_tissue

OPTIONS = ImageOptions(PIXEL_SIZE_NM, 50)


@given(st.floats(0, np.pi), st.floats(120, 600), st.sampled_from([0, 1 / 600, -1 / 900]))
def test_the_length_of_a_drawn_arc(angle, length_nm, bend_per_nm):
    along_nm = np.linspace(-0.5, 0.5, 200) * length_nm
    arc = np.cumsum(np.exp(1j * (angle + bend_per_nm * along_nm))) * length_nm / 200
    y, x = (np.indices((130, 130)) - 64.5) * 9
    gaps_nm = np.abs((y + 1j * x)[..., None] - (arc - arc[100]))
    is_dense = (gaps_nm.min(2) < 22) & ~np.isin(gaps_nm.argmin(2), (0, 199))
    layers = Layers(torch.tensor(0.3 - 2.5 * is_dense[None]).float(), 9)
    clefts = Clefts.of_profiles(Scene(layers, layers, layers, layers), torch.tensor([[0.0, 585, 585]]))
    outline_nm = torch.stack(trace(clefts.ridges(), Tracing()).vertices_nm(), 2).numpy()
    # The ends are set for real densities, which fade. Those that end abruptly come out a little short.
    assert 0.82 * length_nm < lengths_nm(outline_nm)[0] < length_nm + 20


@given(st.integers(0, 99))
def test_an_outline_holds_the_pixels_that_scikit_image_finds(seed):
    random, angles = np.random.default_rng(seed), np.arange(12) * np.pi / 6
    outline = (
        random.uniform(14, 16, 2) + random.uniform(6, 12, (12, 1)) * np.c_[np.sin(angles), np.cos(angles)]
    )
    ours, theirs = polygons.filled(outline, (30, 30)), polygon2mask((30, 30), outline)
    assert (ours != theirs).sum() < 0.05 * theirs.sum()


@pytest.mark.parametrize("tilt_deg", [0, 30, 60])
def test_the_area_of_linked_chords_is_their_discs(tilt_deg):
    z_nm, tilt = np.arange(-290, 300, 20), np.radians(tilt_deg)
    up_nm = (z_nm / np.cos(tilt))[np.abs(z_nm / np.cos(tilt)) < 300, None]
    angles = np.arange(VERTICES) * 2 * np.pi / VERTICES
    across, along = up_nm * np.sin(tilt) + 25 * np.sin(angles), -np.sqrt(300**2 - up_nm**2) * np.cos(angles)
    outlines_nm = np.stack([across, along], 2) @ [[0.6, 0.8], [-0.8, 0.6]] + 1e6
    area_um2 = linked_areas_um2(outlines_nm, np.zeros(len(up_nm), int), 20)
    assert area_um2 == pytest.approx(np.pi * 0.3**2, rel=0.05)


@pytest.fixture(scope="module")
def stack():
    """Its right edge runs through the end of a synapse."""
    pixels, places = synthetic_tissue(1, 400, 700, layers=3)
    right = int(places[places[:, 2] > 500, 2].min()) + 8
    return open_images({"s": pixels[..., right - 500 : right]}, OPTIONS)


@pytest.fixture(scope="module")
def table(detector, stack):
    return detector.detect(stack, outlines=True)


def test_drawn_densities_are_measured_and_those_at_the_edge_flagged(table):
    # With their round ends they are 27 px long. The dark membrane that goes on from them adds a little.
    assert table["length_nm"][~table["is_cut"]].median() == pytest.approx(27 * PIXEL_SIZE_NM, rel=0.2)
    to_edge_px = np.array(
        [min(part.min(), *(np.array([399, 499]) - part.max(0))) for part in table["outline"]]
    )
    assert (
        table["is_cut"].any()
        and table["is_cut"][to_edge_px < 1].all()
        and not table["is_cut"][to_edge_px > 4].any()
    )


def test_every_export_shows_the_outlines(detector, stack, table, tmp_path):
    run = detect_to_folder(detector, stack, tmp_path, exports=["labels", "imagej", "napari"])
    assert run.summary["mean_length_nm"][0] == pytest.approx(
        table["length_nm"][~table["is_cut"]].mean(), abs=0.1
    )
    (labels,) = open_images(tmp_path / "labels/s.labels.tif")
    assert (labels.shape, labels.pixel_size_nm, labels.section_thickness_nm) == ((3, 400, 500), 9, 50)
    rois = read_roi_zip(tmp_path / "imagej/outlines/s.RoiSet.zip")
    shapes = pd.read_csv(tmp_path / "napari/outlines/s.napari.csv").groupby("index")
    for row, (_, shape) in zip(table.itertuples(), shapes, strict=True):
        drawn, roi = labels.read(row.z) == row.id, rois[f"outline-{row.id}"]
        assert (drawn != polygon2mask((400, 500), row.outline)).sum() < 0.1 * drawn.sum()
        assert roi["position"] == row.z + 1 and np.allclose(
            np.c_[roi["y"], roi["x"]] - 0.5, row.outline, atol=0.02
        )
        assert set(shape["axis-0"]) == {row.z} and np.allclose(
            shape[["axis-1", "axis-2"]], row.outline, atol=0.02
        )


def test_a_huge_image_gets_the_same_labels_as_ome_zarr(detector, stack, table, tmp_path, monkeypatch):
    monkeypatch.setattr(label_images, "STRIP_PIXELS", 500 * 30)
    detect_to_folder(detector, stack, tmp_path / "a", exports=["labels"])
    for name, value in {"MOST_TIFF_PIXELS": 1000, "SHARD_PX": 128, "CHUNK_PX": 64}.items():
        monkeypatch.setattr(label_images, name, value)
    detect_to_folder(detector, stack, tmp_path / "b", exports=["labels"])
    store = tmp_path / "b/labels/s.labels.ome.zarr"
    assert np.array_equal(zarr.open(store)["0"], tifffile.imread(tmp_path / "a/labels/s.labels.tif"))
    assert open_images(store)[0].pixel_size_nm == 9
    detect_to_folder(detector, stack, tmp_path / "b", 1.0, exports=["labels"], overwrite=True)
    fewer = pd.read_csv(tmp_path / "b/detections.csv")["id"]
    assert set(np.unique(zarr.open(store)["0"])) == {0, *fewer} and len(fewer) < len(table)


@pytest.fixture(scope="module")
def marks(detector):
    """The detector's own outlines in the tissue that it learned from."""
    pixels = synthetic_tissue(0)[0]
    return pixels, detector.detect(pixels, pixel_size_nm=9, outlines=True)[["y", "x", "outline"]]


def fit(pixels, marks, settings):
    return Detector.fit(pixels, marks, settings.changed({"threshold": 0.5}), pixel_size_nm=9, device="cpu")


def scaled(marks, factor):
    return marks.assign(outline=[(part - part.mean(0)) * factor + part.mean(0) for part in marks["outline"]])


@pytest.mark.parametrize("are_lines", [False, True])
def test_the_users_outlines_or_lines_change_the_lengths(marks, quick_settings, stack, table, are_lines):
    drawn = scaled(marks[1], 1.25)
    if are_lines:
        drawn["outline"] = [part[[0, VERTICES // 2]] for part in drawn["outline"]]
    found = fit(marks[0], drawn, quick_settings).detect(stack)
    assert found["length_nm"].median() / table["length_nm"].median() == pytest.approx(1.25, abs=0.08)


def test_loose_rings_around_synapses_teach_no_size(marks, quick_settings, stack, table):
    with pytest.warns(UserWarning, match="served only as marks"):
        found = fit(marks[0], scaled(marks[1], 2.5), quick_settings).detect(stack)
    assert found["length_nm"].median() == pytest.approx(table["length_nm"].median(), rel=0.03)


def test_linked_profiles_share_a_type_and_give_their_synapse_its_sides(marks, quick_settings, tmp_path):
    """The type is a dark spot beside the synapse, which also marks the presynaptic side."""

    def spotted(pixels, table):
        across = np.array([part[VERTICES // 4] - part[-VERTICES // 4] for part in table["outline"]])
        across *= (np.arange(len(table)) // 2 % 2 * 2 - 1)[:, None] / np.linalg.norm(
            across, axis=1, keepdims=True
        )
        places, kinds, pixels = table[["y", "x"]].to_numpy(), np.arange(len(table)) % 2, pixels.copy()
        for (y, x), kind in zip(places + 14 * across, kinds, strict=True):
            rows, columns = np.ogrid[: pixels.shape[1], : pixels.shape[2]]
            pixels[:, np.hypot(rows - y, columns - x) < 6 + 3 * kind] //= 2
        sides = dict(
            zip(
                ["pre_y", "pre_x", "post_y", "post_x"],
                np.c_[places + 9 * across, places - 9 * across].T,
                strict=True,
            )
        )
        return pixels, table[["y", "x"]].assign(type=np.array(["small", "large"])[kinds], **sides)

    pixels, truth = spotted(*marks)
    fit(pixels, truth, quick_settings).save(tmp_path / "model")
    detector, deep = Detector.load(tmp_path / "model"), open_images(pixels.repeat(3, 0), OPTIONS)
    profiles, synapses = detector.detect(deep), detector.detect_synapses(deep)
    assert profiles["type"].tolist() == synapses.set_index("id")["type"][profiles["synapse"]].tolist()
    nearest = np.linalg.norm(
        truth[["y", "x"]].to_numpy()[:, None] - synapses[["y", "x"]].to_numpy(), axis=2
    ).argmin(1)
    found = synapses.iloc[nearest].reset_index(drop=True)
    assert (found["type"] == truth["type"]).mean() > 0.85 and (found["pre_z"] == 1).all()
    gaps_px = np.abs(found[PARTNER_COLUMNS[1:3]] - truth[PARTNER_COLUMNS[1:3]]).max(axis=1)
    assert (gaps_px < 5).mean() > 0.9 and synapses["is_cut"].all()


def face_on(length_nm, y_nm=0.0):
    """The outline of a disc that lies in the section: as wide as an outline can be."""
    angles = np.arange(VERTICES) * 2 * np.pi / VERTICES
    return np.column_stack([y_nm + 105 * np.sin(angles), -length_nm / 2 * np.cos(angles)])


def test_a_disc_seen_face_on_takes_in_its_far_pieces():
    table = pd.DataFrame({"layer": [0, 1, 2], "y_nm": [-250, 0, 320], "x_nm": 0})
    outlines_nm = np.stack([face_on(300), face_on(600), face_on(300)])
    assert link_profiles(table, 50, outlines_nm).tolist() == [0, 0, 1]
    assert link_profiles(table, 50, outlines_nm * (0.4, 1)).tolist() == [0, 1, 2]


def test_linked_discs_in_the_plane_of_the_section_have_their_area(quick_settings):
    def profiles_of(places, radii_nm):
        for place, (z_nm, *level_nm) in zip(places, radii_nm, strict=True):
            reach_nm = np.hypot(*level_nm)
            steps = np.arange(-(last := int(max(reach_nm - 10, 0) // 40)), last + 1)[:, None]
            yield place + steps * [1, *-np.array(level_nm) * z_nm / max(reach_nm, 1) ** 2 * 40 / 24]

    scale = {"pixel_size_nm": 24, "section_thickness_nm": 40}
    pixels, places, radii_nm = synthetic_discs(0)
    settings = quick_settings.changed({"threshold": 0.47, "marking": "profiles"})
    marks = np.concatenate(list(profiles_of(places, radii_nm))).round()
    detector = Detector.fit(pixels, marks, settings, **scale, device="cpu")
    pixels, places, radii_nm = synthetic_discs(4)
    found = detector.detect_synapses(pixels, **scale)
    flat = [8, 16, 24]  # Those that are wider than an outline.
    gaps = np.linalg.norm(places[flat, None] - found[["z", "y", "x"]].to_numpy(), axis=2)
    true_um2 = np.pi * radii_nm[flat, 0] ** 2 / 1e6
    assert found["area_um2"].to_numpy()[gaps.argmin(1)] == pytest.approx(true_um2, rel=0.2)
