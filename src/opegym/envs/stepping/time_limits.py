"""What a truncation means. Logs and ground truth both decide it here, so that they aim at one value.

An episode is over when the environment says so. If it cuts every episode that reaches a certain step, that
step is its time limit, whatever it declares. Any other truncation is part of the task, as a termination is.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from opegym.core.compute import Array
from opegym.core.log import Log
from opegym.envs.introspect import time_limit, time_limit_wrappers
from opegym.envs.world import Environment

# Where episodes are also truncated at earlier steps, this many at the last one rule out a coincidence.
CONVINCING = 10


class Played(NamedTuple):
    """Episodes as the environment reported them."""

    log: Log
    truncated: Array  # which episodes it truncated, as against those that were cut by a cap on their steps

    @property
    def cut(self) -> Array:
        return ~self.log.finished & ~self.truncated


def observed_limit(evidence: Sequence[Played], declared: int | None) -> int | None:
    """The time limit that these episodes show; failing that, the declared one, unless they outlast it."""
    lengths = np.concatenate([played.log.lengths for played in evidence])
    truncated = np.concatenate([played.truncated for played in evidence])
    cut = np.concatenate([played.cut for played in evidence])
    longest = int(lengths.max())
    at_last_step = lengths == longest
    enough = np.clip(truncated.sum(), 2, CONVINCING)
    if truncated[at_last_step].sum() >= enough and not cut[at_last_step].any():
        return longest
    return declared if declared is not None and longest <= declared else None


def limit_in_outer_steps(env: Environment, just_played: Played) -> int | None:
    """The declared time limit, allowing for wrappers that step the environment several times for each action.

    A TimeLimit beneath one has counted more steps than the episode that was just played had.
    """
    if isinstance(env, VectorEnv):
        return time_limit(env)
    length = just_played.log.lengths[-1]
    limits = []
    for wrapper in time_limit_wrappers(env):
        skip = max(math.ceil((wrapper._elapsed_steps or 0) / length), 1)
        limits.append(math.ceil(wrapper._max_episode_steps / skip))
    return min(limits, default=None)


def leaves_doubt(played: Played, declared: int | None) -> bool:
    """Whether the environment may have a time limit that these episodes are too short or too few to show."""
    lone_truncation = played.truncated.sum() == 1 and played.log.lengths[played.truncated][0] != declared
    return bool(lone_truncation or played.cut.any())


def settled(played: Played, limit: int | None) -> Log:
    """The log with its time limit, and with every truncation before that limit as the end of its episode."""
    log = played.log
    early = played.truncated & (log.lengths < (limit or np.inf))
    return log.replace(time_limit=limit, finished=log.finished | early)


@contextmanager
def time_limits_lifted(env: Environment) -> Iterator[None]:
    """Let episodes run past the environment's TimeLimit wrappers, as far as they are in this process."""
    limits = {wrapper: wrapper._max_episode_steps for wrapper in time_limit_wrappers(env)}
    try:
        for wrapper in limits:
            wrapper._max_episode_steps = sys.maxsize
        yield
    finally:
        for wrapper, limit in limits.items():
            wrapper._max_episode_steps = limit
