"""The exact MSE of importance sampling, against enumeration and closed forms."""

import math

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opegym
from opegym.envs.moments import exact_errors, world_moments


def episodes_of(world, pi, mu, gamma, horizon):
    """Every episode as (its chance under mu, W, G, the per-decision sum, and their noise variances)."""

    def go_on(state, t, chance, weight, gain, total, gain_noise, total_noise):
        for action, outcome in np.argwhere(mu[state, :, None] * world.prob[state] > 0):
            cell = state, action, outcome
            w = weight * pi[state, action] / mu[state, action]
            paid = gamma**t * world.reward[cell]
            noise = (gamma**t * world.reward_noise) ** 2
            now = (
                chance * mu[state, action] * world.prob[cell],
                w,
                gain + paid,
                total + w * paid,
                gain_noise + noise,
                total_noise + w**2 * noise,
            )
            if world.done[cell] or t + 1 == horizon:
                yield now
            else:
                yield from go_on(world.next_state[cell], t + 1, *now)

    starts = enumerate(world.first)
    return np.array([row for state, chance in starts for row in go_on(state, 0, chance, 1, 0, 0, 0, 0)]).T


@given(st.integers(0, 10**6), st.integers(1, 4), st.sampled_from([1, 0.7]), st.booleans())
def test_the_recursion_equals_enumeration(seed, horizon, gamma, deficient):
    rng = np.random.default_rng(seed)
    shape = (3, 2, 2)
    env = opegym.TabularEnv(
        prob=rng.dirichlet([1, 1], shape[:2]),
        next_state=rng.integers(3, size=shape),
        reward=rng.normal(size=shape),
        done=rng.random(shape) < 0.3,
        start=[0.5, 0.3, 0.2],
        reward_noise=0.5,
    )
    pi, mu = rng.dirichlet([1, 1], (2, 3))
    if deficient:
        mu[0] = [1, 0]
    policies = opegym.TabularPolicy(pi), opegym.TabularPolicy(mu)
    found = exact_errors(env, *policies, gamma=gamma, horizon=horizon, episodes=7)

    truth = opegym.ground_truth(env, policies[0], gamma=gamma, horizon=horizon).value
    chance, weight, gain, total, gain_noise, total_noise = episodes_of(env.world, pi, mu, gamma, horizon)
    for name, term, noise in ("is", weight * gain, weight**2 * gain_noise), ("pdis", total, total_noise):
        mean = chance @ term
        variance = chance @ (term**2 + noise) - mean**2
        assert found[f"exact_mse_{name}"] == pytest.approx((mean - truth) ** 2 + variance / 7)
    assert found["weight_second_moment"] == pytest.approx(chance @ weight**2)


def long_horizon(horizon):
    env = gymnasium.make("opegym/TwoStep-v0", horizon=horizon, reward_noise=1.0)
    policies = opegym.TabularPolicy([0.8, 0.2]), opegym.TabularPolicy([0.5, 0.5])
    return env, *policies


@pytest.mark.parametrize(("horizon", "mse"), [(16, 166), (256, 4.5e36)])
def test_the_error_that_seeds_miss_at_long_horizons(horizon, mse):
    found = exact_errors(*long_horizon(horizon), episodes=200)
    assert found["exact_mse_is"] == pytest.approx(mse, rel=0.02)
    assert found["weight_second_moment"] == pytest.approx(1.36**horizon)
    assert found["episodes_to_measure"] > 200 * 50


def test_moments_past_the_largest_float_are_kept_in_logs():
    moments = world_moments(*long_horizon(3000))
    assert moments.log_weights[2] == pytest.approx(3000 * math.log(1.36))
    assert moments.estimators["pdis"].mse(200) == math.inf


@pytest.mark.parametrize(("stay", "moment"), [(0.6, 0.32 / (1 - 0.72)), (0.9, math.inf)])
def test_without_a_horizon_the_weights_moment_is_a_geometric_series(stay, moment):
    env = opegym.TabularEnv(prob=1, next_state=0, reward=1, done=[[[False], [True]]])
    policies = opegym.TabularPolicy([stay, 1 - stay]), opegym.TabularPolicy([0.5, 0.5])
    assert exact_errors(env, *policies, episodes=1)["weight_second_moment"] == pytest.approx(moment)


def test_an_environment_without_a_model_has_no_exact_error():
    policy = opegym.UniformPolicy(2)
    assert exact_errors(gymnasium.make("CartPole-v1"), policy, policy, episodes=10) == {}


def test_a_bandits_exact_mse_is_the_sum_over_its_contexts_and_actions():
    means = np.array([[1.0, 3.0, 5.0], [2.0, 0.0, 4.0]])
    pi = np.array([0.5, 0.3, 0.2])
    mu = np.array([0.1, 0.9, 0.0])
    env = opegym.BanditEnv(np.eye(2), means)
    found = exact_errors(env, opegym.TabularPolicy(pi), opegym.TabularPolicy(mu), episodes=10)
    terms = pi[:2] / mu[:2] * means[:, :2]
    mean = (terms @ mu[:2]).mean()
    variance = (terms**2 @ mu[:2]).mean() - mean**2
    assert found["exact_mse_pdis"] == pytest.approx((mean - (means @ pi).mean()) ** 2 + variance / 10)


def test_sampled_contexts_give_the_mse_that_many_logs_show(tmp_path):
    study = {"env": "opegym/LatentTopic-v0", "env_args": {"n_actions": 5, "reward_noise": 1.0}}
    study |= {"behavior": "uniform", "target": {"policy": "epsilon-greedy", "epsilon": 0.2}}
    study |= {"estimators": ["ips", "snips"], "episodes": 100, "seeds": 150, "truth_episodes": 20_000}
    ips, snips = opegym.run(study, tmp_path, jobs=1, report=False, progress=False).itertuples()
    assert ips.mse_low < ips.exact_mse < ips.mse_high < 1.8 * ips.mse_low
    assert not ips.mse_at_least and math.isnan(snips.exact_mse)


def test_a_study_marks_the_errors_that_its_seeds_miss(tmp_path):
    study = {"env": "opegym/TwoStep-v0", "env_args": {"reward_noise": 1.0}, "behavior": "uniform"}
    study |= {"target": {"policy": "tabular", "probs": [0.8, 0.2]}, "sweep": {"env_args.horizon": [2, 64]}}
    study |= {"estimators": ["is", "dr", "wpdis"], "episodes": 200, "seeds": 12, "truth_episodes": 10}
    summary = opegym.run(study, tmp_path, jobs=1, report=False, progress=False)
    assert summary.mse_at_least.tolist() == [False, False, False, True, True, False]
    assert (np.isinf(summary.mse_high) == summary.mse_at_least).all()
    assert summary.exact_mse[3] > 1e9 > summary.mse[3]
