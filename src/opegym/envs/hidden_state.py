"""Confounded logs: the behavior sees the whole state of a tabular environment, and the log does not."""

from typing import Any

import gymnasium
import numpy as np

from opegym.core import validation as valid
from opegym.core.errors import InputError
from opegym.core.log import Log
from opegym.core.markov import chain_value
from opegym.core.policies import PolicyLike, TabularPolicy, as_policy
from opegym.envs.collecting import collect
from opegym.envs.introspect import time_limit, world_of
from opegym.envs.mdps.tabular import Tables
from opegym.envs.recording import ADVICE
from opegym.envs.world import Environment, Seed, WorldEnv


def _tables(env: Environment) -> Tables:
    world = world_of(env)
    if not isinstance(world, Tables):
        raise InputError("only a tabular environment can show a behavior the state that it hides")
    return world


def revealed(env: Environment) -> gymnasium.Env[Any, Any]:
    """The same tabular environment, with the same time limit, whose observation is its whole state."""
    world = _tables(env)
    whole = Tables(
        world.prob,
        world.next_state,
        world.reward,
        world.done,
        start=world.first,
        reward_noise=world.reward_noise,
        reference=world.reference,
        embeddings=world.embeddings,
        world_seed=world.world_seed,
    )
    limit = time_limit(env)
    return gymnasium.wrappers.TimeLimit(WorldEnv(whole), limit) if limit else WorldEnv(whole)


class Confounding:
    """A `behavior` that acts on the states of `revealed(env)`, as it looks through `env`'s observations.

    Attributes:
        nominal: P(action | observation), pooled over the behavior's steps. It is what an analyst with
            unlimited data would take the behavior to be.
        odds: The largest factor between the true and the nominal odds of an action, in any visited state.
    """

    def __init__(self, env: Environment, behavior: PolicyLike, max_steps: int | None = None) -> None:
        self.world = _tables(env)
        self.revealed = revealed(env)
        self.behavior = as_policy(behavior)
        self.max_steps = max_steps
        whole = _tables(self.revealed)
        mu = whole.table(self.behavior)
        steps = min(valid.steps(max_steps, None), time_limit(env) or np.inf)
        visits = chain_value(whole.transition_matrix(mu).T, whole.first, 1.0, steps)
        if np.isnan(visits).any():
            raise InputError(f"the behavior may never terminate; {ADVICE}")
        visited = visits > 0

        counts = np.zeros((self.world.n_observations, self.world.n_actions))
        np.add.at(counts, self.world.shown[visited], visits[visited, None] * mu[visited])
        counts[~counts.any(axis=1)] = 1  # observations that never occur
        self._nominal_table = counts / counts.sum(axis=1, keepdims=True)
        self.nominal = TabularPolicy(self._nominal_table)

        true = mu[visited]
        nominal = self._nominal_table[self.world.shown[visited]]
        differs = ~np.isclose(true, nominal, rtol=1e-12, atol=0)
        with np.errstate(divide="ignore"):  # the odds are infinite if a state rules out a nominal action
            ratio = (true * (1 - nominal))[differs] / (nominal * (1 - true))[differs]
            self.odds = float(np.maximum(ratio, 1 / ratio).max(initial=1))

    def collect(self, episodes: int = 1000, *, seed: Seed = 0) -> Log:
        """A log with the environment's own observations, and the nominal propensities."""
        log = collect(self.revealed, self.behavior, episodes, seed=seed, max_steps=self.max_steps)
        assert log.obs is not None and log.next_obs is not None
        obs = self.world.observe(log.obs)
        propensity = self._nominal_table[obs, log.action]
        return log.replace(obs=obs, next_obs=self.world.observe(log.next_obs), propensity=propensity)
