"""Fitted values and occupancy ratios: worked numbers, reductions, and plain references."""

import math
import tracemalloc
from collections import defaultdict

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression

from opegym import (
    FourierFeatures,
    InputError,
    Log,
    NotApplicable,
    Problem,
    TabularPolicy,
    UniformPolicy,
    collect,
    estimate,
    ground_truth,
)
from opegym.benchmarks.studies.balance import lean
from opegym.estimators.models.markov import q_models
from opegym.estimators.models.markov.transitions import Transitions
from opegym.estimators.sequential import occupancy

ON_PAIRS = ["model-based", "fqe", "lstdq", "dualdice"]
STATIONARY = [*ON_PAIRS, "lstd", "state-ratio", "retrace", "tree-backup", "double-rl"]
ALL = [*STATIONARY, "marginal-is"]
ONLY = UniformPolicy(1)
seeds = st.integers(0, 10**6)
horizons = st.sampled_from([1, 2, 5, 40, math.inf])


def value(problem, name, **params):
    return estimate(problem, name, **params).value


def textbook(problem, name, **params):
    return value(problem, name, unseen="zero", **params)


def hot(obs):
    return np.eye(4)[obs]


def random_problem(seed, horizon=math.inf, episodes=12, max_steps=8, on_policy=False, gamma=0.8):
    """Four states; episodes of unequal lengths, of which some are cut."""
    rng = np.random.default_rng(seed)
    behavior, target = (TabularPolicy(rng.dirichlet([3, 3], 4)) for _ in range(2))
    env = gymnasium.make(
        "opegym/RandomMDP-v0", n_states=4, termination=0.2, reward_noise=1.0, world_seed=seed
    )
    log = collect(env, behavior, episodes=episodes, max_steps=max_steps, seed=seed)
    return Problem(log, behavior if on_policy else target, gamma=gamma, horizon=horizon)


def self_loop(steps=3, episodes=3, **columns):
    rows = steps * episodes
    ones, episode = np.ones(rows), np.arange(rows) // steps
    columns = {"terminated": 0 * ones, **columns}
    return Log.from_arrays(action=0 * ones, reward=ones, propensity=ones, episode=episode, **columns)


def one_step_logs(obs, next_obs, reward, action=(0, 0)):
    flags = np.zeros(len(obs))
    return Log.from_arrays(
        action=action,
        reward=reward,
        propensity=flags + 1,
        obs=obs,
        next_obs=next_obs,
        terminated=flags,
        episode=np.arange(len(obs)),
    )


def plain_q(problem, steps):
    """Tabular Q for 0, 1, ... steps to go, one logged transition at a time."""
    log, pi = problem.log, problem.target.probs(np.arange(4))
    clock = log.lengths.max() == problem.horizon and log.finished[log.lengths == problem.horizon].all()
    tables = [np.zeros((4, 2))]
    for _ in range(steps):
        rewards, later, v = defaultdict(list), defaultdict(list), (pi * tables[-1]).sum(axis=1)
        for i, pair in enumerate(zip(log.obs, log.action, strict=True)):
            rewards[pair].append(log.reward[i])
            if not (clock and log.step[i] + 1 == problem.horizon):
                later[pair].append(0 if log.terminated[i] else v[log.next_obs[i]])
        tables.append(np.zeros((4, 2)))
        for pair in rewards:
            tables[-1][pair] = np.mean(rewards[pair]) + problem.gamma * np.mean(later[pair] or 0)
    return np.array(tables), pi


@settings(max_examples=12)
@given(seeds, horizons)
def test_methods_on_pairs_are_one_estimator(seed, horizon):
    problem = random_problem(seed, horizon)
    q, pi = plain_q(problem, min(problem.horizon, 110))
    expected = (pi * q[-1]).sum(axis=1)[problem.log.obs[problem.log.step == 0]].mean()
    found = [textbook(problem, name) for name in ON_PAIRS]
    found += [textbook(problem, name, features=hot) for name in ON_PAIRS[1:]]
    found += [textbook(problem, name, lam=0) for name in ("retrace", "tree-backup")]
    assert found == pytest.approx([expected] * len(found), abs=1e-7)


@given(seeds, st.sampled_from([3, 12, math.inf]), st.sampled_from([None, hot]))
def test_values_on_another_log_depend_on_the_steps_left(seed, horizon, features):
    problem = random_problem(seed, horizon)
    problem = problem.replace(features=features)
    train, test = problem.take(np.arange(6)), problem.take(np.arange(6, 12))
    (q, pi), log = plain_q(train, min(problem.horizon, 110)), test.log
    v, left = (pi * q).sum(axis=2), np.minimum(problem.horizon - log.step, 110).astype(int)
    values, last = q_models.fqe(train, test, unseen="zero").values(), (log.starts[1:] - 1)[test.truncated]
    assert values.q == pytest.approx(q[left, log.obs, log.action], abs=1e-7)
    assert values.v == pytest.approx(v[left, log.obs], abs=1e-7)
    assert values.tail[test.truncated] == pytest.approx(v[left[last] - 1, log.next_obs[last]], abs=1e-7)


@settings(max_examples=12)
@given(seeds, horizons, st.sampled_from([None, lambda obs: np.column_stack([obs**0, obs])]))
def test_ratios_are_the_duals_of_values(seed, horizon, features):
    problem = random_problem(seed, horizon, episodes=40)
    for dual, primal in [("dualdice", "lstdq"), ("state-ratio", "lstd"), ("fqe", "lstdq")]:
        expected = value(problem, primal, features=features)
        assert value(problem, dual, features=features) == pytest.approx(expected, abs=1e-8)


@given(seeds)
def test_linear_methods_solve_the_textbook_systems(seed):
    problem, phi = random_problem(seed, episodes=40), np.column_stack([np.ones(4), np.arange(4) ** 2])
    log, pi = problem.log, problem.target.probs(np.arange(4))
    pairs, go = np.einsum("ab,sd->sabd", np.eye(2), phi).reshape(4, 2, 4), 0.8 * ~log.terminated[:, None]
    mean = np.einsum("sa,sad->sd", pi, pairs)
    for name, f, v, weight in [
        ("lstdq", pairs[log.obs, log.action], mean, 1),
        ("lstd", phi[log.obs], phi, problem.ratios),
    ]:
        theta = np.linalg.solve((f.T * weight) @ (f - go * v[log.next_obs]), (f.T * weight) @ log.reward)
        expected = (v @ theta)[log.obs[log.step == 0]].mean()
        assert value(problem, name, features=phi.__getitem__) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["retrace", "tree-backup"])
def test_traces_reach_the_fixed_point_of_backward_returns(name):
    problem = random_problem(3, episodes=30)
    log, pi, q = problem.log, problem.target.probs(np.arange(4)), np.zeros((4, 2))
    c = 0.7 * (np.minimum(problem.ratios, 1) if name == "retrace" else problem.target_probs)
    for _ in range(120):
        y, v = np.zeros(len(log)), (pi * q).sum(axis=1)
        for i in reversed(range(len(log))):
            y[i] = log.reward[i] + 0.8 * (not log.terminated[i]) * v[log.next_obs[i]]
            if not (log.terminated[i] or log.truncated[i]):
                y[i] += 0.8 * c[i + 1] * (y[i + 1] - q[log.obs[i + 1], log.action[i + 1]])
        q = np.array([[y[(log.obs == s) & (log.action == a)].mean() for a in range(2)] for s in range(4)])
    assert textbook(problem, name, lam=0.7) == pytest.approx(v[log.obs[log.step == 0]].mean())
    assert textbook(problem, name, lam=0.7) != pytest.approx(textbook(problem, "fqe"))


@pytest.mark.parametrize("horizon", [4, math.inf])
def test_a_regressor_that_can_fit_a_table_matches_it(horizon):
    problem = random_problem(1, horizon, episodes=60, gamma=0.5)
    for regressor in LinearRegression(), ExtraTreesRegressor(1, random_state=0):
        assert value(problem, "fqe", regressor=regressor) == pytest.approx(textbook(problem, "fqe"), abs=1e-4)
    assert value(problem, "wdr", model=LinearRegression()) == pytest.approx(
        value(problem, "wdr", model="textbook"), abs=1e-4
    )


def test_two_state_loop():
    log = one_step_logs([1, 2], [2, 1], [0, 1])
    problem = Problem(log, ONLY, gamma=0.9)
    assert q_models.lstdq(problem, problem).values().v == pytest.approx([4.736842, 5.263158])
    assert value(problem, "lstd", features=lambda obs: obs) == pytest.approx(1.5 * 1.428571)


def test_dualdice_weights():
    action, zeros = [0, 1, 1, 0], [0] * 4  # each action leads to the state of its number
    log = Log.from_arrays(
        obs=[0, 0, 1, 1], action=action, next_obs=action, reward=action, episode=zeros, terminated=zeros
    )
    problem = Problem(log, TabularPolicy([0, 1]), gamma=0.5)
    weights = occupancy.dual_weights(q_models.model_of(Transitions.of(problem)))
    assert weights * 4 * (1 - 0.5) == pytest.approx([0, 2, 2, 0])
    assert value(problem, "dualdice") == pytest.approx(2)


@pytest.mark.parametrize("name", STATIONARY)
@pytest.mark.parametrize("columns", [{}, {"obs": [7] * 9}, {"obs": ["a"] * 9, "next_obs": ["a"] * 9}])
def test_a_cut_is_not_the_end(name, columns):
    for target in ONLY, np.ones((9, 1)):
        for gamma, horizon, expected in [(0.9, None, 10), (0.9, 3, 2.71), (0.99, None, 100), (1, 7, 7)]:
            problem = Problem(self_loop(**columns), target, gamma=gamma, horizon=horizon)
            assert value(problem, name) == pytest.approx(expected)


def test_a_goal_at_the_time_limit_does_not_bootstrap():
    log = Log.from_arrays(
        obs=[0, 1, 0, 0], next_obs=[1, 0, 0, 0], action=[0] * 4, reward=[0, 1, 0, 0], episode=[0, 0, 1, 1],
        terminated=[0, 1, 0, 0], truncated=[0, 1, 0, 1], time_limit=2,
    )  # fmt: skip
    assert value(Problem(log, ONLY, horizon=math.inf), "fqe") == pytest.approx(1)
    assert value(Problem(log, ONLY, horizon=50), "fqe") == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("name", [*ON_PAIRS, "retrace", "double-rl"])
def test_the_clock_is_not_learned_as_termination(name):
    for env, expected in [("TwoStep", 0.8 * 5), ("Graph", 0.6 * 5)]:
        log = collect(gymnasium.make(f"opegym/{env}-v0", horizon=5), UniformPolicy(2), episodes=300, seed=0)
        assert value(Problem(log, TabularPolicy([0.8, 0.2])), name) == pytest.approx(expected)


def test_divergence_and_singularity_are_reported():
    log = one_step_logs([1, 2], [2, 2], [1, 1])  # a sweep multiplies theta by 1.2 gamma
    stable, unstable, singular = (
        Problem(log, ONLY, gamma=g, features=lambda s: s) for g in (0.8, 0.9, 1 / 1.2)
    )
    assert estimate(stable, "fqe").details["spectral_radius"] == pytest.approx(0.96)
    assert value(unstable, "lstdq") == pytest.approx(1.5 * 0.6 / (1 - 1.08))
    endless = Problem(self_loop(), ONLY)
    for problem, name, why in [
        (unstable, "fqe", "diverges"),
        (unstable, "tree-backup", "diverges"),
        (singular, "lstdq", "singular"),
        (endless, "lstdq", "singular"),
        (endless, "dualdice", "singular"),
        (endless, "retrace", "singular"),
    ]:
        result = estimate(problem, name)
        assert math.isnan(result.value) and why in result.reason, (name, result.reason)


@pytest.mark.parametrize("name", ALL)
def test_unseen_mass(name):
    log = collect(gymnasium.make("opegym/TwoStep-v0"), TabularPolicy([1, 0]), episodes=9, seed=0)
    details = estimate(Problem(log, TabularPolicy([0.8, 0.2])), name).details
    assert details["unseen_mass"] == pytest.approx(0.2)
    assert details["unseen_chance"] == pytest.approx(1 - 0.8**2)


@given(seeds)
def test_marginal_is_follows_its_recursion(seed):
    problem = random_problem(seed, horizon=6, max_steps=6, episodes=20)
    log, n = problem.log, 20
    for normalize in (False, True):
        mass, absorbed, total = np.bincount(log.obs[log.step == 0], minlength=4) / n, 0.0, 0.0
        for t in range(log.lengths.max()):
            at = np.flatnonzero(log.step == t)
            u = problem.ratios[at] * mass[log.obs[at]] / np.bincount(log.obs[at])[log.obs[at]]
            scale = u.sum() + absorbed if normalize else 1
            u, ended = u / scale, log.terminated[at]
            total += 0.8**t * u @ log.reward[at]
            mass, absorbed = np.bincount(log.next_obs[at], u * ~ended, 4), absorbed / scale + u @ ended
        assert value(problem, "marginal-is", normalize=normalize) == pytest.approx(total)


@given(seeds)
def test_marginal_is_reductions(seed):
    problem = random_problem(seed, horizon=5, on_policy=True)
    log = problem.log
    assert value(problem, "marginal-is") == pytest.approx(0.8**log.step @ log.reward / log.n_episodes)

    problem = random_problem(seed, horizon=5)
    log = problem.log
    apart = Problem(
        log.replace(obs=np.arange(len(log)), next_obs=None), problem.target_probs, gamma=0.8, horizon=5
    )
    assert value(apart, "marginal-is", normalize=False) == pytest.approx(value(problem, "pdis"))

    node = 4 * log.step + log.obs
    frequency = np.bincount(2 * node + log.action)[2 * node + log.action] / np.bincount(node)[node]
    counted = Problem(log.replace(propensity=frequency), problem.target, gamma=0.8, horizon=5)
    expected = textbook(problem, "fqe", features="per-step")
    assert value(counted, "marginal-is", normalize=False) == pytest.approx(expected)


def test_marginal_weights_do_not_overflow():
    log = self_loop(steps=1100, terminated=None).replace(propensity=np.full(3300, 0.5))
    assert value(Problem(log, ONLY), "marginal-is") == pytest.approx(1100)


def test_the_kernel_finds_the_tabular_ratio():
    problem = random_problem(2, episodes=100)
    assert value(problem, "state-ratio", kernel=True) == pytest.approx(value(problem, "state-ratio"))


def test_double_rl_is_right_if_either_part_is():
    env = gymnasium.make("opegym/Graph-v0", horizon=4, stochastic=True)
    target, log = TabularPolicy([0.8, 0.2]), collect(env, UniformPolicy(2), episodes=12_000, seed=0)
    wrong = Problem(log, target, q=np.tile([2.0, -1.0], (len(log), 1)))
    truth = ground_truth(env, target).value
    assert abs(value(wrong, "dm") - truth) > 0.15
    assert value(wrong, "double-rl") == pytest.approx(truth, abs=0.06)
    assert value(wrong, "double-rl", model="zero") == pytest.approx(value(wrong, "marginal-is"), abs=0.03)

    env = gymnasium.make("opegym/Circle-v0")
    problem = Problem(collect(env, UniformPolicy(2), episodes=60, max_steps=10, seed=0), target, gamma=0.9)
    assert value(problem, "double-rl", features=lambda obs: obs % 2) == pytest.approx(8)


@pytest.mark.parametrize(("gamma", "horizon"), [(1, 6), (0.9, None), (1, None)])
def test_errors_fall_as_episodes_grow(gamma, horizon):
    env = gymnasium.make("opegym/RandomMDP-v0", n_states=5, termination=0.25, reward_noise=0.5)
    target = TabularPolicy([0.8, 0.2])
    truth, errors = ground_truth(env, target, gamma=gamma, horizon=horizon).value, []
    for episodes in (30, 2000):
        logs = [collect(env, UniformPolicy(2), episodes=episodes, seed=seed) for seed in range(3)]
        problems = [Problem(log, target, gamma=gamma, horizon=horizon) for log in logs]
        errors.append(np.array([np.mean([(value(p, name) - truth) ** 2 for p in problems]) for name in ALL]))
    assert (errors[1] < errors[0] / 5).all() and (errors[1] < 0.005).all(), errors


def test_aliasing_leads_to_the_behaviors_value():
    log = collect(gymnasium.make("opegym/ModelFail-v0"), TabularPolicy([0.88, 0.12]), episodes=40_000, seed=0)
    problem = Problem(log, TabularPolicy([0.12, 0.88]))
    result = estimate(problem, "fqe", features="per-step")
    assert result.value == pytest.approx(0.76, abs=0.05) and "hide" in result.bias
    assert value(problem, "wdr") == pytest.approx(-0.76, abs=0.05)
    traced = 0.76 + (0.12 + 0.12) * (-0.76 - 0.76)  # E[min(1, rho)] of the last reward's error comes back
    assert value(problem, "retrace", lam=1, features="per-step") == pytest.approx(traced, abs=0.05)


@pytest.mark.parametrize("name", [*ALL, "dr"])
def test_names_of_states_and_the_form_of_the_target_do_not_matter(name):
    problem = random_problem(5, horizon=6, episodes=40)
    log, expected = problem.log, value(problem, name)
    table = problem.target.probs(log.obs)
    for names in np.array(list("dcba")), np.array([[9, -1], [9, 0], [2, 0], [2, 10**12]]), np.arange(4.0) * 5:
        renamed = log.replace(obs=names[log.obs], next_obs=names[log.next_obs])
        assert value(Problem(renamed, table, gamma=0.8, horizon=6), name) == pytest.approx(expected)


@pytest.mark.parametrize("name", [*ON_PAIRS, "lstd", "double-rl"])
def test_a_target_that_changes_with_time(name):
    log = collect(gymnasium.make("opegym/TwoStep-v0", horizon=3), UniformPolicy(2), episodes=3000, seed=0)
    table = np.array([[1, 0], [0.9, 0.1], [0, 1]])[log.step]
    assert value(Problem(log, table, gamma=0.5), name) == pytest.approx(1.45, abs=0.01)


def test_cartpole_by_default():
    env, target = gymnasium.make_vec("CartPole-v1", 50), lean(None, 0.7)
    truth = ground_truth(env, target, gamma=0.98, episodes=200).value
    problem = Problem(collect(env, UniformPolicy(2), episodes=200, seed=0), target, gamma=0.98)
    assert truth > 1.4 * 0.98**problem.log.step @ problem.log.reward / 200  # far from the behavior's value
    for name in ["dm", "wdr", *STATIONARY[1:]]:
        assert value(problem, name) == pytest.approx(truth, rel=0.2), name
    assert estimate(problem, "state-ratio").details["negative_weights"] == 0
    for name in "model-based", "marginal-is":
        with pytest.raises(NotApplicable, match="table of states"):
            estimate(problem, name)


def test_fourier_features_approximate_a_gaussian_kernel():
    x = np.random.default_rng(0).normal(size=(300, 2)) * [1, 1000]
    phi, z = FourierFeatures(x, size=5000)(x)[:, 1:], x / x.std(axis=0)
    apart = np.linalg.norm(z[:, None] - z, axis=2)
    assert np.abs(2 * phi @ phi.T / 5000 - np.exp(-((apart / np.median(apart)) ** 2) / 2)).max() < 0.08


def test_memory_follows_the_log():
    lengths = np.append(np.full(4000, 3), 2000)
    episode, rng = np.repeat(np.arange(len(lengths)), lengths), np.random.default_rng(0)
    obs, action = rng.integers(100_000, size=len(episode)), rng.integers(4, size=len(episode))
    log = Log.from_arrays(obs=obs, action=action, reward=action, propensity=0 * obs + 0.25, episode=episode)
    problem = Problem(log, UniformPolicy(4), gamma=0.5, horizon=2000)
    value(problem, "marginal-is")  # loads the compiler
    tracemalloc.start()
    results = [value(problem, name) for name in ("fqe", "dm", "marginal-is", "double-rl")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(results).all() and peak < 60e6  # states x horizon would take 200 MB


@pytest.mark.parametrize(
    ("name", "params", "error", "message"),
    [
        ("fqe", {"features": "onehot"}, InputError, "did you mean 'one-hot'"),
        ("fqe", {"features": np.eye(4)}, InputError, "a name or a function"),
        ("fqe", {"regressor": "forest"}, InputError, "fit and predict"),
        ("fqe", {"ridge": 1.0}, InputError, "not to a table"),
        ("lstdq", {"features": lambda obs: np.ones((2, 2))}, InputError, "features"),
        ("lstdq", {"features": lambda obs: obs * np.nan}, InputError, "features"),
        ("lstdq", {"features": lambda obs: np.ones((len(obs), 5000))}, NotApplicable, "2,048 columns"),
        ("retrace", {"lam": 2}, InputError, "lam"),
        ("model-based", {"features": "fourier"}, NotApplicable, "table of states"),
        ("marginal-is", {}, NotApplicable, "whole episodes"),
        ("double-rl", {"model": "zero"}, NotApplicable, "after the log's cut"),
    ],
)
def test_refusals(name, params, error, message):
    with pytest.raises(error, match=message):
        estimate(random_problem(0, max_steps=3), name, **params)


def test_limits_of_the_horizon():
    with pytest.raises(NotApplicable, match="1,000,000 steps"):
        estimate(Problem(self_loop(), ONLY, horizon=10**8), "fqe")
    assert value(Problem(self_loop(), ONLY, gamma=0.9, horizon=10**8), "dm") == pytest.approx(10)
    with pytest.raises(NotApplicable, match="ignore time"):
        estimate(random_problem(0, horizon=5), "state-ratio", kernel=True)


def test_what_a_cut_hides_is_reported():
    problem = Problem(self_loop(steps=1, obs=[0, 1, 2]), ONLY, gamma=0.9)  # no step shows its successor
    for name in "fqe", "dualdice", "lstd":
        with pytest.raises(NotApplicable, match="no step shows what follows"):
            estimate(problem, name)
        with pytest.raises(NotApplicable, match="whole episodes"):
            estimate(Problem(self_loop(), ONLY, gamma=0.9), name, features="per-step")


@pytest.mark.parametrize("name", STATIONARY[1:])
def test_a_bandit_with_continuous_contexts(name):
    rng = np.random.default_rng(0)
    obs, action = rng.normal(size=(3000, 2)), rng.integers(2, size=3000)
    log = Log.from_arrays(obs=obs, action=action, reward=action * obs[:, 0] ** 2, propensity=0 * action + 0.5)
    assert value(Problem(log, TabularPolicy([0.2, 0.8])), name) == pytest.approx(0.8, abs=0.08)
