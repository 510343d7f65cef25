import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from synapse_detect.training.ranking import Ranking, match


def claimed(detections, scores, marks, device):
    detections, marks = (
        torch.tensor(rows, device=device).float().view(-1, 3) for rows in (detections, marks)
    )
    return match(detections, torch.tensor(scores, device=device), marks).tolist()


def test_the_best_detection_goes_first_even_if_another_is_nearer(device):
    assert claimed([(0, 0, 10), (0, 0, 150)], [0.5, 0.9], [(0, 0, 0)], device) == [-1, 0]


def test_among_equal_scores_the_closest_pair_goes_first(device):
    assert claimed([(0, 0, 150), (0, 0, 10)], [0.5, 0.5], [(0, 0, 0)], device) == [-1, 0]


def test_a_detection_takes_the_nearest_mark_that_is_free(device):
    assert claimed([(0, 0, 10), (0, 0, 20)], [0.9, 0.5], [(0, 0, 180), (0, 0, 0)], device) == [1, 0]


def test_other_layers_and_far_marks_never_match(device):
    assert claimed([(1, 0, 0), (0, 0, 201), (0, 199, 0)], [0.9, 0.8, 0.1], [(0, 0, 0)], device) == [-1, -1, 0]
    assert claimed([], [], [(0, 0, 0)], device) == []


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1), st.integers(0, 5))
def test_average_precision_is_scikit_learns_less_the_marks_never_found(rows, never_found):
    scores, is_hit = map(np.array, zip(*rows, (2, True), strict=True))
    marks = is_hit.sum() + never_found
    expected = average_precision_score(is_hit, scores) * is_hit.sum() / marks
    assert Ranking(scores / 4, is_hit, marks).average_precision() == pytest.approx(expected)


def test_figures_at_one_threshold_and_at_one_for_each_detection():
    ranking = Ranking(np.array([0.9, 0.5, 0.5, 0.1]), np.array([True, False, True, True]), 4)
    assert ranking.at(0.5) == pytest.approx(
        {"count_ratio": 3 / 4, "precision": 2 / 3, "recall": 1 / 2, "f1": 4 / 7}
    )
    assert ranking.at(np.array([0.5, 0.6, 0.5, 0])) == pytest.approx(
        {"count_ratio": 3 / 4, "precision": 1, "recall": 3 / 4, "f1": 6 / 7}
    )


def test_a_weight_of_two_is_a_detection_listed_twice():
    scores, is_hit = np.array([0.9, 0.7, 0.5, 0.7]), np.array([True, False, True, False])
    twice, weighted = Ranking(scores, is_hit, 3), Ranking(scores[:3], is_hit[:3], 3, np.array([1, 2, 1]))
    assert weighted.at(0.6) == twice.at(0.6) and weighted.average_precision() == twice.average_precision()


def test_no_detections_score_zero():
    ranking = Ranking(np.empty(0), np.empty(0, bool), 3)
    assert ranking.average_precision() == 0
    assert set(ranking.at(0.5).values()) == {0}
