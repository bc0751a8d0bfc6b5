"""Estimators for several loggers, against a peer's values, closed forms and enumeration."""

import itertools
import json
import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opegym
from opegym import Log, Problem, TabularPolicy, estimate

CASES = json.loads((Path(__file__).parents[1] / "data/loggers.json").read_text())["cases"]
NAMES = ["balanced-ips", "balanced-dr", "weighted-ips", "weighted-dr"]


def from_case(case):
    log = Log.from_arrays(action=case["action"], reward=case["reward"], logger=case["logger"])
    behaviors = dict(enumerate(np.array(case["behaviors"])))
    return Problem(log, np.array(case["target"]), behavior=behaviors, q=np.array(case["q"]))


def bandit(rng, behaviors, sizes, target, chances, **options):
    action = np.concatenate([rng.choice(len(mu), n, p=mu) for mu, n in zip(behaviors, sizes, strict=True)])
    reward = rng.random(len(action)) < np.take(chances, action)
    log = Log.from_arrays(action=action, reward=reward, logger=np.repeat(np.arange(len(sizes)), sizes))
    return Problem(
        log, TabularPolicy(target), behavior=dict(enumerate(map(TabularPolicy, behaviors))), **options
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_values(case):
    problem = from_case(case)
    for expected in case["expected"] + case["not_from_obp"]:
        name, params = expected["estimator"], expected["params"]
        name = name.replace("naive-", "clipped-" if params else "")
        if name.startswith("weighted"):
            params = params | {"variances": "same-rows"}
        assert estimate(problem, name, **params).value == pytest.approx(expected["value"], rel=1e-9), expected


def test_one_logger_gives_ips_and_dr():
    problem = from_case(CASES[-1])
    for name in NAMES:
        result, plain = estimate(problem, name), estimate(problem, name.partition("-")[2])
        assert (result.value, result.interval) == (plain.value, plain.interval)


def test_variances_of_one_row_from_each_logger():
    behaviors = {0: [0.8, 0.2], 1: [0.1, 0.9]}
    chances, values = [], []
    for actions in itertools.product(range(2), repeat=2):
        log = Log.from_arrays(action=actions, reward=np.take([1, 10], actions), logger=[0, 1], n_actions=2)
        problem = Problem(
            log, TabularPolicy([0.2, 0.8]), behavior={j: TabularPolicy(p) for j, p in behaviors.items()}
        )
        chances.append(behaviors[0][actions[0]] * behaviors[1][actions[1]])
        values.append(
            [
                estimate(problem, "ips").value,
                estimate(problem, "balanced-ips").value,
                *problem.ratios * log.reward,
            ]
        )
    assert np.average(values, axis=0, weights=chances) == pytest.approx([8.2] * 4)
    naive, balanced, first, second = np.average((np.array(values) - 8.2) ** 2, axis=0, weights=chances)
    assert (naive, balanced, 1 / (1 / first + 1 / second)) == pytest.approx((64.270, 12.427, 4.200), abs=1e-3)


def two_step_logs(behaviors):
    """Every log of one two-step episode from each logger, with its chance. Action a pays a + 1."""
    for actions in itertools.product(range(3), repeat=4):
        chance = math.prod(behaviors[row // 2][action] for row, action in enumerate(actions))
        if chance:
            columns = {"episode": [0, 0, 1, 1], "logger": [0, 0, 1, 1], "n_actions": 3}
            yield chance, Log.from_arrays(action=actions, reward=np.add(actions, 1), **columns)


def test_episodes_are_weighted_by_the_mixture_over_whole_histories():
    behaviors, target = [[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], TabularPolicy([0.2, 0.5, 0.3])
    policies = dict(enumerate(map(TabularPolicy, behaviors)))
    mean = sum(
        chance * estimate(Problem(log, target, behavior=policies, gamma=0.5), "balanced-ips").value
        for chance, log in two_step_logs(behaviors)
    )
    assert mean == pytest.approx(2.1 * 1.5)


def test_a_history_that_no_single_logger_plays_is_outside_the_support():
    behaviors = [[0, 0.5, 0.5], [0.5, 0, 0.5]]
    actions = np.array([[1, 1], [1, 2], [2, 1], [2, 2], [0, 0], [0, 2], [2, 0], [2, 2]]).ravel()
    log = Log.from_arrays(
        action=actions, reward=actions, episode=np.arange(16) // 2, logger=np.arange(16) // 8
    )
    problem = Problem(
        log, TabularPolicy([0.4, 0.4, 0.2]), behavior=dict(enumerate(map(TabularPolicy, behaviors)))
    )
    assert estimate(problem, "balanced-ips").diagnostics["unsupported_mass"] == pytest.approx(2 * 0.4 * 0.4)


def test_loggers_that_each_lack_an_action_cover_the_target_together():
    behaviors = [[0, 0.5, 0.5], [0.5, 0, 0.5]]
    rng = np.random.default_rng(0)
    problems = [bandit(rng, behaviors, [1500, 500], [0.4, 0.4, 0.2], [0.9, 0.6, 0.1]) for _ in range(60)]
    problem = problems[0]
    for name in ("balanced-ips", "balanced-dr"):
        results = [estimate(one, name) for one in problems]
        low, high = np.transpose([result.interval for result in results])
        assert np.mean((low < 0.62) & (high > 0.62)) >= 0.9 and (high - low).max() < 0.15
        assert results[0].verdict.level == "ok"
        resampled = opegym.interval(results[0], "bootstrap")
        assert resampled == pytest.approx(opegym.interval(results[0], "delta"), abs=0.005)
    for name in ("ips", "weighted-ips"):
        assert estimate(problem, name).verdict.level == "unreliable"


def test_cross_fitted_variances_remove_the_bias_with_rare_clicks():
    rng = np.random.default_rng(1)
    problems = [
        bandit(rng, [[0.8, 0.2], [0.3, 0.7]], [200, 200], [0.2, 0.8], [0.03, 0.03]) for _ in range(400)
    ]
    default, same_rows = (
        np.mean([estimate(problem, "weighted-ips", **params).value for problem in problems])
        for params in ({}, {"variances": "same-rows"})
    )
    assert default == pytest.approx(0.03, rel=0.05) and same_rows < 0.9 * 0.03


def test_a_logger_that_has_yet_to_play_the_targets_action_does_not_look_precise():
    rng = np.random.default_rng(2)
    problems = [
        bandit(rng, [[0.5, 0.5], [0.005, 0.995]], [900, 100], [0.9, 0.1], [0.6, 0.3]) for _ in range(30)
    ]
    errors = [estimate(problem, "weighted-ips").value - 0.57 for problem in problems]
    assert np.abs(errors).max() < 0.1


@pytest.mark.parametrize("variances", ["cross-fitted", "same-rows"])
@pytest.mark.parametrize(("rewards", "low", "high"), [([0] * 6 + [1, 0] * 3, 0.05, 0.5), ([0] * 12, 0, 0)])
def test_a_logger_without_clicks_does_not_take_all_the_weight(variances, rewards, low, high):
    log = Log.from_arrays(action=[0, 1] * 6, reward=rewards, propensity=[0.5] * 12, logger=[0] * 6 + [1] * 6)
    result = estimate(Problem(log, TabularPolicy([0.5, 0.5])), "weighted-ips", variances=variances)
    assert low <= result.value <= high and math.isfinite(result.stderr)


@given(st.integers(0, 1000), st.floats(-50, 50))
def test_the_weighted_form_weighs_the_whole_doubly_robust_term(seed, constant):
    """Where the model is exact, every term is the constant, whatever the loggers' shares."""
    rng = np.random.default_rng(seed)
    made = bandit(rng, rng.dirichlet([2, 2], 3), rng.integers(1, 9, 3), [0.3, 0.7], [0, 0])
    log = made.log.replace(reward=np.full(len(made.log), constant))
    problem = made.replace(log=log, q=np.full((len(log), 2), constant))
    result = estimate(problem, "weighted-dr")
    assert result.value == pytest.approx(constant, abs=1e-9)
    assert sum(result.details["logger_shares"].values()) == pytest.approx(1)


def test_continuous_loggers_that_each_cover_half_of_the_actions():
    rng = np.random.default_rng(0)
    halves = {name: gymnasium.spaces.Box(low, low + 1, (1,)) for name, low in (("left", -1), ("right", 0))}
    whole = gymnasium.spaces.Box(-1, 1, (1,))
    action = np.concatenate([rng.uniform(-1, 0, 3000), rng.uniform(0, 1, 1000)])[:, None]
    logger = np.repeat(list(halves), [3000, 1000])
    log = Log.from_arrays(action=action, reward=action[:, 0] + 1, logger=logger, action_space=whole)
    behaviors = {name: opegym.UniformPolicy(space) for name, space in halves.items()}
    result = estimate(Problem(log, opegym.UniformPolicy(whole), behavior=behaviors), "balanced-ips")
    assert result.value == pytest.approx(1, abs=0.02) and result.diagnostics["unsupported_mass"] == 0


def test_the_balanced_forms_say_what_they_lack():
    log = Log.from_arrays(action=[0, 1], reward=[1, 0], propensity=[0.5, 0.5], logger=["a", "b"])
    with pytest.raises(opegym.NotApplicable, match="each logger's probabilities on all rows"):
        estimate(Problem(log, TabularPolicy([0.5, 0.5])), "balanced-ips")
