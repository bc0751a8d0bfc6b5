"""Intervals and verdicts on densities, on several loggers and for other estimands."""

import math

import numpy as np
import pytest
from gymnasium.spaces import Box

import opegym
from opegym import GaussianPolicy, Log, NotApplicable, Problem, TabularPolicy, bootstrap, estimate

LINE = Box(-np.inf, np.inf, (1,))


def gaussian(mean, std, **bounds):
    return GaussianPolicy(lambda obs: np.full((len(obs), 1), mean), std, **bounds)


def dosed(seed, target, n=1000, bound=np.inf, **settings):
    """The behavior is N(0, 1), truncated at the bound, and the reward is cos(action)."""
    rng = np.random.default_rng(seed)
    action = rng.normal(size=3 * n)
    action = action[abs(action) < bound][:n, None]
    log = Log.from_arrays(
        action=action, reward=np.cos(action[:, 0]), obs=rng.normal(size=n), action_space=LINE
    )
    limits = {"low": -bound, "high": bound, "bounds": "truncate"} if bound < np.inf else {}
    return Problem(log, target, behavior=gaussian(0, 1, **limits), **settings)


@pytest.mark.parametrize(("mean", "std"), [(0.5, 0.7), (0, 3), (4, 0.5)])
def test_the_interval_covers_on_densities(mean, std):
    truth = np.cos(mean) * np.exp(-(std**2) / 2)
    problems = [dosed(seed, gaussian(mean, std), n=300) for seed in range(30)]
    ends = np.array([estimate(problem, name).interval for problem in problems for name in ("ips", "snips")])
    assert np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])) >= 0.93


def test_the_verdict_names_infinite_variance_and_missing_support():
    assert estimate(dosed(0, gaussian(0.5, 0.7)), "snips").verdict.level == "ok"
    assert "infinite variance" in str(estimate(dosed(0, gaussian(0, 1.5)), "snips").verdict)
    outside = estimate(dosed(0, gaussian(0, 1), bound=1), "snips")
    assert outside.diagnostics["unsupported_mass"] == pytest.approx(0.3173, abs=1e-3)
    assert outside.verdict.level == "unreliable" and outside.interval == (-math.inf, math.inf)


def test_plain_weights_say_what_a_deterministic_target_needs():
    with pytest.raises(NotApplicable, match="kernel-ips"):
        estimate(dosed(0, opegym.DeterministicPolicy(lambda obs: np.zeros((len(obs), 1)))), "ips")


def test_a_tiny_propensity_leaves_the_interval_a_number():
    log = Log.from_arrays(action=[0, 1] * 50, reward=[1, 0, 0, 1] * 25, propensity=[1e-300] + [0.5] * 99)
    result = estimate(Problem(log, opegym.UniformPolicy(2)), "snips")
    assert result.interval == pytest.approx((0, 1), abs=0.1) and result.verdict.level == "unreliable"
    assert result.diagnostics["ess"] == pytest.approx(1)


def test_loggers_keep_their_shares_in_resamples_and_standard_errors():
    """Each logger always plays its own action, so all variation is between loggers, and is not noise."""
    logger = np.repeat([0, 1], [30, 10])
    log = Log.from_arrays(action=logger, reward=3.0 * logger + 1, logger=logger, propensity=np.ones(40))
    problem = Problem(log, TabularPolicy([0.5, 0.5]))
    for method in ("ips", lambda part: (part.ratios * part.log.reward).mean()):
        result = estimate(problem, method)
        assert result.stderr == pytest.approx(0, abs=1e-9)
        assert bootstrap([result], draws=20) == pytest.approx(result.value)


@pytest.mark.parametrize(
    ("estimand", "truth"),
    [
        (opegym.CDF(0.5), 0.05),
        (opegym.CVaR(0.1), 0.5),
        (opegym.Quantile(0.04), 0),
        (opegym.Variance(), 0.0475),
    ],
)
def test_other_estimands_allow_for_a_tail_that_the_log_often_lacks(estimand, truth):
    @opegym.estimator(estimands=type(estimand), refit=False)
    def weighted(problem):
        def value(counts):
            return problem.estimand.of(problem.returns, counts * problem.ratios)

        return opegym.Estimate(value(1), resample=lambda counts: np.array([value(row) for row in counts]))

    for seed in range(4):
        action = (np.random.default_rng(seed).random(100) < 0.99).astype(int)
        log = Log.from_arrays(action=action, reward=action)
        policies = {"target": TabularPolicy([0.05, 0.95]), "behavior": TabularPolicy([0.01, 0.99])}
        low, high = estimate(Problem(log, **policies, estimand=estimand), weighted).interval
        assert low <= truth <= high and high - low <= 1


def test_an_estimator_of_the_mean_is_skipped_for_other_estimands():
    with pytest.raises(NotApplicable, match=r"does not estimate CVaR\(0.1\), only Mean; try is, wis, dr"):
        estimate(dosed(0, gaussian(0, 1), estimand=opegym.CVaR(0.1)), "magic")
