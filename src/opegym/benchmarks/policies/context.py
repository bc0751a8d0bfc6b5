"""What a study's policy is made for."""

from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from opegym.core import validation as valid
from opegym.envs.introspect import action_values, world_of


@dataclass(frozen=True)
class PolicyContext:
    """The environment and the value that a setting asks about. Every policy's factory takes one first."""

    env: Any
    gamma: float = 1.0
    horizon: float | None = None

    @property
    def world(self) -> Any:
        """The model behind the environment, or None."""
        return world_of(self.env)

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        return getattr(self.env, "single_action_space", self.env.action_space)

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        return getattr(self.env, "single_observation_space", self.env.observation_space)

    @property
    def n_actions(self) -> int:
        return int(valid.discrete(self.action_space).n)

    @property
    def world_seed(self) -> int:
        return getattr(self.world, "world_seed", 0)

    def generator(self, seed: int) -> np.random.Generator:
        """Random numbers that depend on the world's seed and on the policy's own, and on nothing else."""
        valid.generator(seed)
        # The key keeps these numbers apart from those that built the world from the same seed.
        return np.random.default_rng(np.random.SeedSequence([self.world_seed, seed], spawn_key=[1]))

    def true_values(self) -> Any:
        """A bandit's mean rewards or the optimal Q, as a function of observations."""
        return action_values(self.env, self.gamma, self.horizon)
