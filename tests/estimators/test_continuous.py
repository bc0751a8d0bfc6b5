"""Density ratios and kernel estimators, against the peers' values, closed forms and each other."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st

from opegym import (
    DeterministicPolicy,
    GaussianPolicy,
    InputError,
    Log,
    NotApplicable,
    Problem,
    UniformPolicy,
    collect,
    estimate,
    ground_truth,
)
from opegym.core.distributions.kernels import KERNELS
from opegym.envs.continuous.dosing import Dosing
from opegym.envs.world import WorldEnv
from opegym.estimators.smoothing import bandwidths, smoothed

REFERENCE = json.loads((Path(__file__).parents[1] / "data/continuous.json").read_text())
LINE = Box(-np.inf, np.inf, (1,), np.float64)
KERNEL_NAMES = {"pdis": "ips", "wpdis": "snips", "wdr": "sndr"}


def reference_problem(case, std=None):
    """The observation is the target's action."""
    episodes, steps, dimensions = np.shape(case["action"])
    log = Log.from_arrays(
        action=np.reshape(case["action"], (-1, dimensions)),
        obs=np.reshape(case["target_action"], (-1, dimensions)),
        reward=np.ravel(case["reward"]),
        propensity=np.ravel(case["density"]),
        episode=np.repeat(np.arange(episodes), steps),
        action_space=Box(-np.inf, np.inf, (dimensions,)),
    )
    target = DeterministicPolicy(lambda obs: obs) if std is None else GaussianPolicy(lambda obs: obs, std)
    q = np.column_stack([np.ravel(case["q_logged"]), np.ravel(case["q_target"])])
    return Problem(log, target, gamma=case["gamma"], q=q)


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["name"])
def test_the_peers_values(case):
    problem = reference_problem(case)
    for row in case["expected"]:
        name = row["estimator"].removeprefix("kernel-")
        if name == "dr-at-target":  # a variant that keeps the bias of IPS with a true model
            continue
        if name in ("is", "wis"):
            value = estimate(smoothed(problem, **row["params"]), name).value
        else:
            value = estimate(problem, f"kernel-{KERNEL_NAMES.get(name, name)}", **row["params"]).value
        assert value == pytest.approx(row["value"], rel=1e-7), row
        if row["params"]["kernel"] == "gaussian":
            stochastic = reference_problem(case, std=row["params"]["bandwidth"])
            assert estimate(stochastic, name).value == pytest.approx(row["value"], rel=1e-7), row


def even_log(reward, low=0.0, high=1.0, dimensions=1, points=4000):
    """A uniform behavior's actions on an even grid, so that a mean is an integral."""
    line = low + (high - low) * (np.arange(points) + 0.5) / points
    action = np.stack(np.meshgrid(*[line] * dimensions), axis=-1).reshape(-1, dimensions)
    return Log.from_arrays(
        action=action,
        reward=reward(action[:, 0]),
        propensity=np.full(len(action), (high - low) ** -dimensions),
        action_space=Box(low, high, (dimensions,)),
    )


@pytest.mark.parametrize(("boundary", "value"), [("none", 0.5375), ("renormalize", 1.075), ("linear", 1)])
def test_a_target_on_a_bound(boundary, value):
    problem = Problem(even_log(lambda a: 1 + a), DeterministicPolicy(0.0))
    result = estimate(problem, "kernel-ips", bandwidth=0.2, kernel="epanechnikov", boundary=boundary)
    assert result.value == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("shape", "action"),
    [({}, 1.0), ({"low": -2.0, "high": 2.0}, 0.0), ({"dimensions": 2, "points": 100}, [0.5, 0.9])],
    ids=["on a bound", "a wide box", "two dimensions"],
)
def test_a_constant_reward_is_its_own_value(kernel, shape, action):
    problem = Problem(even_log(np.ones_like, **shape), DeterministicPolicy(action))
    assert estimate(problem, "kernel-ips", bandwidth=0.2, kernel=kernel).value == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("kernel", ["gaussian", "triangular"])
@pytest.mark.parametrize("told", [True, False], ids=["behavior given", "propensities only"])
def test_the_kernel_is_clipped_where_the_behavior_is(kernel, told):
    behavior = GaussianPolicy(0.0, 1.0, low=-1, high=1)
    n = 20_000
    played = behavior.at(np.zeros(n))
    action = played.quantile((np.arange(n)[:, None] + 0.5) / n)
    log = Log.from_arrays(
        action=action, reward=1 + action[:, 0], propensity=played.prob(action), action_space=Box(-1, 1, (1,))
    )
    problem = Problem(log, DeterministicPolicy(1.0), behavior=behavior if told else None)
    mean_below = {"gaussian": 1 / math.sqrt(2 * math.pi), "triangular": 1 / 6}[kernel]  # E[max(-z, 0)]
    options = {"bandwidth": 0.2, "kernel": kernel}
    assert estimate(problem, "kernel-ips", **options).value == pytest.approx(2 - 0.2 * mean_below, abs=2e-3)
    assert estimate(problem, "kernel-ips", boundary="linear", **options).value == pytest.approx(2, abs=3e-3)


def test_a_true_model_has_no_smoothing_bias():
    log = even_log(np.square, low=-4.0, high=4.0)
    problem = Problem(log, DeterministicPolicy(0.0), q=np.column_stack([log.reward, np.zeros(len(log))]))
    assert estimate(problem, "kernel-ips", bandwidth=0.5).value == pytest.approx(0.25, abs=1e-4)
    assert estimate(problem, "kernel-dr", bandwidth=0.5).value == 0


def test_an_empty_window():
    log = Log.from_arrays(action=[3.0, 4.0], reward=[1, 1], propensity=[0.2, 0.2], action_space=LINE)
    problem = Problem(log, DeterministicPolicy(0.0))
    assert estimate(problem, "kernel-ips", bandwidth=0.1, kernel="uniform").value == 0
    result = estimate(problem, "kernel-snips", bandwidth=0.1, kernel="uniform")
    assert math.isnan(result.value) and "every weight is zero" in result.reason


@settings(max_examples=15, deadline=None, derandomize=True)
@given(scale=st.floats(1e-3, 1e3), kernel=st.sampled_from(KERNELS), seed=st.integers(0, 99))
def test_the_actions_units_do_not_matter(scale, kernel, seed):
    rng = np.random.default_rng(seed)
    action = rng.random((200, 2))
    reward = rng.random(200)

    def value(units, bandwidth):
        space = Box(np.zeros(2), units, dtype=np.float64)
        log = Log.from_arrays(action=action * units, reward=reward, action_space=space)
        problem = Problem(log, DeterministicPolicy(units * [0.1, 0.6]), behavior=UniformPolicy(space))
        return estimate(problem, "kernel-ips", bandwidth=tuple(bandwidth * units), kernel=kernel).value

    assert value(np.array([scale, 1 / scale]), 0.3) == pytest.approx(value(np.ones(2), 0.3))


def test_policy_convolution_on_a_fine_grid_is_kernel_ips():
    grid = np.linspace(-4, 4, 401)
    rng = np.random.default_rng(0)
    chosen = rng.integers(401, size=300)
    reward = rng.random(300)
    log = Log.from_arrays(action=chosen, reward=reward, n_actions=401)
    discrete = Problem(log, DeterministicPolicy(200), behavior=UniformPolicy(401), embeddings=grid)
    log = Log.from_arrays(
        action=grid[chosen], reward=reward, propensity=np.full(300, 1 / (401 * 0.02)), action_space=LINE
    )
    smooth = estimate(Problem(log, DeterministicPolicy(0.0)), "kernel-ips", bandwidth=0.3)
    assert estimate(discrete, "pc-ips", tau1=0.3, tau2=0).value == pytest.approx(smooth.value, rel=1e-6)


def dosing_problem(rows, seed=0):
    env = WorldEnv(Dosing(features=1, ideal=1.0))
    behavior = GaussianPolicy(lambda x: 0.5 * x, 1.0)
    log = collect(env, behavior, rows, seed=seed)
    return Problem(log, DeterministicPolicy(lambda x: 0.3 + 0.8 * x), behavior=behavior)


def test_kernel_ips_is_unbiased_for_the_smoothed_target():
    result = estimate(dosing_problem(100_000), "kernel-ips", bandwidth=0.5)
    smoothed_value = math.exp(-0.09 / (2 * 1.29)) / math.sqrt(1.29)
    assert abs(result.value - smoothed_value) < 3 * result.stderr < 0.01


def test_what_the_log_cannot_show_is_in_the_verdict_and_the_interval():
    env = WorldEnv(Dosing(features=1, ideal=1.0))
    narrow = GaussianPolicy(0.0, 0.5)
    result = estimate(Problem(collect(env, narrow, 500), GaussianPolicy(0.0, 1.0), behavior=narrow), "snips")
    assert "infinite variance" in str(result.verdict)

    positive = UniformPolicy(Box(0, 1, (1,)))
    log = collect(env, positive, 500)
    for target, name in (
        (GaussianPolicy(0.0, 1.0), "snips"),
        (DeterministicPolicy(lambda x: x), "kernel-snips"),
    ):
        result = estimate(Problem(log, target, behavior=positive, reward_range=(-1, 2)), name)
        assert result.verdict.level == "unreliable" and "% of the target" in str(result.verdict)
        assert result.interval[0] < ground_truth(env, target).value < result.interval[1]


def test_each_kind_of_target_is_sent_to_its_estimators():
    problem = dosing_problem(50)
    with pytest.raises(NotApplicable, match="kernel-ips"):
        estimate(problem, "ips")
    with pytest.raises(NotApplicable, match="has a density"):
        estimate(problem.replace(target=GaussianPolicy(0.0, 1.0)), "kernel-ips")
    with pytest.raises(NotApplicable, match="needs continuous actions"):
        estimate(Problem(Log.from_arrays(action=[0, 1], reward=[0, 1]), UniformPolicy(2)), "kernel-ips")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"bandwidth": 0}, "above 0"),
        ({"bandwidth": [0.1, 0.2]}, "bandwidth must be"),
        ({"bandwidth": "wide"}, "not a number"),
        ({"bandwidth": 1, "kernel": "gausian"}, "did you mean 'gaussian'"),
        ({"bandwidth": 1, "boundary": "reflect"}, "unknown boundary"),
    ],
)
def test_mistakes_are_named(params, message):
    with pytest.raises(InputError, match=message):
        estimate(dosing_problem(20), "kernel-ips", **params)


@pytest.mark.parametrize("name", ["kernel-snips", "kernel-sndr"])
def test_the_bandwidth_is_tuned(name):
    problem = dosing_problem(3000)
    result = estimate(problem, name)
    assert result.tuning == "data" and result.params["bandwidth"] in bandwidths(problem)
    assert result.value == pytest.approx(0.93906, abs=0.03)
    assert result.interval[0] < 0.93906 < result.interval[1]
