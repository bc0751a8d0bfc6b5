"""A score that knows the true action values only in part."""

from typing import Any

import numpy as np

from opegym.benchmarks.policies.context import PolicyContext
from opegym.benchmarks.policies.softening import Scores, Softening
from opegym.core import validation as valid
from opegym.core.compute import Array
from opegym.core.policies import Lookup, Policy

WAVES = 16  # cosines of the context that make up the noise
SAMPLE = 256  # contexts on which the spreads are measured


def correlated(context: PolicyContext, correlation: float = 0.5, seed: int = 0, **softening: Any) -> Policy:
    """score = correlation x value + sqrt(1 - correlation^2) x noise, with `beta = 1` unless told otherwise.

    The noise is a fixed random function of the observation and the action, and varies over the actions as
    much as the true values do. So a correlation of 1 gives the `softmax` policy with the same `beta`.
    """
    rule = (
        Softening(**softening)
        if any(value is not None for value in softening.values())
        else Softening(beta=1)
    )
    correlation = valid.between(correlation, "correlation", -1, 1)
    noise_share = np.sqrt(1 - correlation**2)
    rng = context.generator(seed)
    values = context.true_values()

    if isinstance(values, Lookup):
        noise_table = _spread(values.table) * rng.standard_normal(values.table.shape)
        table = correlation * values.table + noise_share * noise_table
        return rule.policy(Lookup(table, values.find), context.n_actions, rng)

    sample = context.world.observe(context.world.start(rng, SAMPLE))
    noise = _smooth_noise(sample, context.n_actions, noise_share * _spread(values(sample)), rng)

    def scores(obs: Array) -> Array:
        total = noise(obs)
        total += correlation * values(obs)
        return total

    return rule.policy(scores, context.n_actions, rng)


def _spread(values: Array) -> float:
    """The typical standard deviation over the actions."""
    return float(np.sqrt(values.var(axis=1).mean()))


def _smooth_noise(sample: Array, n_actions: int, spread: float, rng: np.random.Generator) -> Scores:
    """For each action, a random sum of cosines of the context, with this standard deviation."""
    scale = np.sqrt(sample.var(axis=0).sum()) or 1.0
    frequencies = rng.standard_normal((sample.shape[1], WAVES)) / scale
    phases = rng.uniform(0, 2 * np.pi, WAVES)
    amplitudes = rng.normal(0, spread * np.sqrt(2 / WAVES), (WAVES, n_actions)).astype(np.float32)
    return lambda obs: np.cos(obs @ frequencies + phases).astype(np.float32) @ amplitudes
