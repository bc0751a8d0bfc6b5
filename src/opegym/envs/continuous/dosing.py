"""A contextual bandit in which each patient has an ideal dose."""

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from opegym.core import validation as valid
from opegym.core.compute import Array
from opegym.core.policies import Policy
from opegym.envs.continuous.linear import linear_rule, matrix
from opegym.envs.world import Outcome, World

MOST_DIMENSIONS = 1000


class Dosing(World):
    """x ~ N(0, I), and the mean reward of the doses a is exp(-|a - T x|^2 / (2 width^2)).

    Args:
        features: The length of x.
        doses: The dimensions of an action.
        width: How far from the ideal dose the reward has fallen to 61%.
        noise: The standard deviation of a reward around its mean.
        limit: Doses lie between -limit and limit. The truth is then sampled. By default they are unbounded.
        ideal: T, as doses x features. By default its rows are random, of length 1.
        world_seed: Fixes that default.
    """

    truth_episodes = 1_000_000

    def __init__(
        self,
        features: int = 3,
        doses: int = 1,
        width: float = 1.0,
        noise: float = 0.1,
        limit: float | None = None,
        ideal: ArrayLike | None = None,
        world_seed: int = 0,
    ) -> None:
        self.features = valid.count(features, "features", MOST_DIMENSIONS)
        shape = (valid.count(doses, "doses", MOST_DIMENSIONS), self.features)
        self.width = valid.between(width, "width", 1e-12, 1e12)
        self.noise = valid.between(noise, "noise", 0, 1e12)
        self.world_seed = world_seed
        if ideal is None:
            rows = valid.generator(world_seed, "world_seed").standard_normal(shape)
            ideal = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        self.best_gain = matrix(ideal, "ideal", shape)  # the best policy plays best_gain @ obs
        bound = np.inf if limit is None else valid.between(limit, "limit", 1e-12, np.inf)
        self.action_space = Box(-bound, bound, shape[:1], np.float64)
        self.observation_space = Box(-np.inf, np.inf, shape[1:], np.float64)
        self.reward_range = None if self.noise else (0.0, 1.0)

    def start(self, rng: np.random.Generator, n: int) -> Array:
        return rng.standard_normal((n, self.features))

    def observe(self, state: Array) -> Array:
        return state

    def mean_reward(self, obs: Array, action: Array) -> Array:
        miss = action - obs @ self.best_gain.T
        return np.exp(-np.sum(miss**2, axis=1) / (2 * self.width**2))

    def step(self, rng: np.random.Generator, state: Array, action: Array) -> Outcome:
        reward = self.mean_reward(state, action) + self.noise * rng.standard_normal(len(state))
        return Outcome(state, reward, np.ones(len(state), bool))

    def exact_value(self, policy: Policy, gamma: float, horizon: float) -> float | None:
        """A linear policy misses the ideal doses by N(b, S). With V = width^2 I + S,

        J = exp(-b' V^-1 b / 2) / sqrt(det(V / width^2)).
        """
        assert isinstance(self.action_space, Box)
        rule = linear_rule(policy, self.features, self.action_space)
        if rule is None:
            return None
        wrong_gain = rule.gain - self.best_gain
        spread = np.diag(self.width**2 + rule.std**2) + wrong_gain @ wrong_gain.T
        distance = rule.offset @ np.linalg.solve(spread, rule.offset)
        return float(np.exp(-(distance + np.linalg.slogdet(spread / self.width**2)[1]) / 2))
