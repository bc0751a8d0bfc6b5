import gymnasium as gym
import numpy as np
import pytest

import opegym
from opegym import UniformPolicy


def latent(**arguments):
    return gym.make("opegym/LatentTopic-v0", **arguments).unwrapped


@pytest.mark.parametrize(("contexts", "n_actions"), [(1, 3), (6, 129), (9, 300)])
def test_the_reward_table_is_the_plain_network(contexts, n_actions):
    world = latent(n_actions=n_actions).world
    state = world.start(np.random.default_rng(0), contexts)
    network = world._network
    context, tiles, output = network.of_context, network.tiles, network.output
    actions = tiles.transpose(0, 2, 1).reshape(-1, 64)[:n_actions].astype(float)
    plain = np.maximum((state @ context)[:, None] + actions, 0) @ output
    np.testing.assert_allclose(world.mean_rewards(state), plain, atol=2e-5)


def test_a_context_has_the_same_rewards_in_any_block():
    world = latent().world
    state = world.start(np.random.default_rng(0), 9)
    alone = np.concatenate([world.mean_rewards(one[None]) for one in state])
    np.testing.assert_array_equal(world.mean_rewards(state), alone)


@pytest.mark.parametrize("options", [{}, {"sigmoid": True}, {"reward_noise": 0.5}, {"embedding_noise": 0.5}])
def test_sampled_rewards_average_to_the_table(options):
    world, rng = latent(n_actions=12, n_topics=3, **options).world, np.random.default_rng(0)
    state, action = world.start(rng, 1), np.repeat(np.arange(12), 4000)
    rewards = world.step(rng, state[0 * action], action).reward.reshape(12, -1)
    error = np.abs(rewards.mean(axis=1) - world.mean_rewards(state)[0])
    assert (error <= 4 * rewards.std(axis=1) / 4000**0.5 + 1e-5).all()


def test_embedding_probs_are_the_delivered_actions_frequencies():
    env = latent(n_actions=6, n_topics=2, embedding_noise=0.4)
    log = opegym.collect(env, UniformPolicy(6), 60_000)
    counts = np.bincount(6 * log.action + log.embedding, minlength=36).reshape(6, 6)
    np.testing.assert_allclose(
        counts / counts.sum(1, keepdims=True), env.embedding_probs.toarray(), atol=0.02
    )


def test_more_actions_extend_the_same_world():
    small, large, other = latent(n_actions=100), latent(), latent(n_actions=100, world_seed=1)
    obs = opegym.collect(large, UniformPolicy(2000), 200).obs
    table = opegym.action_values(large)(obs)
    np.testing.assert_array_equal(small.embeddings, large.embeddings[:100])
    np.testing.assert_allclose(opegym.action_values(small)(obs), table[:, :100], atol=1e-5)
    assert np.abs(opegym.action_values(other)(obs) - table[:, :100]).mean() > 0.5
    assert 1 < table.std(axis=1).mean() < 1.6
