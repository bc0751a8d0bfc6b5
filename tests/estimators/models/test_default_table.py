"""The table with a prior, its memory of actions, and its influence terms."""

import math

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opegym import (
    InputError,
    Log,
    Problem,
    TabularPolicy,
    UniformPolicy,
    collect,
    estimate,
    ground_truth,
    model_values,
)
from opegym.benchmarks.studies.standard_worlds import corridor
from opegym.estimators.models.markov import counts, q_models
from opegym.estimators.models.markov.memory import actions_to_remember

seeds = st.integers(0, 10**6)


def value(problem, name, **params):
    return estimate(problem, name, **params).value


def sparse_problem(seed, horizon=6, episodes=12, max_steps=6, n_states=30):
    """A task of fixed length, most of whose pairs the log lacks."""
    rng = np.random.default_rng(seed)
    env = gymnasium.make(
        "opegym/RandomMDP-v0", n_states=n_states, n_actions=3, reward_noise=0.3, world_seed=seed
    )
    behavior, target = (TabularPolicy(rng.dirichlet([1, 1, 1], n_states)) for _ in range(2))
    log = collect(env, behavior, episodes, max_steps=max_steps, seed=seed)
    return Problem(log, target, gamma=0.9, horizon=horizon)


@settings(max_examples=8)
@given(seeds, st.sampled_from([1, 6, 20, math.inf]), st.floats(-1e3, 1e3))
def test_shifting_the_rewards_shifts_each_estimate(seed, horizon, shift):
    problem = sparse_problem(seed, horizon)
    shifted = problem.replace(log=problem.log.replace(reward=problem.log.reward + shift))
    for name in "dm", "wdr", "fqe", "model-based", "lstdq", "dualdice", "retrace", "tree-backup":
        moved = value(shifted, name) - value(problem, name)
        assert moved == pytest.approx(shift * problem.discounted_steps(), rel=1e-6, abs=1e-4), name


def test_the_textbook_rule_values_an_unseen_pair_at_0():
    log = Log.from_arrays(action=[0] * 6, reward=[5] * 6, episode=[0, 0, 1, 1, 2, 2], n_actions=2)
    problem = Problem(log, TabularPolicy([0.5, 0.5]))
    assert value(problem, "fqe", unseen="zero") == pytest.approx(2.5 + 1.25)
    assert value(problem, "dm", model="textbook") == pytest.approx(2.5 + 1.25)
    assert value(problem, "fqe") == pytest.approx(10) == value(problem, "dm")
    with pytest.raises(InputError, match="did you mean 'zero'"):
        value(problem, "fqe", unseen="zeros")


def test_taxi_on_policy():
    env, uniform = gymnasium.make("Taxi-v4"), UniformPolicy(6)
    problem = Problem(collect(env, uniform, 50, seed=0), uniform)
    assert [value(problem, "fqe"), value(problem, "dm")] == pytest.approx([-771.09] * 2, rel=0.05)


def test_a_safe_action_does_not_borrow_a_risky_ones_falls():
    env, target = corridor(length=30), TabularPolicy([0.95, 0.05])
    problem = Problem(collect(env, TabularPolicy([0.6, 0.4]), 500, seed=0), target)
    assert value(problem, "dm") == pytest.approx(ground_truth(env, target).value, abs=0.03)


def test_a_new_start_is_worth_what_the_other_starts_are():
    """Each episode has a start of its own, and then pays 1 three times."""
    obs = np.column_stack([10 + np.arange(30), np.tile([1, 2, 3], (30, 1))]).ravel()
    log = Log.from_arrays(
        obs=obs, action=0 * obs, reward=1.0 * (obs < 10), episode=np.arange(120) // 4, time_limit=9
    )
    assert value(Problem(log, UniformPolicy(1)), "dm") == pytest.approx(3, abs=0.01)


@settings(max_examples=10)
@given(seeds, st.sampled_from([6, math.inf]))
def test_sparse_and_dense_tables_agree_and_v_is_the_mean_of_q(seed, horizon):
    problem = sparse_problem(seed, horizon)
    train, test = problem.take(np.arange(8)), problem.take(np.arange(8, 12))
    dense = q_models.fqe(train, test).values()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counts, "MOST_DENSE_CELLS", 0)
        assert q_models.fqe(train, test).values().q == pytest.approx(dense.q)
    played = [test.replace(log=test.log.replace(action=0 * test.log.action + a)) for a in range(3)]
    q = np.column_stack([q_models.fqe(train, other).values().q for other in played])
    assert dense.v == pytest.approx(test.pi.expect(q))


@pytest.mark.parametrize("name", ["fqe", "retrace"])
def test_the_influence_is_the_effect_of_counting_an_episode_twice(name):
    env = gymnasium.make("opegym/RandomMDP-v0", n_states=3, reward_noise=0.3)
    problem = Problem(
        collect(env, UniformPolicy(2), 400, max_steps=6, seed=0), TabularPolicy([0.8, 0.2]), gamma=0.9
    )
    result = estimate(problem, name)
    twice = [value(problem.take(np.append(np.arange(400), i)), name) for i in range(8)]
    terms = result.influence() - result.influence().mean()
    assert 401 * (np.array(twice) - result.value) == pytest.approx(terms[:8], abs=0.1 * terms.std())
    assert model_values(problem, name).influence().std() == pytest.approx(terms.std(), rel=0.1)


def test_the_default_remembers_an_action_that_sets_a_hidden_state():
    log = collect(gymnasium.make("opegym/ModelFail-v0"), TabularPolicy([0.7, 0.3]), 300, seed=0)
    problem = Problem(log, TabularPolicy([0.12, 0.88]))
    assert value(problem, "dm") == pytest.approx(-0.76, abs=1e-3)
    assert value(problem, "dm", model="fqe") > 0


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_the_memory_reaches_as_far_as_the_reward_does(lag):
    rng = np.random.default_rng(lag)
    action = rng.integers(2, size=(200, 8))
    reward = np.pad(action, [(0, 0), (lag, 0)])[:, :8] + 0.1 * rng.normal(size=action.shape)
    episode = np.arange(1600) // 8
    log = Log.from_arrays(
        action=action.ravel(), reward=reward.ravel(), episode=episode, terminated=0 * episode
    )
    problem = Problem(log, TabularPolicy([0.1, 0.9]), gamma=0.8)
    assert actions_to_remember(q_models.fqe(problem, problem)) == lag
    assert value(problem, "dm") == pytest.approx(0.9 * 0.8**lag / 0.2, rel=0.03)


def test_a_missing_state_is_a_state():
    obs = np.array([0, np.nan] * 6)
    log = Log.from_arrays(obs=obs, action=[0] * 12, reward=np.isnan(obs), episode=np.arange(12) // 2)
    assert model_values(Problem(log, UniformPolicy(1), gamma=0.5)).v == pytest.approx([0.5, 1] * 6)


def test_rewards_that_are_all_0():
    problem = sparse_problem(0, math.inf)
    assert value(problem.replace(log=problem.log.replace(reward=0 * problem.log.reward)), "dm") == 0


@pytest.mark.parametrize("name", ["dm", "fqe", "retrace"])
@pytest.mark.parametrize("unit", [1e-12, 1e15])
def test_the_rewards_unit_does_not_matter(name, unit):
    problem = sparse_problem(0)
    scaled = problem.replace(log=problem.log.replace(reward=unit * problem.log.reward))
    assert value(scaled, name) / unit == pytest.approx(value(problem, name), rel=1e-5)
