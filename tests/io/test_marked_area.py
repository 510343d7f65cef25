"""The area that is inferred where the user states no regions, on marks dealt out at random."""

import numpy as np
import pandas as pd
import pytest

from synapse_detect import ImageOptions, MarkOptions, open_images, read_marks, score_detections
from synapse_detect.geometry.boxes import mask_to_boxes, outline
from synapse_detect.io.marks import write_marks
from synapse_detect.io.marks.marked_area import describe_area, is_narrowed

# Pixels of 100 nm, so a layer is 40 µm wide. The density is that of the development sets.
SIDE_PX, MARKS_PER_LAYER = 400, 480
Y, X = np.mgrid[:SIDE_PX, :SIDE_PX]
CORNER, FAR_CORNER = (Y < 100) & (X < 100), (Y >= 280) & (X >= 300)
SHAPES = {
    "corner": CORNER,
    "half": X < 200,
    "strip": abs(Y - 200) < 25,
    "diagonal": abs(Y - X) < 45,
    "L": ((Y < 70) | (X < 70)) & (Y < 300) & (X < 300),
    "three patches": sum(np.hypot(Y - y, X - x) < 50 for y, x in [(90, 90), (300, 120), (200, 310)]) > 0,
}


def blank(layers=1, files=1, shape=(SIDE_PX, SIDE_PX), size_nm=100):
    pixels = np.broadcast_to(np.uint8(0), (layers, *shape))
    return open_images([pixels] * files, ImageOptions(size_nm, axes="ZYX"))


def dealt(random, mask, z=0, image="0", count=MARKS_PER_LAYER):
    points = random.integers(SIDE_PX, size=(count, 2))
    return pd.DataFrame(points[mask[tuple(points.T)]], columns=["y", "x"]).assign(z=z, image=image)


def area(marks, z=0, image=0):
    mask = np.zeros_like(CORNER)
    for _, _, y0, x0, y1, x1 in marks.regions.query("image == @image and z == @z").to_numpy():
        mask[y0:y1, x0:x1] = True
    return mask


def fits(found, true):
    """Most of the marked tissue, and little else."""
    both = (found & true).sum()
    return both > 0.6 * true.sum() and both > 0.7 * found.sum()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_a_marked_part_is_found(shape, seed):
    marks = read_marks(dealt(np.random.default_rng(seed), SHAPES[shape]), blank())
    assert marks.is_area_inferred and fits(area(marks), SHAPES[shape])


@pytest.mark.parametrize("count", [1, 2, 5, 8, 20, 60, 480])
def test_marks_spread_over_a_layer_leave_it_whole(count):
    random = np.random.default_rng(count)
    table = pd.concat(dealt(random, Y >= 0, z, count=count) for z in range(40))
    assert not is_narrowed(read_marks(table, blank(40)), blank(40))
    for z in range(10):
        assert area(read_marks(table[table["z"] == z], blank(40)), z).all()


@pytest.mark.parametrize("seed", range(10))
def test_the_same_few_synapses_in_many_layers_are_no_evidence_of_patches(seed):
    random = np.random.default_rng(seed)
    places = random.uniform(10, SIDE_PX - 10, (8, 2))
    points = np.concatenate([np.c_[[z] * 8, places + random.uniform(-2, 2, (8, 2))] for z in range(12)])
    assert not is_narrowed(read_marks(points, blank(12)), blank(12))


@pytest.mark.parametrize("in_files", [False, True])
def test_a_patch_shows_through_layers_that_hold_few_marks_each(in_files):
    random, patch = np.random.default_rng(0), (abs(Y - 150) < 20) & (abs(X - 200) < 20)
    places = [(0, number) if in_files else (number, 0) for number in range(15)]
    table = pd.concat(dealt(random, patch, z, str(image), count=300) for z, image in places)
    marks = read_marks(table, blank(files=15) if in_files else blank(15))
    for image, z in marks.synapses[["image", "z"]].to_numpy():
        found = area(marks, z, image)
        assert found[patch].mean() > 0.9 and found.sum() < 2 * patch.sum()


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize("parts", [(CORNER, FAR_CORNER), (X < 200, X >= 200), (CORNER, Y >= 0)])
def test_each_layer_has_its_own_part(parts, in_files):
    random, places = np.random.default_rng(0), [(0, 0), (0, 1) if in_files else (1, 0)]
    table = pd.concat(dealt(random, part, z, str(at)) for part, (z, at) in zip(parts, places, strict=True))
    marks = read_marks(table, blank(2, 2))
    assert all(fits(area(marks, *place), part) for part, place in zip(parts, places, strict=True))


def test_a_sparse_layer_stays_whole_beside_a_dense_corner():
    random = np.random.default_rng(0)
    marks = read_marks([dealt(random, CORNER), dealt(random, Y >= 0, 1, count=20)], blank(2))
    assert fits(area(marks), CORNER) and area(marks, 1).all()


def test_stray_marks_add_no_area():
    corner = dealt(np.random.default_rng(0), CORNER)
    marks = read_marks([corner, np.array([[0, 350, 300], [1, 200, 200], [2, 50, 50]])], blank(3))
    assert fits(area(marks), CORNER) and not area(marks)[350, 300]
    assert set(marks.regions["z"]) == {0} and len(marks.synapses) == len(corner) + 3


@pytest.mark.parametrize("shape", [(1, 1), (3, 700), (900, 900)])
def test_a_tiny_image_stays_whole(shape):
    points = np.random.default_rng(0).uniform(0, 0.2, (30, 2)) * shape
    assert read_marks(points, blank(shape=shape, size_nm=5)).regions.to_numpy().tolist() == [
        [0, 0, 0, 0, *shape]
    ]


@pytest.mark.parametrize("half", ["vnc/a", "vnc/b", "epfl/a", "epfl/b"])
def test_the_development_sets_stay_whole(reference_data, half):
    images, table = (
        open_images(reference_data / "data" / half),
        pd.read_csv(reference_data / f"data/{half}.csv"),
    )
    for marks in (table, *(table.sample(20, random_state=seed) for seed in range(3))):
        assert not is_narrowed(read_marks(marks, images), images)


def test_stated_regions_stay_stated_and_inferred_ones_inferred(tmp_path):
    images, corner = blank(), dealt(np.random.default_rng(0), CORNER)
    whole = pd.DataFrame([{"y": 0, "x": 0, "label": "region", "height": SIDE_PX, "width": SIDE_PX}])
    for marks, is_inferred in [
        (read_marks(corner, images), True),
        (read_marks([corner, whole], images), False),
        (read_marks(corner, images, MarkOptions(all_layers_marked=True)), False),
    ]:
        assert marks.is_area_inferred == is_inferred != area(marks).all()
        assert ("assumed" in describe_area(marks, images)) == is_inferred
        write_marks(tmp_path / "marks.csv", marks, images)
        assert ("region" in (tmp_path / "marks.csv").read_text()) != is_inferred
        assert read_marks(tmp_path / "marks.csv", images) == read_marks(marks, images) == marks


def test_marks_that_are_read_again_keep_their_ids_and_details():
    marks = read_marks([[1, 2], [3, 4]], blank())
    marks.points.index += 10
    marks.details.loc[11, "type"] = "ribbon"
    again = read_marks(marks, blank())
    assert again.points.index.tolist() == [10, 11] and again.details.equals(marks.details)


def test_score_ignores_detections_beyond_the_inferred_area():
    random = np.random.default_rng(0)
    corner, far = dealt(random, CORNER).drop_duplicates(), dealt(random, FAR_CORNER)
    figures = score_detections(corner, pd.concat([corner, far]), blank())
    assert (figures["f1"], figures["ignored"]) == (1, len(far))


def test_boxes_tile_a_mask_and_the_outline_is_its_edge():
    mask = np.random.default_rng(0).random((12, 15)) < 0.6
    boxes, counts = mask_to_boxes(mask), np.zeros(mask.shape, int)
    for y0, x0, y1, x1 in boxes:
        counts[y0:y1, x0:x1] += 1
    assert np.array_equal(counts, mask)
    edges = sum(np.diff(np.pad(mask, 1), axis=axis).sum() for axis in (0, 1))
    assert np.diff(outline(boxes), axis=1).sum() == edges
    assert outline(np.empty((0, 4))).shape == (0, 2, 2)
