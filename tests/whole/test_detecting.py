"""A model of whole synapses, from clicks to files."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from safetensors.torch import save_file

from synapse_detect import (
    Detector,
    ImageOptions,
    InputError,
    MarkOptions,
    Place,
    Review,
    Settings,
    Stages,
    detect_to_folder,
    evaluate,
    open_images,
    read_marks,
    score_detections,
)
from synapse_detect.detection.scenes import read_slab
from synapse_detect.detection.tiles import plan_tiles
from synapse_detect.geometry.slabs import home_slabs
from synapse_detect.io.images import Image
from synapse_detect.model import slimming
from synapse_detect.report.folder import write_report
from synapse_detect.stages import polarity
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue, synthetic_volume
from synapse_detect.training import sampling
from tests.stages.test_features import ResNet

SCALE = {"pixel_size_nm": 24, "section_thickness_nm": 40}


@pytest.fixture(scope="module")
def found(whole_detector, volume):
    return whole_detector.detect_synapses(volume[2])


@pytest.fixture(scope="module")
def stored(volume, tmp_path_factory):
    path = tmp_path_factory.mktemp("volume") / "v.tif"
    metadata = {"unit": "nm", "axes": "ZYX", "spacing": 40}
    tifffile.imwrite(path, volume[0], imagej=True, resolution=(1 / 24,) * 2, metadata=metadata)
    return path


@pytest.fixture(scope="module")
def results(whole_detector, stored):
    detect_to_folder(whole_detector, stored, stored.with_name("results"), exports=["nml"])
    return stored.with_name("results")


def tables(folder):
    return [(folder / f"{name}.csv").read_bytes() for name in ("detections", "synapses", "summary")]


def f1(marks, found):
    return score_detections(marks.assign(image=""), found.assign(image=""), **SCALE)["f1"]


def test_each_synapse_gives_one_row_across_the_seams(whole_detector, volume, found):
    assert whole_detector.settings.marking == "synapses"
    assert whole_detector.settings.whole.spacing_nm > 750  # They are drawn at least 800 nm apart.
    assert whole_detector.settings.for_retraining().whole.spacing_nm is None
    assert len(list(plan_tiles(volume[2], whole_detector.settings))) == 8
    assert f1(volume[1], found) > 0.85
    places_nm = found[["z_nm", "y_nm", "x_nm"]].to_numpy()
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(places_nm, 2)) > 400
    assert found["probability"].between(0.3, 1).all()


def test_profiles_join_their_synapses(results, found):
    profiles, synapses = (pd.read_csv(results / f"{name}.csv") for name in ("detections", "synapses"))
    assert profiles["id"].is_unique and synapses["id"].tolist() == found["id"].tolist()
    spans = profiles.groupby("synapse")["z"].agg(["min", "max", "count"]).loc[synapses["id"]]
    assert np.array_equal(spans, synapses[["first_layer", "last_layer", "profiles"]])
    # The discs are 340 nm across.
    assert 150 < synapses["depth_nm"].median() < 450
    summary = pd.read_csv(results / "summary.csv").iloc[0]
    assert (summary["profiles"], summary["synapses"]) == (len(profiles), len(synapses))
    is_inside = synapses["z"].between(5.5, 53.5) & synapses[["y_nm", "x_nm"]].apply(
        pd.Series.between, args=(238, 3338)
    ).all(axis=1)
    assert synapses["counted"].equals(is_inside)
    assert summary["counted_volume_um3"] == pytest.approx(48 * 0.04 * 3.1**2, rel=0.02)


def test_low_scores_change_no_accepted_synapse(whole_detector, volume, found):
    # The model may list nothing below its own threshold, so a stricter one makes the low scores.
    threshold = float(found["score"].median())
    strict = replace(whole_detector, threshold=threshold)
    accepted, listed = strict.detect_synapses(volume[2]), strict.detect_synapses(volume[2], 0)
    assert len(listed) > len(accepted) > 0
    pd.testing.assert_frame_equal(listed[listed["score"] >= threshold].reset_index(drop=True), accepted)


def test_a_saved_model_on_a_worker_with_another_tile_size_gives_the_same_files(
    whole_detector, stored, results, tmp_path
):
    pytest.importorskip("distributed")
    whole_detector.save(tmp_path / "model.safetensors")
    detect_to_folder(tmp_path / "model.safetensors", stored, tmp_path / "out", workers=1, tile_size_px=64)
    assert tables(tmp_path / "out") == tables(results)


def test_an_interrupted_run_goes_on(whole_detector, stored, results, tmp_path):
    def stop(task, done, total):
        if done > total / 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        detect_to_folder(whole_detector, stored, tmp_path, progress=stop)
    run = detect_to_folder(whole_detector, stored, tmp_path)
    assert run.reused_pixels > 0 < run.scored_pixels and tables(tmp_path) == tables(results)


def test_areas_share_the_synapses_out(whole_detector, volume, found):
    top = np.broadcast_to((np.arange(60) < 30)[:, None, None], volume[0].shape)
    parts = [whole_detector.detect_synapses(volume[2], within=mask) for mask in (top, ~top)]
    assert all(map(len, parts)) and sorted(pd.concat(parts)["z_nm"]) == sorted(found["z_nm"])
    assert whole_detector.detect_synapses(volume[2], exclude=top)["z"].min() > 26


@pytest.mark.parametrize("thickness_nm", [10, 70])
def test_other_sections_give_the_same_synapses_and_thin_ones_are_not_all_read(
    whole_detector, volume, monkeypatch, thickness_nm
):
    pixels = synthetic_volume(1, section_thickness_nm=thickness_nm)[0]
    layers, read = set(), Image.read_for
    monkeypatch.setattr(Image, "read_for", lambda self, nm, z, *at: layers.add(z) or read(self, nm, z, *at))
    found = whole_detector.detect_synapses(pixels, pixel_size_nm=24, section_thickness_nm=thickness_nm)
    assert f1(volume[1], found.assign(z=found["z_nm"] / 40)) > 0.75
    assert len(layers) == min(len(pixels), 80)


def test_a_model_of_profiles_searches_thin_layers_once_and_lists_them_all(detector):
    pixels = synthetic_tissue(1, 300, 300, layers=7)[0]
    found = detector.detect(pixels, pixel_size_nm=PIXEL_SIZE_NM, section_thickness_nm=10)
    layers = [found.loc[found["z"] == z, ["y", "x"]].sort_values(["y", "x"]).to_numpy() for z in range(7)]
    assert (
        len(layers[6]) and np.array_equal(layers[0], layers[2]) and not np.array_equal(layers[2], layers[3])
    )
    pixels[[0, 2, 3, 5]] = 0
    assert found.equals(detector.detect(pixels, pixel_size_nm=PIXEL_SIZE_NM, section_thickness_nm=10))


def test_lost_and_shifted_sections_split_no_synapse(whole_detector, volume, found):
    pixels = volume[0].copy()
    pixels[6::12], pixels[12::12] = 0, np.roll(pixels[12::12], 10, 2)
    assert f1(found[["z", "y", "x"]].round(), whole_detector.detect_synapses(pixels, **SCALE)) > 0.88


@pytest.mark.parametrize("shape", [(2, 9, 9), (3, 200, 5), (30, 60, 60)])
def test_blank_and_tiny_stacks_give_nothing(whole_detector, shape):
    noise = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    for pixels in (noise * 0, noise):
        assert whole_detector.detect(pixels, **SCALE).empty


def test_a_single_image_is_refused_by_name_and_spares_the_stack(whole_detector, stored, volume, tmp_path):
    tifffile.imwrite(
        tmp_path / "flat.tif", volume[0][0], imagej=True, resolution=(1 / 24,) * 2, metadata={"unit": "nm"}
    )
    with pytest.raises(InputError, match=r"flat.tif: .*needs a stack"):
        whole_detector.detect(tmp_path / "flat.tif")
    run = detect_to_folder(whole_detector, [tmp_path / "flat.tif", stored], tmp_path / "out")
    assert run.summary["image"].tolist() == ["v.tif"] and "flat.tif" in run.failures[0]


def test_score_matches_in_3d_whichever_table_it_gets(volume, stored, results, found):
    marks = volume[1].assign(image="v.tif")
    figures = [score_detections(marks, results / name, stored) for name in ("synapses.csv", "detections.csv")]
    figures.append(score_detections(marks, pd.read_csv(results / "detections.csv"), stored))
    assert len({(row["detections"] + row["ignored"], row["hits"]) for row in figures}) == 1
    assert figures[0]["detections"] + figures[0]["ignored"] == len(found)
    for shift_nm, recall in ((290, 1), (310, 0)):
        moved = marks.assign(z=marks["z"] + shift_nm / 40)
        assert score_detections(marks, moved, **SCALE)["recall"] == recall


def test_evaluate_counts_whole_synapses_and_shows_the_layers_beside(whole_settings, volume, tmp_path):
    settings = whole_settings.changed({"threshold": 0.5})
    result = evaluate(volume[2], volume[1], settings, ks=[5], folds=3, device="cpu")
    assert result.headline["marks"] == len(volume[1]) and result.headline["ap"] > 0.7
    assert all(len(case.layers_beside) == 5 for case in result.gallery)
    page = write_report(result, tmp_path / "report").read_text()
    assert "whole synapses" in page and "+60 nm" in page


def test_one_decision_settles_a_synapse(whole_detector, stored, results, found, tmp_path):
    review = Review(stored, tmp_path / "review.csv", model=whole_detector, device="cpu")
    review.detect()
    assert review.is_whole and len(review.shown()) == len(found)
    place = review.next()
    assert review.detection_near(place._replace(z=place.z + 3)) == place
    review.reject(place)
    assert len(review.shown()) < len(found)
    assert review.explain(place)[3].distance == pytest.approx(0, abs=0.05)
    assert len(review.stage_points(place)["candidates"])
    review.mark(place._replace(z=place.z - 2))
    assert review.marks.points["is_synapse"].tolist() == [True]

    given = Review(stored, tmp_path / "other.csv", detections=results)
    assert given.is_whole and len(given.shown()) == len(found)
    for z in (10, 30):
        given.mark(Place(0, z, 50, 50))
    given.add_region(Place(0, 8, 20, 20), 90, 90)
    assert given.marks.regions["z"].tolist() == list(range(8, 31))


def test_a_guessed_marking_never_lets_one_mark_replace_another(volume, tmp_path):
    review = Review(volume[2], tmp_path / "review.csv", marks=volume[1])
    first = Place.of(review.marks.points.iloc[0])
    review.mark(first._replace(z=first.z + 1))
    assert len(review.marks.points) == len(volume[1]) + 1


def test_training_reads_only_what_was_marked_and_no_more_than_its_limit():
    images = open_images({"v": np.broadcast_to(np.uint8(0), (3000, 9000, 9000))}, ImageOptions(8, 30))
    settings = Settings(marking="synapses")
    places = np.random.default_rng(0).uniform(0, (3000, 9000, 9000), (5000, 3)).astype(int)

    def read_nm2(marks):
        plan = sampling.plan_slabs(images, read_marks(marks, images), settings)
        return sum(np.prod(block.shape) for block in plan.blocks) * 64, sum(
            home is not None for home in plan.homes
        )

    area_nm2, used = read_nm2(places // 6)
    assert area_nm2 <= sampling.most_area_nm2(images, settings) and 100 < used < 5000
    box = pd.DataFrame(
        [{"z": 500, "y": 700, "x": 700, "label": "region", "depth": 100, "height": 375, "width": 375}]
    )
    inside = pd.DataFrame(places[:25] // (30, 24, 24) + (500, 700, 700), columns=["z", "y", "x"])
    area_nm2, used = read_nm2(pd.concat([inside.assign(label="synapse"), box]))
    assert used == 25 and area_nm2 * 30 < 12 * 3000**3


def test_layers_that_say_too_little_of_their_contrast_go_with_the_others(whole_detector, volume, monkeypatch):
    def are_inverted(layers, *_):
        """Pale cytoplasm skews the greys. Every third layer is taken as it comes."""
        greys = layers.pixels.flatten(1)
        return (greys.mean(1) > greys.median(1).values) & (torch.arange(len(greys)) % 3 > 0)

    monkeypatch.setattr(polarity, "are_inverted", are_inverted)
    settings, images = whole_detector.settings, open_images(255 - volume[0], ImageOptions(24, 40))
    (slab,) = home_slabs(images[0], next(plan_tiles(images, settings)), settings)
    inverted, plain = (
        read_slab(one, slab, settings, Stages(), torch.device("cpu")) for one in (images, volume[2])
    )
    assert inverted.is_inverted.all() and not plain.is_inverted.any()
    assert torch.allclose(inverted.coarse.pixels, plain.coarse.pixels, atol=0.02)


def test_an_unmarked_single_image_beside_the_stack_is_left_out_of_training(volume):
    images = [*volume[2], *open_images({"flat": volume[0][0]}, ImageOptions(24))]
    marks = read_marks(volume[1], images, MarkOptions(all_layers_marked=True))
    assert {
        block.image for block in sampling.plan_slabs(images, marks, Settings(marking="synapses")).blocks
    } == {0}


def test_the_synapses_of_a_stack_of_files_open_in_a_review(whole_detector, volume, tmp_path):
    (folder := tmp_path / "layers").mkdir()
    for z in range(20):
        tifffile.imwrite(folder / f"{z:02}.tif", volume[0][z])
    images = open_images(folder, ImageOptions(24, 40, stack=True))
    count = detect_to_folder(whole_detector, images, tmp_path / "out").summary["synapses"][0]
    assert len(Review(images, tmp_path / "review.csv", detections=tmp_path / "out").shown()) == count > 3


def test_only_the_fast_preset_finds_whole_synapses_with_the_slim_network(
    whole_settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(slimming, "PATCHES", 32)
    save_file(ResNet().state_dict(), weights := tmp_path / "random.safetensors")
    pixels, marks = synthetic_volume(0, (1200, 2400, 2400))
    scale = {"pixel_size_nm": 24, "section_thickness_nm": 40}
    changes = {"marking": "synapses", "threshold": 0.3, "features": {"kind": "pretrained", "patch_px": 17}}
    assert Settings.preset("fast").whole.slim and not whole_settings.whole.slim
    settings = whole_settings.changed(changes | {"whole": {"slim": True, "voter": {"steps": 80}}})
    detector = Detector.fit(pixels, marks, settings, weights=weights, device="cpu", **scale)
    assert "slim/conv1.weight" in detector.model.state()[1]
    found = detector.to("cpu").detect_synapses(pixels, **scale)[["z", "y", "x"]].to_numpy()
    assert (np.linalg.norm((found[:, None] - marks) * (40, 24, 24), axis=2).min(0) < 300).mean() > 0.7
