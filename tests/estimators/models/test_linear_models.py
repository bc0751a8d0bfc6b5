"""Linear Q on continuous observations and actions, and fqe with a regressor over long horizons."""

import math

import gymnasium
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

from opegym import (
    DeterministicPolicy,
    GaussianPolicy,
    Log,
    NotApplicable,
    Problem,
    TabularPolicy,
    UniformPolicy,
    collect,
    estimate,
    ground_truth,
    model_values,
)
from opegym.benchmarks.studies.balance import lean
from opegym.estimators.models.markov import regression


def value(problem, name, **params):
    return estimate(problem, name, **params).value


@pytest.fixture(scope="module")
def cartpole():
    return collect(gymnasium.make_vec("CartPole-v1", 50), lean(None, 0.6), 50, seed=0)


def drifting(n_logged=2, episodes=40, steps=5):
    """A task of fixed length: action 1 raises the observation, which is the reward."""
    rng = np.random.default_rng(0)
    action = rng.integers(n_logged, size=(episodes, steps))
    path = np.cumsum(np.column_stack([rng.normal(size=episodes), action - 0.5]), axis=1)
    obs = path[:, :-1].ravel()
    episode = np.arange(len(obs)) // steps
    return Log.from_arrays(obs=obs, action=action.ravel(), reward=obs, episode=episode, n_actions=3)


def test_a_steady_policy_on_cartpole_stays_within_the_attainable_range(cartpole):
    problem = Problem(cartpole, lean(None, 0), gamma=0.99)
    most = problem.discounted_steps()
    result = estimate(problem, "fqe")
    assert most - 8 < result.value <= most + 1e-9 and result.stderr < 5
    values = model_values(problem)
    assert values.q.min() >= 1 and values.q.max() <= most + 1e-9


def test_episodes_that_end_need_no_horizon_or_discount():
    env, target = gymnasium.make_vec("CartPole-v1", 100), lean(None, 0.85)
    problem = Problem(collect(env, UniformPolicy(2), 200, seed=0), target, horizon=math.inf)
    assert value(problem, "fqe") == pytest.approx(ground_truth(env, target, episodes=400).value, rel=0.2)


@pytest.mark.parametrize("name", ["dm", "fqe", "lstdq", "dualdice"])
def test_shifting_the_rewards_shifts_the_estimate_although_an_action_is_unseen(name):
    log, target = drifting(), TabularPolicy([0.2, 0.5, 0.3])
    shifted = Problem(log.replace(reward=log.reward + 7), target)
    assert value(shifted, name) == pytest.approx(value(Problem(log, target), name) + 35, abs=1e-3)


def test_an_unseen_action_resembles_the_logged_ones_with_a_users_features():
    problem = Problem(
        drifting(n_logged=1), TabularPolicy([0, 0, 1]), features=lambda x: np.column_stack([x**0, x])
    )
    assert value(problem, "fqe") == pytest.approx(problem.returns.mean())
    assert value(problem, "fqe", unseen="zero") == 0


def test_features_of_a_discrete_pair():
    problem = Problem(drifting(), TabularPolicy([0.2, 0.8, 0]))
    expected = 5 * problem.log.obs[::5].mean() + 0.3 * 10
    assert value(problem, "fqe", features=lambda x, a: np.column_stack([x**0, x, a])) == pytest.approx(
        expected
    )


def quadratics(obs, action):
    z = np.column_stack([np.ones(len(obs)), obs, action])
    left, right = np.triu_indices(z.shape[1])
    return z[:, left] * z[:, right]


@pytest.fixture(scope="module")
def lqg():
    env = gymnasium.make("opegym/LQG-v0", noise=0.0)
    gain = env.unwrapped.world.best_gain.T
    return collect(env, GaussianPolicy(lambda s: 0.5 * s @ gain, 1.0), 30, seed=0), env, gain


def rolled_out(env, log, policy):
    """The deterministic policy's mean return from the log's own starts."""
    world = env.unwrapped.world
    state, total = log.obs[log.step == 0].astype(float), 0.0
    for t in range(log.time_limit):
        outcome = world.step(np.random.default_rng(0), state, policy(state))
        state, total = outcome[0], total + 0.9**t * outcome[1].mean()
    return total


@pytest.mark.parametrize("name", ["fqe", "lstdq", "dualdice", "dm"])
def test_quadratics_are_exact_on_linear_quadratic_control(lqg, name):
    log, env, gain = lqg
    problem = Problem(log, DeterministicPolicy(lambda s: s @ gain), gamma=0.9)
    truth = rolled_out(env, log, lambda s: s @ gain)
    assert value(problem.replace(features=quadratics), name) == pytest.approx(truth, rel=1e-5)
    assert value(problem, name) == pytest.approx(truth, rel=0.02)  # validation picks the quadratics


def test_a_stochastic_continuous_target(lqg):
    log, env, gain = lqg
    noisy, exact = GaussianPolicy(lambda s: s @ gain, 0.5), DeterministicPolicy(lambda s: s @ gain)
    cost_of_noise = ground_truth(env, noisy, gamma=0.9).value - ground_truth(env, exact, gamma=0.9).value
    problem = Problem(log, noisy, gamma=0.9)
    expected = rolled_out(env, log, lambda s: s @ gain) + cost_of_noise
    for name in "fqe", "wdr":
        assert value(problem, name) == pytest.approx(expected, rel=0.05)
    by_state_features = value(problem, "lstdq", features=lambda s: quadratics(s, s[:, :0]))
    assert by_state_features == pytest.approx(expected, rel=0.05)
    with pytest.raises(NotApplicable, match="discrete actions"):
        value(problem, "fqe", features="one-hot")


def test_a_regressor_reaches_its_own_fixed_point_with_fewer_fits(monkeypatch):
    class Counting(LinearRegression):
        fits = 0

        def fit(self, x, y):
            Counting.fits += 1
            return super().fit(x, y)

    rng = np.random.default_rng(0)
    obs, action = rng.normal(size=200), rng.integers(2, size=200)
    columns = {"episode": np.arange(200), "terminated": 0 * action, "next_obs": 0.5 * obs + action}
    problem = Problem(
        Log.from_arrays(obs=obs, action=action, reward=obs, **columns), UniformPolicy(2), gamma=0.96
    )
    exact = value(problem, "lstdq", features=lambda x: np.column_stack([x**0, x]))
    assert value(problem, "fqe", regressor=Counting()) == pytest.approx(exact, rel=1e-4)
    assert Counting.fits < 70  # there are 339 sweeps


@pytest.mark.parametrize("neighbours", [5, regression.NEIGHBOURS])
def test_the_sweeps_between_fits_do_not_make_trees_diverge(cartpole, monkeypatch, neighbours):
    monkeypatch.setattr(regression, "NEIGHBOURS", neighbours)
    problem = Problem(cartpole, lean(None, 0.6), gamma=0.99, horizon=250).take(np.arange(12))
    tree = DecisionTreeRegressor(min_samples_leaf=15, max_features=3)
    assert value(problem, "fqe", regressor=tree) == pytest.approx(problem.returns.mean(), rel=0.25)
