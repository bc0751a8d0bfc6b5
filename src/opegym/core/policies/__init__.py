"""Policies: maps from observations to distributions over actions."""

from opegym.core.policies.base import DeficientPolicy, FunctionPolicy, MaskedPolicy, Policy, UniformPolicy
from opegym.core.policies.continuous import ContinuousPolicy, DeterministicPolicy, GaussianPolicy
from opegym.core.policies.discrete import (
    EpsilonGreedyPolicy,
    Lookup,
    ScoredPolicy,
    SoftmaxPolicy,
    TabularPolicy,
    TwoStagePolicy,
)
from opegym.core.policies.trained import PolicyLike, as_policy, is_policy

__all__ = [
    "ContinuousPolicy",
    "DeficientPolicy",
    "DeterministicPolicy",
    "EpsilonGreedyPolicy",
    "FunctionPolicy",
    "GaussianPolicy",
    "Lookup",
    "MaskedPolicy",
    "Policy",
    "PolicyLike",
    "ScoredPolicy",
    "SoftmaxPolicy",
    "TabularPolicy",
    "TwoStagePolicy",
    "UniformPolicy",
    "as_policy",
    "is_policy",
]
