import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from pandas.testing import assert_frame_equal

from synapse_detect import (
    Detector,
    ImageOptions,
    InputError,
    Settings,
    Stages,
    open_images,
    score_detections,
)
from synapse_detect.detection import profiles, scenes
from synapse_detect.io import model_file
from synapse_detect.model import pretrained
from synapse_detect.stages.smooth import smooth
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue

SCALE = {"pixel_size_nm": PIXEL_SIZE_NM}
TRAINING = synthetic_tissue(seed=0)
NEW, TRUTH = synthetic_tissue(seed=1, height=500, width=700)


def table(marks):
    return pd.DataFrame(marks, columns=["z", "y", "x"]).assign(image="0")


def figures(detector, pixels=NEW, truth=TRUTH):
    return score_detections(
        table(truth), detector.detect(pixels, 0, **SCALE), threshold=detector.threshold, **SCALE
    )


def fit(settings, changes, marks=TRAINING[1], **options):
    settings = settings.changed({"threshold": 0.5}).changed(changes)
    return Detector.fit(TRAINING[0], marks, settings, **SCALE, **options)


def test_finds_the_synapses_of_new_tissue_at_its_own_threshold(detector):
    assert figures(detector)["f1"] > 0.9


def test_a_detection_keeps_its_id_at_any_threshold_and_tile_size(detector):
    layers = np.concatenate([NEW, NEW[:, ::-1]])
    every = detector.detect(layers, 0, **SCALE).set_index("id")
    found = detector.detect(layers, tile_size_px=100, **SCALE).set_index("id")
    assert every.index.is_unique and len(every) > len(found) > 0
    assert_frame_equal(every.loc[found.index], found)


def test_each_detection_names_the_mark_that_it_resembles(detector):
    found = detector.detect(NEW, **SCALE)
    assert list(found.columns[:5]) == ["image", "z", "y", "x", "score"]
    resembled = set(found[["resembles_z", "resembles_y", "resembles_x"]].itertuples(index=False, name=None))
    assert len(resembled) > 1
    assert resembled <= set(map(tuple, TRAINING[1]))


@pytest.mark.parametrize("method", ["complete", "farthest-point", "mean", "weighted-mean"])
def test_every_clustering(quick_settings, method, device):
    assert figures(fit(quick_settings, {"cluster": {"method": method}}, device=device))["ap"] > 0.9


@pytest.mark.parametrize("kind", ["pretrained", "learned", "disk"])
def test_every_kind_of_features_is_saved_whole(quick_settings, kind, device, tmp_path, monkeypatch):
    if kind == "pretrained":
        try:
            pretrained.download()
        except InputError:
            pytest.skip("needs the pretrained weights")
    detector = fit(quick_settings, {"features": {"kind": kind}}, device=device)
    assert figures(detector)["ap"] > 0.9
    detector.save(tmp_path / "model")
    monkeypatch.setattr(pretrained, "download", None)
    loaded = Detector.load(tmp_path / "model", device)
    assert_frame_equal(loaded.detect(NEW, 0, **SCALE), detector.detect(NEW, 0, **SCALE))
    assert (loaded.threshold, loaded.settings) == (detector.threshold, detector.settings)


def test_the_classic_preset_is_the_original_recipe(device):
    detector = fit(Settings.preset("classic"), {}, device=device)
    assert not any(name.startswith("first_pass") for name in detector.model.state()[1])
    assert set(detector.detect(NEW, 0, **SCALE)["score"]) <= {0, 0.2, 0.4, 0.6, 0.8, 1}
    assert figures(detector)["ap"] > 0.4


def test_the_seed_settles_the_model(quick_settings):
    first, again, other = (
        fit(quick_settings, {"seed": seed}, device="cpu").fingerprint for seed in (1, 1, 2)
    )
    assert first == again != other


def test_unmarked_synapses_are_not_taught_as_background(quick_settings):
    def taught(doubt):
        changes = {"label": {"doubt_unmarked": doubt, "dirt": False}, "classify": {"kept_per_synapse": 99}}
        examples = fit(quick_settings, changes, TRAINING[1][::2], device="cpu").model.examples
        gaps_px = torch.cdist(
            examples.origins[~examples.is_synapse, 2:], torch.tensor(TRAINING[1][1::2, 1:]).float()
        )
        return int((gaps_px.amin(0) < 5).sum())

    assert taught(doubt=False) >= 10
    assert taught(doubt=True) <= 3


def test_regions_and_rejected_points_are_honoured(quick_settings):
    marks = table(TRAINING[1][TRAINING[1][:, 2] < 400]).assign(label="synapse")
    others = [
        {"y": 0, "x": 0, "height": 768, "width": 400, "label": "region"},
        {"y": 700, "x": 700, "label": "background"},
    ]
    marks = pd.concat([marks, pd.DataFrame(others).assign(image="0", z=0)])
    examples = fit(quick_settings, {}, marks, device="cpu").model.examples
    background = examples.origins[~examples.is_synapse]
    assert background[background[:, 3] > 400, 2:].round().tolist() == [[700, 700]]


def test_images_of_several_shapes_and_scales_train_together(quick_settings):
    fine = NEW.repeat(2, 1).repeat(2, 2)
    images = open_images({"a": TRAINING[0]}, ImageOptions(9)) + open_images({"b": fine}, ImageOptions(4.4))
    marks = pd.concat([table(TRAINING[1]).assign(image="a"), table(TRUTH * (1, 2, 2)).assign(image="b")])
    detector = Detector.fit(images, marks, quick_settings, device="cpu")
    assert detector.summary["marks"] == len(marks)
    assert figures(detector, *synthetic_tissue(seed=2))["f1"] > 0.9


def test_only_the_marked_part_of_a_huge_image_is_read(quick_settings, monkeypatch):
    huge = np.zeros((1, 30_000, 30_000), np.uint8)
    huge[:, 20_000:20_768, 9000:9768] = TRAINING[0]
    region = pd.DataFrame([{"z": 0, "y": 20_000, "x": 9000, "height": 768, "width": 768, "label": "region"}])
    marks = pd.concat(
        [table(TRAINING[1] + (0, 20_000, 9000)).assign(label="synapse"), region.assign(image="0")]
    )
    read, read_blocks = [], scenes.read_blocks
    monkeypatch.setattr(scenes, "read_blocks", lambda *args: read.extend(args[1]) or read_blocks(*args))
    detector = Detector.fit(huge, marks, quick_settings, device="cpu", **SCALE)
    assert len(read) <= 4
    assert figures(detector)["f1"] > 0.9


def test_streamed_selection_equals_selection_at_once(detector, monkeypatch):
    stacks = [synthetic_tissue(seed, 200, 300, layers=9)[0] for seed in (3, 4)]
    at_once = detector.detect(stacks, 0, section_thickness_nm=25, **SCALE)
    assert not at_once.equals(detector.detect(stacks, 0, section_thickness_nm=50, **SCALE))
    monkeypatch.setattr(profiles, "CANDIDATES_PER_SELECTION", 1)
    assert_frame_equal(detector.detect(stacks, 0, section_thickness_nm=25, **SCALE), at_once)


@pytest.mark.parametrize("shape", [(1, 1), (1, 500), (500, 2), (9, 9), (40, 33)])
def test_tiny_images_are_a_normal_result(detector, shape):
    found = detector.detect(np.ascontiguousarray(NEW[0, : shape[0], : shape[1]]), 0, **SCALE)
    assert found["y"].between(0, shape[0] - 1).all()
    assert found["x"].between(0, shape[1] - 1).all()


def test_tensors_are_taken_like_arrays(detector, device):
    found = detector.to(device).detect(torch.from_numpy(NEW).to(device), **SCALE)
    assert len(found) == len(detector.detect(NEW, **SCALE))


def test_a_swapped_stage_is_used_and_asked_for_again(quick_settings, tmp_path):
    calls = []
    stages = Stages(smooth=lambda *args: calls.append(1) or smooth(*args))
    fit(quick_settings, {}, stages=stages).save(tmp_path / "model")
    with pytest.raises(InputError, match="its own smooth stage"):
        Detector.load(tmp_path / "model")
    calls.clear()
    Detector.load(tmp_path / "model", stages=stages).detect(NEW, **SCALE)
    assert calls == [1]


@pytest.mark.parametrize(
    ("changes", "marks", "message"),
    [
        ({}, TRAINING[1][:4], "too few marks"),
        ({"classify": {"k": 900}}, TRAINING[1], "k is 900, above the"),
        ({}, TRAINING[1] + (0, 0, 800), "outside"),
    ],
)
def test_training_refuses(quick_settings, changes, marks, message):
    with pytest.raises(InputError, match=message):
        fit(quick_settings, changes, marks)


def test_marks_of_one_synapse_cannot_choose_a_threshold(quick_settings):
    pixels, marks = synthetic_tissue(0, 300, 300, layers=6)
    with pytest.raises(InputError, match="--threshold"):
        Detector.fit(pixels, marks[(marks[:, 1:] == marks[0, 1:]).all(1)], quick_settings, **SCALE)


def test_without_the_hub_the_error_names_both_ways_out(monkeypatch, tmp_path):
    def offline(*args, **options):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(InputError, match=r"--weights.*--features learned"):
        fit(Settings(), {})
    safetensors.numpy.save_file({"other": np.zeros(1)}, tmp_path / "weights")
    with pytest.raises(InputError, match="does not hold ResNet-18"):
        fit(Settings(), {}, weights=tmp_path / "weights")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: b"", "cut off"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b'format_version\\": 2', b'format_version\\": 3'), "newer than"),
        (lambda data: safetensors.numpy.save({"a": np.zeros(1)}), "not a synapse-detect model"),
    ],
)
def test_a_bad_model_gets_one_line(model_path, tmp_path, damage, message):
    (tmp_path / "bad").write_bytes(damage(model_path.read_bytes()))
    with pytest.raises(InputError, match=message) as raised:
        Detector.load(tmp_path / "bad")
    assert str(raised.value).startswith(str(tmp_path / "bad"))
    assert "\n" not in str(raised.value)


def test_a_model_is_plain_safetensors_with_a_version(detector, tmp_path):
    replace(detector, threshold=0.25).save(tmp_path / "model")
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        header = json.loads(file.metadata()[model_file.HEADER_KEY])
    assert (header["format_version"], header["record"]["threshold"]) == (2, 0.25)


def test_marks_on_a_blank_layer_are_refused(quick_settings):
    pixels = np.concatenate([TRAINING[0], 0 * TRAINING[0]])
    with pytest.raises(
        InputError, match="26 of the marks lie on padding, blank or pure noise, the first at z 1"
    ):
        Detector.fit(pixels, TRAINING[1] + (1, 0, 0), quick_settings, **SCALE)


def test_training_on_unaligned_layers_turns_agreement_off(quick_settings):
    def weight(second_seed):
        pixels, marks = synthetic_tissue(second_seed)
        stack, marks = (
            np.concatenate([TRAINING[0], pixels]),
            np.vstack([TRAINING[1], marks + np.array([1, 0, 0])]),
        )
        settings = quick_settings.changed({"threshold": 0.5})
        return Detector.fit(
            stack, marks, settings, section_thickness_nm=50, **SCALE
        ).settings.select.agreement_weight

    assert weight(second_seed=0) > 0 == weight(second_seed=1)


def test_a_mark_in_a_fold_is_left_out(quick_settings):
    pixels, (_, y, x) = TRAINING[0].copy(), TRAINING[1][0].astype(int)
    fold = 0, slice(max(y - 70, 0), y + 70), slice(max(x - 70, 0), x + 70)
    pixels[fold] = pixels[fold] * 0.15
    detector = Detector.fit(pixels, TRAINING[1], quick_settings.changed({"threshold": 0.5}), **SCALE)
    assert detector.settings.tissue.empty
    assert detector.summary["marks"] == (np.abs(TRAINING[1][:, 1:] - (y, x)).max(1) > 70).sum()


def test_a_sparse_stain_is_learned_and_counted_whole(quick_settings):
    def stained(seed):
        _, marks = synthetic_tissue(seed)
        pixels = np.random.default_rng(seed).normal(200, 3, (768, 768))
        for _, y, x in marks:
            pixels -= 18 * np.exp(-(((np.indices(pixels.shape).T - (y, x)) / (5, 9)) ** 2).sum(2).T)
        return pixels[None].astype(np.uint8), marks

    detector = Detector.fit(*stained(0), quick_settings, **SCALE)
    assert figures(detector, *stained(2))["f1"] > 0.8
    (block,) = detector.score(open_images(stained(2)[0], ImageOptions(PIXEL_SIZE_NM)))
    assert block.tissue_um2 == pytest.approx((768 * PIXEL_SIZE_NM / 1e3) ** 2, rel=0.02)


def test_probabilities_rise_with_the_score_and_need_held_out_marks(detector, quick_settings):
    found = detector.detect(NEW, 0, **SCALE).sort_values("score")
    assert found["probability"].is_monotonic_increasing
    assert found["probability"].sum() == pytest.approx(len(TRUTH), rel=0.15)
    assert fit(quick_settings, {}).detect(NEW, **SCALE)["probability"].isna().all()


def test_a_model_keeps_the_settings_that_it_was_given_beside_those_that_it_settled(
    model_path, quick_settings
):
    loaded = Detector.load(model_path)
    assert loaded.given_settings == quick_settings and quick_settings.converge.towards == "auto"
    assert loaded.settings.converge.towards == "dark"


def test_describing_as_many_as_are_passed_leaves_none_to_the_estimate(quick_settings):
    settings = quick_settings.changed({"first_pass": {"passed": 2, "described": 2}, "threshold": 0.5})
    record, _ = Detector.fit(*TRAINING, settings, **SCALE).model.state()
    assert record["described_log_odds"] == -1e9 < record["passed_log_odds"]
