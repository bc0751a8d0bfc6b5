"""Policies that need no training: given ones, and those built on the true action values."""

from typing import Any

import numpy as np

from opegym.benchmarks.policies.context import PolicyContext
from opegym.core.errors import InputError, unknown
from opegym.core.policies import (
    EpsilonGreedyPolicy,
    Policy,
    SoftmaxPolicy,
    TabularPolicy,
    TwoStagePolicy,
    UniformPolicy,
)


def uniform(context: PolicyContext) -> Policy:
    """Every action equally often."""
    return UniformPolicy(context.action_space)


def tabular(context: PolicyContext, probs: Any = None) -> Policy:
    """Given probabilities: one row, or states x actions."""
    if probs is None:
        raise InputError("the tabular policy needs probs")
    return TabularPolicy(probs)


def softmax(context: PolicyContext, beta: float = 1) -> Policy:
    """A softmax of the true action values."""
    return SoftmaxPolicy(context.true_values(), beta)


def epsilon_greedy(context: PolicyContext, epsilon: float = 0.05, around: str = "optimal") -> Policy:
    """Greedy on the true values, or on the route that published policies follow."""
    if around == "optimal":
        return EpsilonGreedyPolicy(context.true_values(), epsilon)
    if around != "reference":
        raise unknown("value of around", around, ["optimal", "reference"])
    route = getattr(context.world, "reference", None)
    if route is None:
        raise InputError('around = "reference" needs an environment with a reference route, as Gridworld')
    return EpsilonGreedyPolicy(np.eye(route.max() + 1)[route], epsilon)


def two_stage(
    context: PolicyContext, beta: float = 0, best: int = 100, others: int = 400, explore: float = 0.1
) -> Policy:
    """The MovieLens recommender: a shortlist, then a softmax over it."""
    values = context.true_values()
    return TwoStagePolicy(values, beta, best=best, others=others, explore=explore, seed=context.world_seed)


def clinicians(context: PolicyContext, epsilon: float = 0.0) -> Policy:
    """What the clinicians of ICU-Sepsis did, with a share `epsilon` of uniform actions."""
    recorded = getattr(context.world, "clinicians", None)
    if recorded is None:
        raise InputError("the clinicians policy needs the environment opegym/ICUSepsis-v0")
    if isinstance(recorded, Policy):
        recorded = recorded.probs(np.arange(context.world.n_states))
    return TabularPolicy((1 - epsilon) * recorded + epsilon / context.n_actions)
