import itertools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, pdist

from synapse_detect.config import ClusterSettings
from synapse_detect.stages.cluster import cluster, complete_linkage

METHODS = ["complete", "farthest-point", "mean", "weighted-mean"]
seeds = st.integers(0, 1000)
limits = st.floats(3, 60)
on_one_device = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def scattered(count, seed):
    return np.random.default_rng(seed).uniform(0, 200, (count, 2)).astype(np.float32)


def on_a_lattice(count, seed):
    """Many equal distances, and some equal points."""
    return np.random.default_rng(seed).integers(0, 12, (count, 2)).astype(np.float32) * 8


def in_one_layer(places, device):
    return torch.from_numpy(np.pad(places, ((0, 0), (1, 0)))).to(device)


def candidates(places, device, **changes):
    points = in_one_layer(places, device)
    return sorted(cluster(points, points[:, 1], ClusterSettings(**changes))[:, 1:].tolist())


def groups(names):
    return sorted(np.flatnonzero(names == name).tolist() for name in np.unique(names))


@on_one_device
@given(st.integers(2, 300), limits, seeds)
@example(1500, 17.5, 0)
def test_complete_linkage_matches_scipy(device, count, limit, seed):
    places = scattered(count, seed)
    theirs = groups(hierarchy.fcluster(hierarchy.linkage(places, "complete"), limit, "distance"))
    assert groups(complete_linkage(in_one_layer(places, device), limit).cpu().numpy()) == theirs
    darkest = sorted(max(places[members].tolist()) for members in theirs)
    assert candidates(places, device, method="complete", distance_nm=limit) == darkest


@on_one_device
@given(st.integers(2, 90), st.sampled_from([8, 16, 20, 40]), seeds)
def test_complete_linkage_with_ties_keeps_the_limit_and_merges_all_that_it_can(device, count, limit, seed):
    places = on_a_lattice(count, seed)
    clusters = complete_linkage(in_one_layer(places, device), limit).cpu().numpy()
    for one, other in itertools.combinations_with_replacement(np.unique(clusters), 2):
        assert (cdist(places[clusters == one], places[clusters == other]).max() <= limit) == (one == other)


@on_one_device
@given(st.sampled_from([scattered, on_a_lattice]), st.integers(1, 300), limits, seeds)
@example(scattered, 1500, 17.5, 0)
@example(on_a_lattice, 200, 8, 0)
def test_farthest_point_matches_adding_one_centre_at_a_time(device, make, count, limit, seed):
    places = make(count, seed)
    centres = [places[seed % count]]
    while (gaps := cdist(places, centres).min(1)).max() > limit:
        centres.append(places[gaps.argmax()])
    found = candidates(places, device, method="farthest-point", distance_nm=limit, seed=seed)
    assert found == sorted(np.array(centres).tolist())


@on_one_device
@given(st.sampled_from(["mean", "weighted-mean"]), st.integers(1, 80), limits, seeds)
def test_the_means_match_merging_one_pair_at_a_time(device, method, count, limit, seed):
    places, sizes = list(scattered(count, seed).astype(float)), [1] * count
    while len(places) > 1 and (gaps := pdist(places)).min() < limit:
        pair = list(itertools.combinations(range(len(places)), 2))[gaps.argmin()][::-1]
        merged, weights = [places.pop(i) for i in pair], [sizes.pop(i) for i in pair]
        places.append(np.average(merged, 0, weights if method == "weighted-mean" else None))
        sizes.append(sum(weights))
    found = candidates(scattered(count, seed), device, method=method, distance_nm=limit)
    np.testing.assert_allclose(found, sorted(np.array(places).tolist()), atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_layers_never_mix(device, method):
    layers = {0: scattered(150, 0), 1: scattered(1, 1), 4: scattered(90, 2)}
    points = torch.cat([in_one_layer(places, device) for places in layers.values()])
    points[:, 0] = points.new_tensor([z for z, places in layers.items() for _ in places])
    together = cluster(points, points[:, 1], ClusterSettings(method=method, distance_nm=25, seed=3))
    for z, places in layers.items():
        alone = candidates(places, device, method=method, distance_nm=25, seed=3)
        assert sorted(together[together[:, 0] == z, 1:].tolist()) == alone


@pytest.mark.parametrize("method", METHODS)
def test_no_points_give_no_candidates(device, method):
    assert candidates(scattered(0, 0), device, method=method) == []
