import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import binomtest

from synapse_detect import ImageOptions, MarkOptions, evaluate, open_images
from synapse_detect.evaluation.intervals import allowing_for_luck, interval
from synapse_detect.model import Calibration
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue
from synapse_detect.training import sampling
from synapse_detect.training.holdout import Judged
from synapse_detect.training.ranking import Ranking
from synapse_detect.training.threshold import choose_threshold


def fold(hit_scores, false_scores, missed=0, false_places_nm=None):
    """Each mark, and by default each false detection, has a place of its own."""
    scores = np.r_[hit_scores, false_scores]
    is_hit = np.arange(len(scores)) < len(hit_scores)
    places_nm = np.column_stack([np.arange(len(scores) + missed) * 1000.0, np.zeros(len(scores) + missed)])
    marks_nm, places_nm = places_nm[np.r_[is_hit, np.ones(missed, bool)]], places_nm[: len(scores)]
    if false_places_nm is not None:
        places_nm[~is_hit] = false_places_nm
    return Judged(Ranking(scores, is_hit, len(marks_nm)), is_hit, is_hit, places_nm, marks_nm)


@pytest.mark.parametrize("middle", [0.3, 0.7])
def test_many_marks_give_the_threshold_of_an_unbiased_count(middle):
    random = np.random.default_rng(0)
    judged = fold(random.normal(middle + 0.1, 0.1, 1000), random.normal(middle - 0.15, 0.1, 3000), missed=50)
    assert judged.ranking.at(choose_threshold([judged]))["count_ratio"] == pytest.approx(1, abs=0.08)


def test_one_mistake_in_many_layers_hardly_moves_it():
    hits, low = np.linspace(0.45, 0.95, 30), np.linspace(0.1, 0.29, 60)
    plain = choose_threshold([fold(hits, low)])
    repeated = fold(hits, np.r_[low, [0.8] * 15], false_places_nm=(0, 5000))
    assert abs(choose_threshold([repeated]) - plain) <= 0.02
    assert choose_threshold([fold(hits, np.r_[low, [0.8] * 15])]) >= plain + 0.08


def test_mistakes_that_meet_by_chance_in_many_small_images_count_in_full():
    random = np.random.default_rng(0)
    apart = fold(random.uniform(0.4, 1, 300), random.uniform(0.3, 0.7, 900))
    places_nm = random.uniform(0, 4000, (1200, 2))
    crowded = apart._replace(places_nm=places_nm, marks_nm=places_nm[:300])
    assert choose_threshold([crowded]) == pytest.approx(choose_threshold([apart]), abs=0.015)


def test_the_calibration_finds_the_line_that_made_the_labels():
    random = np.random.default_rng(0)
    scores = random.uniform(0.02, 0.98, 20_000)
    chances = expit(1.3 * logit(scores) - 0.8)
    fitted = Calibration.fit(scores, random.random(len(scores)) < chances, np.ones(len(scores)))
    assert np.abs(fitted(scores) - chances).max() < 0.02


def test_the_interval_of_a_recall_is_the_binomial_one():
    judged = fold(np.full(300, 0.9), [], missed=100)
    ends = interval(lambda drawn: [drawn.at(0.5)["recall"]], [judged])[:, 0]
    assert ends == pytest.approx(0.75 + np.array([-1.96, 1.96]) * (0.75 * 0.25 / 400) ** 0.5, abs=0.01)


def test_the_interval_holds_the_true_recall_when_few_synapses_show_in_many_layers(monkeypatch):
    monkeypatch.setattr("synapse_detect.evaluation.intervals.RESAMPLES", 300)
    random, held = np.random.default_rng(0), []
    for _ in range(200):
        profiles = random.integers(1, 7, 25)
        places_nm = random.uniform(0, (2000, 5000), (25, 2)).repeat(profiles, 0)
        scores = random.random(25).repeat(profiles)
        judged = Judged(Ranking(scores, scores >= 0, len(scores)), scores, scores, places_nm, places_nm)
        low, high = interval(lambda drawn: [drawn.at(0.2)["recall"]], [judged])[:, 0]
        held.append(low <= 0.8 <= high)
    assert 0.92 <= np.mean(held) < 1


def test_repeats_of_the_same_synapses_do_not_narrow_it():
    judged = fold(np.full(30, 0.9), [], missed=10)
    once, repeated = (interval(lambda drawn: [drawn.at(0.5)["recall"]], [judged] * n) for n in (1, 9))
    assert repeated == pytest.approx(once)


def test_a_sample_of_the_markless_blocks_gives_the_precision_of_all(quick_settings, monkeypatch):
    """Five copies of the marked image are said to hold no synapse, so five in six detections are false."""
    pixels, marks = synthetic_tissue(0)
    images = open_images(pixels.repeat(6, 0), ImageOptions(PIXEL_SIZE_NM))
    monkeypatch.setattr(sampling, "UNMARKED_AREA_NM2", 1)
    read, choose_blocks = [], sampling.choose_blocks
    settings = quick_settings.changed({"threshold": 0.5})
    monkeypatch.setattr(
        "synapse_detect.training.sampling.choose_blocks",
        lambda *given: read.append(choose_blocks(*given)) or read[-1],
    )
    options = {"ks": [9], "folds": 3, "mark_options": MarkOptions(all_layers_marked=True), "device": "cpu"}
    sampled = evaluate(images, marks, settings, **options).headline
    assert sorted(read[0].values()) == [1, 5]
    assert sampled["count_ratio"] > 5 * sampled["recall"] > 4


def test_a_perfect_or_a_hopeless_result_has_the_exact_binomial_interval():
    ends = allowing_for_luck(np.array([[1.0, 0.0, 0.6], [1.0, 0.0, 0.8]]), np.array([1.0, 1.0]), marks=30)
    for column, hits in enumerate((30, 0)):
        assert ends[:, column] == pytest.approx(tuple(binomtest(hits, 30).proportion_ci()))
    assert ends[:, 2].tolist() == [0.6, 0.8] and ends[0, 3] < 0.9 and ends[1, 3] > 1.1
