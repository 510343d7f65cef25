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
