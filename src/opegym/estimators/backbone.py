"""Weights x normalization x value model: the two estimators that most others are built on."""

import math

import numpy as np

from opegym.core import validation as valid
from opegym.core.compute import Array
from opegym.core.problem import Problem
from opegym.estimators.models.crossfit import model_values, residuals
from opegym.estimators.models.values import ModelChoice
from opegym.estimators.result import Estimate
from opegym.estimators.weighted_sum import WeightedSum
from opegym.estimators.weights import Weights, cut_share, step_weights


def importance_sampling(
    problem: Problem, weights: Array | Weights | None = None, normalize: bool = False
) -> Estimate:
    """mean_i sum_t gamma^t W_t r_t. `weights` has W_t for each step; by default, the product of ratios."""
    terms = WeightedSum(_weights(problem, weights), problem.log.reward, problem.gamma, normalize)
    return from_weighted_sum(problem, terms, whole=True)


def doubly_robust(
    problem: Problem,
    weights: Array | Weights | None = None,
    normalize: bool = False,
    model: ModelChoice = None,
) -> Estimate:
    """mean_i [V(s_0) + sum_t gamma^t W_t (r_t + gamma V(s_t+1) - Q(s_t, a_t))], with a cross-fitted model."""
    values = model_values(problem, model)
    start = problem.log.per_episode(values.v)
    terms = WeightedSum(
        _weights(problem, weights), residuals(problem, values), problem.gamma, normalize, start
    )
    result = from_weighted_sum(problem, terms, whole=values.tail is None).replace(
        details=values.details, model=values
    )
    if values.tail is not None and problem.truncated.any():
        return result.replace(bias="the model alone values the steps after the log's cut")
    return result


def from_weighted_sum(problem: Problem, terms: WeightedSum, whole: bool) -> Estimate:
    """The estimate that these terms add up to. `whole` says that they need uncut episodes."""
    notes = []
    if whole and (share := cut_share(problem)) > 1e-9:
        notes.append(f"steps after the log's cut, up to {share:.2g} of the discounted total, are left out")
    if terms.normalize and (empty := terms.weights.moment(1) == 0).any():
        why = "every weight is zero" + (f" from step {np.argmax(empty)} on" if len(empty) > 1 else "")
        if terms.base is None:
            return Estimate(math.nan, f"{why}, so there is nothing to normalize")
        notes.append(f"{why}, so the model goes uncorrected there")
    if not math.isfinite(value := terms.value):
        return Estimate(math.nan, "the weights are too large for floating point; normalize them")
    return Estimate(value, notes=tuple(notes), weighted_sum=terms)


def _weights(problem: Problem, weights: Array | Weights | None) -> Weights:
    if weights is None:
        return step_weights(problem)
    if isinstance(weights, Weights):
        return weights
    checked = valid.column(valid.finite(weights, "weights", len(problem.log)), "weights")
    if problem.is_bandit and problem.has_ratios and np.array_equal(checked, problem.ratios):
        return step_weights(problem)  # intervals know more about these than about weights in general
    return Weights.given(checked.astype(np.float64, copy=False), problem.log.starts)
