from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from opegym import (
    GaussianPolicy,
    InputError,
    SoftmaxPolicy,
    TabularPolicy,
    UniformPolicy,
    action_values,
    collect,
)
from opegym.envs import recording, world

COIN = TabularPolicy([0.5, 0.5])


class Counter(gym.Env):
    """Counts 0, 1, 2 (end) from `first`, and pays the action's name."""

    def __init__(self, first=0):
        self.first = first
        self.observation_space = gym.spaces.Discrete(3, start=first)
        self.action_space = gym.spaces.Discrete(3, start=first)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.first, {}

    def step(self, action):
        assert action in self.action_space
        self.count += 1
        return self.first + self.count, float(action), self.count == 2, False, {}


def in_form(form, make):
    return make() if form == "single" else SyncVectorEnv([make] * 3, autoreset_mode=form)


forms = pytest.mark.parametrize("form", ["single", *AutoresetMode])


@forms
@pytest.mark.parametrize("first", [0, -1])
def test_no_reset_is_logged_and_ids_are_not_positions(form, first):
    policy = TabularPolicy([[0.25, 0.75, 0], [0, 0, 1], [1, 0, 0]])
    log = collect(in_form(form, partial(Counter, first)), policy, 20)
    assert (log.obs.tolist(), log.next_obs.tolist()) == ([0, 1] * 20, [1, 2] * 20)
    assert log.terminated.tolist() == [False, True] * 20
    assert not log.truncated.any()
    np.testing.assert_array_equal(log.propensity, policy.probs(log.obs)[np.arange(40), log.action])
    np.testing.assert_array_equal(log.reward, log.labels[log.action] if first else log.action)


@forms
@pytest.mark.parametrize(
    ("limit", "max_steps", "length", "finished"), [(2, None, 2, True), (1, None, 1, False), (5, 1, 1, False)]
)
def test_termination_is_kept_apart_from_truncation(form, limit, max_steps, length, finished):
    env = in_form(form, lambda: gym.wrappers.TimeLimit(Counter(), limit))
    log = collect(env, UniformPolicy(3), 7, max_steps=max_steps)
    assert (log.lengths.tolist(), log.time_limit) == ([length] * 7, limit)
    assert log.finished.tolist() == [finished] * 7
    assert log.timed_out.all()
    assert log.next_obs[-1] == length


@pytest.mark.parametrize(("limit", "finished"), [(3, True), (2, False)])
def test_tabular_flags_at_the_time_limit(limit, finished):
    log = collect(gym.make("opegym/TwoStep-v0", horizon=3, max_episode_steps=limit), COIN, 5)
    assert (log.finished.tolist(), log.timed_out.tolist()) == ([finished] * 5, [True] * 5)


ENVS = {
    "tabular": lambda: gym.make("opegym/Graph-v0", stochastic=True, noisy=True),
    "bandit": lambda: gym.make("opegym/LatentTopic-v0", n_actions=2),
    "cartpole": lambda: gym.make("CartPole-v1"),
    "blackjack": lambda: gym.make("Blackjack-v1"),
    "sync": lambda: gym.make_vec("Blackjack-v1", 4, vectorization_mode="sync"),
    "native": lambda: gym.make_vec("CartPole-v1", 16, vectorization_mode="vector_entry_point"),
}


@pytest.mark.parametrize("name", ENVS)
def test_one_seed_gives_one_log_and_seeds_are_independent(name):
    env = ENVS[name]()
    first, other, again = (collect(env, COIN, 400, seed=seed, max_steps=12) for seed in (0, 1, 0))
    for column in ("obs", "action", "reward", "starts"):
        np.testing.assert_array_equal(getattr(first, column), getattr(again, column))
    for a, b in [(first, other), (other, first)]:
        for shift in (0, 1):
            assert abs((a.action[:399] == b.action[shift : 399 + shift]).mean() - 0.5) < 0.1
    going_on = np.flatnonzero(~first.terminated & ~first.truncated)
    if name != "bandit":
        np.testing.assert_array_equal(first.next_obs[going_on], first.obs[going_on + 1])


def test_async_copies_give_the_log_of_sync_copies():
    makers = [partial(gym.make, "CartPole-v1", max_episode_steps=15)] * 2
    env = AsyncVectorEnv(makers)
    try:
        log = collect(env, COIN, 20)
    finally:
        env.close()
    np.testing.assert_array_equal(log.next_obs, collect(SyncVectorEnv(makers), COIN, 20).next_obs)
    assert log.time_limit == 15


def test_vector_logs_do_not_favour_short_episodes():
    env = gym.make_vec("opegym/RandomMDP-v0", 2000, termination=0.2)
    assert collect(gym.vector.VectorWrapper(env), COIN, 2000).lengths.mean() == pytest.approx(5, abs=0.4)


@forms
def test_observations_that_are_reused_or_nested_are_copied_flat(form):
    buffer = np.zeros(1, np.float32)

    def nested(count):
        buffer[:] = count
        return {"count": buffer}

    space = gym.spaces.Dict(count=gym.spaces.Box(0, 2, (1,)))
    env = in_form(form, lambda: gym.wrappers.TransformObservation(Counter(), nested, space))
    assert collect(env, UniformPolicy(3), 3).obs.tolist() == [[0], [1]] * 3


@pytest.mark.parametrize("name", ["blackjack", "sync"])
def test_a_function_sees_blackjack_hands(name):
    log = collect(ENVS[name](), lambda hand: [0.9, 0.1] if hand[0] >= 17 else [0.2, 0.8], 300)
    expected = np.where(log.obs[:, 0] >= 17, 0.9 - 0.8 * log.action, 0.2 + 0.6 * log.action)
    np.testing.assert_allclose(log.propensity, expected)


def test_bandit_logs_hold_the_policy_and_the_table():
    env = gym.make("opegym/LatentTopic-v0", n_actions=300)
    policy = SoftmaxPolicy(action_values(env), 3)
    log = collect(env, policy, 1000)
    logged = np.arange(1000), log.action
    np.testing.assert_allclose(log.propensity, policy.probs(log.obs)[logged], rtol=1e-6)
    np.testing.assert_allclose(log.reward, action_values(env)(log.obs)[logged], atol=2e-5)


@forms
def test_an_endless_foreign_environment_is_refused(form, monkeypatch):
    monkeypatch.setattr(recording, "LONGEST_EPISODE", 50)
    env = in_form(form, lambda: gym.Wrapper(gym.make("opegym/Circle-v0")))
    with pytest.raises(InputError, match="max_steps"):
        collect(env, COIN, 2)
    assert collect(env, COIN, 5, max_steps=4).lengths.tolist() == [4] * 5


@pytest.mark.parametrize(
    ("env", "policy", "options", "message"),
    [
        ("opegym/TwoStep-v0", COIN, {"episodes": 0}, "episodes"),
        ("opegym/TwoStep-v0", COIN, {"episodes": 10**12}, "limit"),
        ("opegym/TwoStep-v0", COIN, {"seed": -1}, "seed"),
        ("opegym/TwoStep-v0", COIN, {"max_steps": 1.5}, "max_steps"),
        ("opegym/TwoStep-v0", [0.5, 0.5], {}, "TabularPolicy"),
        ("opegym/TwoStep-v0", UniformPolicy(3), {}, "has 3 actions"),
        ("opegym/LatentTopic-v0", COIN, {}, "has 2 actions"),
        ("opegym/LatentTopic-v0", UniformPolicy(2000), {"episodes": 2 * 10**8}, "limit"),
        ("opegym/Circle-v0", COIN, {}, "max_steps"),
        ("opegym/Circle-v0", COIN, {"max_steps": 10**8}, "limit"),
        ("CliffWalking-v1", TabularPolicy([1, 0, 0, 0]), {}, "max_steps"),
        ("CartPole-v1", UniformPolicy(3), {}, "has 3 actions"),
        ("CartPole-v1", TabularPolicy(np.eye(2)), {}, "state numbers"),
        ("CartPole-v1", lambda x: [0.5, 0.5] if abs(x[2]) < 0.1 else [0.5, 0.4], {}, "sum to 0.9"),
        ("Pendulum-v1", COIN, {}, "continuous"),
    ],
)
def test_bad_input_is_named(env, policy, options, message):
    with pytest.raises(InputError, match=message):
        collect(gym.make(env), policy, **options)


def test_a_batch_of_endless_episodes_is_refused_before_it_fills_memory(monkeypatch):
    monkeypatch.setattr(world, "ENDLESS_ROWS", 5000)
    with pytest.raises(InputError, match="after 6 steps.*max_steps"):
        collect(gym.make("opegym/LQG-v0", max_episode_steps=-1), GaussianPolicy(lambda obs: -obs[:, :1], 0.1))


def test_an_id_is_not_an_environment():
    with pytest.raises(InputError, match="gymnasium.make"):
        collect("CartPole-v1", COIN)
