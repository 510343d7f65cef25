import numpy as np
import pandas as pd
import pytest
import tifffile

from synapse_detect import (
    Detector,
    ImageOptions,
    InputError,
    Place,
    Review,
    Settings,
    open_images,
    read_marks,
)
from synapse_detect.config import BlockSettings
from synapse_detect.geometry.blocks import home_block
from synapse_detect.model import Origin
from synapse_detect.review import live
from synapse_detect.review.order import informative_first
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue
from synapse_detect.training.removed import comes_from

COLUMNS = ["z", "y", "x", "score"]


def best(review):
    return Place.of(review.detections.sort_values("score").iloc[-1])


def test_detections_are_the_detectors(review, detector):
    expected = detector.detect(review.images, threshold=0)[COLUMNS]
    assert len(expected) > 5
    pd.testing.assert_frame_equal(review.detections[COLUMNS], expected)


def test_rejections_lower_other_layers_survive_reopening_and_can_be_undone(review, detector):
    before = review.detections
    places = [Place.of(row) for row in review.shown().query("z == 0").itertuples()]
    for place in places:
        review.reject(place)
    assert review.detections.query("z == 2")["score"].sum() < before.query("z == 2")["score"].sum()
    assert review.shown().query("z == 0").empty
    expected = review.detector.detect(review.images, threshold=0)[COLUMNS]
    pd.testing.assert_frame_equal(review.detections[COLUMNS], expected)

    again = Review(review.images, review.path, model=detector, device="cpu")
    again.detect()
    pd.testing.assert_frame_equal(again.detections, review.detections)
    assert [review.undo() for _ in places] == places[::-1]
    pd.testing.assert_frame_equal(review.detections, before)


def test_an_accepted_detection_becomes_its_own_nearest_example(review):
    place = Place.of(review.shown().sort_values("score").iloc[0])
    distance = review.explain(place)[0].distance
    review.accept(place)
    nearest = review.explain(place)[0]
    assert nearest.origin == ("new.tif", *place[1:], True)
    assert nearest.distance < distance
    assert place not in map(Place.of, review.queue().itertuples())


def test_explanations_are_the_nearest_examples_by_brute_force(review, detector):
    place = best(review)
    scored = next(
        block for block in detector.score(review.images, keep_vectors=True) if block.block.z == place.z
    )
    y, x = scored.candidates["corner_nm"].T / PIXEL_SIZE_NM - 0.5
    vector = scored.vectors[np.hypot(y - place.y, x - place.x).argmin()]
    examples = detector.model.examples
    distances = np.linalg.norm(examples.vectors[:, 0].numpy() - vector, axis=1)
    neighbours = review.explain(place)
    assert [neighbour.origin.is_synapse for neighbour in neighbours] == [True] * 3 + [False] * 3
    for neighbour, label in ((neighbours[0], True), (neighbours[3], False)):
        number = np.where(examples.is_synapse.numpy() == label, distances, np.inf).argmin()
        assert neighbour.distance == pytest.approx(distances[number], abs=1e-4)
        assert np.array_equal(neighbour.picture, examples.pictures[number])


@pytest.mark.parametrize("position", [0, 3])
def test_a_removed_example_stays_out_until_undone(review, detector, position):
    place = best(review)
    origin = review.explain(place)[position].origin
    review.remove_example(origin)
    again = Review(review.images, review.path, model=detector, device="cpu")
    for session in (review, again):
        assert origin not in [neighbour.origin for neighbour in session.explain(place)]
    review.undo()
    assert review.explain(place)[position].origin == origin


def test_removing_an_example_removes_its_mark(review):
    place = best(review)
    review.accept(place)
    review.remove_example(review.explain(place)[0].origin)
    assert read_marks(review.path, review.images).points.empty


def test_the_order_puts_off_a_structure_that_was_seen_in_another_layer(tissue):
    asked = pd.DataFrame({"image": 0, "z": 1, "y": [10.0, 200, 300], "x": 10.0, "score": [0.9, 0.7, 0.2]})
    seen = Place(0, 0, 12, 12).table()
    assert informative_first(tissue[0], asked, seen[:0])["score"].tolist() == [0.9, 0.7, 0.2]
    assert informative_first(tissue[0], asked, seen)["score"].tolist() == [0.7, 0.9, 0.2]


def test_skipping_goes_through_the_queue_and_comes_round(review):
    review.threshold = 1
    queue = [Place.of(row) for row in review.queue().itertuples()]
    seen = [review.next()]
    for _ in queue:
        seen.append(review.next(skip=seen[-1]))
    assert seen == [*queue, queue[0]]


def test_the_stages_narrow_down_to_the_synapses(review, tissue):
    points = review.stage_points(Place(0, 1, 10, 10))
    counts = [len(part) for part in points.values()]
    assert counts == sorted(counts, reverse=True) and counts[0] > counts[-1]
    gaps_px = np.linalg.norm(tissue[1][:, None, 1:] - points["candidates"], axis=2).min(1)
    assert np.median(gaps_px) < 8


def test_export_holds_the_decisions_and_the_corrected_model(review, tmp_path):
    wrong = best(review)
    review.reject(wrong)
    review.mark(Place(0, 0, 3, 4))
    review.export(tmp_path / "out")
    table = pd.read_csv(tmp_path / "out" / "proofread.csv").drop(columns="outline")
    assert table[table["status"] == "accepted"].to_numpy().tolist() == [["new.tif", 0, 3, 4, 1, "accepted"]]
    assert len(table) > 5 and table["score"].min() >= review.threshold
    assert not ((table["z"] == wrong.z) & (np.hypot(table["y"] - wrong.y, table["x"] - wrong.x) < 10)).any()
    assert len(pd.read_csv(tmp_path / "out" / "new.tif.napari.csv")) == len(table)
    saved = Detector.load(tmp_path / "out" / "proofread.safetensors", "cpu")
    assert saved.fingerprint == review.detector.fingerprint
    with pytest.raises(InputError, match="already exists"):
        review.export(tmp_path / "out")
    (tmp_path / "out" / "new.tif.napari.csv").write_text("edited")
    review.mark(Place(0, 0, 300, 4))
    review.export(tmp_path / "out", overwrite=True)
    assert [path.read_text() for path in tmp_path.glob("out/kept-1/*")] == ["edited"]


def test_export_holds_the_models_outlines_and_the_users(review, tmp_path):
    place = best(review)
    drawn = np.add(place[2:], [[-5, -9], [-5, 9], [5, 9], [5, -9], [-5, -9]])
    review.set_outline(place, drawn)
    review.export(tmp_path / "out")
    again = read_marks(tmp_path / "out/proofread.csv", review.images)
    outlines = again.details["outline"]
    assert outlines.notna().sum() == len(again.synapses) == len(review.results())
    [own] = outlines[outlines.map(len) != 24]
    assert np.ptp(own, axis=0) == pytest.approx([10, 18])
    assert len(read_marks(tmp_path / "out/outlines/new.tif.RoiSet.zip", review.images).details) == len(
        outlines
    )
    assert pd.read_csv(tmp_path / "out/outlines/new.tif.napari.csv")["index"].nunique() == len(outlines)


def test_a_review_from_another_keeps_its_removed_examples(review, detector, tmp_path):
    review.remove_example(review.explain(best(review))[-1].origin)
    copy = Review(review.images, tmp_path / "copy.csv", marks=review.path, model=detector, device="cpu")
    assert copy.detector.fingerprint == review.detector.fingerprint != detector.fingerprint


def test_a_model_is_resumed_although_no_mark_was_changed(tissue, detector, tmp_path, monkeypatch):
    monkeypatch.setattr(Detector, "fit", lambda *_, **__: detector)
    Review(tissue[0], tmp_path / "r.csv", marks=tissue[1], device="cpu").train()
    assert Review(tissue[0], tmp_path / "r.csv", marks=tissue[1], device="cpu").has_model


def test_saved_detections_of_a_stack_of_files_need_no_model(tmp_path):
    for name in ("s1.tif", "s2.tif"):
        tifffile.imwrite(tmp_path / name, np.zeros((50, 60), np.uint8))
    images = open_images(tmp_path, ImageOptions(PIXEL_SIZE_NM, stack=True))
    table = tmp_path / "detections.csv"
    table.write_text("image,z,y,x,score\ns2.tif,0,5,6,0.9\ns1.tif,0,40,50,0.6\nother.tif,0,1,1,1\n")
    review = Review(images, tmp_path / "review.csv", detections=tmp_path)
    assert review.next() == Place(0, 1, 5, 6)
    review.reject(review.next())
    assert review.results().to_numpy().tolist() == [["s1.tif", 0, 40, 50, 0.6, "unreviewed"]]
    with pytest.raises(InputError, match="is an input"):
        Review(images, table, detections=tmp_path)
    for rows, message in (("other.tif,0,1,1,1", "but not"), ("s1.tif,0,99,1,1", "outside")):
        table.write_text(f"image,z,y,x,score\n{rows}\n")
        with pytest.raises(InputError, match=message):
            Review(images, tmp_path / "review.csv", detections=tmp_path)


def test_a_huge_stack_is_searched_only_around_the_view():
    pixels = np.broadcast_to(np.uint8(0), (2000, 200_000, 200_000))
    images = open_images(pixels, ImageOptions(5))
    centre = Place(0, 700, 150_000, 30_000)
    blocks = live.blocks_around(images, centre, Settings())
    assert 0.9 < sum(block.core_pixels for block in blocks) * 25 / live.MAX_AREA_NM2 < 1.01
    assert sum(live.in_blocks(centre.table(), [block])[0] for block in blocks) == 1
    assert home_block(images, centre, BlockSettings()) in blocks


def test_training_uses_the_decisions_can_be_cancelled_and_is_resumed(quick_settings, tmp_path):
    pixels, synapses = synthetic_tissue(seed=1)
    images = open_images(pixels, ImageOptions(PIXEL_SIZE_NM))
    settings = quick_settings.changed({"threshold": 0.4})
    review = Review(images, tmp_path / "r.csv", marks=synapses[1:], settings=settings, device="cpu")
    review.reject(Place(0, *synapses[0]))

    def cancel(*_):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        review.train(cancel)
    assert not review.has_model and not review.model_path.exists()
    review.train()
    trained = Detector.load(review.model_path, "cpu")
    examples = trained.model.examples
    assert np.abs(examples.origins[~examples.is_synapse, 1:].numpy() - synapses[0]).max(1).min() < 0.1
    assert review.detector.fingerprint == trained.fingerprint  # Nothing is left to correct.
    assert Review(images, review.path, device="cpu").detector.fingerprint == trained.fingerprint


def test_train_leaves_out_the_examples_that_a_review_removed(quick_settings, tmp_path):
    pixels, marks = synthetic_tissue(seed=0, height=400, width=400)
    images, settings = (
        open_images(pixels, ImageOptions(PIXEL_SIZE_NM)),
        quick_settings.changed({"threshold": 0.5}),
    )
    review = Review(images, tmp_path / "r.csv", marks=marks, settings=settings, device="cpu")
    review.train()
    before = review.detector.model.origins
    origin = Origin(**before.loc[~before["is_synapse"], list(Origin._fields)].to_dict("records")[0])
    review.remove_example(origin)
    after = Detector.fit(images, review.path, settings, device="cpu").model.origins
    assert len(after) == len(before) - comes_from(before, origin).sum() < len(before)
