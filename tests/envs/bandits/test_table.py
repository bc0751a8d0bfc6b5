import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from opegym import (
    BanditEnv,
    EpsilonGreedyPolicy,
    InputError,
    SoftmaxPolicy,
    UniformPolicy,
    action_values,
    collect,
    ground_truth,
)
from opegym.envs.truth import value_range

CONTEXTS = [[0.0, 1], [1, 0], [2, 2]]
MEANS = np.array([[0.1, 0.9], [0.6, 0.2], [0.5, 0.3]])


@given(seed=st.integers(0, 999), rows=st.integers(1, 20), n_actions=st.integers(1, 5))
def test_the_truth_is_the_mean_over_rows(seed, rows, n_actions):
    rng = np.random.default_rng(seed)
    contexts, means, weights = (rng.normal(size=s) for s in [(rows, 3), (rows, n_actions), (3, n_actions)])
    env, policy = BanditEnv(contexts, means), SoftmaxPolicy(lambda obs: obs @ weights)
    truth = ground_truth(env, policy)
    assert (truth.value, truth.exact) == (pytest.approx((policy.probs(contexts) * means).sum() / rows), True)
    assert value_range(env) == pytest.approx((means.min(axis=1).mean(), means.max(axis=1).mean()))


@pytest.mark.parametrize("options", [{}, {"binary": True}, {"reward_noise": 0.5}])
def test_rewards_have_the_stated_means_and_variances(options):
    env = BanditEnv(CONTEXTS, MEANS, **options)
    check_env(env, skip_render_check=True)
    log = collect(gym.vector.VectorWrapper(env.vector(4000)), UniformPolicy(2), 24_000)
    cell = 2 * env.world.find_rows(log.obs) + log.action
    rewards = [log.reward[cell == k] for k in range(6)]
    variances = np.broadcast_to(env.world.reward_variances(np.arange(3), MEANS), (3, 2))
    np.testing.assert_allclose([r.mean() for r in rewards], MEANS.ravel(), atol=0.03)
    np.testing.assert_allclose([r.var() for r in rewards], variances.ravel(), atol=0.03)


def test_without_replacement_each_pass_has_every_row():
    log = collect(BanditEnv(np.arange(50), np.ones((50, 2)), replace=False), UniformPolicy(2), 120)
    rows = log.obs[:, 0]
    assert sorted(rows[:50]) == sorted(rows[50:100]) == list(range(50))
    assert len(set(rows[100:])) == 20
    assert rows[:50].tolist() != rows[50:100].tolist()


def test_equal_contexts_share_their_action_values():
    env = BanditEnv([[0.0], [-0.0], [1]], MEANS)
    np.testing.assert_allclose(action_values(env)(np.array([[0.0], [1]])), [[0.35, 0.55], [0.5, 0.3]])
    with pytest.raises(InputError, match="row 1"):
        action_values(env)(np.array([[0.0], [7]]))


def test_the_users_arrays_are_copied():
    means = MEANS.copy()
    env = BanditEnv(CONTEXTS, means)
    means[:] = 0
    assert ground_truth(env, UniformPolicy(2)).value == pytest.approx(MEANS.mean())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"contexts": [[1.0]]}, "must be 3 rows"),
        ({"contexts": [[1.0], [np.nan], [2]]}, "contexts, row 1"),
        ({"mean_rewards": [1, 2, 3]}, "rows x actions"),
        ({"mean_rewards": 2 * MEANS, "binary": True}, "not a chance"),
        ({"embeddings": np.eye(3)}, "each of 2 actions"),
    ],
)
def test_bad_tables_are_named(change, message):
    with pytest.raises(InputError, match=message):
        BanditEnv(**{"contexts": CONTEXTS, "mean_rewards": MEANS} | change)


@pytest.mark.parametrize(("users", "items"), [(12, 30), (30, 12), (30_000, 50)])
def test_movielens_factors_are_the_svd_whichever_side_is_longer(tmp_path, users, items):
    rng = np.random.default_rng(0)
    likes = rng.random((users, items)) < (0.4 if users < 100 else 0.01)
    likes[np.arange(max(users, items)) % users, np.arange(max(users, items)) % items] = True
    (tmp_path / "u.data").write_text("".join(f"{u}\t{i}\t5\t0\n" for u, i in np.argwhere(likes)))
    factors = gym.make("opegym/MovieLens-v0", path=tmp_path, embedding_size=3).unwrapped.world.factors
    u, s, vt = np.linalg.svd(1.0 * likes, full_matrices=False)
    np.testing.assert_allclose(factors.users @ factors.items.T, u[:, :3] * s[:3] @ vt[:3], atol=1e-9)


def test_movielens_facts(data_dir):
    env = gym.make("opegym/MovieLens-v0")
    world = env.unwrapped.world
    assert (world.n_contexts, world.n_actions, world.liked.sum()) == (943, 1682, 55_375)
    assert world.factors[1][0] == pytest.approx(112.6259, abs=1e-4)
    assert (~world.embeddings.any(axis=1)).sum() == 235
    assert ((world.rewards == world.rewards.max(axis=1, keepdims=True)).sum(axis=1) > 1).sum() == 930
    target = EpsilonGreedyPolicy(action_values(env), 0.05)
    assert ground_truth(env, target).value == pytest.approx(0.952418, abs=1e-6)
    sampled = ground_truth(env, target, method="monte-carlo")
    assert abs(sampled.value - 0.952418) < 4 * sampled.stderr
