import json

import numpy as np
import pandas as pd
import pytest
import tifffile

from benchmarks.audits import pieces, simulated
from synapse_detect import (
    Audit,
    Detector,
    ImageOptions,
    InputError,
    MarkOptions,
    detect_to_folder,
    estimate,
    open_images,
    read_marks,
    write_study_report,
)
from synapse_detect.study.intervals import around
from synapse_detect.study.marked import MarkedTissue
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue, synthetic_volume

SCALE = ImageOptions(PIXEL_SIZE_NM)


def times_held(frame, points):
    return sum(frame.holds(*piece, points) for piece in pieces(frame))


def intervals(audit, truth, subset=None, size=100):
    """The counts, the lows and the highs of many audits."""
    marked = MarkedTissue(audit.results, audit.frames, truth)
    answers = simulated(marked.images, audit.results.summary, 300, size, subset)
    return np.array([around(own.total(np.ones(len(audit.frames)))) for own in answers]).T


def row_of(folder, measure):
    return estimate(folder).table.set_index(["group", "measure"]).loc["all", measure]


def test_each_point_of_the_tissue_lies_in_exactly_one_piece(results):
    points = np.random.default_rng(0).uniform(-0.5, 767.5, (3000, 3)) * (0, 1, 1)
    assert (times_held(Audit(results).frames[0], points) == 1).all()


def test_in_a_volume_the_pieces_fill_the_counting_frame(whole_detector, tmp_path):
    pixels, marks = synthetic_volume(1)
    images = open_images(pixels, ImageOptions(24, 40))
    [volume_um3] = detect_to_folder(whole_detector, images, tmp_path).summary["counted_volume_um3"]
    audit = Audit(tmp_path, images=images)
    held = times_held(audit.frames[0], np.random.default_rng(0).random((20_000, 3)) * pixels.shape - 0.5)
    assert held.max() == 1 and held.mean() * pixels.size * 24 * 24 * 40e-9 == pytest.approx(volume_um3, 0.03)
    question = audit.question()
    assert question.pixels.shape == question.is_asked.shape and question.is_asked.any((1, 2)).sum() > 3
    audit.answer_from(marks)
    assert audit.count.low <= audit.frames[0].counts(marks.astype(float)).sum() <= audit.count.high


@pytest.mark.parametrize("subset", [None, "framed"])
def test_intervals_hold_a_truth_that_the_detector_misses_by_far(results, marks, subset):
    """A third of its synapses are false here, and as many as it finds were never a candidate."""
    unseen = marks.assign(y=np.random.default_rng(0).permutation(marks["y"]))
    truth = pd.concat([marks.sample(frac=0.67, random_state=0), unseen]).drop_duplicates()
    counts, lows, highs = intervals(Audit(results), truth, subset)
    is_framed = ((truth[["y", "x"]] - 383.5).abs() * 9 < 384 * 9 - 250).all(axis=1)
    true = is_framed.sum() if subset else len(truth)
    assert counts.mean() == pytest.approx(true, rel=0.02)
    assert 0.92 <= ((lows <= true) & (true <= highs)).mean() <= 0.98


def test_profiles_that_reach_in_from_outside_do_not_raise_the_audited_density(results, marks):
    Audit(results, seed=0).answer_from(marks)
    before = [row_of(results, name)["estimate"] for name in ("framed_profiles_per_um2", "profiles_per_um2")]
    edge = marks.drop_duplicates("image").merge(pd.Series(np.arange(5, 768, 60), name="at"), "cross")
    next((results / "audits").iterdir()).unlink()
    Audit(results, seed=0).answer_from(pd.concat([marks, edge.assign(y=2, x=edge["at"])[list(marks)]]))
    assert row_of(results, "framed_profiles_per_um2")["estimate"] == before[0]
    assert row_of(results, "profiles_per_um2")["estimate"] > 1.2 * before[1]


@pytest.fixture(scope="module")
def stack():
    """Three scenes of three layers each, and the synapses that begin inside the guard band."""
    scenes = [synthetic_tissue(seed, 400, 400, layers=3) for seed in (1, 2, 3)]
    marks = np.concatenate([np.add(own, (3 * number, 0, 0)) for number, (_, own) in enumerate(scenes)])
    firsts = [
        point
        for point in marks[np.isin(marks[:, 0], (3, 6))]
        if (np.abs(point[1:] - 199.5) * 9 < 200 * 9 - 250).all()
        and np.linalg.norm(marks[marks[:, 0] == point[0] - 1, 1:] - point[1:], axis=1).min() * 9 > 200
    ]
    return np.concatenate([pixels for pixels, _ in scenes]), marks, len(firsts)


@pytest.mark.parametrize("thickness_nm", [50, 25])
def test_an_audit_of_profiles_corrects_the_count_per_volume(detector, stack, tmp_path, thickness_nm):
    """The detector cannot see the synapses of half a scene."""
    pixels, marks, true = stack
    hidden = pixels.copy()
    hidden[3:6, :200] = synthetic_tissue(4, 400, 400, layers=3, abundance=0)[0][:, :200]
    images = open_images(hidden, ImageOptions(PIXEL_SIZE_NM, thickness_nm))
    [raw] = detect_to_folder(detector, images, tmp_path).summary["counted_synapses"]
    audit = Audit(tmp_path, size=2000, images=images)
    audit.answer_from(marks, MarkOptions(marking="profiles"))
    row, volume_um3 = row_of(tmp_path, "synapses_per_um3"), 8 * 3.1**2 * thickness_nm / 1e3
    assert raw < 0.9 * true and row["covers"] == "detector"
    assert row["estimate"] * volume_um3 == pytest.approx(true, rel=0.1)
    counts, lows, highs = intervals(audit, audit_marks(marks, images), "new", size=300)
    assert counts.mean() == pytest.approx(true, rel=0.02) and ((lows <= true) & (true <= highs)).mean() > 0.9


def audit_marks(marks, images):
    return read_marks(marks, images, MarkOptions(marking="profiles"))


def test_a_person_is_asked_what_the_marks_would_answer(detector, stack, tmp_path):
    """This one finds the marks in the pictures, where they are drawn as pixels of their own."""
    pixels, marks, _ = stack
    options = ImageOptions(PIXEL_SIZE_NM, 50)
    detect_to_folder(detector, pixels, tmp_path, image_options=options)
    dots = np.zeros_like(pixels)
    dots[*marks.astype(int).T] = 1

    def answer_all(audit):
        while (question := audit.question()) is not None:
            seen = np.argwhere(question.pixels * question.is_asked)[:, 1:]
            if "NEW" in question.text:
                before = np.argwhere(question.pixels[question.layer - 1])
                seen = [at for at in seen if not (np.linalg.norm(before - at, axis=1) * 9 <= 200).any()]
            audit.answer(len(seen))
        return estimate(tmp_path).table.set_index("measure")

    plain = answer_all(Audit(tmp_path, size=40, images=dots))
    assert plain["covers"][["framed_profiles_per_um2", "synapses_per_um3"]].tolist() == [
        "detector",
        "counting",
    ]
    audit = Audit(tmp_path, images=dots, compare_layers=True)
    settled, questions = audit.progress
    audit.answer(1), audit.undo()
    assert audit.progress == (settled, questions) and settled < questions
    by_eye = answer_all(audit)
    audit.path.unlink()
    Audit(tmp_path, size=40, images=pixels).answer_from(marks, MarkOptions(marking="profiles"))
    pd.testing.assert_frame_equal(by_eye, estimate(tmp_path).table.set_index("measure"))


def test_along_padding_and_across_a_lost_section_the_pieces_fill_the_frame(whole_detector, tmp_path):
    pixels, _ = synthetic_volume(1)
    pixels[:, :, 110:], pixels[:8], pixels[30] = 0, 0, 0
    images = open_images(pixels, ImageOptions(24, 40))
    [volume_um3] = detect_to_folder(whole_detector, images, tmp_path).summary["counted_volume_um3"]
    assert volume_um3 == pytest.approx((52 - 12) * 0.04 * 3.1 * (110 * 0.024 - 0.5), rel=0.05)
    [frame] = Audit(tmp_path, images=images).frames
    held = times_held(frame, np.random.default_rng(0).random((20_000, 3)) * pixels.shape - 0.5)
    assert held.max() == 1 and held.mean() * pixels.size * 24 * 24 * 40e-9 == pytest.approx(volume_um3, 0.03)


def test_layers_without_marks_are_not_taken_for_empty(detector, tmp_path):
    pixels, marks = synthetic_tissue(seed=1, height=500, width=500, layers=5)
    images = open_images(pixels, SCALE)
    detect_to_folder(detector, images, tmp_path)
    some, everywhere = marks[marks[:, 0] < 4], MarkOptions(all_layers_marked=True)
    for seed, (options, true) in enumerate([(MarkOptions(), len(marks)), (everywhere, len(some))]):
        audit = Audit(tmp_path, size=2000, seed=seed, images=images)
        audit.answer_from(some, options)
        assert audit.count.estimate == pytest.approx(true, rel=0.05)


def test_a_piece_that_the_border_of_the_marks_cuts_is_not_answered(detector, tmp_path):
    pixels, places = synthetic_tissue(seed=1)
    images = open_images(pixels, SCALE)
    detect_to_folder(detector, images, tmp_path)
    marks = pd.DataFrame(places[places[:, 2] < 680], columns=["z", "y", "x"]).assign(label="synapse")
    marks.loc[len(marks), ["z", "y", "x", "label", "height", "width"]] = [0, 0, 0, "region", 768, 680]
    audit = Audit(tmp_path, images=images)
    audit.answer_from(marks)
    fields = [one for one in json.loads(audit.path.read_text())["draws"] if one["candidate"] < 0]
    assert all(one["is_unmarked"] == (one["box"][5] > 680) for one in fields) and audit.unmarked


def test_an_audit_of_format_1_still_corrects_and_goes_on(results, marks):
    audit = Audit(results, size=60)
    audit.answer_from(marks)
    stored = json.loads(audit.path.read_text())
    names = ("image", "candidate", "box", "weight", "expected", "answer", "is_unmarked")
    old = {name: stored[name] for name in ("run", "seed", "expected")} | {
        "format": 1,
        "trained_share": [0] * 4,
    }
    old["draws"] = [{name: one[name] for name in names} for one in stored["draws"]]
    audit.path.write_text(json.dumps(old))
    framed, factor = (row_of(results, name) for name in ("framed_profiles_per_um2", "true_per_detected"))
    assert framed["estimate"] == pytest.approx(framed["raw"] * factor["estimate"])
    assert Audit(results).count == audit.count and Audit(results, size=90).question() is not None
    audit.path.write_text(json.dumps(old | {"trained_share": [0.5, 0, 0, 0]}))
    with pytest.raises(InputError, match="begin another with --seed"):
        Audit(results)
    write_study_report(results)
    assert "trained the model, and was not drawn" in (results / "report.html").read_text()


def test_moved_images_are_opened_with_the_options_of_the_run(detector, tmp_path):
    pixels = synthetic_tissue(seed=1, layers=3)[0]
    tifffile.imwrite(tmp_path / "s.tif", pixels, photometric="minisblack")
    options = ImageOptions(PIXEL_SIZE_NM, axes="zyx", box="1:3,300:768,200:768")
    detect_to_folder(detector, tmp_path / "s.tif", tmp_path / "r", image_options=options)
    before = Audit(tmp_path / "r").question()
    after = Audit(tmp_path / "r", images=(tmp_path / "s.tif").rename(tmp_path / "moved.tif")).question()
    assert np.array_equal(before.pixels, after.pixels) and after.pixel_size_nm == PIXEL_SIZE_NM


def test_an_audit_is_saved_resumed_undone_and_extended(results, marks):
    audit = Audit(results, size=40)
    first = audit.question()
    audit.answer(1), audit.answer(0), audit.undo()
    again = Audit(results)
    assert again.progress == audit.progress and again.progress[0] == 1 and again.count is None
    assert np.array_equal(again.question().pixels, audit.question().pixels)
    again.answer(1)
    with pytest.raises(InputError, match="changed by another window"):
        audit.answer(0)
    assert np.array_equal(Audit(results, size=90, seed=0).question().pixels, again.question().pixels)
    assert not np.array_equal(Audit(results, seed=1).question().pixels, first.pixels)
    in_steps, at_once = Audit(results, 40, seed=2), Audit(results, 90, seed=2)
    in_steps.answer_from(marks)
    (in_steps := Audit(results, 90, seed=2)).answer_from(marks)
    in_steps.path.unlink()
    at_once.answer_from(marks)
    assert in_steps.count == at_once.count


def test_answers_outlive_a_threshold_and_wait_while_another_model_has_the_folder(
    results, marks, finished_study, model_path
):
    def rerun(model, threshold=None):
        images = finished_study / "images"
        detect_to_folder(model, images, results, threshold, image_options=SCALE, overwrite=True, device="cpu")
        return estimate(results).table.iloc[0]

    Audit(results).answer_from(marks)
    before, stricter = estimate(results).table.iloc[0], rerun(model_path, 0.999)
    assert stricter["raw"] < before["raw"] and stricter["estimate"] == pytest.approx(before["estimate"])
    other = Detector.load(model_path)
    other = type(other)(
        other.model.with_examples(np.arange(len(other.model.origins)) > 0, other.model.origins[:0], []), 0.5
    )
    assert rerun(other)["covers"] == "counting" and Audit(results).progress[0] == 0
    assert rerun(model_path)["estimate"] == before["estimate"]


def test_marks_of_a_small_part_answer_nothing(results, marks):
    with pytest.raises(InputError, match="leave out an animal"):
        Audit(results).answer_from(marks[marks["image"] == marks["image"][0]])
    assert not (results / "audits").exists()


@pytest.fixture(scope="module")
def namesakes(quick_settings, tmp_path_factory):
    """A model, the file that trained it and another of that name, and the marks of both."""
    root, marks = tmp_path_factory.mktemp("namesakes"), []
    for seed, folder in enumerate(("trained", "new")):
        (root / folder).mkdir()
        pixels, places = synthetic_tissue(seed=seed)
        tifffile.imwrite(root / folder / "s.tif", pixels[0])
        marks.append(pd.DataFrame(places, columns=["z", "y", "x"]).assign(image=f"{folder}/s.tif"))
    settings, own = quick_settings.changed({"threshold": 0.5}), marks[0].drop(columns="image")
    detector = Detector.fit(root / "trained", own, settings, pixel_size_nm=PIXEL_SIZE_NM, device="cpu")
    return detector, [root / "trained", root / "new"], marks


def test_tissue_that_trained_the_model_is_corrected_too(namesakes, tmp_path):
    detector, folders, (trained, new) = namesakes
    detect_to_folder(detector, folders, tmp_path, image_options=SCALE)
    truth = pd.concat([trained[::2], new])
    assert intervals(Audit(tmp_path), truth)[0].mean() == pytest.approx(len(truth), rel=0.02)


@pytest.mark.parametrize("box", [None, "0:1,300:768,200:768"])
def test_it_is_told_from_its_namesake(namesakes, tmp_path, box):
    detect_to_folder(*namesakes[:2], tmp_path, image_options=ImageOptions(PIXEL_SIZE_NM, box=box))
    trained, new = (frame.are_trained(frame.candidates) for frame in Audit(tmp_path).frames)
    assert len(trained) and trained.all() and not new.any()


def test_the_training_marks_do_not_speak_for_other_tissue(namesakes, tmp_path):
    detector, (trained, _), marks = namesakes
    tifffile.imwrite(tmp_path / "small.tif", synthetic_tissue(seed=2, height=300, width=300)[0][0])
    detect_to_folder(detector, [trained, tmp_path / "small.tif"], tmp_path / "r", image_options=SCALE)
    with pytest.raises(InputError, match="both the tissue that trained the model and the rest"):
        Audit(tmp_path / "r").answer_from(marks[0])
