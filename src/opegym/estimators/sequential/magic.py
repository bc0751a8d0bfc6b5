"""MAGIC: the best blend of returns that use weights for j steps and the model after that."""

import numpy as np

from opegym.core import validation as valid
from opegym.core.compute import Array
from opegym.core.errors import NotApplicable
from opegym.core.problem import Problem
from opegym.estimators.backbone import doubly_robust
from opegym.estimators.models.values import ModelChoice
from opegym.estimators.registry import SINGLE_ACTIONS, estimator
from opegym.estimators.result import Estimate
from opegym.estimators.uncertainty.resampling import resample_terms
from opegym.estimators.weighted_sum import WeightedSum

FAMILY = "Bandits and episodes"
MOST_RETURNS = 25  # half for the first steps, and half spread geometrically over the rest
RESAMPLES = 200  # of wdr, for the interval that measures each return's bias


def partial_returns(terms: WeightedSum) -> tuple[Array, Array]:
    """(the numbers of weighted steps, from none to all; each episode's share of those returns)."""
    w = terms.weights
    longest = len(terms.factor)
    early = np.arange(min(longest, MOST_RETURNS // 2) + 1)
    steps = np.union1d(early, np.geomspace(early[-1], longest, MOST_RETURNS // 2 + 1).round().astype(int))
    cell = np.repeat(np.arange(w.n_episodes) * len(steps), w.lengths)
    cell += np.searchsorted(steps, np.arange(longest), "right")[w.step]
    shares = np.bincount(cell, w.scaled * terms.x * terms.factor[w.step], w.n_episodes * len(steps))
    shares = shares.reshape(w.n_episodes, -1)
    shares[:, 0] = np.asarray(terms.base) / w.n_episodes
    return steps, shares.cumsum(axis=1)


def least_on_simplex(factor: Array) -> Array:
    """The x >= 0 with sum 1 that makes |factor @ x| least; the last entry alone if all are as good."""
    from scipy.optimize import nnls

    if not factor.any():
        return np.eye(factor.shape[1])[-1]
    small = np.asarray(np.linalg.qr(factor / np.abs(factor).max(), mode="r"))
    system = np.vstack([small / np.linalg.norm(small), np.ones(factor.shape[1])])
    y = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(system))[0]
    return y / y.sum()


@estimator(needs={"propensity", "model"}, actions=SINGLE_ACTIONS)
def magic(problem: Problem, model: ModelChoice = None, level: float = 0.5) -> Estimate:
    """A blend from the model alone to wdr, with the least estimated squared error.

    x . R with x = argmin x (Omega + b b^T) x, where b is each return's distance from wdr's bootstrap
    interval at `level`. Thomas & Brunskill, 2016.
    """
    n = problem.log.n_episodes
    full = doubly_robust(problem, normalize=True, model=model)
    if n < 2:
        raise NotApplicable("needs at least two episodes")
    if full.weighted_sum is None:
        return full
    steps, shares = partial_returns(full.weighted_sum)
    returns = shares.sum(axis=0)
    half = valid.between(level, "level", 0, 1) / 2
    low, high = np.quantile(
        resample_terms(problem, [full.weighted_sum], RESAMPLES, problem.seed), [0.5 - half, 0.5 + half]
    )
    bias = np.maximum(0, np.maximum(min(low, full.value) - returns, returns - max(high, full.value)))
    x = least_on_simplex(np.vstack([np.sqrt(n / (n - 1)) * (shares - returns / n), bias]))
    by_episode = n * shares @ x

    def influence() -> Array:
        """With the blend held fixed. The share that is the model alone also has the noise of its fit."""
        model = full.model
        if model is None or model.influence is None:
            return by_episode
        return by_episode + x[0] * (model.influence() - problem.log.per_episode(model.v))

    return Estimate(
        float(x @ returns),
        bias="it leans on the value model",
        details={**full.details, "weighted_steps": float(x @ steps)},
        notes=full.notes,
        model=full.model,
        influence=influence,
    )
