"""Bandits with a finite set of contexts, whose true values are therefore exact."""

from functools import cached_property

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from opegym.core import validation as valid
from opegym.core.compute import Array, frozen
from opegym.core.distributions.categorical import categorical
from opegym.core.errors import InputError
from opegym.core.policies import Lookup, Policy
from opegym.envs.bandits.base import Bandit
from opegym.envs.progress import Advance, no_progress
from opegym.envs.true_returns import TrueReturns
from opegym.envs.world import Outcome, WorldEnv

MAX_CELLS = 100_000_000  # rows x actions


class TableBandit(Bandit):
    """A state is a row of two tables, drawn uniformly. A subclass supplies the tables."""

    n_contexts: int
    contexts: Array  # rows x features
    rewards: Array  # rows x actions: the mean rewards

    binary = False  # whether a reward is 0 or 1, drawn with its mean as the chance
    reward_noise = 0.0  # the standard deviation of Gaussian noise on every reward
    replace = True  # if not, a log goes through all rows in a random order before it repeats one

    @cached_property
    def reward_range(self) -> tuple[float, float] | None:  # type: ignore[override]
        if self.reward_noise:
            return None
        return (0.0, 1.0) if self.binary else (float(self.rewards.min()), float(self.rewards.max()))

    def start(self, rng: np.random.Generator, n: int) -> Array:
        if self.replace:
            return rng.integers(self.n_contexts, size=n)
        passes, rest = divmod(n, self.n_contexts)
        whole = rng.permuted(np.tile(np.arange(self.n_contexts), (passes, 1)), axis=1)
        return np.append(whole, rng.choice(self.n_contexts, rest, replace=False))

    def observe(self, state: Array) -> Array:
        return self.contexts.take(state, axis=0)

    def step(self, rng: np.random.Generator, state: Array, action: Array) -> Outcome:
        reward = self.rewards[state, action]
        if self.binary:
            reward = 1.0 * (rng.random(len(reward)) < reward)
        if self.reward_noise:
            reward = reward + rng.normal(0, self.reward_noise, len(reward))
        return Outcome(state, reward, np.ones(len(state), bool))

    def mean_rewards(self, state: Array) -> Array:
        return self.rewards[state]

    def reward_variances(self, state: Array, means: Array) -> Array | float:
        return self.reward_noise**2 + (means * (1 - means) if self.binary else 0.0)

    def _keys(self, obs: Array) -> Array:
        """Each context's bytes as one value that can be sorted. Adding 0 turns -0.0 into 0.0."""
        rows = np.ascontiguousarray(obs, self.contexts.dtype) + 0
        return rows.view(f"V{rows.itemsize * rows.shape[1]}").ravel()

    @cached_property
    def _distinct(self) -> tuple[Array, Array, Array]:
        """(the distinct contexts' sorted keys, the first row that has each, each row's key number)."""
        return np.unique(self._keys(self.contexts), return_index=True, return_inverse=True)

    def find_rows(self, obs: Array) -> Array:
        """The row of each observation. Of several rows with equal contexts, it is the first."""
        width = self.contexts.shape[1]
        if obs.shape[1:] != (width,):
            raise InputError(f"obs must be rows of {width} numbers, not the shape {obs.shape}")
        keys, first_rows, _ = self._distinct
        asked = self._keys(obs)
        position = np.minimum(np.searchsorted(keys, asked), len(keys) - 1)
        valid.require(
            keys[position] == asked, "obs", obs[:, 0], "does not begin any of the bandit's contexts"
        )
        return first_rows[position]

    def action_values(self, gamma: float, horizon: float) -> Lookup:
        """The mean rewards. No policy can tell rows with equal contexts apart, so those share their mean."""
        _, first_rows, group = self._distinct
        if len(first_rows) == self.n_contexts:
            return Lookup(self.rewards, self.find_rows)
        totals = np.zeros((len(first_rows), self.n_actions))
        np.add.at(totals, group, self.rewards)
        return Lookup(frozen((totals / np.bincount(group)[:, None])[group]), self.find_rows)

    def contexts_of_truth(self, rng: np.random.Generator, episodes: int) -> tuple[Array, None]:
        return np.arange(self.n_contexts), None

    def context_values(self, policy: Policy, state: Array, advance: Advance = no_progress) -> Array:
        values = super().context_values(policy, np.arange(self.n_contexts))[state]
        advance(len(state))
        return values

    def exact_value(self, policy: Policy, gamma: float, horizon: float) -> float:
        return float(self.context_values(policy, np.arange(self.n_contexts)).mean())

    def return_distribution(self, policy: Policy, gamma: float, horizon: float) -> TrueReturns:
        if self.binary:
            chance = self.exact_value(policy, gamma, horizon)
            return TrueReturns.listed(np.array([0.0, 1.0]), np.array([1 - chance, chance]), self.reward_noise)
        probs = categorical(policy.bind(self.contexts, self.action_space)).dense(slice(None))
        played = probs > 0
        return TrueReturns.listed(self.rewards[played], probs[played] / self.n_contexts, self.reward_noise)


class GivenBandit(TableBandit):
    """A table bandit from arrays, which it checks and copies. Arguments as for `BanditEnv`."""

    def __init__(
        self,
        contexts: ArrayLike,
        mean_rewards: ArrayLike,
        *,
        binary: bool = False,
        reward_noise: float = 0.0,
        replace: bool = True,
        embeddings: ArrayLike | None = None,
        world_seed: int = 0,
    ) -> None:
        means = valid.numbers(mean_rewards, "mean_rewards")
        if means.ndim != 2 or not means.size:
            raise InputError(f"mean_rewards must be rows x actions, not the shape {means.shape}")
        valid.count(means.size, "rows x actions", MAX_CELLS)
        self.n_contexts, self.n_actions = means.shape
        self.rewards = frozen(valid.finite(means, "mean_rewards").astype(np.float64, order="C"))
        if binary:
            valid.require((means >= 0) & (means <= 1), "mean_rewards", means, "is not a chance from 0 to 1")

        features = valid.finite(contexts, "contexts")
        if features.ndim > 2 or len(features) != self.n_contexts or not features.size:
            raise InputError(
                f"contexts must be {self.n_contexts} rows x features, not the shape {features.shape}"
            )
        self.contexts = frozen(features.reshape(self.n_contexts, -1).copy())
        bound = max(np.abs(self.contexts).max(), 1)
        self.observation_space = gymnasium.spaces.Box(
            -bound, bound, self.contexts.shape[1:], self.contexts.dtype.type
        )

        if embeddings is not None:
            self.embeddings = frozen(valid.finite(embeddings, "embeddings").copy())
            if len(self.embeddings) != self.n_actions:
                raise InputError(f"embeddings must have a row for each of {self.n_actions} actions")
        self.binary = binary
        self.reward_noise = valid.between(reward_noise, "reward_noise", 0, 1e100)
        self.replace = replace
        valid.generator(world_seed, "world_seed")
        self.world_seed = world_seed


class BanditEnv(WorldEnv):
    """Your own contextual bandit, with exact truth. Each episode draws one row uniformly.

    Args:
        contexts: rows x features: what a policy sees.
        mean_rewards: rows x actions.
        binary: Rewards are 0 or 1, and `mean_rewards` their chances. Otherwise a reward is its mean.
        reward_noise: The standard deviation of Gaussian noise on every reward.
        replace: If false, a log goes through all rows in a random order before it repeats one.
        embeddings: actions x dimensions, for a `Problem` on this bandit.
        world_seed: Seeds the policies that a study draws or trains for this bandit.
    """

    def __init__(
        self,
        contexts: ArrayLike,
        mean_rewards: ArrayLike,
        *,
        binary: bool = False,
        reward_noise: float = 0.0,
        replace: bool = True,
        embeddings: ArrayLike | None = None,
        world_seed: int = 0,
    ) -> None:
        world = GivenBandit(
            contexts,
            mean_rewards,
            binary=binary,
            reward_noise=reward_noise,
            replace=replace,
            embeddings=embeddings,
            world_seed=world_seed,
        )
        super().__init__(world)
