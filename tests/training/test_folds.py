import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from synapse_detect import Settings
from synapse_detect.training.folds import Box, clear_of, guard_nm, split


def scattered(count, seed=0):
    return torch.rand(count, 3, generator=torch.Generator().manual_seed(seed)) * 20_000


@given(st.integers(1, 40), st.integers(1, 8), st.integers(0, 3), st.integers(0, 99))
def test_boxes_tile_the_plane_and_each_holds_a_mark(marks, count, shuffle, seed):
    points = scattered(marks, seed)
    boxes = split(points, count, 500, shuffle)
    anywhere = torch.cat([points, 3 * scattered(200, seed + 1) - 20_000])
    assert (sum(box.holds(anywhere).int() for box in boxes) == 1).all()
    assert all(box.holds(points).any() for box in boxes)
    assert len(boxes) == count or marks < count


def test_marks_are_shared_about_equally():
    points = scattered(200)
    assert all(30 <= box.holds(points).sum() <= 50 for box in split(points, 5, 500))


def test_a_synapse_stays_in_one_fold_through_all_layers():
    places = scattered(20)
    layers = [torch.column_stack([torch.full((20,), z), places[:, 1:]]) for z in range(4)]
    for box in split(torch.cat(layers), 5, 500):
        assert all(torch.equal(box.holds(layer), box.holds(layers[0])) for layer in layers)


def test_a_shuffle_gives_another_split_and_always_the_same():
    points = scattered(60)
    assert split(points, 5, 500, 1) == split(points, 5, 500, 1) != split(points, 5, 500, 0)


def test_marks_on_top_of_each_other_give_one_box():
    assert split(torch.ones(9, 3), 5, 500) == [Box()]


def test_the_guard_band_is_not_clear():
    points = torch.tensor([[0, 0, x] for x in (900.0, 1100, 1499, 1501)])
    assert clear_of([Box(x1=1000)], points, 500).tolist() == [False, False, False, True]


def test_the_guard_band_is_as_wide_as_the_widest_patch():
    wide = Settings().changed({"features": {"patch_px": 201, "nm_per_px": 10}})
    assert np.isclose(guard_nm(wide), 2010)
