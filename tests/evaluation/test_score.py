import json
import runpy

import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from synapse_detect import (
    ImageOptions,
    InputError,
    MarkOptions,
    detect_to_folder,
    open_images,
    score_detections,
)
from synapse_detect.io.exports import export_detections
from synapse_detect.io.marks.formats import is_mask
from synapse_detect.synthetic import synthetic_tissue
from tests.io.stores import precomputed

COLUMNS = ["image", "z", "y", "x", "score"]
BLANK = {"a": np.zeros((6, 200, 200), np.uint8)}
SCALE = {"pixel_size_nm": 10, "section_thickness_nm": 50}


def table(*rows):
    return pd.DataFrame(list(rows), columns=COLUMNS[: len(rows[0])] if rows else COLUMNS)


def counts(figures):
    return tuple(figures.values())[:4]


MARKS = table(("a", 0, 50, 50), ("a", 0, 150, 150))
DETECTIONS = table(("a", 0, 50, 70, 0.9), ("a", 1, 150, 150, 0.8), ("a", 0, 150, 150, 0.2))

# A coarse lattice makes ties of distance, and distances of exactly the radius, common.
places = st.tuples(st.sampled_from(["a.tif", "b.tif"]), st.integers(0, 1), *[st.integers(0, 5)] * 2)


@settings(max_examples=100)
@given(
    st.sets(places, max_size=20),
    st.lists(st.tuples(places, st.sampled_from([0.2, 0.5, 0.9])), max_size=30),
    st.sampled_from([40, 50, 100, 66.7]),
)
def test_agrees_with_the_independent_scorer(reference_data, marks, detections, pixel_size_nm):
    marks = sorted(marks | {("a.tif", 0, 0, 0), ("b.tif", 1, 2, 2)}, reverse=True)
    expected = runpy.run_path(str(reference_data / "score.py"))["score"](
        [(mark[:2], mark[2:], 1) for mark in marks],
        [(place[:2], place[2:], score) for place, score in detections],
        pixel_size_nm,
    )
    found = table(*[(*place, score) for place, score in detections])
    figures = score_detections(table(*marks), found, pixel_size_nm=pixel_size_nm)
    assert figures == pytest.approx(expected | {"ignored": 0, "count_ratio": len(detections) / len(marks)})


def test_a_worked_example_through_the_command(run_cli, tmp_path):
    MARKS.to_csv(tmp_path / "marks.csv", index=False)
    DETECTIONS.to_csv(tmp_path / "found.csv", index=False)
    command = ("score", tmp_path / "marks.csv", tmp_path / "found.csv", "--pixel-size-nm", 10)
    figures = json.loads(run_cli(*command, "--json", "--threshold", 0.5)[1])
    assert counts(figures) == (2, 2, 1, 0)
    assert (figures["f1"], figures["ap"], figures["best_f1"]) == pytest.approx((1 / 2, 5 / 6, 4 / 5))
    assert "0.667" in run_cli(*command)[1]


def test_with_images_only_marked_tissue_is_judged():
    assert counts(score_detections(MARKS, DETECTIONS, BLANK, **SCALE)) == (2, 2, 2, 1)
    everywhere = MarkOptions(all_layers_marked=True)
    assert counts(score_detections(MARKS, DETECTIONS, BLANK, **SCALE, mark_options=everywhere)) == (
        2,
        3,
        2,
        0,
    )
    region = pd.DataFrame(
        [{"image": "a", "z": 0, "y": 0, "x": 0, "label": "region", "height": 60, "width": 60}]
    )
    found = table(("a", 0, 50, 65, 0.9), ("a", 0, 10, 10, 0.9), ("a", 0, 100, 100, 0.9))
    assert counts(score_detections([MARKS[:1], region], found, BLANK, **SCALE)) == (1, 2, 1, 1)


def test_names_match_without_folders_unless_those_tell_images_apart():
    marks = table(("one/a.tif", 0, 5, 5), ("two/a.tif", 0, 90, 90))
    assert score_detections(marks, table(("two/a.tif", 0, 5, 5)), pixel_size_nm=10)["hits"] == 0
    assert score_detections(marks[:1], table(("a.tif", 0, 5, 5)), pixel_size_nm=10)["hits"] == 1
    assert score_detections(MARKS[["y", "x"]], DETECTIONS, pixel_size_nm=10)["hits"] == 2


@pytest.mark.parametrize("in_3d", [False, True])
@pytest.mark.parametrize("images", [None, BLANK])
def test_no_detections_is_a_normal_result(images, in_3d):
    assert counts(score_detections(MARKS, table(), images, in_3d=in_3d, **SCALE)) == (2, 0, 0, 0)


@pytest.mark.parametrize(
    ("marks", "detections", "options", "cause"),
    [
        (MARKS, DETECTIONS, {}, "--pixel-size-nm"),
        (MARKS, DETECTIONS, {"pixel_size_nm": -1}, "positive"),
        (MARKS, DETECTIONS, SCALE | {"threshold": np.nan}, "--threshold"),
        (MARKS, DETECTIONS, SCALE | {"stack": True}, "--image"),
        (MARKS, DETECTIONS, {"pixel_size_nm": 10, "in_3d": True}, "--section-thickness-nm"),
        (MARKS[:0], DETECTIONS, SCALE, "no synapse is marked"),
        ("RoiSet.zip", DETECTIONS, SCALE, "--image"),
        (MARKS, DETECTIONS.assign(image="b"), SCALE, "share no image name"),
        (MARKS, DETECTIONS.assign(score=np.nan), SCALE, "no score"),
        (MARKS, DETECTIONS.assign(x=900), SCALE | {"images": BLANK}, "outside"),
        (np.zeros((6, 50, 50)), DETECTIONS, SCALE | {"images": BLANK, "in_3d": True}, "shape"),
    ],
)
def test_bad_input_names_its_cause(marks, detections, options, cause):
    with pytest.raises(InputError, match=cause):
        score_detections(marks, detections, **options)


@pytest.fixture
def masks():
    """One long synapse through layers 0 to 2, and two small ones that lie close but do not touch."""
    stack = np.zeros((6, 200, 200), np.uint8)
    stack[0:3, 48:53, 30:71] = 255
    stack[3, 148:153, 148:153] = stack[4, 148:153, 158:163] = 255
    return stack


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(1, 50, 50)], (3, 1, 1, 0)),
        ([(0, 50, 50), (1, 50, 52), (2, 50, 50)], (3, 1, 1, 0)),
        ([(0, 50, 35), (2, 50, 65)], (3, 2, 1, 0)),
        ([(3, 150, 150), (4, 150, 160)], (3, 1, 1, 0)),
        ([(5, 50, 50)], (3, 1, 0, 0)),
    ],
    ids=["one profile is enough", "counted once", "split", "merged", "other layer"],
)
def test_3d_against_masks(masks, rows, expected):
    found = table(*[("a", *row, 0.9) for row in rows])
    assert counts(score_detections(masks, found, BLANK, in_3d=True, **SCALE)) == expected


def test_3d_links_marks_within_each_image_and_only_accepted_detections():
    marks = table(*[(name, z, 50, 50) for name in "ab" for z in range(3)])
    found = table(
        ("a", 0, 50, 50, 0.9), ("a", 1, 50, 50, 0.9), ("b", 0, 150, 150, 0.9), ("b", 0, 50, 50, 0.1)
    )
    figures = score_detections(marks, found, in_3d=True, threshold=0.5, **SCALE)
    assert counts(figures) == (2, 2, 1, 0) and figures["f1"] == 0.5


def test_3d_command_reads_folders_of_layers(masks, run_cli, tmp_path):
    for folder, stack in (("layers", BLANK["a"]), ("masks", masks)):
        (tmp_path / folder).mkdir()
        for z, layer in enumerate(stack):
            tifffile.imwrite(tmp_path / folder / f"{z}.tif", layer)
    table(("3.tif", 0, 150, 150, 0.9), ("5.tif", 0, 50, 50, 0.9)).to_csv(tmp_path / "found.csv", index=False)
    command = ("score", tmp_path / "masks", tmp_path / "found.csv", "--image", tmp_path / "layers", "--stack")
    scale = ("--pixel-size-nm", 10, "--section-thickness-nm", 50, "--json")
    assert counts(json.loads(run_cli(*command, *scale, "--3d")[1])) == (3, 2, 1, 0)
    assert counts(json.loads(run_cli(*command, *scale)[1])) == (5, 1, 1, 1)


def test_a_truncated_average_precision_says_so(run_cli, detector, tmp_path):
    pixels, points = synthetic_tissue(seed=1, height=400, width=400)
    marks = pd.DataFrame(points, columns=["z", "y", "x"])
    marks.to_csv(tmp_path / "marks.csv", index=False)
    high = float(detector.detect(pixels, pixel_size_nm=9)["score"].quantile(0.5, "higher"))

    def score(threshold, *options):
        out = tmp_path / str(threshold)
        detect_to_folder(detector, pixels, out, threshold, image_options=ImageOptions(9))
        return run_cli(
            "score", tmp_path / "marks.csv", out / "detections.csv", "--pixel-size-nm", 9, *options
        )

    code, said, warning = score(high)
    assert code == 0 and "at least" in said and "--threshold 0" in warning
    cut, whole = (json.loads(score(threshold, "--json")[1]) for threshold in (high, 0))
    assert cut["ap"] < whole["ap"] and cut["ap_truncated_below"] == high
    assert "ap_truncated_below" not in whole and score(0)[2] == ""

    moved = (tmp_path / f"{high}/detections.csv").rename(tmp_path / "moved.csv")
    for found in (moved, detector.detect(pixels, high, pixel_size_nm=9)):
        assert score_detections(marks, found, pixel_size_nm=9)["ap_truncated_below"] == high


@pytest.mark.parametrize("images", [None, BLANK])
@pytest.mark.parametrize(
    ("region", "options", "expected"),
    [
        ({"image": "a", "z": 0}, {}, (1, 2, 1, 3)),
        ({"image": "a", "z": 0, "depth": 1e9}, {}, (1, 3, 1, 2)),
        ({}, {}, (1, 2, 1, 3)),
        ({}, {"all_layers_marked": True}, (1, 3, 1, 2)),
    ],
)
def test_stated_regions_count_with_and_without_the_images(images, region, options, expected):
    box = pd.DataFrame([{"y": 0, "x": 0, "label": "region", "height": 60, "width": 60} | region])
    found = table(*[("a", *at, 0.9) for at in [(0, 50, 65), (0, 9, 9), (0, 9, 60), (0, 99, 99), (3, 9, 9)]])
    marks, options = pd.concat([MARKS[:1], box]), MarkOptions(**options)
    assert counts(score_detections(marks, found, images, **SCALE, mark_options=options)) == expected


@pytest.mark.parametrize("images", [None, BLANK])
def test_whole_synapses_count_only_in_their_regions(images):
    box = pd.DataFrame([["a", 0, 0, 0, "region", 4, 100, 100]])
    box.columns = [*COLUMNS[:4], "label", "depth", "height", "width"]
    marks = pd.concat([table(("a", 1, 50, 50), ("a", 1, 150, 150)), box])
    found = table(
        ("a", 1.4, 50, 50, 0.9), ("a", 3, 90, 9, 0.9), ("a", 5, 9, 90, 0.9), ("a", 1, 150, 150, 0.9)
    )
    options = MarkOptions(marking="synapses")
    assert counts(score_detections(marks, found, images, **SCALE, mark_options=options)) == (1, 2, 1, 2)


def test_a_precomputed_store_is_a_mask_unless_it_holds_annotations(masks, tmp_path):
    store = precomputed(tmp_path / "masks", masks, (50, 10, 10))
    info = json.loads((store / "info").read_text())
    (store / "info").write_text(json.dumps(info | {"note": "made from an annotation_type of points"}))
    found = table(("a", 1, 50, 50, 0.9))
    # Linked as points, the two that lie close would be one.
    assert is_mask(store) and counts(score_detections(store, found, BLANK, in_3d=True, **SCALE)) == (
        3,
        1,
        1,
        0,
    )
    [image] = open_images(BLANK, ImageOptions(**SCALE))
    assert not is_mask(export_detections("neuroglancer", found, image, tmp_path).parent)
