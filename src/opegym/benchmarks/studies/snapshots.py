"""The policies of the policy-selection study: small networks at stages of their training.

`reports/train_snapshots.py` trained them, and wrote their weights to snapshots.json.
"""

import json
from importlib.resources import files
from typing import Any

import numpy as np

import opegym
from opegym.core.compute import Array

HIDDEN = 8


def network(weights: Array, obs: Array, outputs: int) -> Array:
    """One hidden layer. `weights` is one flat vector, or one for each observation."""
    inputs = np.column_stack([obs, np.ones(len(obs))])
    first, second = np.split(weights, [inputs.shape[1] * HIDDEN], axis=-1)
    hidden = np.tanh(inputs[:, None] @ first.reshape(-1, inputs.shape[1], HIDDEN))
    return (hidden @ second.reshape(-1, HIDDEN, outputs))[:, 0]


def snapshot(env: Any, stage: int, noise: float) -> opegym.Policy:
    """`noise` is the share of random actions, or the standard deviation of a continuous one."""
    saved = json.loads(files("opegym.benchmarks").joinpath("studies/snapshots.json").read_text("utf-8"))
    weights = np.array(saved[env.spec.id][stage - 1])
    space = env.action_space
    if hasattr(space, "n"):
        return opegym.EpsilonGreedyPolicy(lambda obs: network(weights, obs, space.n), noise)
    return opegym.GaussianPolicy(
        lambda obs: space.high * np.tanh(network(weights, obs, len(space.high))), noise
    )
