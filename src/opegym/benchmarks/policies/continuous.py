"""A study's policies for continuous actions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import flatdim
from numpy.typing import ArrayLike

from opegym.benchmarks.policies.context import PolicyContext
from opegym.core import actions
from opegym.core import validation as valid
from opegym.core.compute import Array
from opegym.core.errors import InputError
from opegym.core.policies import DeterministicPolicy, GaussianPolicy, Policy
from opegym.core.policies.continuous import Bounds
from opegym.envs.continuous.linear import matrix


@dataclass(frozen=True, eq=False)
class Linear:
    """weights @ obs + shift, for a batch of observations."""

    weights: Array
    shift: Array

    def __call__(self, obs: Array) -> Array:
        return np.reshape(obs, (len(obs), -1)) @ self.weights.T + self.shift


def linear(
    context: PolicyContext,
    weights: ArrayLike | None = None,
    gain: float = 1,
    error: float = 0,
    shift: ArrayLike = 0,
    std: ArrayLike = 0,
    bounds: Bounds = "clip",
    seed: int = 0,
) -> Policy:
    """The action (gain x weights + error x G) @ obs + shift, with Gaussian noise unless `std` is 0.

    `weights` are by default the world's best, and each row of G is a random direction.
    """
    dimensions = len(actions.limits(actions.supported(context.action_space))[0])
    shape = (dimensions, flatdim(context.observation_space))
    if weights is None:
        weights = getattr(context.world, "best_gain", None) if gain else 0
    if weights is None:
        raise InputError("the linear policy needs weights, except on Dosing and LQG")
    directions = context.generator(seed).standard_normal(shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    scaled = valid.between(gain, "gain", -1e12, 1e12) * matrix(weights, "weights", shape)
    offset = np.full(dimensions, shift) if np.ndim(shift) == 0 else shift
    rule = Linear(
        scaled + valid.between(error, "error", 0, 1e12) * directions,
        matrix(offset, "shift", (1, dimensions))[0],
    )
    return gaussian(context, rule, std, bounds)


def gaussian(
    context: PolicyContext,
    mean: Callable[[Array], ArrayLike] | ArrayLike = 0,
    std: ArrayLike = 1,
    bounds: Bounds = "clip",
) -> Policy:
    """A Gaussian around a function, given as "file.py:name", or around one action. `std` = 0 is no noise."""
    dimensions = len(actions.limits(actions.supported(context.action_space))[0])
    if not callable(mean) and np.ndim(mean) == 0:
        mean = np.full(dimensions, mean)
    return GaussianPolicy(mean, std, bounds=bounds) if np.any(std) else DeterministicPolicy(mean)
