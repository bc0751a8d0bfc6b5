"""Recognizing a policy whose action is a linear function of the observation, plus Gaussian noise."""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from opegym.core import validation as valid
from opegym.core.compute import Array
from opegym.core.distributions import Point
from opegym.core.distributions.gaussian import Gaussian
from opegym.core.errors import InputError
from opegym.core.policies import Policy

PROBES = 2048  # observations at which a policy must agree with its linear fit
SCALES = (1e-3, 1e3)  # of those observations, from far inside the usual ones to far outside
TOLERANCE = 1e-5  # of the action's size; it allows for a policy that computes in float32


@dataclass(frozen=True)
class LinearRule:
    """action = gain @ obs + offset + N(0, diag(std^2))."""

    gain: Array
    offset: Array
    std: Array


def linear_rule(policy: Policy, features: int, space: Box) -> LinearRule | None:
    """The policy's rule, or None unless it is linear, unclipped and equally noisy wherever it is asked."""
    rng = np.random.default_rng(0)
    scattered = rng.standard_normal((PROBES, features)) * np.geomspace(*SCALES, PROBES)[:, None]
    obs = np.vstack([np.zeros(features), np.eye(features), scattered])
    try:
        with np.errstate(all="ignore"):
            played = policy.bind(obs, space)
    except InputError:  # it may not be finite so far out; a real fault shows when episodes are played
        return None
    if isinstance(played, Point):
        mean = played.action
        std = np.zeros(mean.shape)
    elif isinstance(played, Gaussian):
        mean = played.mean
        std = np.broadcast_to(played.std, mean.shape)
    else:
        return None
    offset = mean[0]
    gain = (mean[1 : features + 1] - offset).T
    size = (np.abs(obs).sum(axis=1, keepdims=True) + 1) * (np.abs(gain).max() + np.abs(offset).max())
    linear = (np.abs(obs @ gain.T + offset - mean) <= TOLERANCE * size).all()
    return LinearRule(gain, offset, std[0]) if linear and (std == std[0]).all() else None


def matrix(values: ArrayLike, field: str, shape: tuple[int, int]) -> Array:
    """A matrix of this shape. One number stands for that multiple of the identity."""
    given = valid.finite([values], field)[0].astype(np.float64)
    if given.ndim == 0:
        return given * np.eye(*shape)
    if given.shape != shape and not (given.ndim == 1 and 1 in shape and given.size == max(shape)):
        raise InputError(f"{field} must be {shape[0]} x {shape[1]}, not the shape {given.shape}")
    return given.reshape(shape)
