"""Intervals and verdicts of estimates that may be biased."""

import gymnasium
import numpy as np
import pytest

import opegym
from opegym import Log, Problem, TabularPolicy, estimate

BEHAVIOR, TARGET = TabularPolicy([0.4, 0.6]), TabularPolicy([0.8, 0.2])


def played(name, n, seed=0, **arguments):
    env = gymnasium.make(f"opegym/{name}-v0", **arguments)
    problem = Problem(opegym.collect(env, BEHAVIOR, n, seed=seed), TARGET, behavior=BEHAVIOR)
    return problem, opegym.ground_truth(env, TARGET).value


def covers(result, truth):
    return result.interval[0] <= truth <= result.interval[1]


def test_tuned_estimators_are_as_narrow_and_as_trusted_as_their_backbone_on_an_easy_log():
    problem, _ = played("LeftRight", 5000)
    backbone = np.ptp(estimate(problem, "dr").interval)
    results = [estimate(problem, name) for name in ("clipped-dr", "switch-dr", "dr-os", "windowed-dr")]
    for result in [*results, estimate(problem, "switch-dr", lam=0)]:
        assert np.ptp(result.interval) < 2 * backbone and result.verdict.level == "ok"


@pytest.mark.parametrize("name", ["fqe", "model-based", lambda problem: 0.0])
def test_a_wrong_model_is_covered_and_called_unreliable(name):
    problem, truth = played("ModelFail", 2000)
    result = estimate(problem, name)
    assert abs(result.value - truth) > 0.5 and covers(result, truth)
    assert result.verdict.level == "unreliable" and "put the value near" in str(result.verdict)


@pytest.mark.parametrize("aliased", [False, True])
def test_a_table_gives_a_usable_interval_where_the_weights_cannot(aliased):
    hits = []
    for seed in range(5):
        problem, truth = played("Graph", 200, seed, horizon=40, stochastic=True, aliased=aliased)
        auto, wpdis = estimate(problem, "auto"), estimate(problem, "wpdis")
        assert np.ptp(auto.interval) < np.ptp(wpdis.interval) / 5
        assert (auto.verdict.level, wpdis.verdict.level) == ("caution", "unreliable")
        hits += [covers(estimate(problem, name), truth) for name in ("auto", "fqe", "dm", "magic")]
    assert np.mean(hits) >= 0.8


def test_printing_does_not_fit_a_default_model_again(monkeypatch):
    problem, _ = played("Graph", 100, horizon=20)
    results = [estimate(problem, name) for name in ("dm", "fqe", "magic", "auto")]
    monkeypatch.setattr(Problem, "take", None)
    assert all(np.isfinite(result.interval).all() and result.verdict for result in results)


def test_the_interval_allows_for_an_action_that_the_log_never_shows():
    truth = 0.97 * 0.02 + 0.03 * 0.9
    for seed in range(5):
        rng = np.random.default_rng(seed)
        log = Log.from_arrays(
            action=rng.integers(2, size=2000), reward=rng.random(2000) < 0.02, propensity=np.full(2000, 0.5)
        )
        assert covers(estimate(Problem(log, TabularPolicy([0.9, 0.07, 0.03])), "snips"), truth)


def test_unlogged_actions_cost_nothing_where_the_logged_stand_for_them():
    rng = np.random.default_rng(0)
    log = Log.from_arrays(
        action=rng.integers(2000, size=500), reward=rng.normal(size=500), propensity=np.full(500, 1 / 2000)
    )
    result = estimate(Problem(log, opegym.UniformPolicy(2000)), "snips")
    assert np.ptp(result.interval) < 1.5 * np.ptp(opegym.interval(result, "delta"))


@pytest.mark.parametrize("events", [0, 2])
def test_rare_rewards_call_for_caution_on_any_base(events):
    action = np.arange(1000) % 2
    rare = np.isin(np.arange(1000), [300, 700][:events])
    results = [
        estimate(Problem(Log.from_arrays(action=action, reward=reward), TARGET, behavior=BEHAVIOR), "snips")
        for reward in (1.0 * rare, 5 + 1000.0 * rare)
    ]
    assert all("rare rewards" in str(result.verdict) for result in results)
    if events:
        assert results[1].interval == pytest.approx(5 + 1000 * np.array(results[0].interval))


@pytest.mark.parametrize(("doses", "level"), [(1, "caution"), (8, "unreliable")])
def test_a_deterministic_target_is_covered_in_few_and_many_dimensions(doses, level):
    env = gymnasium.make("opegym/Dosing-v0", doses=doses, world_seed=3)
    gain = env.unwrapped.world.best_gain
    behavior = opegym.GaussianPolicy(lambda x: 0.5 * x @ gain.T, 1.0)
    target = opegym.DeterministicPolicy(lambda x: 0.9 * x @ gain.T)
    truth = opegym.ground_truth(env, target).value
    problem = Problem(opegym.collect(env, behavior, 1000, seed=0), target, behavior=behavior)
    for name in ("kernel-snips", "auto"):
        result = estimate(problem, name)
        assert covers(result, truth) and result.verdict.level == level
