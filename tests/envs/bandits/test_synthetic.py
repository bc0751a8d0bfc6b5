import gymnasium as gym
import numpy as np
import pytest

import opegym
from opegym import InputError, UniformPolicy, action_values, collect, ground_truth

both = pytest.mark.parametrize("name", ["SyntheticBandit", "ActionEmbedding"])


def make(name, **arguments):
    return gym.make(f"opegym/{name}-v0", **arguments)


@both
def test_rewards_have_the_stated_means_and_variances(name):
    world = make(name, n_actions=4).unwrapped.world
    rng = np.random.default_rng(0)
    state, action = world.start(rng, 1), np.repeat(np.arange(4), 20_000)
    rewards = world.step(rng, state[0 * action], action).reward.reshape(4, -1)
    means = world.mean_rewards(state)
    assert (np.abs(rewards.mean(axis=1) - means[0]) < 4 * rewards.std(axis=1) / 20_000**0.5).all()
    np.testing.assert_allclose(rewards.var(axis=1), world.reward_variances(state, means)[0], rtol=0.1)


@both
def test_the_world_is_the_same_for_every_log_batch_and_number_of_actions(name):
    env = make(name, n_actions=8)
    first = collect(env, UniformPolicy(8), 500, seed=0)
    table = action_values(env)(first.obs)
    second = collect(env, UniformPolicy(8), 500, seed=1)
    assert (first.action == second.action).mean() < 0.2
    np.testing.assert_allclose(action_values(env)(first.obs[:1]), table[:1])
    np.testing.assert_allclose(action_values(make(name, n_actions=20))(first.obs)[:, :8], table)
    assert not np.allclose(action_values(make(name, n_actions=8, world_seed=1))(first.obs), table)


@pytest.mark.parametrize("rate", [0.005, 0.3])
def test_the_click_rate_is_the_uniform_value(rate):
    truth = ground_truth(make("SyntheticBandit", click_rate=rate), UniformPolicy(10))
    assert abs(truth.value - rate) < 4 * truth.stderr < 0.05 * rate


def test_embedding_probs_are_the_logged_embeddings_frequencies():
    env = make("ActionEmbedding", n_actions=3, n_categories=2, hidden_dimensions=1)
    log = collect(env, UniformPolicy(3), 30_000)
    counts = np.bincount(4 * log.action + log.embedding, minlength=12).reshape(3, 4)
    frequencies = counts / counts.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(frequencies, env.unwrapped.embedding_probs, atol=0.02)


def test_mips_finds_the_truth_when_the_whole_embedding_is_logged():
    env = make("ActionEmbedding", n_actions=30, n_categories=3)
    target, behavior = opegym.EpsilonGreedyPolicy(action_values(env)), UniformPolicy(30)
    log = collect(env, behavior, 20_000)
    problem = opegym.Problem(log, target, behavior=behavior, embedding_probs=env.unwrapped.embedding_probs)
    result = opegym.estimate(problem, "mips")
    assert abs(result.value - ground_truth(env, target).value) < 4 * result.stderr < 0.3


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("SyntheticBandit", {"click_rate": 0}, "click_rate"),
        ("ActionEmbedding", {"hidden_dimensions": 3}, "from 0 to 2"),
        ("ActionEmbedding", {"n_dimensions": 20}, "limit"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(InputError, match=message):
        make(name, **arguments)
