import numpy as np
import pandas as pd
import pytest
import tifffile

from benchmarks.audits import simulated
from synapse_detect import Audit, Detector, ImageOptions, InputError, detect_to_folder, estimate, open_images
from synapse_detect.study.frame import NO_CANDIDATE
from synapse_detect.study.intervals import around
from synapse_detect.study.marked import MarkedTissue
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue, synthetic_volume

SCALE = ImageOptions(PIXEL_SIZE_NM)


def times_held(frame, points):
    pieces = [(row, frame.ring_box(row)) for row in range(len(frame.candidates))]
    pieces += [
        (NO_CANDIDATE, tuple(box)) for slab in range(len(frame.slabs)) for box in frame.fields(slab)[0]
    ]
    return sum(frame.holds(*piece, points) for piece in pieces)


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


def test_intervals_hold_a_truth_that_the_detector_misses_by_far(results, marks):
    """A third of its synapses are false here, and as many as it finds were never a candidate."""
    unseen = marks.assign(y=np.random.default_rng(0).permutation(marks["y"]))
    truth = pd.concat([marks.sample(frac=0.67, random_state=0), unseen]).drop_duplicates()
    audit = Audit(results)
    marked = MarkedTissue(audit.results, audit.frames, truth)
    answers = simulated(audit.frames, audit.results.summary, marked.points, audits=300, size=100)
    counts, lows, highs = np.array([around(own.total(np.ones(4))) for own in answers]).T
    assert counts.mean() == pytest.approx(len(truth), rel=0.02)
    assert 0.92 <= ((lows <= len(truth)) & (len(truth) <= highs)).mean() <= 0.98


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


def test_tissue_that_trained_the_model_is_not_drawn_but_its_namesake_is(quick_settings, tmp_path):
    for seed, folder in enumerate(("trained", "new")):
        (tmp_path / folder).mkdir()
        tifffile.imwrite(tmp_path / folder / "s.tif", synthetic_tissue(seed=seed)[0][0])
    settings, marks = quick_settings.changed({"threshold": 0.5}), synthetic_tissue(seed=0)[1]
    detector = Detector.fit(tmp_path / "trained", marks, settings, pixel_size_nm=PIXEL_SIZE_NM, device="cpu")
    detect_to_folder(detector, [tmp_path / "trained", tmp_path / "new"], tmp_path / "r", image_options=SCALE)
    trained, new = Audit(tmp_path / "r").frames
    assert (trained.trained_share, new.trained_share) == (1, 0) and not len(trained.candidates)
    assert trained.expected == pytest.approx(len(marks), rel=0.25)
