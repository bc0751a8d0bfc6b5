"""What contextual bandits share: one step, and a mean reward for each context and action."""

from abc import abstractmethod

import gymnasium
import numpy as np

from opegym.core import validation as valid
from opegym.core.compute import BLOCK, Array, blocks, map_blocks
from opegym.core.distributions.categorical import categorical
from opegym.core.errors import InputError
from opegym.core.log import Log
from opegym.core.policies import Policy, ScoredPolicy
from opegym.envs.progress import Advance, no_progress
from opegym.envs.world import ActionValues, World

PROGRESS_CELLS = 1 << 28  # rows x actions between two updates of a progress bar: about a second of work


class Bandit(World):
    """A world whose episodes have one step."""

    truth_episodes = 100_000

    @abstractmethod
    def mean_rewards(self, state: Array) -> Array:
        """states x actions, for one block of states."""

    def reward_variances(self, state: Array, means: Array) -> Array | float | None:
        """The reward's variance for a block of states with these `mean_rewards`, or None if it is unknown."""
        return None

    def contexts_of_truth(self, rng: np.random.Generator, episodes: int) -> tuple[Array, Array | None]:
        """The states that the true value averages over, and their weights, or None if those are equal."""
        return self.start(rng, episodes), None

    def rollout(
        self,
        rng: np.random.Generator,
        policy: Policy,
        episodes: int,
        steps: float,
        advance: Advance = no_progress,
    ) -> Log:
        state = self.start(rng, episodes)
        obs = self.observe(state)
        action = np.empty(episodes, np.int64)
        propensity = np.empty(episodes)
        for rows in blocks(episodes, self.n_actions, PROGRESS_CELLS):
            action[rows], propensity[rows], _ = policy.bind(obs[rows], self.action_space).draw(rng)
            advance(rows.stop - rows.start)
        outcome = self.step(rng, state, action)
        return Log(
            action=action,
            reward=outcome.reward,
            starts=np.arange(episodes + 1),
            finished=outcome.terminated,
            timed_out=~outcome.terminated,
            propensity=propensity,
            obs=obs,
            embedding=outcome.embedding,
            n_actions=self.n_actions,
        )

    def context_values(self, policy: Policy, state: Array, advance: Advance = no_progress) -> Array:
        """The policy's expected reward in each of these states."""

        def of_block(rows: slice) -> Array:
            means = self.mean_rewards(state[rows])
            advance(len(means))
            if isinstance(policy, ScoredPolicy) and policy.values == self.mean_rewards:
                return policy.on(means).expect(means)  # the policy's scores need not be computed again
            return categorical(policy.bind(self.observe(state[rows]), self.action_space)).expect(means)

        return np.concatenate(map_blocks(of_block, len(state), self.n_actions, size=8 * BLOCK))


class GaussianContexts(Bandit):
    """A bandit whose contexts are N(0, I) in `context_size` dimensions, and are seen whole."""

    context_size: int

    def context_space(self) -> gymnasium.spaces.Box:
        return gymnasium.spaces.Box(-10, 10, (self.context_size,), np.float32)

    def checked_contexts(self, obs: Array) -> Array:
        """Observations that a user passed to `mean_rewards`."""
        shape = np.shape(obs)
        if shape[1:] != (self.context_size,):
            raise InputError(f"obs must be rows of {self.context_size} numbers, not the shape {shape}")
        return np.ascontiguousarray(obs, np.float32)

    def start(self, rng: np.random.Generator, n: int) -> Array:
        valid.count(n * self.context_size, "episodes x context_size", 10**9)
        return rng.standard_normal((n, self.context_size), np.float32)

    def observe(self, state: Array) -> Array:
        return state

    def action_values(self, gamma: float, horizon: float) -> ActionValues:
        return self.mean_rewards
