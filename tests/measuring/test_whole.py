"""Areas, types and partners of whole synapses, on drawn discs at every tilt."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tifffile

from synapse_detect import (
    Detector,
    InputError,
    Place,
    Review,
    detect_to_folder,
    edge_list,
    evaluate,
    open_images,
    write_report,
)
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS

VOXEL_NM = np.array([40, 24, 24])
BIG = 2**63 + 1


@pytest.fixture(scope="module")
def found(disc_detector, discs, at_marks):
    return at_marks(disc_detector.detect_synapses(discs[0]), discs[1])


def directions_nm(table):
    sides = table[PARTNER_COLUMNS].to_numpy(float)
    return (sides[:, :3] - sides[:, 3:]) * VOXEL_NM


@pytest.fixture(scope="module")
def neurons(discs):
    """Each disc's cell is split along its cleft. The ids are beyond what a float holds exactly."""
    (image,), marks = discs
    places = np.moveaxis(np.indices(image.shape), 0, 3)
    cell = np.ravel_multi_index(
        np.moveaxis(places // np.divide(image.shape, (2, 4, 4)).astype(int), 3, 0), (2, 4, 4)
    )
    across = ((places - marks[["z", "y", "x"]].to_numpy()[cell]) * VOXEL_NM * directions_nm(marks)[cell]).sum(
        3
    )
    return np.where(across > 0, np.uint64(BIG) + (cell // 16).astype(np.uint64), np.uint64(7))


def test_the_area_of_a_disc_is_right_at_any_tilt(found, discs):
    ratios = found["area_um2"] / (np.pi * discs[1]["radius_nm"] ** 2 / 1e6)
    assert np.abs(ratios - 1).quantile(0.9) < 0.1 and np.abs(ratios - 1).max() < 0.15
    assert not found["is_cut"].any()


def test_the_profiles_of_upright_discs_are_their_chords(disc_detector, discs, found):
    upright = discs[1].assign(synapse=found["id"])[7::8]
    profiles = disc_detector.detect(discs[0]).merge(upright, on="synapse", suffixes=("", "_mark"))
    chords_nm = 2 * np.sqrt(
        (profiles["radius_nm"] ** 2 - (40 * (profiles["z"] - profiles["z_mark"])) ** 2).clip(1)
    )
    assert len(profiles) == pytest.approx(2 * upright["radius_nm"].sum() / 40, rel=0.1)
    assert (profiles["length_nm"] / chords_nm - 1).abs().median() < 0.1


def test_what_an_edge_cuts_is_flagged_and_left_out_of_the_mean(disc_detector, discs, tmp_path):
    (image,), _ = discs
    pixels = np.stack([image.read(z) for z in range(image.shape[0])])[:, :, : 3 * 42 + 24]
    run = detect_to_folder(disc_detector, [pixels], tmp_path, image_options=image.options)
    table = pd.read_csv(tmp_path / "synapses.csv")
    assert table["is_cut"][table["x"] > 135].mean() > 0.8 and not table["is_cut"][table["x"] < 120].any()
    assert run.summary["mean_area_um2"][0] == pytest.approx(
        table["area_um2"][~table["is_cut"]].mean(), abs=2e-4
    )


def test_types_come_with_a_marked_example_of_that_type(found, discs, marked_discs):
    assert (found["type"] == discs[1]["type"]).mean() >= 0.9 and found["type_probability"].between(
        0.5, 1
    ).all()
    like = found[["type_resembles_z", "type_resembles_y", "type_resembles_x"]].set_axis(list("zyx"), axis=1)
    assert like.astype(int).merge(marked_discs[1], how="left")["type"].tolist() == found["type"].tolist()


@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_sides_are_those_that_the_marks_teach(
    disc_detector, marked_discs, discs, disc_settings, at_marks, is_reversed
):
    images, marks = marked_discs
    if is_reversed:
        swapped = marks.assign(
            **dict(zip(PARTNER_COLUMNS, np.roll(marks[PARTNER_COLUMNS], 3, 1).T, strict=True))
        )
        disc_detector = Detector.fit(images, swapped, disc_settings, device="cpu")
    found = at_marks(disc_detector.detect_synapses(discs[0]), discs[1])
    assert (((directions_nm(found) * directions_nm(discs[1])).sum(1) < 0) == is_reversed).all()


def test_marks_without_details_leave_those_columns_empty(whole_detector, discs):
    found = whole_detector.detect_synapses(discs[0])
    assert len(found) and found["area_um2"].notna().all()
    assert found[["type", "type_probability", "type_resembles_x", *PARTNER_COLUMNS]].isna().all(axis=None)
    with pytest.raises(InputError, match="needs a model that gives partners"):
        whole_detector.detect_synapses(discs[0], segmentation=np.ones(discs[0][0].shape, np.uint8))


@pytest.mark.parametrize("binning", [1, 2])
def test_a_segmentation_at_any_resolution_gives_exact_ids_and_edges(
    disc_detector, discs, neurons, at_marks, binning
):
    table = disc_detector.detect_synapses(discs[0], segmentation=neurons[:, ::binning, ::binning])
    found = at_marks(table, discs[1])
    assert found["pre_id"].tolist() == [BIG] * 16 + [BIG + 1] * 16 and (found["post_id"] == 7).all()
    edges = edge_list(found)
    assert edges["synapses"].tolist() == [16, 16] and edges["area_um2"][0] == pytest.approx(
        found["area_um2"][:16].sum()
    )


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda ids: ids[:-7], "do not span"),
        (lambda ids: ids[:, :100], "has the shape"),
        (lambda ids: ids[0], "do not span"),
        (lambda ids: np.full(ids.shape, 0.5), "no ids"),
    ],
)
def test_a_segmentation_that_does_not_fit_is_refused(disc_detector, discs, neurons, spoil, words):
    with pytest.raises(InputError, match=words):
        disc_detector.detect_synapses(discs[0], segmentation=spoil(neurons))


def test_the_command_writes_all_of_it(disc_detector, discs, neurons, run_cli, tmp_path):
    (image,), out = discs[0], tmp_path / "out"
    tifffile.imwrite(tmp_path / "discs.tif", np.stack([image.read(z) for z in range(image.shape[0])]))
    tifffile.imwrite(tmp_path / "ids.tif", neurons)
    disc_detector.save(tmp_path / "model")
    command = ["detect", tmp_path / "model", tmp_path / "discs.tif", "-o", out, "--threshold=0"]
    command += ["--pixel-size-nm=24", "--section-thickness-nm=40", "--export=labels"]
    assert run_cli(*command, "--segmentation", tmp_path / "ids.tif")[0] == 0
    synapses = pd.read_csv(out / "synapses.csv", dtype={"pre_id": "UInt64"}).query("score >= 0.4")
    assert f"discs.tif,{BIG + 1},7," in (out / "edges.csv").read_text()
    assert pd.read_csv(out / "edges.csv")["synapses"].sum() == len(synapses)
    by_type = pd.read_csv(out / "types.csv").set_index("type")["synapses"].to_dict()
    assert by_type == synapses["type"].value_counts().to_dict() and set(by_type) == {"'=large", "small"}
    profiles = pd.read_csv(out / "detections.csv").query("score >= 0.4")
    labels = tifffile.imread(out / "labels/discs.tif.labels.tif")
    at_profiles = labels[tuple(profiles[["z", "y", "x"]].round().astype(int).to_numpy().T)]
    assert set(np.unique(labels)) <= {0, *profiles["id"]} and np.mean(at_profiles == profiles["id"]) > 0.95
    assert "another --segmentation" in run_cli(*command)[2]


def test_too_few_marks_of_a_kind_are_named(marked_discs, disc_settings):
    marks = marked_discs[1].copy()
    marks.loc[:1, "type"], marks.loc[3:, PARTNER_COLUMNS] = "ribbon", np.nan
    with pytest.warns(UserWarning) as said:
        model = Detector.fit(marked_discs[0], marks, disc_settings, device="cpu").model
    notes = " ".join(str(note.message) for note in said)
    assert "ribbon (3 more)" in notes and "Partners need 5 marks" in notes
    assert model.type_names == ["=large", "small"] and not model.gives_partners


def test_measuring_changes_no_detection(disc_detector, discs):
    settings = disc_detector.settings.changed({"measure": False})
    plain = replace(disc_detector, model=replace(disc_detector.model, settings=settings)).detect_synapses(
        discs[0]
    )
    columns = ["z", "y", "x", "score"]
    assert (
        plain[columns].equals(disc_detector.detect_synapses(discs[0])[columns])
        and plain["area_um2"].isna().all()
    )


def test_evaluate_tests_types_sizes_and_partners(marked_discs, disc_settings, tmp_path):
    images, marks = marked_discs
    along = np.cross(directions_nm(marks), (1, 0, 0))[:, 1:] + 1e-9
    half_px = along / np.linalg.norm(along, axis=1, keepdims=True) * marks[["radius_nm"]].to_numpy() / 24
    lines = [
        np.array([at - half, at + half])
        for at, half in zip(marks[["y", "x"]].to_numpy(), half_px, strict=True)
    ]
    result = evaluate(images, marks.assign(outline=lines), disc_settings, ks=[9], folds=3, device="cpu")
    types, figures = result.tables["types"], result.headline
    assert (
        types[["as =large", "as small"]].sum(axis=None) <= types["hits"].sum() == figures["typed_hits"] > 20
    )
    assert figures["type_balanced_accuracy"] > 0.7 and figures["partners_right"] > 0.9
    assert figures["length_median_error"] < 0.1 and np.isnan(figures["dice"])
    funnel, gaps_nm = result.tables["funnel"].set_index("stage"), result.tables["distances"]
    assert list(funnel) == ["points", "marks_within_100_nm", "marks_within_300_nm"]
    assert funnel["marks_within_300_nm"].to_dict() == {
        stage: (gaps_nm[f"{stage}_nm"] <= 300).mean() for stage in funnel.index
    }
    assert funnel["marks_within_300_nm"]["detections"] >= figures["recall"]
    page = write_report(result, tmp_path).read_text()
    assert "300 nm" in page
    assert all(f"Are the {what} right?" in page for what in ("types", "sizes", "partners"))


def test_a_review_shows_the_models_details_until_the_user_gives_others(disc_detector, discs, found, tmp_path):
    review = Review(discs[0], tmp_path / "r.csv", model=disc_detector, device="cpu")
    review.detect()
    place = review.detection_near(Place(0, *discs[1].loc[31, ["z", "y", "x"]]))
    shown = review.details_at(place)
    assert shown["type"] == "=large" and shown["pre_x"] == pytest.approx(found["pre_x"][31], abs=0.2)
    review.flip_direction(place)
    review.set_type(place, "odd")
    review.accept(place)
    again = Review(discs[0], tmp_path / "r.csv", device="cpu")
    assert len(again.marks.synapses) == 1 and again.type_names == ["odd"]
    assert again.details_at(place)[["pre_x", "post_x"]].tolist() == shown[["post_x", "pre_x"]].tolist()
    assert review.results().query("status == 'accepted'")["type"].tolist() == ["odd"]
    assert review.results()["pre_x"].notna().all()
    review.undo(), review.undo()
    assert review.details_at(place)["type"] == "=large"


def test_the_export_of_a_run_keeps_its_neurons_types_and_exports(disc_detector, discs, neurons, tmp_path):
    (image,), run, out = discs[0], tmp_path / "run", tmp_path / "out"
    tifffile.imwrite(tmp_path / "discs.tif", np.stack([image.read(z) for z in range(image.shape[0])]))
    tifffile.imwrite(tmp_path / "ids.tif", neurons)
    disc_detector.save(tmp_path / "model")
    images = open_images(tmp_path / "discs.tif", image.options)
    options = {"segmentation": tmp_path / "ids.tif", "exports": ["labels", "napari"], "device": "cpu"}
    detect_to_folder(tmp_path / "model", images, run, **options)
    review = Review(images, tmp_path / "r.csv", detections=run, device="cpu")
    review.export(out)
    for name in ("synapses.csv", "edges.csv", "napari/outlines/discs.tif.napari.csv"):
        assert (out / "proofread" / name).read_text() == (run / name).read_text()

    def neurons_and_types(path):
        return sorted(
            pd.read_csv(path, dtype=str)[["pre_id", "post_id", "type"]].fillna("").to_numpy().tolist()
        )

    assert neurons_and_types(out / "proofread.csv") == neurons_and_types(run / "synapses.csv")
    review.flip_direction(review.detection_near(Place(0, *discs[1].loc[31, ["z", "y", "x"]])))
    review.export(out, overwrite=True)
    flipped = pd.read_csv(out / "proofread.csv", dtype=str).query("status == 'accepted'")
    assert flipped[["pre_id", "post_id"]].to_numpy().tolist() == [["7", str(BIG + 1)]]

    (tmp_path / "ids.tif").unlink()
    with pytest.warns(UserWarning, match="no neuron ids"):
        review.export(tmp_path / "later")
    assert "pre_id" not in pd.read_csv(tmp_path / "later/proofread/synapses.csv")
