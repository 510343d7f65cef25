import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synapse_detect import InputError, Place, Review, read_marks
from synapse_detect.review import default_review_path


def regions(review):
    return review.marks.regions.to_numpy().tolist()


def test_a_click_is_on_disk_at_once(blank):
    blank.mark(Place(0, 1, 20.5, 30))
    assert blank.path.read_text() == "image,z,y,x\nnew.tif,1,20.5,30.0\n"


def test_a_click_marks_its_layer_but_a_decision_does_not(blank):
    blank.mark(Place(0, 0, 20, 30))
    blank.accept(Place(0, 1, 20, 30))
    blank.mark(Place(0, 1, 200, 300))  # A missed synapse, added while proofreading.
    blank.reject(Place(0, 2, 20, 30))
    assert read_marks(blank.path, blank.images).regions.to_numpy().tolist() == [[0, 0, 0, 0, 400, 520]]


def test_a_box_replaces_its_layer_and_is_clipped(blank):
    blank.mark(Place(0, 0, 20, 30))
    blank.add_region(Place(0, 0, 100.2, 900), -5, 9.8)
    blank.mark(Place(0, 2, 20, 30))
    assert regions(blank) == [[0, 0, 0, 10, 101, 520]]
    blank.erase_region(Place(0, 0, 50, 50))
    assert regions(blank) == [[0, z, 0, 0, 400, 520] for z in (0, 2)]


def test_erasing_a_stray_click_frees_its_layer(blank):
    blank.mark(Place(0, 0, 20, 30))
    blank.mark(Place(0, 1, 20, 30))
    blank.erase(Place(0, 1, 25, 35))
    assert regions(blank) == [[0, 0, 0, 0, 400, 520]]


def test_a_mark_keeps_its_id_and_details_while_others_come_and_go(blank):
    blank.accept(Place(0, 0, 90, 90))
    (first,) = blank.marks.points.index
    blank.marks.details.loc[first, "type"] = "ribbon"
    for place in (Place(0, 0, 10, 10), Place(0, 0, 50, 50)):
        blank.accept(place)
    blank.erase(Place(0, 0, 10, 10))
    points = blank.marks.points
    assert points.index.is_unique and points.loc[first, "y"] == 90
    assert blank.marks.details["type"].to_dict() == {first: "ribbon"}
    blank.erase(Place(0, 0, 90, 90))
    assert blank.marks.details.empty


def test_a_second_verdict_replaces_the_first(blank):
    blank.accept(Place(0, 0, 20, 30))
    blank.reject(Place(0, 0, 22, 33))
    assert blank.marks.points.to_numpy().tolist() == [[0, 0, 22, 33, False]]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda review: review.mark(Place(0, 0, 400, 3)), "outside the image"),
        (lambda review: review.add_region(Place(0, 0, -9, -9), -3, 50), "outside the image"),
        (lambda review: review.erase(Place(0, 0, 4, 3)), "no mark"),
        (lambda review: review.erase_region(Place(0, 0, 4, 3)), "no region"),
        (Review.undo, "nothing to undo"),
        (Review.detect, "no model"),
        (Review.train, "too few marks"),
    ],
)
def test_refusals_write_nothing(blank, act, message):
    with pytest.raises(InputError, match=message):
        act(blank)
    assert not list(blank.path.parent.iterdir())


places = st.builds(
    Place, st.just(0), st.integers(0, 2), st.floats(0, 399, width=16), st.floats(0, 519, width=16)
)


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.sampled_from(["mark", "accept", "reject", "box"]), places), min_size=1, max_size=4)
)
def test_the_file_always_equals_the_review_and_undo_retraces_it(tissue, steps):
    with tempfile.TemporaryDirectory() as folder:
        review = Review(tissue[0], Path(folder, "review.csv"))
        history = []
        for name, place in steps:
            history.append((review.marks, place))
            review.add_region(place, 7, 7) if name == "box" else getattr(review, name)(place)
            assert read_marks(review.path, review.images) == review.marks
        for marks, place in reversed(history):
            assert review.undo() == place
            assert Review(tissue[0], review.path).marks == marks


def test_the_original_is_only_read_and_the_review_resumes(tissue, tmp_path):
    original = tmp_path / "marks.csv"
    original.write_text("z,y,x\n0,5,6\n")
    path = default_review_path(tmp_path / "new.tif", original)
    Review(tissue[0], path, marks=original).reject(Place(0, 1, 50, 60))
    assert (path.name, original.read_text()) == ("marks.review.csv", "z,y,x\n0,5,6\n")
    assert default_review_path(tmp_path / "new.tif", path) == path
    again = Review(tissue[0], path, marks=original)
    assert again.was_resumed
    assert again.marks.points.to_numpy().tolist() == [
        [0, 0, 5, 6, True],
        [0, 1, 50, 60, False],
    ]


def test_two_windows_do_not_overwrite_each_other(blank):
    other = Review(blank.images, blank.path)
    other.mark(Place(0, 0, 5, 6))
    with pytest.raises(InputError, match="another window"):
        blank.mark(Place(0, 0, 50, 60))
    assert blank.marks.points.empty
    assert read_marks(blank.path, blank.images) == other.marks


def test_a_change_that_cannot_be_saved_is_not_made(tissue, tmp_path):
    review = Review(tissue[0], tmp_path / "file" / "review.csv")
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        review.mark(Place(0, 0, 5, 6))
    assert review.marks.points.empty
