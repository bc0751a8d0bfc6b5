"""The exact error of importance sampling, from a world's model.

Most of that error can sit in episodes too rare for any study to draw, so seeds cannot measure it.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opegym.core import validation as valid
from opegym.core.compute import Array, blocks
from opegym.core.distributions.categorical import categorical
from opegym.core.policies import Policy, ScoredPolicy
from opegym.envs.bandits.base import Bandit
from opegym.envs.introspect import time_limit, world_of
from opegym.envs.mdps.tabular import Tables
from opegym.envs.world import Environment, Seed

BANDIT_CONTEXTS = 100_000  # as many as `ground_truth` draws by default
MAX_SAMPLED_CELLS = 30_000_000  # sampled contexts x actions; keeps the moments no dearer than the truth
MAX_ENDLESS_STEPS = 20_000  # without a horizon, how long the recursion waits for the episodes to end
NEGLIGIBLE = 1e-30  # a weighted chance of going on that no longer changes any sum
LOG_DIVERGED = 100  # without a horizon, a moment that grows past e to this power counts as infinite
WEIGHT_POWERS = (2, 3, 4)


class Moments(NamedTuple):
    """Of one episode's term X in an estimator that is the mean of such terms."""

    mean: float
    bias: float
    log_second: float  # log E[X²]

    def mse(self, episodes: int) -> float:
        """bias² + Var(X) / episodes."""
        variance = _exp(self.log_second - math.log(episodes)) - self.mean**2 / episodes
        return self.bias**2 + max(variance, 0.0)


class WorldMoments(NamedTuple):
    estimators: dict[str, Moments]  # of "is" and "pdis"; empty where the rewards' variance is unknown
    log_weights: dict[int, float]  # log E[W^k] of an episode's weight, for k in WEIGHT_POWERS


def exact_errors(
    env: Environment,
    target: Policy,
    behavior: Policy,
    *,
    gamma: float = 1.0,
    horizon: float | None = None,
    episodes: int,
    truth_episodes: int | None = None,
    seed: Seed = 0,
) -> dict[str, float]:
    """The columns of truth.csv that describe importance sampling on logs of `episodes` episodes.

    They are `exact_mse_is`, `exact_mse_pdis`, `weight_second_moment` and `episodes_to_measure`. There are
    none for an environment without a model. `truth_episodes` and `seed` are those of the ground truth.
    """
    moments = world_moments(
        env, target, behavior, gamma=gamma, horizon=horizon, contexts=truth_episodes, seed=seed
    )
    if moments is None:
        return {}
    columns = {f"exact_mse_{name}": own.mse(episodes) for name, own in moments.estimators.items()}
    columns["weight_second_moment"] = _exp(moments.log_weights[2])
    columns["episodes_to_measure"] = episodes_to_measure(moments.log_weights)
    return columns


def world_moments(
    env: Environment,
    target: Policy,
    behavior: Policy,
    *,
    gamma: float = 1.0,
    horizon: float | None = None,
    contexts: int | None = None,
    seed: Seed = 0,
) -> WorldMoments | None:
    """The moments of one episode of `behavior`, weighted for `target`. None where `env` has no model."""
    world = world_of(env)
    if isinstance(world, Tables):
        return tabular_moments(world, target, behavior, gamma, valid.steps(horizon, time_limit(env)))
    if isinstance(world, Bandit):
        return bandit_moments(world, target, behavior, contexts or BANDIT_CONTEXTS, seed)
    return None


def episodes_to_measure(log_weights: dict[int, float]) -> float:
    """About how many episodes it takes for the mean of W² to come within half of E[W²].

    With Y = W² / E[W²], the error of a mean of n has p-th moment about E[Y^p] / n^(p-1) for 1 < p <= 2 (von
    Bahr & Esseen, 1965). We ask for 1/4 at p = 2 or at p = 1.5, whichever takes fewer episodes: the latter
    is not misled by a weight that is huge but too rare to matter to E[W²].
    """
    if math.isinf(log_weights[2]):
        return math.inf if log_weights[2] > 0 else 0.0
    by_fourth_moment = math.log(4) + log_weights[4] - 2 * log_weights[2]
    by_third_moment = 2 * (math.log(4) + log_weights[3] - 1.5 * log_weights[2])
    return _exp(min(by_fourth_moment, by_third_moment))


def bandit_moments(
    world: Bandit, target: Policy, behavior: Policy, contexts: int, seed: Seed
) -> WorldMoments:
    """Each context's moments, summed over the actions and averaged over the truth's contexts."""
    sampled = min(contexts, max(MAX_SAMPLED_CELLS // world.n_actions, 100))
    states, shares = world.contexts_of_truth(valid.generator(seed), sampled)
    if shares is None:
        shares = np.full(len(states), 1 / len(states))

    mean = missed = second = 0.0
    weights = dict.fromkeys(WEIGHT_POWERS, 0.0)
    for rows in blocks(len(states), world.n_actions):
        reward = world.mean_rewards(states[rows])
        pi = _probabilities(world, target, states[rows], reward)
        mu = _probabilities(world, behavior, states[rows], reward)
        noise = world.reward_variances(states[rows], reward)
        reward = reward.astype(np.float64, copy=False)

        ratio = _ratio(pi, mu)
        mass = pi * shares[rows, None]
        if not mu.all():
            missed += np.vdot(mass, np.where(mu > 0, 0, reward))
            mass *= mu > 0
        mean += np.vdot(mass, reward)
        mass *= ratio  # now mu * ratio², so that a sum over it is an expectation of W² times something
        second += np.nan if noise is None else np.vdot(mass, reward**2 + noise)
        with np.errstate(over="ignore"):
            for power in WEIGHT_POWERS:
                weights[power] += mass.sum()
                mass *= ratio

    ips = Moments(float(mean), -float(missed), _log(second))
    estimators = {} if np.isnan(second) else {"is": ips, "pdis": ips}
    return WorldMoments(estimators, {power: _log(total) for power, total in weights.items()})


def _probabilities(world: Bandit, policy: Policy, states: Array, means: Array) -> Array:
    """states x actions. A policy that is built on the mean rewards need not compute them again."""
    if isinstance(policy, ScoredPolicy) and policy.values == world.mean_rewards:
        distribution = policy.on(means)
    else:
        distribution = categorical(policy.bind(world.observe(states), world.action_space))
    return distribution.dense(slice(None)).astype(np.float64, copy=False)


@np.errstate(over="ignore", invalid="ignore")
def tabular_moments(
    world: Tables, target: Policy, behavior: Policy, gamma: float, horizon: float
) -> WorldMoments | None:
    """The moments by forward recursions over the states. None if episodes without a horizon never end."""
    pi = world.table(target)
    mu = world.table(behavior)
    ratio = _ratio(pi, mu)
    steps = {power: _WeightedStep(world, mu * ratio**power) for power in (1, *WEIGHT_POWERS)}
    try:
        means = _means(world.first, steps[1], gamma, horizon)
        log_seconds = _log_second_moments(world.first, steps[1], steps[2], gamma, horizon)
    except _Endless:
        return None
    log_weights = {power: _log_weight(world.first, steps[power], horizon) for power in WEIGHT_POWERS}
    truth = world.exact_value(target, gamma, horizon)
    estimators = {name: Moments(mean, mean - truth, log_seconds[name]) for name, mean in means.items()}
    return WorldMoments(estimators, log_weights)


class _WeightedStep:
    """One step of the chain, with each action counted by `share`: mu * ratio^k for the k-th moment.

    For a vector x over the states, and j = 0, 1, 2:
        onward[j] @ x   moves x to the next states, times the reward^j on the way
        ending[j] @ x   is what leaves with the episodes that end, times their reward^j
        total[j] @ x    is both together
    """

    def __init__(self, world: Tables, share: Array) -> None:
        from scipy.sparse import csr_array

        cells = np.nonzero(world.prob)
        state, action, _ = cells
        chance = share[state, action] * world.prob[cells]
        reward = world.reward[cells]
        ends = world.done[cells]
        size = world.n_states
        self.onward: list[Any] = []  # dense or sparse matrices
        self.ending: list[Any] = []
        self.total: list[Any] = []
        for payoff in (1.0, reward, reward**2 + world.reward_noise**2):
            flow = chance * payoff
            moves = csr_array((flow * ~ends, (world.next_state[cells], state)), (size, size))
            self.onward.append(moves.toarray() if size <= 128 else moves)
            self.ending.append(np.bincount(state, flow * ends, size))
            self.total.append(np.bincount(state, flow, size))


class _Endless(Exception):
    """The recursion has no horizon, and has not settled."""


def _means(first: Array, step: _WeightedStep, gamma: float, horizon: float) -> dict[str, float]:
    """E[W G] and E[sum_t gamma^t W_t r_t]. They differ from J, and each other, where support is missing."""
    weight = first  # E[W; state] of the episodes that go on
    gain = np.zeros_like(first)  # E[W G; state], with G the return so far
    whole = per_decision = 0.0
    for t in _times(horizon):
        discounted = gamma**t * weight
        whole += step.ending[0] @ gain + step.ending[1] @ discounted
        per_decision += step.total[1] @ discounted
        gain = step.onward[0] @ gain + step.onward[1] @ discounted
        weight = step.onward[0] @ weight
        if weight.sum() < NEGLIGIBLE:
            break
    return {"is": float(whole + gain.sum()), "pdis": float(per_decision)}


def _log_second_moments(
    first: Array, once: _WeightedStep, twice: _WeightedStep, gamma: float, horizon: float
) -> dict[str, float]:
    """log E[(W G)²], and log E[S²] for S = sum_t gamma^t W_t r_t.

    A step with discounted reward d turns G² into G² + 2 G d + d², and S² into S² + 2 S W d + W² d². All
    vectors and sums are kept divided by exp(log_scale), since they grow exponentially with the horizon.
    """
    weight = first  # E[W²; state]
    gain = np.zeros_like(first)  # E[W² G; state]
    square = np.zeros_like(first)  # E[W² G²; state]
    cross = np.zeros_like(first)  # E[W S; state]
    whole = per_decision = log_scale = 0.0
    for t in _times(horizon):
        discount = gamma**t
        expansion = (square, 2 * discount * gain, discount**2 * weight)  # the factors of 1, r and r² in G²
        whole += sum(ending @ factor for ending, factor in zip(twice.ending, expansion, strict=True))
        per_decision += 2 * discount * once.total[1] @ cross + discount**2 * twice.total[2] @ weight

        rewarded = discount * (twice.onward[1] @ weight)
        square = np.sum([onward @ factor for onward, factor in zip(twice.onward, expansion, strict=True)], 0)
        gain = twice.onward[0] @ gain + rewarded
        cross = once.onward[0] @ cross + rewarded
        weight = twice.onward[0] @ weight

        size = weight.sum()
        if size < NEGLIGIBLE:
            break
        if size > 1:
            weight, gain, square, cross = (vector / size for vector in (weight, gain, square, cross))
            whole /= size
            per_decision /= size
            log_scale += math.log(size)
        if _diverges(log_scale, t, len(first), horizon):
            return {"is": math.inf, "pdis": math.inf}
    return {"is": _log(whole + square.sum()) + log_scale, "pdis": _log(per_decision) + log_scale}


def _log_weight(first: Array, step: _WeightedStep, horizon: float) -> float:
    """log E[W^k], for the k of `step`. Infinite if there is no horizon and the sum does not settle."""
    weight = first
    ended = log_scale = 0.0
    for t in range(MAX_ENDLESS_STEPS if math.isinf(horizon) else int(horizon)):
        ended += step.ending[0] @ weight
        weight = step.onward[0] @ weight
        size = weight.sum()
        if size < NEGLIGIBLE:
            return _log(ended) + log_scale
        if not math.isfinite(size) or _diverges(log_scale, t, len(first), horizon):
            return math.inf
        if size > 1:
            weight = weight / size
            ended /= size
            log_scale += math.log(size)
    return math.inf if math.isinf(horizon) else _log(ended + weight.sum()) + log_scale


def _diverges(log_scale: float, t: int, n_states: int, horizon: float) -> bool:
    """Whether a moment has grown huge on episodes that have no horizon, and that revisit their states."""
    return log_scale > LOG_DIVERGED and math.isinf(horizon) and t > n_states


def _times(horizon: float) -> Iterator[int]:
    if horizon < math.inf:
        yield from range(int(horizon))
    else:
        yield from range(MAX_ENDLESS_STEPS)
        raise _Endless


def _ratio(pi: Array, mu: Array) -> Array:
    """pi / mu, and 0 for the actions that the behavior never plays."""
    return pi / (mu if mu.all() else np.where(mu > 0, mu, np.inf))


def _log(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf


def _exp(power: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(power))
