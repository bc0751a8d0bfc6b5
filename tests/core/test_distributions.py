"""Distributions of actions, against SciPy's and torch's densities, quadrature and closed forms."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

import opegym
from opegym import (
    ContinuousPolicy,
    DeterministicPolicy,
    EpsilonGreedyPolicy,
    GaussianPolicy,
    InputError,
    Log,
    Problem,
    TabularPolicy,
    UniformPolicy,
)
from opegym.core.distributions import kernels

REFERENCE = json.loads((Path(__file__).parents[1] / "data/continuous.json").read_text())
UNIT = Box(-1, 1, (1,))
ONE = np.zeros(1)


def logged(behavior, rows=20_000, space=UNIT):
    """The behavior's actions at evenly spaced quantiles, so that a mean is an integral."""
    played = behavior.bind(np.zeros(rows), space)
    action = played.quantile((np.arange(rows)[:, None] + 0.5) / rows)
    propensity = played.prob(action)
    return Log.from_arrays(action=action, reward=action[:, 0], propensity=propensity, action_space=space)


@pytest.mark.parametrize("case", REFERENCE["densities"], ids=lambda case: case["policy"])
def test_reference_densities(case):
    bounds = {"truncated": "truncate", "clipped": "clip", "tanh": "tanh"}[case["policy"]]
    policy = GaussianPolicy(
        lambda obs: obs[:, 0], lambda obs: obs[:, 1], low=case["low"], high=case["high"], bounds=bounds
    )
    played = policy.at(np.column_stack([case["mean"], case["sd"]]))
    assert played.log_prob(np.array(case["action"])[:, None]) == pytest.approx(case["log_density"], rel=1e-8)


@pytest.mark.parametrize("told", [True, False], ids=["behavior given", "propensities only"])
def test_at_a_bound_mass_is_divided_by_mass(told):
    behavior = GaussianPolicy(0.0, 1.0)
    problem = Problem(logged(behavior), GaussianPolicy(0.8, 0.5), behavior=behavior if told else None)
    assert problem.ratios[-1] == pytest.approx(2.171868, abs=1e-6)
    assert problem.ratios.mean() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("target", [GaussianPolicy(0.8, 0.5, bounds="truncate"), UniformPolicy(UNIT)])
def test_a_target_without_atoms_has_ratio_zero_on_a_bound(target):
    problem = Problem(logged(GaussianPolicy(0.0, 1.0)), target)
    assert problem.ratios[0] == problem.ratios[-1] == 0
    assert problem.ratios.mean() == pytest.approx(1, abs=1e-3)


def test_missing_support():
    def outside(target, behavior):
        return target.bind(ONE, UNIT).mass_outside(behavior.bind(ONE, UNIT))[0]

    clipped = GaussianPolicy(0.0, 1.0)
    assert outside(clipped, UniformPolicy(UNIT)) == pytest.approx(0.3173105)
    assert outside(UniformPolicy(UNIT), clipped) == outside(clipped, GaussianPolicy(0.5, 0.1)) == 0
    assert outside(UniformPolicy(UNIT), UniformPolicy(Box(0, 0.5, (1,)))) == pytest.approx(0.75)
    assert outside(DeterministicPolicy(-0.5), UniformPolicy(Box(0, 1, (1,)))) == 1
    assert outside(DeterministicPolicy(0.5), UniformPolicy(Box(0, 1, (1,)))) == 0


def test_the_second_moment_of_gaussian_ratios():
    behavior = GaussianPolicy(0.0, 1.0)
    target = GaussianPolicy(0.5, 0.7)
    measured = np.mean(Problem(logged(behavior, space=Box(-np.inf, np.inf, (1,))), target).ratios ** 2)
    assert target.at(ONE).ratio_moment(behavior.at(ONE)) == pytest.approx(measured, rel=1e-4)
    twice = GaussianPolicy([0.5, 0.5], 0.7).at(ONE).ratio_moment(GaussianPolicy([0, 0], 1.0).at(ONE))
    assert twice == pytest.approx(measured**2, rel=1e-3)
    assert GaussianPolicy(0.0, 1.42).at(ONE).ratio_moment(behavior.at(ONE)) == np.inf


@given(
    mean=st.floats(-12, 12),
    std=st.floats(0.05, 5),
    kind=st.sampled_from(["clip", "truncate", "tanh", *kernels.COMPACT]),
)
def test_draws_follow_the_density(mean, std, kind):
    """The mass between two quantiles, by quadrature of the density, is the gap between their levels."""
    rows = 400
    if kind in kernels.COMPACT:
        played = kernels.around(
            np.full((rows, 1), mean / 12), np.array([std]), kind, (-np.ones(1), np.ones(1))
        )
    else:
        played = GaussianPolicy(mean, std, bounds=kind).bind(np.zeros(rows), UNIT)
    levels = np.linspace(0.2, 0.8, rows)[:, None]
    action = played.quantile(levels)
    assert np.isfinite(played.log_prob(action)).all()
    smooth = ~played.atoms(action)[:, 0] & (np.abs(action[:, 0]) < 1 - 1e-7)
    below, above = np.exp(played.log_tails(action))
    assert below[smooth] == pytest.approx(levels[smooth], abs=1e-6)
    assert above[smooth] == pytest.approx(1 - levels[smooth], abs=1e-6)
    if smooth.sum() > 1:
        mass = np.trapezoid(played.prob(action)[smooth], action[smooth, 0])
        assert mass == pytest.approx(np.ptp(levels[smooth]), rel=2e-3)


def test_a_saturated_tanh_keeps_its_ratios():
    behavior = GaussianPolicy(8.0, 2.0, bounds="tanh")
    problem = Problem(logged(behavior), GaussianPolicy(9.0, 1.5, bounds="tanh"), behavior=behavior)
    assert problem.log.action.max() == 1
    assert problem.ratios.mean() == pytest.approx(1, abs=1e-3)


def test_densities_beyond_a_floats_range():
    space = Box(-np.inf, np.inf, (300,))
    behavior = GaussianPolicy(np.zeros(300), 1e-3)
    draw = behavior.bind(np.zeros(4), space).draw(np.random.default_rng(0))
    log = Log.from_arrays(
        action=draw.action, reward=np.ones(4), log_propensity=draw.log_propensity, action_space=space
    )
    assert log.log_propensity.min() > 710
    assert Problem(log, behavior, behavior=behavior).ratios == pytest.approx(1)


def test_expectations():
    scores = np.array([[0.0, 1, 2], [3, 1, 0]])
    for policy in TabularPolicy([[0.2, 0, 0.8], [0.5, 0.25, 0.25]]), EpsilonGreedyPolicy(scores, 0.3):
        played = policy.at(np.array([0, 1, 0]))
        table = np.arange(9.0).reshape(3, 3) ** 2
        assert played.expect(lambda rows, a: table[rows, a]) == pytest.approx(played.expect(table))  # noqa: B023
        assert played.expect(lambda _, a: np.eye(3)[a]) == pytest.approx(played.dense(slice(None)))

    played = GaussianPolicy([1.0, -2.0], [0.5, 2.0]).at(np.zeros(5000))
    assert played.expect(lambda _, a: a) == pytest.approx(np.tile([1, -2], (5000, 1)))
    second = played.expect(lambda _, a: np.column_stack([a**2, a.prod(axis=1)])).mean(axis=0)
    assert second == pytest.approx([1.25, 8, -2], abs=0.06)


class Exponential(ContinuousPolicy):
    def __init__(self, rate):
        self.rate = rate

    def sample(self, obs, rng):
        return rng.exponential(1 / self.rate, len(obs))

    def log_prob(self, obs, action):
        return np.where(action >= 0, np.log(self.rate) - self.rate * action, -np.inf)


def test_a_users_own_policy():
    space = Box(0, np.inf, (1,))
    draw = Exponential(1).bind(np.zeros(20_000), space).draw(np.random.default_rng(0))
    log = Log.from_arrays(action=draw.action, reward=draw.action, action_space=space)
    problem = Problem(log, Exponential(2), behavior=Exponential(1))
    assert np.mean(problem.ratios * log.reward) == pytest.approx(0.5, abs=0.005)
    assert problem.expect(lambda _, action: action[:, 0]).mean() == pytest.approx(0.5, abs=0.005)
    with pytest.raises(InputError, match="outside the action space"):
        Exponential(1).bind(np.zeros(50), UNIT).draw(np.random.default_rng(0))


def test_float32_bounds_are_the_bounds_as_written():
    space = Box(-0.4, 0.4, (1,))
    log = Log.from_arrays(action=np.float32([0.4, -0.4, 0.1]), reward=[1, 1, 1], action_space=space)
    behavior = GaussianPolicy(0.0, 0.4, low=-0.4, high=0.4)
    assert Problem(log, behavior, behavior=behavior).propensity[:2] == pytest.approx(0.15865525)


def test_a_deterministic_policy_names_actions_as_the_log_does():
    log = Log.from_arrays(action=["b", "a", "c"], reward=[1, 2, 3], obs=[0, 1, 2])
    for target in lambda obs: np.array(["b", "c", "c"])[obs], ["b", "c", "c"]:
        assert Problem(log, DeterministicPolicy(target)).target_probs.tolist() == [1, 0, 1]
    with pytest.raises(InputError, match="d is not among the labels"):
        Problem(log, DeterministicPolicy("d"))
    assert DeterministicPolicy(0).bind(ONE, Discrete(3, start=-1)).dense(slice(None)).tolist() == [[0, 1, 0]]
    unseen = Problem(Log.from_arrays(action=[0, 1], reward=[1, 2]), DeterministicPolicy(3))
    assert unseen.log.n_actions == 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: GaussianPolicy(0.0, 0.0), "use DeterministicPolicy"),
        (lambda: GaussianPolicy(0.0, 1.0, low=1, high=0), "low must be below high"),
        (lambda: GaussianPolicy(0.0, 1.0, bounds="tan"), "did you mean 'tanh'"),
        (lambda: GaussianPolicy(0.0, 1.0, bounds="tanh").at(ONE), "finite low and high"),
        (lambda: GaussianPolicy(lambda obs: 0.5, 1.0).at(ONE), "one entry for each"),
        (lambda: GaussianPolicy(lambda obs: obs + np.nan, 1.0).at(ONE), "not a finite number"),
        (lambda: GaussianPolicy([0, 0], 1.0).bind(ONE, UNIT), "2 dimensions"),
        (lambda: GaussianPolicy(0.0, 1.0).bind(ONE, Discrete(2)), "has 2 actions"),
        (lambda: UniformPolicy(Box(0, np.inf, (1,))), "bounded"),
        (lambda: Problem(logged(UniformPolicy(UNIT), 5), lambda obs: obs), "wrap it in DeterministicPolicy"),
        (lambda: Problem(logged(UniformPolicy(UNIT), 5), DeterministicPolicy(lambda obs: obs)), "has no obs"),
        (lambda: Log.from_arrays(action=[0.5], reward=[1]), "action_space that is a Box"),
        (lambda: Log.from_arrays(action=[1.5], reward=[1], action_space=UNIT), "outside action_space"),
        (
            lambda: Log.from_arrays(action=[0.5], reward=[1], propensity=[-1], action_space=UNIT),
            "log_propensity",
        ),
        (
            lambda: Problem(
                logged(UniformPolicy(UNIT), 5), UniformPolicy(UNIT), behavior=GaussianPolicy(0, 1)
            ),
            "not what behavior gives",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def gaussian_log(dimensions):
    rng = np.random.default_rng(0)
    action = rng.standard_normal((6, dimensions))
    space = Box(-np.inf, np.inf, (dimensions,))
    return opegym.Log.from_arrays(action=action, reward=np.ones(6), propensity=np.ones(6), action_space=space)


@pytest.mark.parametrize("dimensions", [1, 2])
def test_a_gaussian_in_each_form_needs_no_observations(dimensions):
    log = gaussian_log(dimensions)
    means = np.linspace(-1, 1, log.action.size).reshape(log.action.shape)
    stds = np.linspace(1, 2, 6)
    forms = [
        (0.5, 2.0, 0.5, 2.0),
        (lambda obs: np.full((len(obs), dimensions), 0.5), 2.0, 0.5, 2.0),
        (means.squeeze(), 2.0, means, 2.0),
        (means, stds, means, stds[:, None]),
    ]
    for mean, std, loc, scale in forms:
        problem = opegym.Problem(log, opegym.GaussianPolicy(mean, std))
        expected = (np.exp(-(((log.action - loc) / scale) ** 2) / 2) / scale / np.sqrt(2 * np.pi)).prod(
            axis=1
        )
        np.testing.assert_allclose(problem.ratios, expected)
        np.testing.assert_allclose(problem.take(np.array([4, 1])).ratios, expected[[4, 1]])


def test_one_number_is_a_whole_deterministic_action():
    problem = opegym.Problem(gaussian_log(2), opegym.DeterministicPolicy(0.5))
    assert problem.pi.action.tolist() == [[0.5, 0.5]] * 6


def test_targets_that_cannot_serve_say_what_to_do():
    log = gaussian_log(1)
    with pytest.raises(opegym.InputError, match="the log has no obs"):
        opegym.Problem(log, opegym.DeterministicPolicy(lambda x: x @ np.ones((3, 1))))
    with pytest.raises(opegym.InputError, match="DeterministicPolicy"):
        opegym.Problem(log, log.action[:, 0])
    with pytest.raises(opegym.NotApplicable, match="DeterministicPolicy"):
        opegym.estimate(opegym.Problem(log, {"density": np.ones(6)}), "kernel-ips")


def test_a_vector_on_one_dimension_must_say_what_it_holds():
    values = np.array([0.2, 0.4, 0.6, 0.8])
    log = Log.from_arrays(action=values - 0.5, reward=[1, 0, 0, 1], propensity=[0.5] * 4, action_space=UNIT)
    for vector in values, values.tolist(), pd.Series(values, name="dose"):
        with pytest.raises(InputError, match=r'DeterministicPolicy.*"density"'):
            Problem(log, vector)
    assert Problem(log, DeterministicPolicy(values)).pi.action[:, 0].tolist() == values.tolist()
    for densities in (
        {"density": values},
        pd.Series(values, name="density"),
        pd.DataFrame({"density": values}),
    ):
        problem = Problem(log, densities)
        assert opegym.estimate(problem, "ips").value == pytest.approx(0.5)
        assert problem.take(np.array([3, 0])).replace(horizon=1).ratios.tolist() == [1.6, 0.4]
