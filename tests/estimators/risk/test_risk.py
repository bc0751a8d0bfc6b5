import itertools
import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

import opegym
from opegym import (
    CDF,
    CVaR,
    Log,
    NotApplicable,
    Problem,
    Quantile,
    TabularPolicy,
    Variance,
    collect,
    estimate,
    ground_truth,
    return_distribution,
)

CASES = json.loads((Path(__file__).parents[2] / "data/distribution.json").read_text())["cases"]
NAMES = ["is", "wis", "dr", "wdr", "model-based"]
COIN = TabularPolicy([0.5, 0.5])


def reference_problem(case, kernel=None, bandwidth=None):
    reward = np.array(case["reward"])
    episodes, steps = reward.shape
    columns = {"reward": reward.ravel(), "episode": np.repeat(np.arange(episodes), steps)}
    if bandwidth:  # the kernel's ratios, as those of a bandit-like choice with the same ratio
        gap = np.array(case["action"]) - case["target_action"]
        u = gap / bandwidth
        height = {"gaussian": norm.pdf(u), "epanechnikov": 0.75 * np.maximum(1 - u**2, 0)}[kernel]
        ratio = ((height / bandwidth).prod(axis=2) / case["density"]).ravel()
        log = Log.from_arrays(
            action=np.zeros(ratio.size, int), propensity=np.full(ratio.size, 0.01), **columns
        )
        target = np.column_stack([ratio / 100, 1 - ratio / 100])
        behavior = None
    else:
        log = Log.from_arrays(action=np.ravel(case["action"]), **columns)
        target, behavior = (np.reshape(case[key], (reward.size, -1)) for key in ("target", "behavior"))
    q = np.repeat(case["v0"], steps)[:, None] + 0 * target
    return Problem(log, target, behavior=behavior, gamma=case["gamma"], q=q)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_values(case):
    for entry in case["expected"] + case.get("derived", []):
        params = entry["params"]
        problem = reference_problem(case, params.get("kernel"), params.get("bandwidth"))
        name = entry["estimator"].removeprefix("cdf-")
        if statistic := entry.get("statistic", params.get("statistic")):
            found = estimate(problem.replace(estimand=f"{statistic}({params.get('alpha', '')})"), name).value
        else:
            at_thresholds = [
                estimate(problem.replace(estimand=CDF(z)), name).value for z in case["thresholds"]
            ]
            found = np.maximum.accumulate(at_thresholds)
        np.testing.assert_allclose(found, entry["value"], rtol=1e-8, atol=1e-12, err_msg=str(entry))


def bandit(rewards, ratio=1.0, **question):
    n = len(rewards)
    log = Log.from_arrays(action=np.zeros(n, int), reward=rewards, propensity=np.full(n, 0.5), n_actions=2)
    return Problem(log, TabularPolicy([ratio / 2, 1 - ratio / 2]), **question)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("problem", "value"),
    [
        (bandit([1, 1, 1], gamma=0.5, estimand=Quantile(0.5)), 1),  # the first reward is not discounted
        (bandit([0, 1, 2, 3], estimand=CDF(1)), 0.5),  # a return equal to z counts
        (bandit([2.5, 3.5], estimand=CDF(1)), 0),  # no mass leaks below the lowest return
        (bandit([0.5, 1.5, 2.5], estimand=Quantile(0.5)), 1.5),
        (bandit([0] + [10] * 9, estimand=CVaR(0.2)), 5),  # an atom is split
        (bandit([9.5] * 4, ratio=0.5, estimand=Variance()), 0),  # missing mass is not dropped
        (bandit([9.5] * 4, ratio=0.5, estimand=CVaR(0.9)), 9.5),
    ],
)
def test_faults_of_other_libraries(name, problem, value):
    assert estimate(problem, name).value == pytest.approx(value)


def small_problem(seed, episodes=60, **question):
    env = gym.make("opegym/RandomMDP-v0", n_states=3, branching=2, world_seed=seed, max_episode_steps=3)
    target, behavior = map(TabularPolicy, np.random.default_rng(seed).dirichlet([3, 3], (2, 3)))
    log = collect(env, behavior, episodes, seed=seed)
    return env, Problem(log, target, behavior=behavior, gamma=0.9, **question)


@settings(max_examples=5)
@given(seed=st.integers(0, 999))
def test_the_distributions_have_the_means_of_their_namesakes(seed):
    _, problem = small_problem(seed, 300)
    for name in ("is", "wis"):
        measure = return_distribution(problem, name).measure
        assert measure.values @ measure.mass == pytest.approx(estimate(problem, name).value)
    for name in NAMES[1:]:
        found = return_distribution(problem, name)
        assert found.measure.mass.sum() == pytest.approx(1)
        tails = [found.of(CVaR(alpha)) for alpha in (0.05, 0.3, 0.7, 1)]
        assert tails == sorted(tails)
        assert tails[-1] == pytest.approx(found.of("mean"))


def test_on_policy_weights_give_the_empirical_distribution():
    _, problem = small_problem(0)
    problem = Problem(problem.log, problem.log.propensity)
    z = np.linspace(0, 3, 50)
    for name in ("is", "wis"):
        np.testing.assert_allclose(
            return_distribution(problem, name).cdf(z), (problem.returns[:, None] <= z).mean(axis=0)
        )


def two_step_log(actions, mu):
    action = np.ravel(actions)
    episode = np.arange(action.size) // 2
    return Log.from_arrays(action=action, reward=1 - action, propensity=np.take(mu, action), episode=episode)


def test_is_and_dr_are_unbiased_over_every_log_of_two_episodes():
    """Each episode's model is fitted to the other alone, so it is as wrong as can be."""
    mu, z = [0.4, 0.6], np.array([0, 1, 2])
    sums = {"is": np.zeros(3), "dr": np.zeros(3)}
    variance = 0
    for actions in itertools.product((0, 1), repeat=4):
        log = two_step_log(actions, mu)
        problem = Problem(log, TabularPolicy([0.8, 0.2]), gamma=1)
        for name, total in sums.items():
            measure = return_distribution(problem, name).measure
            total += log.propensity.prod() * ((measure.values <= z[:, None]) @ measure.mass)
        variance += log.propensity.prod() * estimate(problem.replace(estimand=Variance()), "is").value
    for total in sums.values():
        np.testing.assert_allclose(total, [0.04, 0.36, 1])
    assert variance == pytest.approx(0.32)


def test_the_table_makes_dr_exact_where_the_world_is_deterministic():
    env, target = gym.make("opegym/Graph-v0"), TabularPolicy([0.8, 0.2])
    for estimand in (CDF(0), CVaR(0.3), Variance()):
        problem = Problem(collect(env, COIN, 200), target, gamma=0.9, estimand=estimand)
        truth = ground_truth(env, target, gamma=0.9, estimand=estimand).value
        for name in ("dr", "wdr", "model-based"):
            assert estimate(problem, name).value == pytest.approx(truth)


@pytest.mark.parametrize("estimand", [CDF(1.2), Quantile(0.25), CVaR(0.1), Variance()], ids=str)
def test_every_estimator_nears_the_truth(estimand):
    env, problem = small_problem(1, 6000, estimand=estimand)
    truth = ground_truth(env, problem.target, gamma=0.9, estimand=estimand).value
    for name in NAMES:
        assert estimate(problem, name).value == pytest.approx(truth, abs=0.04, rel=0.05), name


def test_the_table_goes_on_after_a_cut_and_the_weights_refuse():
    env = gym.make("opegym/Circle-v0")
    target = TabularPolicy([0.8, 0.2])
    problem = Problem(collect(env, COIN, 100, max_steps=3), target, horizon=8, estimand=Variance())
    for name in ("dr", "model-based"):
        assert estimate(problem, name).value == pytest.approx(8 * 0.16)
    with pytest.raises(NotApplicable, match="whole episodes"):
        estimate(problem, "wis")


def test_the_table_says_when_the_target_goes_where_it_has_no_data():
    log = collect(gym.make("opegym/Graph-v0"), TabularPolicy([1, 0]), 50).replace(propensity=None)
    verdict = estimate(Problem(log, COIN, estimand=Variance()), "model-based").verdict
    assert verdict.level == "unreliable"
    assert "no data" in verdict.reasons[0]


def test_standard_errors_match_the_spread_over_logs_without_refitting():
    env, target = gym.make("opegym/TwoStep-v0", reward_noise=1), TabularPolicy([0.7, 0.3])
    problems = [
        Problem(collect(env, COIN, 200, seed=seed), target, q=np.ones((400, 2))) for seed in range(40)
    ]
    for estimand in (CDF(1.2), Quantile(0.3), CVaR(0.3), Variance()):
        asked = [problem.replace(estimand=estimand) for problem in problems]
        for name in NAMES[:4]:
            results = [estimate(problem, name) for problem in asked]
            assert all(result.influence for result in results)
            spread = np.std([result.value for result in results])
            assert np.mean([result.stderr for result in results]) == pytest.approx(spread, rel=0.4), name


def test_an_estimator_of_the_mean_is_skipped():
    with pytest.raises(NotApplicable, match="CVaR"):
        estimate(bandit([0, 1], estimand=CVaR(0.5)), "pdis")


def test_intervals_and_the_band_cover():
    env = gym.make("opegym/TwoStep-v0", horizon=3, reward_noise=0.5)
    target = TabularPolicy([0.8, 0.2])
    estimands = CDF(1), Quantile(0.1), CVaR(0.1), Variance()
    truths = [ground_truth(env, target, estimand=estimand).value for estimand in estimands]
    z = np.linspace(-3, 6, 200)
    true_cdf = norm.cdf(z[:, None], np.arange(4), 0.5 * 3**0.5) @ [0.008, 0.096, 0.384, 0.512]
    covered, widths = [], []
    for seed in range(8):
        problem = Problem(collect(env, COIN, 500, seed=seed), target, behavior=COIN)
        ends = [estimate(problem.replace(estimand=estimand), "wis").interval for estimand in estimands]
        lower, upper = return_distribution(problem).band(z)
        inside = [low <= truth <= high for (low, high), truth in zip(ends, truths, strict=True)]
        covered.append([*inside, ((lower <= true_cdf) & (true_cdf <= upper)).all()])
        widths.append([*np.ptp(ends, axis=1), (upper - lower).max()])
    assert (np.mean(covered, axis=0) >= 0.85).all()
    assert (np.mean(widths, axis=0) < [0.12, 0.8, 1.8, 2.0, 0.6]).all()


@pytest.mark.parametrize("name", NAMES)
def test_an_action_that_is_never_played_could_have_any_return(name):
    log = Log.from_arrays(action=np.zeros(500, int), reward=np.ones(500), propensity=np.ones(500))
    problem = Problem(log, TabularPolicy([0.7, 0.3]), behavior=TabularPolicy([1, 0]), estimand=CVaR(0.2))
    assert estimate(problem, name).interval[0] == -math.inf
    assert estimate(problem.replace(reward_range=(-5, 1)), name).interval == (-5, 1)
    assert estimate(problem.replace(estimand=CDF(0)), name).interval[1] >= 0.3
    assert return_distribution(problem, name).band(0)[1] >= 0.3


def test_continuous_actions_and_observations():
    env = gym.make("Pendulum-v1", max_episode_steps=2)
    behavior, target = (opegym.GaussianPolicy(lambda obs: 0 * obs[:, :1], std) for std in (1, 0.8))
    problem = Problem(collect(env, behavior, 1000), target, behavior=behavior, estimand=Quantile(0.5))
    low, high = estimate(problem, "wis").interval
    assert low < ground_truth(env, target, estimand=Quantile(0.5), seed=1).value < high < low + 2
    with pytest.raises(NotApplicable):
        estimate(problem, "model-based")
