import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from opegym import Log, Problem, TabularPolicy, estimate
from opegym.estimators.uncertainty import missing_support
from opegym.estimators.uncertainty.diagnostics import pareto_k

KEYS = {
    "ess",
    "ess_by_step",
    "mean_weight",
    "mean_weight_stderr",
    "pareto_k",
    "unsupported_mass",
    "out_of_range",
}


def small_bandit(propensity=(0.5, 0.25, 0.25, 0.8), **settings):
    log = Log.from_arrays(action=[0, 1, 1, 0], reward=[1, 0, 1, 0], propensity=propensity)
    return Problem(log, np.tile([0.2, 0.8], (4, 1)), q=np.tile([0.4, 0.6], (4, 1)), **settings)


def logged(behavior, target, n=1000, steps=1, known=True, **settings):
    rng, behavior = np.random.default_rng(0), np.array(behavior, float)
    action = rng.choice(len(behavior), n * steps, p=behavior)
    log = Log.from_arrays(
        action=action,
        reward=action + rng.normal(size=len(action)),
        propensity=behavior[action],
        episode=np.repeat(np.arange(n), steps),
    )
    return Problem(
        log, TabularPolicy(target), behavior=TabularPolicy(behavior) if known else None, **settings
    )


def test_figures_of_a_small_bandit():
    figures, w = estimate(small_bandit(), "ips").diagnostics, [0.4, 3.2, 3.2, 0.25]
    assert figures.keys() == KEYS
    assert figures["ess"] == pytest.approx(2.400797)
    assert (figures["mean_weight"], figures["mean_weight_stderr"]) == pytest.approx(
        (np.mean(w), stats.sem(w))
    )
    assert math.isnan(figures["unsupported_mass"]) and not figures["out_of_range"]


def test_ess_survives_overflowing_weights():
    target = np.ones(2200)
    target[-1] = 0.5
    log = Log.from_arrays(
        action=[0] * 2200, reward=[1.0] * 2200, propensity=[0.5] * 2200, episode=np.repeat([0, 1], 1100)
    )
    result = estimate(Problem(log, target), "wis")
    assert result.diagnostics["ess"] == pytest.approx(1.8)
    assert result.diagnostics["ess_by_step"] == pytest.approx([2] * 1099 + [1.8])
    assert result.verdict.level == "unreliable" and np.isfinite(result.interval).all()


@given(st.lists(st.lists(st.floats(0.05, 1), min_size=1, max_size=5), min_size=2, max_size=6))
def test_ended_episodes_keep_their_weight(episodes):
    target, lengths = np.concatenate(episodes), [len(episode) for episode in episodes]
    log = Log.from_arrays(
        action=[0] * len(target),
        reward=target,
        propensity=[0.5] * len(target),
        episode=np.repeat(range(len(lengths)), lengths),
    )
    w = np.array([[np.prod(2 * np.array(e[: t + 1])) for t in range(max(lengths))] for e in episodes])
    figures = estimate(Problem(log, target), "pdis").diagnostics
    assert figures["ess_by_step"] == pytest.approx(w.sum(axis=0) ** 2 / (w**2).sum(axis=0))
    assert figures["mean_weight"] == pytest.approx(w[:, -1].mean())


@pytest.mark.parametrize("shape", [-0.3, 0.2, 0.9])
def test_pareto_k_recovers_the_shape(shape):
    assert pareto_k(stats.genpareto.rvs(shape, size=200_000, random_state=0)) == pytest.approx(shape, abs=0.1)


def test_pareto_k_is_undefined_for_few_or_tied_weights():
    assert math.isnan(pareto_k(np.arange(15.0))) and math.isnan(pareto_k(np.tile([0.5, 1.5], 500)))


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("name", ["ips", "sndr", "dm"])
def test_unsupported_mass(name, known):
    result = estimate(logged([1, 0], [0.2, 0.8], known=known), name)
    assert result.diagnostics["unsupported_mass"] == pytest.approx(0.8)
    assert result.verdict.level == "unreliable" and "80% of the target" in repr(result)


def test_without_the_behavior_the_mean_weight_is_the_evidence():
    result = estimate(logged([0.5, 0.5, 0], [0.1, 0.2, 0.7], known=False), "snips")
    assert math.isnan(result.diagnostics["unsupported_mass"])
    assert result.verdict.level == "unreliable" and "may miss 7" in str(result.verdict)


def test_unsupported_mass_follows_the_targets_states():
    """The second state is the first action. Only there does the target leave the support."""
    first = np.tile([0, 1], 50)
    log = Log.from_arrays(
        action=np.column_stack([first, 0 * first]).ravel(),
        obs=np.column_stack([0 * first, 1 + first]).ravel(),
        reward=np.ones(200),
        episode=np.repeat(np.arange(100), 2),
    )
    behavior, target = [[0.5, 0.5], [1, 0], [1, 0]], [[0.1, 0.9], [1, 0], [0.5, 0.5]]
    problem = Problem(log, TabularPolicy(target), behavior=TabularPolicy(behavior))
    assert estimate(problem, "pdis").diagnostics["unsupported_mass"] == pytest.approx(0.9 * 0.5)


def test_a_sample_of_a_huge_problem_gives_nearly_the_same_mass(monkeypatch):
    monkeypatch.setattr(missing_support, "ENTRIES", 4000)
    behavior = np.tile([[1, 0], [0.5, 0.5]], (5000, 1))
    log = Log.from_arrays(action=np.zeros(10_000, int), reward=np.ones(10_000))
    problem = Problem(log, np.tile([0.2, 0.8], (10_000, 1)), behavior=behavior)
    assert estimate(problem, "ips").diagnostics["unsupported_mass"] == pytest.approx(0.4, abs=0.03)


def test_without_propensities_the_figures_are_unknown_and_the_bias_is_printed():
    result = estimate(small_bandit(None), "dm")
    assert result.diagnostics.keys() == KEYS and math.isnan(result.diagnostics["ess"])
    assert "the interval leaves out bias" in repr(result)


def test_an_impossible_value_is_flagged():
    result = estimate(small_bandit((0.05, 0.25, 0.25, 0.8), reward_range=(0, 1)), "ips")
    assert result.value == pytest.approx(1.8) and result.diagnostics["out_of_range"]
    assert "outside the attainable range" in result.verdict.reasons and result.interval[1] == 1


def test_an_undefined_value_carries_its_reason():
    result = estimate(logged([1, 0], [0, 1]), "snips")
    assert str(result.verdict) == f"unreliable: {result.reason}" and "zero" in result.reason


@pytest.mark.parametrize(("n", "level"), [(1000, "ok"), (60, "caution"), (8, "unreliable")])
def test_the_verdict_falls_with_the_sample(n, level):
    assert estimate(logged([0.5, 0.5], [0.3, 0.7], n), "snips").verdict.level == level


def test_tame_weights_do_not_excuse_a_thin_log():
    problem = logged([0.998, 0.002], [0.05, 0.95])
    clipped = estimate(problem, "clipped-ips", lam=0.05)
    assert clipped.diagnostics["ess"] > 900
    assert clipped.verdict.level == estimate(problem, "dm").verdict.level == "unreliable"


def test_a_model_is_not_judged_by_weights_that_it_does_not_use():
    problem = logged([0.5, 0.5], [0.1, 0.9], n=100, steps=40)
    assert estimate(problem, "wpdis").verdict.level == "unreliable"
    assert estimate(problem, "model-based").verdict.level == "caution"


def test_steps_that_the_discount_erases_do_not_count():
    result = estimate(logged([0.5, 0.5], [0.3, 0.7], steps=100, gamma=0.5), "wpdis")
    assert result.diagnostics["ess"] < 10 and result.verdict.level == "ok"


def test_open_bandit_women_is_unreliable(data_dir):
    rows = pd.read_csv(next((data_dir / "obd/bts/women").glob("women.csv")))
    log = Log.from_arrays(action=rows.item_id, reward=rows.click, propensity=rows.propensity_score)
    result = estimate(Problem(log, np.full(len(log), 1 / 46)), "ips")
    assert result.value == pytest.approx(0.0074375775) and round(result.diagnostics["ess"]) == 2
    assert result.verdict.level == "unreliable" and result.interval[0] <= 0.0046 <= result.interval[1]
