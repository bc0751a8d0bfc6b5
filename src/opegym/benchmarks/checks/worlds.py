"""The tabular worlds of the checks, with three states and two actions, and problems on their logs."""

import math

import numpy as np
from numpy.typing import ArrayLike

from opegym.benchmarks.checks.enumeration import Outcomes
from opegym.core.compute import Array
from opegym.core.log import Log, observations
from opegym.core.policies import Lookup, TabularPolicy
from opegym.core.problem import Problem
from opegym.envs.mdps.tabular import Tables

GAMMA = 0.8
LARGE = 16_000  # episodes
BEHAVIOR = [[0.5, 0.5], [0.75, 0.25], [0.5, 0.5]]  # makes each outcome's chance a multiple of 1/16
TARGET = [[0.2, 0.8], [0.4, 0.6], [0.3, 0.7]]
WRONG_Q = [[0.9, 0.3], [0.1, 0.5], [0.6, 0.2]]
WIDE_Q = [[*row, 0.2] for row in WRONG_Q]  # a third action, never logged, lets a policy scale all ratios


def chain(ends: ArrayLike, behavior: ArrayLike = BEHAVIOR) -> Outcomes:
    """Three states in a row. `ends` says which actions end the episode in each."""
    reward = [[[0.1], [0.3]], [[0.2], [0.7]], [[0.4], [1.0]]]
    return Outcomes(Tables(1, [[[1]], [[2]], [[2]]], reward, np.array(ends)[..., None]), behavior)


_BANDIT_REWARDS = np.array([[[0.1, 0.1], [0.6, 1.0]], [[0.2, 0.2], [0.9, 0.9]], [[0, 0], [0, 0]]])
BANDIT = Outcomes(Tables(0.5, 0, _BANDIT_REWARDS, True, start=[0.5, 0.5, 0]), BEHAVIOR)
EQUAL = chain([[0, 0], [0, 0], [1, 1]])  # every episode has three steps
UNEQUAL = chain([[1, 0], [1, 0], [1, 1]])  # episodes have one to three


def problem_on(
    log: Log,
    target: ArrayLike = TARGET,
    behavior: ArrayLike = BEHAVIOR,
    q: ArrayLike | None = None,
    gamma: float = GAMMA,
    horizon: float | None = None,
) -> Problem:
    """A problem with all that an estimator can need. The policies and `q` are tables by state, or one row."""
    one_hot = np.eye(np.shape(target)[-1])
    return Problem(
        log.replace(embedding=log.action, logger=np.zeros(len(log), int)),
        TabularPolicy(target),
        behavior=TabularPolicy(behavior),
        q=None if q is None else Lookup.of(q, "q")(observations(log)),
        gamma=gamma,
        horizon=horizon,
        embeddings=one_hot,
        embedding_probs=one_hot.copy(),
    )


def truth(outcomes: Outcomes, target: ArrayLike = TARGET) -> float:
    return outcomes.world.exact_value(TabularPolicy(target), GAMMA, math.inf)


def true_q(outcomes: Outcomes, target: ArrayLike = TARGET) -> Array:
    world = outcomes.world
    q = np.zeros(np.shape(target))
    for _ in range(world.n_states):
        onward = np.where(world.done, 0, (q * np.asarray(target)).sum(axis=1)[world.next_state])
        q = (world.prob * (world.reward + GAMMA * onward)).sum(axis=2)
    return q
