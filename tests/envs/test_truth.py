import math

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opegym import (
    EpsilonGreedyPolicy,
    InputError,
    SoftmaxPolicy,
    TabularEnv,
    TabularPolicy,
    UniformPolicy,
    action_values,
    collect,
    ground_truth,
)


def make(name, **arguments):
    return gym.make(f"opegym/{name}-v0", **arguments)


def coin(p):
    return TabularPolicy([p, 1 - p])


DENSE = sum(0.98**t for t in range(16))


@pytest.mark.parametrize(
    ("name", "arguments", "policy", "question", "value"),
    [
        ("TwoStep", {}, coin(0.8), {}, 1.6),
        ("TwoStep", {"horizon": 256}, coin(0.8), {}, 204.8),
        ("TwoStep", {"horizon": 5}, coin(0.8), {"horizon": 3}, 2.4),
        ("TwoStep", {"horizon": 5}, coin(0.8), {"gamma": 0}, 0.8),
        ("LeftRight", {}, coin(0.5), {}, 2),
        ("TwoStateLoop", {}, UniformPolicy(1), {"gamma": 0.9}, 4.736842),
        ("CautiousAggressive", {}, coin(0), {"gamma": 0.9}, -50),
        ("CautiousAggressive", {}, coin(1), {"gamma": 0.9, "horizon": 3}, -2.71),
        ("Graph", {"horizon": 16}, coin(0.8), {"gamma": 0.98}, 0.6 * DENSE),
        ("Graph", {"horizon": 16, "aliased": True}, coin(0.8), {"gamma": 0.98}, 0.6 * DENSE),
        (
            "Graph",
            {"horizon": 16, "stochastic": True, "noisy": True},
            coin(0.8),
            {"gamma": 0.98},
            0.3 * DENSE,
        ),
        ("Graph", {"sparse": True}, coin(0.8), {"gamma": 0.98}, 0.6 * 0.98**3),
        ("ModelWin", {}, TabularPolicy([[0.27, 0.73], [0.5, 0.5], [0.5, 0.5]]), {}, 0.92),
        ("ModelWin", {}, coin(0.27), {"gamma": 0.5, "horizon": math.inf}, 0.092 / 0.75),
        ("ModelFail", {}, coin(0.12), {}, -0.76),
        ("Circle", {}, coin(0.3), {"horizon": 10}, 3),
        ("Circle", {"n_states": 3001}, coin(0.3), {"gamma": 0.9}, 3),
    ],
)
def test_closed_forms(name, arguments, policy, question, value):
    env = make(name, **arguments)
    exact = ground_truth(env, policy, **question)
    assert (exact.value, exact.stderr, exact.exact) == (pytest.approx(value, abs=1e-6), 0, True)
    sampled = ground_truth(env, policy, method="monte-carlo", episodes=2000, **question)
    assert not sampled.exact
    assert abs(sampled.value - value) <= 4 * sampled.stderr + 1e-6


@pytest.mark.parametrize(
    ("stochastic", "epsilon", "value"),
    [(False, 0.1, 0.611761), (False, 0.6, -0.598096), (True, 0.1, 0.312958), (True, 0.6, -0.812529)],
)
def test_gridworld_values(stochastic, epsilon, value):
    env = make("Gridworld", stochastic=stochastic)
    policy = EpsilonGreedyPolicy(np.eye(4)[env.unwrapped.world.reference], epsilon)
    assert ground_truth(env, policy, gamma=0.98).value == pytest.approx(value, abs=1e-6)


def test_the_standard_error_is_the_returns_own():
    truth = ground_truth(make("TwoStep"), coin(0.8), method="monte-carlo")
    assert truth.stderr == pytest.approx((2 * 0.16 / 10_000) ** 0.5, rel=0.05)


@pytest.mark.parametrize(
    ("name", "options", "horizon"),
    [("FrozenLake-v1", {}, 10), ("CliffWalking-v1", {"is_slippery": True}, 10), ("Taxi-v4", {}, 10)],
)
def test_toy_text_tables_agree_with_stepping(name, options, horizon):
    env = gym.make(name, **options)
    policy = EpsilonGreedyPolicy(action_values(env, 0.9), 0.2)
    exact, stepped = (ground_truth(e, policy, horizon=horizon, episodes=700) for e in (env, gym.Wrapper(env)))
    assert (exact.exact, stepped.exact) == (True, False)
    assert abs(exact.value - stepped.value) < 4 * stepped.stderr


def test_the_best_cliff_walk_takes_thirteen_steps():
    env = gym.make("CliffWalking-v1")
    assert ground_truth(env, EpsilonGreedyPolicy(action_values(env), 0)).value == pytest.approx(-13)


def test_a_table_that_may_be_untrue_is_not_used():
    paid = gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda _: 7.0)
    assert ground_truth(paid, UniformPolicy(4), horizon=1, episodes=5).value == 7
    fickle = gym.make("Taxi-v4", fickle_passenger=True)
    assert not ground_truth(fickle, UniformPolicy(6), episodes=2).exact
    with pytest.raises(InputError, match="no model"):
        ground_truth(fickle, UniformPolicy(6), method="exact")


def test_an_edited_table_is_read_again():
    env, left = gym.make("FrozenLake-v1", is_slippery=False), TabularPolicy([1, 0, 0, 0])
    assert ground_truth(env, left).value == 0
    env.unwrapped.P[0][0] = [(1.0, 0, 5.0, True)]
    assert ground_truth(env, left).value == 5


@pytest.mark.parametrize(("horizon", "value"), [(None, 4), (2, 2), (9, 9), (math.inf, 12)])
def test_a_horizon_replaces_the_time_limit(horizon, value):
    env = make("TwoStep", horizon=12, max_episode_steps=4)
    for form in (env, gym.Wrapper(env)):
        assert ground_truth(form, coin(1), horizon=horizon, episodes=3).value == pytest.approx(value)


def test_an_endless_policy_has_a_value_if_it_stops_earning():
    stuck = TabularPolicy([0, 0, 0, 1])  # up, along the top row for ever
    assert ground_truth(gym.make("FrozenLake-v1"), stuck, horizon=math.inf).value == 0


@pytest.mark.parametrize("kind", [SoftmaxPolicy, EpsilonGreedyPolicy])
@pytest.mark.parametrize("share", [0, 0.5])
def test_bandit_truth_is_the_expected_reward_on_the_sampled_contexts(kind, share):
    env = make("LatentTopic", n_actions=200)
    policy = kind(action_values(env), 0.5)
    policy = policy.deficient(share) if share else policy
    obs = collect(env, policy, 6000, seed=3).obs
    values = (policy.probs(obs) * action_values(env)(obs)).sum(axis=1, dtype=float)
    truth = ground_truth(env, policy, episodes=6000, seed=3)
    assert (truth.value, truth.stderr) == pytest.approx((values.mean(), values.std(ddof=1) / 6000**0.5), 1e-5)


def paths(world, pi, mu, state, steps):
    """Every episode from `state`: (probability under mu, [(state, action, ratio, reward), ...])."""
    for action, k in np.ndindex(world.prob.shape[1:]):
        cell = state, action, k
        step = state, action, pi[state, action] / mu[state, action], world.reward[cell]
        over = steps == 1 or world.done[cell]
        for p, rest in [(1, [])] if over else paths(world, pi, mu, world.next_state[cell], steps - 1):
            yield mu[state, action] * world.prob[cell] * p, [step, *rest]


@given(seed=st.integers(0, 999), gamma=st.sampled_from([0.7, 1]), termination=st.sampled_from([0, 0.3]))
def test_truth_and_variance_bounds_by_enumeration(seed, gamma, termination):
    """With the true Q, DR has the tree variance; with the true marginal ratios too, the DAG variance."""
    env = make("RandomMDP", n_states=2, branching=2, termination=termination, world_seed=seed)
    world, (pi, mu) = env.unwrapped.world, np.random.default_rng(seed).dirichlet([2, 2], (2, 2))
    episodes = [(p / 2, steps) for state in (0, 1) for p, steps in paths(world, pi, mu, state, 3)]
    d_mu, d_pi, q = np.zeros((3, 3, 2, 2))
    for p, steps in episodes:
        weights = np.cumprod([step[2] for step in steps])
        for t, (s, a, _, _) in enumerate(steps):
            d_mu[t, s, a] += p
            d_pi[t, s, a] += p * weights[t]
            q[t, s, a] += p * sum(gamma**k * weights[t + k] * x[3] for k, x in enumerate(steps[t:]))
    q /= np.maximum(d_pi, 1e-300)
    v = (q * pi).sum(axis=2)
    value = ground_truth(env, TabularPolicy(pi), gamma=gamma, horizon=3).value
    assert value == pytest.approx(v[0].mean())

    variance = {"tree": 0, "dag": 0}
    for p, steps in episodes:
        t, (s, a, ratio, reward) = np.arange(len(steps)), map(np.array, zip(*steps, strict=True))
        errors = gamma**t * (reward + gamma * np.append(v[t, s][1:], 0) - q[t, s, a])
        variance["tree"] += p * (v[0, s[0]] + np.cumprod(ratio) @ errors - value) ** 2
        variance["dag"] += p * (v[0, s[0]] + d_pi[t, s, a] / d_mu[t, s, a] @ errors - value) ** 2
    bounds = world.variance_bounds(TabularPolicy(pi), TabularPolicy(mu), gamma, 3)
    assert bounds == pytest.approx(variance)
    assert bounds["dag"] <= bounds["tree"] + 1e-12


def test_variance_bounds_of_known_cases():
    left_right = make("LeftRight").unwrapped.world
    assert left_right.variance_bounds(coin(0.5), coin(0.9), 1, math.inf)["tree"] == pytest.approx(2.5)
    assert left_right.variance_bounds(coin(0.5), coin(1), 1, math.inf)["dag"] == math.inf
    noisy = make("TwoStep", horizon=3, reward_noise=1).unwrapped.world
    expected = {"tree": 1.36 + 1.36**2 + 1.36**3, "dag": 3 * 1.36}
    assert noisy.variance_bounds(coin(0.8), coin(0.5), 1, math.inf) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "gamma < 1"),
        ({"method": "monte-carlo"}, "gamma < 1"),
        ({"method": "montecarlo"}, "did you mean 'monte-carlo'"),
        ({"gamma": 1.1}, "gamma"),
        ({"horizon": 0}, "horizon"),
    ],
)
def test_bad_questions_are_named(options, message):
    with pytest.raises(InputError, match=message):
        ground_truth(make("Circle"), coin(0.5), **options)


def test_values_that_grow_for_ever_are_refused():
    env = TabularEnv(1, 0, [[[1], [0]]], [[[False], [True]]])
    with pytest.raises(InputError, match="do not settle"):
        action_values(env)
