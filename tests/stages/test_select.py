from math import nan

import pytest
import torch

from synapse_detect.config import SelectSettings, Settings
from synapse_detect.stages.select import layer_step, select, suppress

SETTINGS = SelectSettings(
    same_within_nm=100,
    distinct_beyond_nm=300,
    agreement_weight=0.5,
    agreement_depth_nm=50,
    agreement_radius_nm=150,
)


@pytest.fixture
def final(device):
    """From rows of layer, y, x and score to the final scores."""

    def final(rows, step=0):
        table = torch.tensor(rows, dtype=torch.float32, device=device).view(-1, 4)
        return select(table[:, :3], table[:, 3], torch.full_like(table[:, 0], step), SETTINGS).tolist()

    return final


@pytest.mark.parametrize(("gap_nm", "left"), [(0, nan), (100, nan), (150, 0.15), (300, 0.6), (301, 0.6)])
def test_a_weaker_candidate_fades_as_a_better_one_nears(final, gap_nm, left):
    assert final([[0, 0, gap_nm, 0.6], [0, 0, 0, 0.9]]) == pytest.approx([left, 0.9], nan_ok=True)


def test_exactly_one_of_equal_candidates_is_kept(final):
    assert final([[0, 0, x, 0.5] for x in (0, 10, 20)]) == pytest.approx([0.5, nan, nan], nan_ok=True)


def test_layers_are_independent_without_a_step(final):
    assert final([[0, 0, 0, 0.25], [1, 0, 0, 0.75]]) == [0.25, 0.75]


def test_scores_are_blended_with_the_layers_above_and_below(final):
    rows = [[0, 0, 0, 0.8], [1, 0, 100, 0.4], [2, 0, 200, 0.6], [1, 500, 500, 0.8]]
    assert final(rows, step=1) == pytest.approx([0.6, 0.55, 0.5, 0.4])


def test_only_layers_one_step_away_have_a_say(final):
    rows = [[0, 0, 0, 0.8], [1, 0, 0, 0.1], [2, 0, 0, 0.4]]
    assert final(rows, step=2) == pytest.approx([0.6, 0.1, 0.6])


def test_a_layer_has_no_say_where_it_holds_no_candidate(final):
    assert final([[0, 0, 0, 0.8], [1, 0, 5000, 0.4]], step=1) == pytest.approx([0.8, 0.4])


@pytest.mark.parametrize(("shift_nm", "score"), [(0, 0.8), (400, 0.9)], ids=["aligned", "unaligned"])
def test_layers_that_do_not_line_up_have_no_say(final, shift_nm, score):
    rows = [[z, z * shift_nm, 2000 * n, 0.9 - 0.2 * z] for z in (0, 1) for n in range(3)]
    assert final(rows, step=1)[:3] == pytest.approx([score] * 3)


def test_nothing_selects_nothing(final):
    assert final([], step=1) == []


@pytest.mark.parametrize(("thickness_nm", "step"), [(None, 0), (5, 10), (50, 1), (90, 1), (500, 0)])
def test_the_step_follows_the_section_thickness(thickness_nm, step):
    assert layer_step(thickness_nm, SETTINGS) == step


def test_the_classic_preset_suppresses_within_its_stated_distance():
    points = torch.tensor([[0.0, 0, 0], [0, 0, 340], [0, 360, 0]])
    scores = suppress(points, torch.tensor([1, 0.8, 0.8]), Settings.preset("classic").select)
    assert scores.isnan().tolist() == [False, True, False] and scores[2] == 0.8
