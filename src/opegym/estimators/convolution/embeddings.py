"""Action embeddings learned from a bandit's log alone."""

import numpy as np

from opegym.core import validation as valid
from opegym.core.compute import Array
from opegym.core.log import Log, action_count
from opegym.core.policies import UniformPolicy
from opegym.core.problem import Problem
from opegym.estimators.models.reward_models import contexts
from opegym.estimators.models.ridge import effects, fit_ridge


def learn_embeddings(log: Log, size: int = 16) -> Array:
    """actions x at most `size`: how each action's reward departs from the usual, in level and in slope.

    Each action's estimates are shrunk as far as their noise calls for, so an unlogged action sits at 0.
    """
    size = valid.count(size, "size")
    n_actions = action_count(log)
    problem = Problem(log, UniformPolicy(n_actions))
    action = problem.log.action
    reward = problem.log.reward
    x = contexts(problem, problem)[0].astype(float)
    residual = reward - fit_ridge(lambda rows: x[rows].copy(), reward)(x)
    standardized = (x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-300)
    profiles = np.column_stack([effects(action, residual * by, n_actions) for by in [1, *standardized.T]])
    principal_axes = np.linalg.eigh(profiles.T @ profiles)[1][:, ::-1]
    return profiles @ principal_axes[:, :size]
