"""Worked examples: numbers that can be checked on paper, computed by the environments and estimators."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np

from opegym.benchmarks.checks.enumeration import Outcomes
from opegym.core.compute import Array
from opegym.core.log import Log
from opegym.core.policies import TabularPolicy
from opegym.core.problem import Problem
from opegym.envs.mdps.tabular import Tables
from opegym.envs.truth import ground_truth
from opegym.estimators.backbone import importance_sampling
from opegym.estimators.convolution.kernels import Tree
from opegym.estimators.declaration import EstimatorFunction
from opegym.estimators.estimating import estimate
from opegym.estimators.result import Estimate
from opegym.estimators.sequential.lspi import Learned, lspi

ROUNDING = 5.1e-7  # the expected values have six decimals


class Number(NamedTuple):
    what: str
    computed: float
    expected: float

    @property
    def agrees(self) -> bool:
        return abs(self.computed - self.expected) <= ROUNDING


def _numbers(label: str, computed: Iterable[float], expected: Mapping[str, float]) -> Iterator[Number]:
    for name, value in zip(expected, computed, strict=True):
        yield Number(f"{label}: {name}", float(value), expected[name])


def _make(name: str, **arguments: Any) -> Any:
    return gymnasium.make(f"opegym/{name}-v0", **arguments).unwrapped


def _value(
    estimator: str | EstimatorFunction,
    target: Sequence[float],
    behavior: Sequence[float],
    log: Log,
    q: Sequence[float] | None = None,
    **params: Any,
) -> float:
    """An estimate where the policies and Q are the same in every state."""
    table = None if q is None else np.tile(q, (len(log), 1))
    problem = Problem(log, TabularPolicy(target), behavior=TabularPolicy(behavior), q=table)
    return estimate(problem, estimator, **params).value


def two_step() -> Iterator[Number]:
    def marginal(problem: Problem) -> Estimate:
        """With one state, the marginal ratio is the step's own."""
        return importance_sampling(problem, problem.ratios)

    env = _make("TwoStep")
    target = [0.8, 0.2]
    behavior = [0.5, 0.5]
    outcomes = Outcomes(env.world, behavior)
    yield Number("J", ground_truth(env, TabularPolicy(target)).value, 1.6)

    estimators: dict[str, str | EstimatorFunction] = {
        "is": "is",
        "pdis": "pdis",
        "known marginal ratios": marginal,
    }
    expected: dict[str, dict[str, float]] = {
        "is": {"AA": 5.12, "AB": 0.64, "BA": 0.64, "BB": 0, "mean": 1.6, "variance": 4.1984},
        "pdis": {"AA": 4.16, "AB": 1.6, "BA": 0.64, "BB": 0, "mean": 1.6, "variance": 2.5088},
        "known marginal ratios": {"AA": 3.2, "AB": 1.6, "BA": 1.6, "BB": 0, "mean": 1.6, "variance": 1.28},
    }
    for label, estimator in estimators.items():
        value = partial(_value, estimator, target, behavior)
        on_each_episode = [value(outcomes.log([episode])) for episode in range(4)]
        yield from _numbers(label, [*on_each_episode, *outcomes.moments(value)], expected[label])

    both = [_value(name, target, behavior, outcomes.log([0, 0, 3])) for name in ("pdis", "wpdis")]
    yield from _numbers("the log AA, AA, BB", both, {"pdis": 2.773333, "wpdis": 1.858586})

    ten_a = Outcomes(_make("TwoStep", horizon=10).world, [1, 0]).all
    last_pays = ten_a.replace(reward=np.eye(10)[-1])
    yield Number("ten A's: the last reward's weight", _value("pdis", target, behavior, last_pays), 109.951163)


def left_right() -> Iterator[Number]:
    env = _make("LeftRight")
    target = [0.5, 0.5]
    right = (0.9, 0.1)
    wrong = (0.8, 0.2)
    yield Number("J", ground_truth(env, TabularPolicy(target)).value, 2)
    for name, q, propensities, mean, variance in [
        ("ips", None, right, 2, 21.277778),
        ("dm", (1, 2), right, 1.5, 0),
        ("dr", (1, 3), right, 2, 2.5),
        ("dr", (1, 2), right, 2, 4.75),
        ("ips", None, wrong, 1.3125, 4.878906),
        ("dr", (1, 3), wrong, 2, 0.625),
        ("dr", (1, 2), wrong, 1.75, 1.1875),
    ]:
        label = (
            name + (f", Q = {q}" if q else "") + (f", propensities {propensities}" if name != "dm" else "")
        )
        moments = Outcomes(env.world, right).moments(partial(_value, name, target, propensities, q=q))
        yield from _numbers(label, moments, {"mean": mean, "variance": variance})


def two_state_loop() -> Iterator[Number]:
    def feature(obs: Array) -> Array:
        return obs[:, None] + 1.0

    gamma = 0.9
    loop = _make("TwoStateLoop").world
    policy = TabularPolicy([1.0])
    from_each_state = [Tables(loop.prob, loop.next_state, loop.reward, start=start) for start in np.eye(2)]
    logs = [Outcomes(world, [1.0], steps=2).all for world in from_each_state]
    problems = [Problem(log, policy, behavior=policy, gamma=gamma) for log in logs]

    true_values = {"V(1)": 4.736842, "V(2)": 5.263158}
    exact = np.array([world.exact_value(policy, gamma, np.inf) for world in from_each_state])
    yield from _numbers("true", exact, true_values)
    yield from _numbers(
        "lstd, one-hot", [estimate(problem, "lstd").value for problem in problems], true_values
    )

    fitted = np.array([estimate(problem, "lstd", features=feature).value for problem in problems])
    steps = problems[0].transitions()
    phi = feature(steps.obs)[:, 0]
    next_phi = feature(steps.next_obs)[:, 0]
    td_errors = steps.reward + gamma * fitted[steps.next_obs] - fitted[steps.obs]
    yield from _numbers(
        "lstd, feature (1, 2)",
        [np.dot(phi, phi - gamma * next_phi), np.dot(phi, steps.reward), fitted[0], *td_errors],
        {"A": 1.4, "b": 2, "w": 1.428571, "TD error in 1": 1.142857, "TD error in 2": -0.571429},
    )
    yield Number("least squares on the true values: w", phi @ exact / (phi @ phi), 3.052632)


def cautious_aggressive() -> Iterator[Number]:
    def learn(unseen: Literal["avoid", "textbook"], **rewards: float) -> tuple[Learned, float]:
        """What LSPI learns from a log of the cautious action alone, and what that earns."""
        env = _make("CautiousAggressive", **rewards)
        log = Outcomes(env.world, [1, 0], steps=5).all.replace(n_actions=2)
        learned = lspi(log, gamma=0.9, unseen=unseen, features=lambda obs: np.ones(len(obs)), ridge=1e-12)
        return learned, ground_truth(env, learned.policy, gamma=0.9).value

    learned, earned = learn("textbook")
    yield from _numbers("textbook, first Q", learned.history[0].q, {"cautious": -10, "aggressive": 0})
    yield from _numbers("textbook, last Q", learned.history[-1].q, {"cautious": -1, "aggressive": 0})
    computed = [len(learned.history), learned.believed, earned]
    yield from _numbers("textbook", computed, {"iterations": 2, "believes": 0, "earns": -50})

    learned, earned = learn("textbook", cautious_reward=1, aggressive_reward=5)
    computed = [*learned.history[-1].q, earned]
    yield from _numbers(
        "textbook, rewards (1, 5)", computed, {"Q cautious": 10, "Q aggressive": 0, "earns": 10}
    )

    learned, earned = learn("avoid")
    yield from _numbers("logged actions only", [learned.believed, earned], {"believes": -10, "earns": -10})


def dualdice() -> Iterator[Number]:
    gamma = 0.5
    world = Tables(1, [[0], [1]], [[[0], [1]]] * 2)
    target = TabularPolicy([0, 1])
    log = Outcomes(world, [0.5, 0.5], steps=4).log([0b0110])  # the actions 0, 1, 1, 0 try each pair once

    def value(reward: Array) -> float:
        return estimate(Problem(log.replace(reward=reward), target, gamma=gamma), "dualdice").value

    # The value is mean(ratio x reward) / (1 - gamma), so a reward of 1 on one step alone shows its ratio.
    ratios = [value(reward) * (1 - gamma) * len(log) for reward in np.eye(len(log))]
    expected = {
        "action 0 in state 0": 0,
        "action 1 in state 0": 2,
        "action 1 in state 1": 2,
        "action 0 in state 1": 0,
    }
    yield from _numbers("ratio", ratios, expected)
    yield from _numbers(
        "J", [world.exact_value(target, gamma, np.inf), value(log.reward)], {"true": 2, "dualdice": 2}
    )


def four_action_tree() -> Iterator[Number]:
    world = Tables(1, 0, [[[5], [10], [15], [20]]], True)
    tree = Tree([0, 0, 1, 1])
    target = [0, 0.2, 0.2, 0.6]
    behavior = [0.2, 0.2, 0.4, 0.2]
    truth = world.exact_value(TabularPolicy(target), 1, 1)
    yield Number("J", truth, 17)
    for tau, simulated, bias2, variance, mse in [
        (1, 48.0, 0, 47.35, 47.35),
        (2, 13.4, 4.694444, 8.844444, 13.538889),
        (3, 18.6, 16, 2.6, 18.6),
    ]:
        value = partial(_value, "pc-ips", target, behavior, convolution=tree, tau1=tau, tau2=tau)
        mean, spread = Outcomes(world, behavior).moments(value, 10, ordered=False)
        yield from _numbers(
            f"pc-ips, tau {tau}",
            [(mean - truth) ** 2, spread, (mean - truth) ** 2 + spread],
            {"squared bias": bias2, "variance": variance, f"MSE (the paper simulates {simulated})": mse},
        )


EXAMPLES: dict[str, Callable[[], Iterator[Number]]] = {
    "Two-step A/B (variances are per episode)": two_step,
    "Left/right bandit": left_right,
    "Two-state loop": two_state_loop,
    "Cautious/aggressive loop, LSPI": cautious_aggressive,
    "DualDICE": dualdice,
    "Four-action tree (Policy Convolution, Table 1; n = 10)": four_action_tree,
}
