"""The stages that see depth, on cases whose answer is known."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn import functional as F

from synapse_detect import kernels
from synapse_detect.config import WholeSettings
from synapse_detect.geometry.neighbours import pairs_within
from synapse_detect.stages import votes as voting
from synapse_detect.stages.label import label_whole
from synapse_detect.stages.layers import Layers, Scene
from synapse_detect.stages.orient import cleft_frames, main_axis
from synapse_detect.stages.sections import continuous, has_layer_beside
from synapse_detect.stages.volume import joined, one_stack

seeds = st.integers(0, 1000)


def tensor(values):
    return torch.tensor(np.array(values), dtype=torch.float32)


def stack_of(pixels, nm_per_px=20.0, spacing_nm=30.0):
    return one_stack(pixels, nm_per_px, torch.zeros(len(pixels), 2), spacing_nm)


@given(seeds)
def test_cubes_are_scipys_trilinear_samples(seed):
    random = np.random.default_rng(seed)
    pixels, steps_nm = random.normal(size=(14, 20, 22)), random.normal(0, 9, (3, 3))
    place = np.array([200, 200, 220]) + random.normal(0, 10, 3)
    offsets = np.moveaxis(np.indices((2, 3, 4)), 0, -1) - (0.5, 1, 1.5)
    voxels = (place + offsets @ steps_nm) / (30, 20, 20) - (0, 0.5, 0.5)
    expected = ndimage.map_coordinates(pixels, np.moveaxis(voxels, -1, 0), order=1)
    cube = stack_of(tensor(pixels)).cubes(tensor([place]), (2, 3, 4), tensor([steps_nm]))
    assert cube[0].numpy() == pytest.approx(expected, abs=1e-3)


def test_a_cube_never_sees_into_the_next_stack():
    pixels = torch.cat([torch.ones(4, 9, 9), torch.full((3, 9, 9), 7.0)])
    volume = joined(pixels, 20, [stack_of(pixels[:4]), stack_of(pixels[4:], spacing_nm=60)])
    places = volume.to_places(tensor([[3, 90, 90], [4, 90, 90]]))
    assert volume.to_points(places)[:, 0].tolist() == [3, 4]
    cubes = volume.cubes(places, (5, 1, 1), torch.eye(3) * 30)
    assert cubes.flatten(1).tolist() == [[1, 1, 1, 0, 0], [0, 3.5, 7, 7, 7]]


@given(seeds, st.floats(50, 400))
def test_pairs_in_depth_are_those_of_a_full_search(seed, radius_nm):
    queries, points = tensor(np.random.default_rng(seed).uniform(-500, 500, (2, 60, 3)))
    query, point, _ = pairs_within(queries, points, radius_nm, in_depth=True)
    expected = ((queries[:, None] - points).norm(dim=2) <= radius_nm).nonzero()
    assert sorted(torch.stack([query, point], 1).tolist()) == expected.tolist()


@given(seeds)
def test_the_main_axis_is_the_leading_eigenvector(seed):
    axes = tensor(Rotation.random(5, random_state=seed).as_matrix())
    found = main_axis(axes @ tensor([3, 2.5, 0.1]).diag() @ axes.mT)
    assert (found * axes[:, :, 0]).sum(1).abs().min() > 0.999


@pytest.mark.parametrize("normal", [(1, 0, 0), (0, 1, 0), (0, 0.6, 0.8), (0.6, -0.48, 0.64)])
def test_a_cleft_is_found_at_any_tilt(normal):
    places = torch.cartesian_prod(torch.arange(21) * 30.0, *[(torch.arange(30) + 0.5) * 20] * 2) - 300
    sheet = -torch.exp(-0.5 * (places @ tensor(normal) / 30) ** 2).view(21, 30, 30)
    (frame,) = cleft_frames(torch.full((1, 3), 300.0), stack_of(sheet))
    assert abs(frame[1] @ tensor(normal)) > 0.99
    assert (frame @ frame.T).numpy() == pytest.approx(np.eye(3), abs=1e-3)


def sites(places, normals):
    return voting.Sites(tensor(places), tensor(normals), torch.ones(len(places)), torch.zeros(0).long())


@given(seeds)
def test_a_ring_is_one_synapse_and_the_cleft_behind_it_another(seed):
    turn = Rotation.random(random_state=seed).as_matrix()
    angles = np.arange(6) * math.pi / 3
    ring = np.column_stack([0 * angles, 330 * np.cos(angles), 330 * np.sin(angles)])
    places = np.vstack([ring, [300, 0, 0], [0, 0, 650]])
    normals = np.array([[1, 0, 0]] * 7 + [[0, 1, 0]])
    owners = voting.join(sites(places @ turn, normals @ turn), torch.linspace(1, 0.9, 8)).owners
    assert len(owners[:6].unique()) == 1 and len(owners.unique()) == 3


def test_votes_pool_where_they_point():
    random = torch.Generator().manual_seed(0)
    centres = tensor([[0, 0, 0], [0, 400, 0], [900, 0, 0]]).repeat_interleave(torch.tensor([12, 8, 1]), 0)
    targets = centres + 20 * torch.randn(21, 3, generator=random)
    votes = voting.Votes(targets, torch.eye(3)[[1] * 21], torch.full((21,), 0.5))
    found = voting.pool(votes, least_votes=1)
    assert found.votes.tolist() == [6, 4] and found.owners.tolist() == [0] * 12 + [1] * 8 + [-1]
    assert (found.places - centres[[0, 12]]).norm(dim=1).max() < 30
    assert len(voting.pool(voting.Votes(*(part[:0] for part in votes)), 1).places) == 0


def test_the_rest_of_a_marked_cleft_is_no_background():
    places = tensor([[90, 0, 0], [0, 0, 250], [400, 0, 300], [400, 0, 300], [0, 400, 0], [0, 0, 1000]])
    normals = torch.eye(3)[[1, 1, 1, 0, 1, 1]]
    labels = label_whole(places, torch.zeros(1, 3), normals, torch.eye(3)[[1]], WholeSettings())
    assert labels.is_synapse.tolist() == [True, False, False, False, False, False]
    assert labels.is_background.tolist() == [False, False, False, True, True, True]


def scene_of(pixels):
    tissue = Layers(pixels != 0, 20.0)
    return Scene(*(Layers(pixels.clone(), 20.0) for _ in range(3)), tissue)


@pytest.fixture(scope="module")
def texture():
    """It changes slowly from layer to layer."""
    noise = kernels.blur(torch.randn(15, 120, 130, generator=torch.Generator().manual_seed(0)), 2.0)
    layers = F.avg_pool1d(noise.flatten(1).T, 4, 1).T.view(12, 120, 130)
    return layers / layers.std()


def test_sound_sections_are_left_alone(texture):
    volume = continuous(scene_of(texture), 30).volume
    assert torch.equal(volume.pixels, texture) and not volume.shifts_nm.any()


@pytest.mark.parametrize("spoil", [torch.zeros_like, lambda layer: layer.flip(0, 1)], ids=["blank", "other"])
def test_a_lost_section_gives_way_to_its_neighbour(texture, spoil):
    pixels = texture.clone()
    pixels[5] = spoil(pixels[5])
    scene = continuous(scene_of(pixels), 30)
    assert torch.equal(scene.volume.pixels, texture[[0, 1, 2, 3, 4, 4, *range(6, 12)]])
    assert torch.equal(scene.fine.pixels[5], texture[4])


def test_padding_is_not_made_up(texture):
    pixels = texture * (torch.arange(12) >= 3)[:, None, None]
    assert not continuous(scene_of(pixels), 30).volume.pixels[:2].any()


@pytest.mark.parametrize("moved", [slice(5, 6), slice(5, None)], ids=["one", "the rest"])
def test_a_jump_is_undone(texture, moved):
    pixels = texture.clone()
    pixels[moved] = pixels[moved].roll((-8, 14), (1, 2))
    volume = continuous(scene_of(pixels), 30).volume
    same_tissue = tensor([[4, 1000, 1000], [5, 1000 - 8 * 20, 1000 + 14 * 20]])
    places = volume.to_places(same_tissue)
    assert (places[1] - places[0]).tolist() == [30, 0, 0]
    assert volume.cubes(places, (1, 1, 1), torch.eye(3)).flatten().tolist() == pytest.approx(
        texture[4:6, 49:51, 49:51].mean((1, 2)).tolist(), abs=1e-4
    )


def test_a_crack_is_filled_from_the_layers_beside_it(texture):
    pixels = texture.clone()
    pixels[5, 40:60] = 0
    mended = continuous(scene_of(pixels), 30).volume.pixels[5]
    assert torch.allclose(mended[40:60], texture[[4, 6], 40:60].mean(0)) and torch.equal(
        mended[:40], texture[5, :40]
    )


def test_neighbours_on_one_membrane_stay_apart_where_the_marks_are_crowded():
    pair = sites([[0, 0, 0], [0, 0, 350]], [[0, 1, 0]] * 2)
    for spacing_nm, count in ((None, 1), (900, 1), (250, 2)):
        crowding = WholeSettings(spacing_nm=spacing_nm).crowding
        assert len(voting.join(pair, tensor([1, 0.8]), crowding).leaders) == count


def test_the_strip_by_which_a_section_sticks_out_is_not_searched(texture):
    pixels = texture.clone()
    pixels[5] = pixels[5].roll(14, 1)
    points = tensor([[5, 1000, 100], [5, 1000, 400], [4, 1000, 100], [4, 1000, 2550]])
    assert has_layer_beside(continuous(scene_of(pixels), 30), points).tolist() == [False, True, True, True]


@pytest.mark.parametrize("step_px", [(0, 30), (-30, 20)])
def test_no_tissue_is_cut_off_however_far_a_stack_drifts(texture, step_px):
    pixels = torch.stack([layer.roll([z * px for px in step_px], (0, 1)) for z, layer in enumerate(texture)])
    volume = continuous(scene_of(pixels), 30).volume
    assert volume.shifts_nm.any() and volume.pixels.numel() < 2.5 * pixels.numel()
    for aligned, layer, (y, x) in zip(volume.pixels, pixels, (volume.shifts_nm / 20).long(), strict=True):
        assert torch.equal(aligned[y : y + 120, x : x + 130], layer)
