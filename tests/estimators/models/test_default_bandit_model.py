"""The calibrated model, for discrete and continuous actions."""

import tracemalloc

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge

from opegym import (
    DeterministicPolicy,
    GaussianPolicy,
    Log,
    Problem,
    TabularPolicy,
    UniformPolicy,
    collect,
    estimate,
    ground_truth,
    model_values,
)
from opegym.estimators.models.calibrated import calibrated
from opegym.estimators.models.interactions import Interactions
from opegym.estimators.models.ridge import group_means


def dm(problem, **params):
    return estimate(problem, "dm", **params).value


def world(seed, rows=300, n_actions=4, kind="vectors", clicks=False):
    """(problem, each row's mean reward of each action). Both policies are unrelated to the rewards."""
    rng = np.random.default_rng(seed)
    state = rng.integers(5, size=rows)
    x = rng.normal(size=(rows, 3)) if kind != "states" else np.eye(5, 3)[state]
    e = rng.normal(size=(n_actions, 2))
    means = x @ rng.normal(size=(3, 2)) @ e.T
    pi, mu = rng.dirichlet(np.full(n_actions, 2), (2, rows))
    action = (mu.cumsum(axis=1) < rng.random((rows, 1))).sum(axis=1)
    reward = means[np.arange(rows), action] + 0.3 * rng.normal(size=rows)
    log = Log.from_arrays(
        obs=state if kind == "states" else x, action=action, reward=reward > 0 if clicks else reward
    )
    return Problem(log, pi, behavior=mu, embeddings=e if kind == "embeddings" else None), means


KINDS = st.sampled_from(["vectors", "states", "embeddings"])


def test_a_perfect_policy_on_digits():
    x, y = load_digits(return_X_y=True)
    action = np.random.default_rng(0).integers(10, size=len(y))
    problem = Problem(Log.from_arrays(obs=x, action=action, reward=1.0 * (action == y)), np.eye(10)[y])
    assert dm(problem) > 0.95 and dm(problem, model="ridge") < 0.2


@pytest.mark.parametrize(("kind", "n_actions"), [("vectors", 4), ("states", 4), ("embeddings", 200)])
def test_it_learns_how_context_and_action_interact(kind, n_actions):
    problem, means = world(0, 900, n_actions, kind)
    logged = means[np.arange(900), problem.log.action]
    assert np.mean((model_values(problem).q - logged) ** 2) < 0.05 * logged.var()
    assert np.mean((model_values(problem, "ridge").q - logged) ** 2) > 0.3 * logged.var()
    assert dm(problem) == pytest.approx(problem.pi.expect(means).mean(), abs=0.05)


@given(st.integers(0, 10**6), KINDS, st.booleans(), st.floats(-1e3, 1e3), st.floats(0.01, 100))
def test_it_follows_a_change_of_the_rewards_units(seed, kind, clicks, shift, scale):
    problem, _ = world(seed, 90, kind=kind, clicks=clicks)
    moved = problem.replace(log=problem.log.replace(reward=scale * problem.log.reward + shift))
    assert (dm(moved) - shift) / scale == pytest.approx(dm(problem), abs=1e-5)


@pytest.mark.parametrize("kind", ["vectors", "states", "embeddings"])
@pytest.mark.parametrize("clicks", [False, True])
def test_v_is_the_targets_mean_of_q_as_dr_needs(kind, clicks):
    problem, _ = world(1, kind=kind, clicks=clicks)
    train, test = problem.take(np.arange(200)), problem.take(np.arange(200, 300))
    pi, mu = test.pi.dense(slice(None)), test.mu.dense(slice(None))

    def q(action):
        log = test.log.replace(action=np.full(100, action), propensity=None)
        return calibrated(train, Problem(log, pi, behavior=mu, embeddings=test.embeddings)).q

    assert calibrated(train, test).v == pytest.approx(sum(pi[:, a] * q(a) for a in range(4)))


def test_a_held_out_mean_does_not_give_the_rows_reward_away():
    """Within an action, the mean of the other rows falls as a row's own reward rises."""
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=400)
    log = Log.from_arrays(action=action, reward=action + rng.normal(size=400))
    assert dm(Problem(log, TabularPolicy([0.1, 0.9]))) == pytest.approx(0.9, abs=0.15)
    group, y = np.array([0, 0, 0, 1, 1, 1]), np.array([1, 2, 3, -1, -2, -3.0])
    noise, signal = 1, (24 - 2) / 6
    expected = signal * (np.bincount(group, y)[group] - y) / (2 * signal + noise)
    assert group_means(group, y, 2).held_out == pytest.approx(expected)


def test_held_out_predictions_err_as_much_as_new_ones():
    problem, _ = world(2, 1200, 30)
    train, test = problem.take(np.arange(600)), problem.take(np.arange(600, 1200))
    model = Interactions(train, test)
    on_new_rows = np.mean((model(np.arange(600), test.log.action) - test.log.reward) ** 2)
    assert np.mean((model.held_out - train.log.reward) ** 2) == pytest.approx(on_new_rows, rel=0.3)


def test_the_influence_gives_the_spread_of_dm():
    def problem(seed):
        rng = np.random.default_rng(seed)
        action = 1 * (rng.random(3000) < 0.2)
        log = Log.from_arrays(action=action, reward=rng.random(3000) < 0.2 + 0.5 * action)
        return Problem(log, TabularPolicy([0.1, 0.9]))

    exact = np.sqrt((0.9**2 * 0.21 / 0.2 + 0.1**2 * 0.16 / 0.8) / 3000)
    errors = [model_values(problem(seed)).influence().std() / np.sqrt(3000) for seed in range(5)]
    assert np.mean(errors) == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize("model", [None, "ridge-products", "fqe", Ridge()])
def test_a_missing_feature_is_seen_to_be_missing(model):
    rng = np.random.default_rng(0)
    missing = rng.random(600) < 0.3
    obs = np.column_stack([np.where(missing, np.nan, rng.normal(size=600)), rng.normal(size=600)])
    log = Log.from_arrays(obs=obs, action=rng.integers(2, size=600), reward=1.0 * missing)
    assert np.abs(model_values(Problem(log, UniformPolicy(2)), model).v - missing).mean() < 0.03


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(0, 1)), min_size=2, max_size=9),
    KINDS,
)
def test_any_tiny_log_has_finite_values(rows, kind):
    state, action, reward = np.array(rows).T
    obs = state if kind == "states" else np.column_stack([state / 3, 0 * state])
    log = Log.from_arrays(obs=obs, action=action, reward=reward)
    embeddings = np.eye(3) if kind == "embeddings" else None
    problem = Problem(log, TabularPolicy([0, 0.4, 0.6]), behavior=UniformPolicy(3), embeddings=embeddings)
    assert np.isfinite([dm(problem), *model_values(problem).influence()]).all()


@pytest.mark.parametrize("model", [None, "table"])
def test_memory_is_not_rows_times_actions(model):
    rng = np.random.default_rng(0)
    log = Log.from_arrays(
        obs=np.arange(2000) // 2, action=rng.integers(10**5, size=2000), reward=rng.random(2000)
    )
    problem = Problem(log.replace(n_actions=10**5), UniformPolicy(10**5))
    dm(problem.take(np.arange(1000)), model=model)  # loads what it needs
    tracemalloc.start()
    value = dm(problem, model=model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert value == pytest.approx(0.5, abs=0.03) and peak < 12e6


@pytest.mark.parametrize("doses", [1, 3])
def test_continuous_actions(doses):
    env = gymnasium.make("opegym/Dosing-v0", doses=doses, world_seed=3)
    gain = env.unwrapped.world.best_gain.T
    log = collect(env, GaussianPolicy(lambda x: 0.5 * x @ gain, 1.0), 3000, seed=0)
    for target in (
        DeterministicPolicy(lambda x: 0.9 * x @ gain),
        GaussianPolicy(lambda x: 0.2 * x @ gain, 0.5),
    ):
        assert dm(Problem(log, target)) == pytest.approx(ground_truth(env, target).value, abs=0.06)


@pytest.mark.parametrize("embedded", [False, True])
@pytest.mark.parametrize("width", [100, 600])
def test_more_features_than_rows(width, embedded):
    rng = np.random.default_rng(0)
    log = Log.from_arrays(
        obs=rng.normal(size=(90, width)), action=rng.integers(2, size=90), reward=rng.random(90)
    )
    values = model_values(
        Problem(log, UniformPolicy(2), embeddings=rng.normal(size=(2, 40)) if embedded else None)
    )
    assert np.abs(values.v - 0.5).mean() < 0.1
