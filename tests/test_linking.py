import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synapse_detect import ImageOptions, Settings, open_images
from synapse_detect.detection import synapses as streaming
from synapse_detect.detection.candidates import CANDIDATE
from synapse_detect.detection.linking import (
    PROFILE,
    SYNAPSE,
    Disector,
    describe_synapses,
    link_profiles,
)
from synapse_detect.detection.profiles import ScoredLayer

UNMEASURED = False, 0, 0, 0


def profiles(*rows):
    """Of layer, y_nm, x_nm and a score. Ids count from 1, and each resembles the example of its id."""
    rows = [(*row, 0.5)[:4] for row in rows]
    return np.array(
        [(*row[1:], row[0], id, id, *UNMEASURED) for id, row in enumerate(rows, start=1)], PROFILE
    )


@pytest.mark.parametrize(
    ("thickness_nm", "layer", "shift_nm", "is_linked"),
    [
        (50, 1, 190, True),
        (50, 1, 210, False),
        (50, 0, 100, False),
        (50, 2, 0, True),
        (50, 3, 0, False),
        (90, 2, 0, True),
        (5, 20, 0, True),
        (5, 21, 0, False),
        (200, 1, 0, True),
        (200, 2, 0, False),
        (400, 1, 0, False),
    ],
)
def test_reach(thickness_nm, layer, shift_nm, is_linked):
    first, second = link_profiles(profiles((0, 0, 0), (layer, 0, shift_nm)), thickness_nm)
    assert (first == second) == is_linked


def test_neighbours_that_run_side_by_side_stay_apart():
    table = profiles(*[(z, 0, x_nm) for z in range(3) for x_nm in (0, 150)])
    assert link_profiles(table, 50).tolist() == [0, 1] * 3


def test_synapses_that_touch_at_one_end_stay_two():
    table = profiles((0, 0, 100), (1, 0, 0), (1, 0, 280), (2, 0, 0), (2, 0, 400))
    assert link_profiles(table, 50).tolist() == [0, 0, 1, 0, 1]


def test_a_perforated_synapse_is_one():
    table = profiles((0, 0, 0, 0.6), (1, 0, -150, 0.9), (1, 0, 150, 0.7), (3, 80, 0, 0.6))
    (synapse,) = describe_synapses(table, link_profiles(table, 50), 50)
    assert synapse.tolist()[:11] == pytest.approx((1.25, 20, 0, 0.9, 0, 3, 4, 1, 2, 200, math.hypot(300, 80)))


def test_no_profiles():
    assert len(describe_synapses(profiles(), link_profiles(profiles(), 50), 50)) == 0


@given(st.integers(0, 1000), st.integers(1, 30), st.sampled_from([20, 50, 200]))
def test_linking_in_pieces_equals_linking_at_once(seed, rows_at_once, thickness_nm):
    random = np.random.default_rng(seed)
    candidates, z = np.zeros(80, CANDIDATE), np.sort(random.integers(0, 20, 80))
    candidates["id"], candidates["final_score"] = np.arange(1, 81), random.random(80)
    candidates["corner_nm"] = random.uniform(0, 1500, (80, 2))
    images = open_images(np.zeros((20, 150, 150), np.uint8), ImageOptions(10, thickness_nm))
    layers = [ScoredLayer(0, at, candidates[z == at], 1.0) for at in range(20)]

    def link(threshold=0):
        found = list(
            streaming.find_synapses(SimpleNamespace(settings=Settings()), images, layers, threshold, 0.3)
        )
        assert [part.layer.z for part in found] == list(range(20))
        listed, synapses = (np.concatenate([part[at] for part in found]) for at in (1, 2))
        return dict(listed[["id", "synapse"]].tolist()), set(synapses[list(SYNAPSE.names[:11])].tolist())

    owners, synapses = link()
    with mock.patch.object(streaming, "PROFILES_PER_LINKING", rows_at_once):
        assert link() == (owners, synapses)
    assert sum(row[SYNAPSE.names.index("profiles")] for row in synapses) == len(owners) == 80
    assert {row[SYNAPSE.names.index("id")] for row in synapses} == set(owners.values())
    assert link(0.3)[1] == {row for row in synapses if row[SYNAPSE.names.index("score")] >= 0.3}


def test_the_count_is_unbiased_where_counting_all_is_not():
    """Slanted columns of a known density, which reach into the stack from every side."""
    random = np.random.default_rng(0)
    side_nm, layers, density_um3, length = 3000, 10, 0.5, 6
    counted = seen = counted_um3 = 0
    for _ in range(600):
        count = random.poisson(density_um3 * 4 * 4 * (layers + length) * 0.05)
        starts = np.column_stack(
            [random.integers(-length, layers, count), random.uniform(-500, 3500, (count, 2))]
        )
        steps = np.column_stack([np.ones(count), random.uniform(-40, 40, (count, 2))])
        points = starts[:, None] + np.arange(length)[:, None] * steps[:, None]
        is_seen = ((points >= 0) & (points < (layers, side_nm, side_nm))).all(2)
        synapses = describe_synapses(profiles(*points[is_seen]), is_seen.nonzero()[0], 50)
        disector = Disector(np.full(layers, 9.0), side_nm, side_nm, 50)
        counted += disector.add(synapses).sum()
        seen += len(synapses)
        counted_um3 += disector.volume_um3
    assert counted / counted_um3 == pytest.approx(density_um3, rel=0.08)
    assert seen / (600 * 9 * 0.5) > 1.4 * density_um3


def test_blank_layers_count_only_where_they_are_bridged():
    disector = Disector(np.array([0, 16, 16, 0, 16, 0, 0, 16, 16.0]), 4000, 4000, 50)
    synapses = np.zeros(4, SYNAPSE)
    synapses["first_layer"], synapses["y_nm"], synapses["x_nm"] = (1, 4, 7, 8), 500, 3000
    assert disector.add(synapses).tolist() == [False, True, False, True]
    assert disector.volume_um3 == pytest.approx(4 * 0.05 * 3.5**2)
    assert disector.density_map() == pytest.approx(np.array([[[0, 2 / (0.2 * 1.75**2)], [0, 0]]]))
