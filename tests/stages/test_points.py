"""The stages that move, drop, turn and label points."""

import math

import pytest
import torch
from torch.testing import assert_close

from synapse_detect.config import ConvergeSettings, FilterSettings, LabelSettings
from synapse_detect.stages.converge import WHITE, converge, merge_duplicates
from synapse_detect.stages.filter import brightness_limit, filter_keypoints
from synapse_detect.stages.label import label, looks_unmarked
from synapse_detect.stages.layers import Layers, turn
from synapse_detect.stages.orient import membrane_angles, view_patches, view_turns

NM_PER_PX = 10.0


@pytest.fixture
def tensor(device):
    return lambda rows: torch.tensor(rows, dtype=torch.float32, device=device)


@pytest.fixture
def drawn(device):
    """One layer, 1200 nm square, from a function of y and x in nanometres."""
    at_nm = (torch.arange(120, device=device) + 0.5) * NM_PER_PX
    return lambda value: Layers(value(*torch.meshgrid(at_nm, at_nm, indexing="ij"))[None], NM_PER_PX)


def dark_spot(y, x):
    return WHITE - 3 * torch.exp(-((y - 603) ** 2 + (x - 548) ** 2) / (2 * 50**2))


@pytest.mark.parametrize("nm_per_px", [10.0, 20.0, 25.0])
def test_a_point_means_the_same_place_at_every_scale(drawn, tensor, nm_per_px):
    ramp = drawn(lambda y, x: y + 2 * x).at_scale(nm_per_px)
    assert ramp.nm_per_px == nm_per_px
    patch = ramp.patches(tensor([[0, 503, 611]]), 3, 7.0, turn(tensor(math.pi / 2)))
    # After a quarter turn, down is towards lower x and right is towards higher y.
    expected = 503 + 2 * 611 + tensor([[[14], [0], [-14]]]) + tensor([-7, 0, 7])
    assert_close(patch, expected, rtol=0, atol=1e-2 if nm_per_px % NM_PER_PX == 0 else 1.5)


@pytest.mark.parametrize("weights", ["gaussian", "uniform"])
def test_points_around_a_dark_spot_come_to_rest_on_it(drawn, tensor, weights):
    settings = ConvergeSettings(weights=weights, radius_nm=140, max_steps=20, max_travel_nm=250)
    moved = converge(tensor([[0, 500, 500], [0, 700, 620], [0, 603, 400]]), drawn(dark_spot), settings)
    assert_close(moved[:, :3], tensor([[0, 603, 548]] * 3), rtol=0, atol=2)
    assert len(merge_duplicates(moved, NM_PER_PX)) == 1


def test_uniform_weights_see_all_the_darkness_and_gaussian_ones_less(drawn, tensor):
    darkness = {
        weights: converge(
            tensor([[0, 603, 548]]), drawn(dark_spot), ConvergeSettings(weights=weights, radius_nm=200)
        )[0, 3].item()
        for weights in ("uniform", "gaussian")
    }
    assert darkness["uniform"] == pytest.approx(9 * math.pi * 5**2, rel=1e-3)
    assert darkness["gaussian"] == pytest.approx(9 * math.pi / (1 / 5**2 + 2 / 20**2), rel=1e-2)


@pytest.mark.parametrize("max_travel_nm", [0, 100, 200])
def test_a_point_goes_downhill_no_farther_than_allowed(drawn, tensor, max_travel_nm):
    settings = ConvergeSettings(radius_nm=140, max_steps=50, max_travel_nm=max_travel_nm)
    moved = converge(tensor([[0, 605, 105]]), drawn(lambda y, x: WHITE - (x / 200).exp()), settings)
    assert max_travel_nm - 50 < moved[0, 2] - 105 <= max_travel_nm


def test_a_point_in_white_tissue_stays(drawn, tensor):
    moved = converge(tensor([[0, 605, 105]]), drawn(lambda y, x: WHITE + x), ConvergeSettings())
    assert moved.tolist() == [[0, 605, 105, 0]]


def test_duplicates_merge_within_a_cell_and_a_layer(tensor):
    points = tensor([[1, 12, 12, 0], [0, 18, 11, 1], [0, 12, 12, 2], [0, 12, 21, 3]])
    assert merge_duplicates(points, 10)[:, 3].tolist() == [1, 3, 0]
    assert merge_duplicates(points[:0], 10).shape == (0, 4)


def test_the_filter_keeps_dark_tissue_only(drawn, tensor):
    points = tensor([[0, 100, 100], [0, 100, 900], [0, 900, 100], [0, -3, -3]])
    kept = filter_keypoints(points, drawn(lambda y, x: x / 1000), drawn(lambda y, x: y < 600), 0.5)
    assert_close(kept, points[[0, 3]])


def test_the_cut_off_follows_the_marks(tensor):
    settings = FilterSettings(mark_quantile=0.5, margin=0.25, lowest_cut_off=-1)
    assert brightness_limit(tensor([-1, 0.5, 4]), settings) == 0.75
    assert brightness_limit(tensor([-4, -3, -2]), settings) == -1


@pytest.mark.parametrize("degrees", [0, 20, 45, 90, 110, 165])
def test_a_turned_patch_has_its_membrane_level(drawn, tensor, degrees):
    sin, cos = math.sin(math.radians(degrees)), math.cos(math.radians(degrees))
    membrane = drawn(lambda y, x: -torch.exp(-(((y - 600) * cos - (x - 600) * sin) ** 2) / (2 * 40**2)))
    centre = tensor([[0, 600, 600]])
    angle = membrane_angles(centre, membrane)
    assert abs(math.remainder(math.degrees(angle.item()) - degrees, 180)) < 2
    patch = membrane.patches(centre, 15, NM_PER_PX, turn(angle))[0]
    assert patch.std(1).max() < 0.03 and patch.std(0).min() > 0.2


def test_eight_views_are_the_symmetries_of_a_square(tensor):
    views = view_turns(tensor([0.3]), 8)[0] @ turn(tensor(0.3)).T
    assert_close(views, views.round())
    assert len(views.round().int().unique(dim=0)) == 8
    assert (views[:4, 0, 1].round() == 0).all(), "the first four keep the membrane level"


@pytest.mark.parametrize("doubt_unmarked", [False, True])
def test_labels_follow_the_distance_to_the_nearest_mark(tensor, doubt_unmarked):
    settings = LabelSettings(synapse_within_nm=100, background_beyond_nm=250, doubt_unmarked=doubt_unmarked)
    candidates = tensor([[0, 60, 80], [0, 0, 210], [0, 0, -101], [0, 251, 0], [1, 0, 0], [2, 0, 0]])
    labels = label(candidates, tensor([[0, 0, 0], [0, 0, 300]]), tensor([[1, 0, 0]]), settings)
    assert labels.nearest_mark.tolist() == [0, 1, 0, -1, -1, -1]
    assert labels.is_synapse.tolist() == [True, True, False, False, False, False]
    assert labels.is_background.tolist() == [False, False, False, True, not doubt_unmarked, True]


def test_background_that_scores_like_a_marked_synapse_is_doubted(tensor):
    assert looks_unmarked(tensor([2, 3, 4, 5, 6]), tensor([-1, 1.9, 6])).tolist() == [False, False, True]


def test_flipped_patches_are_the_patches_of_the_views(device):
    layers = Layers(torch.randn(1, 40, 40, generator=torch.Generator().manual_seed(0)).to(device), 9.0)
    point, angle = torch.tensor([[0, 170.0, 190.0]], device=device), torch.tensor([0.4], device=device)
    sampled = layers.patches(point.expand(8, 3), 12, 9.0, view_turns(angle, 8)[0])
    torch.testing.assert_close(view_patches(sampled[:1], range(8))[0], sampled, atol=1e-4, rtol=0)
