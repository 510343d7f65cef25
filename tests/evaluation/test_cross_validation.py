import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from sklearn.metrics import roc_auc_score

from synapse_detect import InputError, Settings, Stages, cross_validate, evaluate
from synapse_detect.evaluation import nested
from synapse_detect.evaluation.metrics import concordance
from synapse_detect.stages.classify import find_neighbours
from synapse_detect.synthetic import PIXEL_SIZE_NM, synthetic_tissue
from synapse_detect.training.fit import TooFewExamples
from synapse_detect.training.folds import Box
from tests.training.test_threshold import fold

OPTIONS = {"pixel_size_nm": PIXEL_SIZE_NM, "device": "cpu"}
# Nothing to train, and a perfect memory: the fastest recipe, and the one that a leak helps most.
DISKS = Settings().changed(
    {"first_pass": {"enabled": False}, "features": {"kind": "disk", "disk_px": 11, "rotations": 2}}
)


@pytest.fixture(scope="module")
def tissue():
    return synthetic_tissue(seed=0)


@pytest.fixture(scope="module")
def evaluation(tissue):
    return evaluate(*tissue, DISKS, repeats=2, learning_curve=True, shuffled_control=True, **OPTIONS)


def test_every_mark_is_tested_once_in_each_repeat(evaluation, tissue):
    folds = evaluation.tables["folds"]
    assert folds.groupby("repeat")["test_marks"].sum().tolist() == [len(tissue[1])] * 2
    assert (folds["training_marks"] + folds["test_marks"] <= len(tissue[1])).all()
    assert folds[:5]["x1_nm"].tolist() != folds[5:]["x1_nm"].tolist()
    assert evaluation.headline["ap"] > 0.8 and "ap_sd_between_repeats" in evaluation.headline


def test_the_tables_agree_with_each_other_and_with_the_marks(evaluation, tissue):
    tables, marks = evaluation.tables, tissue[1]
    folds, outcomes = tables["folds"], tables["outcomes"]
    hits = folds["recall"] * folds["test_marks"]
    assert evaluation.headline["recall"] == pytest.approx(hits.sum() / (2 * len(marks)))
    assert evaluation.headline["f1_sd"] == pytest.approx(folds["f1"].std())
    found = outcomes[outcomes["outcome"] == "hit"]
    assert len(found) == round(hits[:5].sum()) == len(marks) - (outcomes["outcome"] == "miss").sum()
    gaps_nm = (
        np.linalg.norm(found[["y", "x"]].to_numpy()[:, None] - marks[:, 1:], axis=2).min(1) * PIXEL_SIZE_NM
    )
    assert evaluation.headline["mean_distance_nm"] == pytest.approx(gaps_nm.mean(), abs=0.5)
    assert tables["funnel"]["points"].is_monotonic_decreasing
    assert tables["funnel"]["points"].iloc[-1] == (outcomes["outcome"] != "miss").sum()
    assert len(tables["distances"]) == len(marks)
    best = tables["sweep"].query("recommended").squeeze()
    assert (best["k"], best["threshold"]) == (evaluation.k, evaluation.threshold)
    assert best["k"] == DISKS.classify.k and best["ap"] > tables["sweep"]["ap"].max() - 0.05
    for name in ("count_ratio", "f1", "ap"):
        assert (
            evaluation.headline[f"{name}_low"]
            <= evaluation.headline[name]
            <= evaluation.headline[f"{name}_high"]
        )


def test_the_learning_curve_grows_in_marks(evaluation):
    marks = evaluation.tables["learning-curve"]["training_marks"]
    assert len(marks) >= 3 and (marks.diff().dropna() > 0).all()


def test_the_shuffled_control_scores_at_chance(tissue):
    """With so few marks two lucky hits double one deal's figure, so several are averaged."""
    deals = (
        evaluate(
            *tissue, DISKS.changed({"seed": seed, "threshold": 0.5}), ks=[9], shuffled_control=True, **OPTIONS
        )
        for seed in range(4)
    )
    control = pd.concat(deal.tables["shuffled-control"] for deal in deals).mean()
    assert abs(control["ap"] - control["chance_ap"]) < 1.5 * control["chance_ap_sd"]
    assert control["chance_ap_highest"] < 0.3


def test_random_marks_score_low_on_layers_that_repeat_each_other(monkeypatch):
    layer = gaussian_filter(np.random.default_rng(0).normal(size=(640, 640)), 4)
    places = np.random.default_rng(1).uniform(0, 639, (25, 2))
    marks = np.array([(z, *place) for z in range(3) for place in places])
    inputs = (np.stack([layer] * 3), marks, DISKS)
    options = OPTIONS | {"ks": [1], "folds": 3, "section_thickness_nm": 50}
    assert cross_validate(*inputs, **options)["ap"].item() < 0.2
    # The same marks can be learned by heart, so it is the folds that keep the score low.
    fit = nested.fit_model
    monkeypatch.setattr(nested, "fit_model", lambda data, hidden: fit(data))
    assert cross_validate(*inputs, **options)["ap"].item() > 0.6


def test_a_fold_is_chosen_for_only_by_models_and_marks_without_it(tissue, monkeypatch):
    hidden_from, choices, searches = {}, [], []
    fit, choose = nested.fit_model, nested.choose

    def spy_on_fit(data, hidden):
        result = fit(data, hidden)
        hidden_from[result.model] = set(hidden)
        return result

    def spy_on_choice(trials, *rest):
        choices.append((trials, choose(trials, *rest)))
        return choices[-1][1]

    def spy_on_search(*arguments):
        searches.append(arguments[-1])
        return find_neighbours(*arguments)

    monkeypatch.setattr(nested, "fit_model", spy_on_fit)
    monkeypatch.setattr(nested, "choose", spy_on_choice)
    result = evaluate(*tissue, DISKS, ks=[1, 3, 5], stages=Stages(classify=spy_on_search), **OPTIONS)
    assert len(hidden_from) == 10 and searches.count(5) == 15 and not {1, 3} & set(searches)
    for row, (trials, choice) in zip(result.tables["folds"].itertuples(), choices, strict=True):
        tested = Box(row.y0_nm, row.x0_nm, row.y1_nm, row.x1_nm)
        assert (row.k, row.threshold) == (choice.k, choice.threshold) and len(trials) == 2
        for trial in trials:
            (other,) = hidden_from[trial.held_out.fit.model] - {trial.held_out.box}
            assert other == pytest.approx(tested, abs=0.1)


def test_default_ks_above_the_examples_are_dropped_but_the_users_are_refused(tissue):
    few = (tissue[0], tissue[1][:8], DISKS.changed({"features": {"rotations": 1}}))
    result = evaluate(*few, folds=3, **OPTIONS)
    assert result.tables["sweep"]["k"].tolist()[:5] == [1, 3, 5, 7, 9]
    assert 19 not in result.tables["sweep"]["k"].tolist() and "only 8 marks" in result.warnings[0]
    with pytest.raises(InputError, match="k is 19"):
        cross_validate(*few, ks=[1, 19], folds=3, **OPTIONS)


def test_another_k_must_win_by_more_than_chance():
    def chosen(marks, better_hits):
        usual, better = (
            fold(np.linspace(0.5, 0.9, hits), [], marks - hits) for hits in (marks // 2, better_hits)
        )
        return nested.choose([nested.Trial(None, {3: better, 9: usual}, marks)], [3, 9], Settings()).k

    assert (chosen(20, 11), chosen(200, 120)) == (9, 3)


def test_images_without_marks_are_named(tissue):
    marks = pd.DataFrame(tissue[1], columns=["z", "y", "x"]).assign(image="marked")
    result = evaluate({"marked": tissue[0], "other": tissue[0]}, marks, DISKS, ks=[9], folds=3, **OPTIONS)
    assert "Left out, for want of marks and marked regions: other." in result.warnings


def test_a_fixed_threshold_is_kept(tissue):
    classic = Settings.preset("classic").changed({"features": {"disk_px": 11}})
    result = evaluate(*tissue, classic, ks=[5], folds=3, **OPTIONS)
    assert {result.threshold, *result.tables["folds"]["threshold"]} == {0.5}
    assert not result.tables["folds"]["choosing_marks"].any()


def test_folds_without_a_choice_are_reported(tissue, monkeypatch):
    fit = nested.fit_model

    def fit_only_outer(data, hidden):
        if len(hidden) > 1:
            raise TooFewExamples("too few")
        return fit(data, hidden)

    monkeypatch.setattr(nested, "fit_model", fit_only_outer)
    result = evaluate(*tissue, DISKS, folds=3, **OPTIONS)
    assert set(result.tables["folds"]["k"]) == {DISKS.classify.k} and "3 of 3 folds" in result.warnings[-1]


@pytest.mark.parametrize(
    ("marks", "options", "cause"),
    [
        (None, {"ks": [0]}, "--k"),
        (None, {"ks": [2.5]}, "--k"),
        (None, {"ks": []}, "--k"),
        (None, {"folds": 2}, "--folds"),
        (None, {"folds": 500}, "--folds"),
        (None, {"repeats": 0}, "--repeats"),
        ([(0, 9, 9), (0, 300, 300)], {}, "too few marks"),
        ([(0, 300, 300 + x) for x in range(6)], {}, "farther apart"),
    ],
)
def test_bad_input_names_its_cause(tissue, marks, options, cause):
    with pytest.raises(InputError, match=cause):
        cross_validate(tissue[0], marks or tissue[1], DISKS, **options, **OPTIONS)


@given(*[st.lists(st.integers(-1, 4), min_size=1)] * 2)
def test_concordance_is_the_area_under_the_roc_curve(synapses, background):
    expected = roc_auc_score([1] * len(synapses) + [0] * len(background), synapses + background)
    assert concordance(np.array(synapses), np.array(background)) == pytest.approx(expected)
