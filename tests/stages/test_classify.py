import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.datasets import make_moons
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from synapse_detect.kernels import knn
from synapse_detect.stages.classify import condense, find_neighbours


@pytest.fixture(params=["faiss", "torch"])
def tensor(request, device, monkeypatch):
    """Moves an array to the device, whose search is set to the one under test."""
    if request.param == "torch":
        monkeypatch.setattr(knn, "search_name", lambda device: "torch")
        monkeypatch.setattr(knn, "TORCH_BATCH_DISTANCES", 100_000)
    elif knn.search_name(torch.empty(0, device=device).device) == "torch":
        pytest.skip(f"FAISS does not serve {device} here")
    return lambda array: torch.tensor(array, dtype=None if array.dtype == bool else torch.float32).to(device)


def gaussians(count, seed, separation=2.5):
    """Two classes in 10 dimensions, whose means are `separation` deviations apart."""
    truth = np.arange(count) % 2 == 0
    return np.random.default_rng(seed).normal(size=(count, 10)) + truth[:, None] * separation / 10**0.5, truth


def crescents(count, seed):
    places, truth = make_moons(count, noise=0.1, random_state=seed)
    return places, truth == 1


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("k", [1, 9, 500])
def test_the_search_matches_scikit_learn(tensor, queries, k):
    examples, vectors = gaussians(500, 0)[0], gaussians(queries, 1)[0]
    found = knn.nearest(tensor(vectors), tensor(examples), k).cpu().numpy()
    distances, _ = NearestNeighbors().fit(examples).kneighbors(vectors, k)
    np.testing.assert_allclose(
        np.linalg.norm(examples[found] - vectors[:, None], axis=2), distances, atol=1e-4
    )


@pytest.mark.parametrize("make", [crescents, gaussians])
def test_one_search_gives_scikit_learns_votes_for_every_k(tensor, make):
    (examples, truth), (vectors, _) = make(400, 0), make(200, 1)
    found = find_neighbours(tensor(vectors), tensor(examples), tensor(truth), 19)
    for k in (1, 5, 19):
        theirs = KNeighborsClassifier(k).fit(examples, truth).predict_proba(vectors)[:, 1]
        np.testing.assert_allclose(found.scores(k, "vote").cpu(), theirs, atol=1e-6)


@pytest.mark.parametrize("rule", ["vote", "distance"])
@pytest.mark.parametrize(
    ("make", "least", "most"),
    [(crescents, 0.99, 1), (gaussians, stats.norm.cdf(1.25) - 0.03, stats.norm.cdf(1.25) + 0.015)],
    ids=["crescents", "gaussians near the Bayes rate"],
)
def test_accuracy_on_known_problems(tensor, rule, make, least, most):
    (examples, truth), (vectors, answers) = make(2000, 0), make(4000, 1)
    scores = find_neighbours(tensor(vectors), tensor(examples), tensor(truth), 19).scores(19, rule)
    assert least <= np.mean((scores.cpu().numpy() > 0.5) == answers) <= most


def test_distance_scores_run_from_a_synapse_to_background(tensor):
    line = np.linspace(0, 1, 5)[:, None]
    found = find_neighbours(tensor(line), tensor(line[[-1, 0]]), tensor(np.array([False, True])), 9)
    scores = found.scores(9, "distance")
    assert scores[::2].tolist() == pytest.approx([1, 0.5, 0], abs=1e-6)
    assert (scores.diff() < 0).all()
    assert found.synapse_ids.tolist() == [[1]] * 5


def test_no_vectors_get_no_scores(tensor):
    examples, truth = gaussians(30, 0)
    found = find_neighbours(tensor(examples[:0]), tensor(examples), tensor(truth), 5)
    assert found.scores(5, "distance").shape == found.scores(5, "vote").shape == (0,)


def test_k_above_the_number_of_examples_is_refused(tensor):
    examples = tensor(gaussians(4, 0)[0])
    with pytest.raises(ValueError, match="5 neighbours among 4"):
        knn.nearest(examples, examples, 5)


def test_condensing_covers_the_examples_better_than_a_random_choice(tensor):
    vectors = crescents(2000, 0)[0]
    given = tensor(vectors)
    kept = condense(given, 40, seed=0).tolist()

    def loss(chosen):
        return np.mean(NearestNeighbors().fit(vectors[chosen]).kneighbors(vectors, 1)[0] ** 2)

    by_chance = np.mean([loss(np.random.default_rng(seed).permutation(2000)[:40]) for seed in range(5)])
    assert 36 <= len(set(kept)) == len(kept) <= 40
    assert loss(kept) < 0.7 * by_chance
    assert condense(given, 40, seed=0).tolist() == kept
    assert torch.equal(given, tensor(vectors))


def test_condensing_copes_with_few_and_with_equal_examples(tensor):
    assert condense(tensor(np.eye(3)), 5, seed=0).tolist() == [0, 1, 2]
    assert 1 <= len(condense(tensor(np.ones((50, 4))), 5, seed=0)) <= 5
