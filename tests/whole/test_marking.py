"""Which of the two ways of marking a table shows, and what then counts as fully marked."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synapse_detect import ImageOptions, InputError, MarkOptions, open_images, read_marks
from synapse_detect.io.marks.marked_area import describe_area

seeds = st.integers(0, 1000)


def stack(thickness_nm=30, layers=200):
    return open_images(
        {"v": np.broadcast_to(np.uint8(0), (layers, 500, 500))}, ImageOptions(10, thickness_nm)
    )


def centres(seed, count=60):
    """No two synapses are nearer than 300 nm."""
    places = np.random.default_rng(seed).uniform((8, 10, 10), (192, 490, 490), (count, 3)).round()
    gaps_nm = np.linalg.norm((places[:, None] - places) * (30, 10, 10), axis=2)
    return places[~np.tril(gaps_nm < 300, -1).any(1)]


def profiles(seed):
    return (centres(seed)[:, None] + np.arange(-5, 6)[:, None] * (1, 0.5, -0.5)).reshape(-1, 3)


@given(seeds, st.integers(12, 150))
def test_one_click_for_each_synapse(seed, count):
    assert read_marks(centres(seed, count), stack()).marking == "synapses"


@given(seeds, st.sampled_from([1, 2, 5, 10, 20]))
def test_every_profile_in_every_nth_layer(seed, step):
    marks = profiles(seed)
    assert read_marks(marks[marks[:, 0] % step == 0], stack()).marking == "profiles"


@given(seeds)
def test_every_profile_in_some_uneven_layers(seed):
    marks = np.concatenate([profiles(seed), profiles(seed + 1)])
    assert read_marks(marks[np.isin(marks[:, 0], [20, 43, 71, 90, 127, 160])], stack()).marking == "profiles"


@given(seeds)
def test_a_careless_fifth_of_the_profiles(seed):
    marks = profiles(seed)
    assert (
        read_marks(marks[np.random.default_rng(seed).random(len(marks)) < 0.2], stack()).marking == "profiles"
    )


@pytest.mark.parametrize("thickness_nm", [None, 200])
def test_whole_synapses_need_thin_sections(thickness_nm):
    assert read_marks(centres(0), stack(thickness_nm)).marking == "profiles"
    with pytest.raises(InputError, match=r"v: .*--section-thickness-nm"):
        read_marks(centres(0), stack(thickness_nm), MarkOptions(marking="synapses"))


def test_the_assumption_is_said_and_the_option_decides():
    images = stack()
    assumed = read_marks(centres(0), images)
    assert "whole synapse, assumed because" in describe_area(assumed, images)
    stated = read_marks(centres(0), images, MarkOptions(marking="profiles"))
    assert describe_area(stated, images).startswith("Marking: one mark for each profile.\n")
    assert read_marks(stated, images).marking == "profiles"
    assert set(stated.regions["z"]) == set(stated.points["z"])


def test_the_layers_between_whole_marks_count_but_not_a_long_gap():
    marks = np.concatenate([centres(0), centres(1) + np.array([1500, 0, 0])])
    layers = set(read_marks(marks, stack(layers=2000)).regions["z"])
    assert layers >= {*range(30, 170), *range(1530, 1670)} and not layers & set(range(200, 1500))


@pytest.mark.parametrize(("z", "depth", "expected"), [(20, 30, range(20, 50)), (None, None, None)])
def test_a_region_spans_layers(z, depth, expected):
    marks = pd.DataFrame(centres(0), columns=["z", "y", "x"]).assign(label="synapse")
    box = {"z": z, "y": 10, "x": 20, "label": "region", "height": 100, "width": 200, "depth": depth}
    regions = read_marks(
        pd.concat([marks, pd.DataFrame([box]).astype({"z": float, "depth": float})]), stack()
    ).regions
    layers = expected or range(int(marks["z"].min()), int(marks["z"].max()) + 1)
    assert regions.to_numpy().tolist() == [[0, at, 10, 20, 110, 220] for at in layers]


@pytest.mark.parametrize(
    ("name", "marking"),
    [("vnc", "profiles"), ("epfl", "profiles"), ("cortex", "synapses"), ("coarse", "synapses")],
)
@pytest.mark.parametrize("half", "ab")
def test_real_marks_also_when_only_twenty_are_left(reference_data, name, marking, half):
    folder = reference_data / "data" / name
    images, table = open_images(folder / half), pd.read_csv(folder / f"{half}.csv")
    assert read_marks(table, images).marking == marking
    points = table[table["label"] == "synapse"] if "label" in table else table
    for seed in range(10):
        assert read_marks(points.sample(20, random_state=seed), images).marking == marking
