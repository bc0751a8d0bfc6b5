"""Correcting a bandit's model by regressing its residuals on the two policies.

The model's bias is the target's mean of E[residual | ratio], whatever else the reward depends on. Where the
policies follow the rewards closely, a few functions of them predict the residual, also for actions that
the log hardly shows.
"""

from typing import NamedTuple

import numpy as np

from opegym.core.compute import Array
from opegym.core.distributions import Computed, Continuous
from opegym.core.problem import Problem
from opegym.estimators.models.values import Values

RAMPS = 16  # pieces of the curve in the log ratio
SPARSITY = 3  # a term stays in the regression only if its squared z-score exceeds this
TOTAL_DRAWS = 20_000  # of the target's actions, at 4 to 32 for each row


class Regression(NamedTuple):
    fitted: Array  # of each logged residual, around their mean
    correction: float  # the target's mean of the same function
    variance: float  # of the correction


def regress(problem: Problem, model: Values, residual: Array) -> Regression:
    """correction = slopes . (E_target[f] - E_log[f]), with the slopes of the residual on the columns f."""
    columns = Columns(problem, model)
    y = residual - residual.mean()
    unit = np.abs(y).max()
    if not (columns.logged and unit > 0):
        return Regression(np.zeros(len(y)), 0.0, 0.0)
    x = np.array(columns.logged)
    center = x.mean(axis=1)
    x -= center[:, None]
    gap = np.array(columns.target) - center
    inverse = _posterior(x, y / unit, np.array(columns.group))
    slopes = inverse @ (x @ y)
    fitted = slopes @ x
    weights = gap @ inverse @ x  # the correction is weights . y
    left = y - fitted
    variance = max(weights @ weights * left.var(), np.sum((weights * left) ** 2))
    return Regression(fitted, float(slopes @ gap), float(variance))


def _posterior(x: Array, y: Array, group: Array) -> Array:
    """The matrix that turns x @ y into slopes, with each group's prior variance set by the evidence."""
    n = len(y)
    gram = x @ x.T
    moment = x @ y
    squares = y @ y
    noise = squares / n
    prior = np.full(len(group), noise)
    for penalty in [SPARSITY] * 10 + [1] * 3:  # drop the weak terms, then let the others grow back
        inverse = np.linalg.inv(gram + np.diag(noise / prior))
        slopes = inverse @ moment
        used = 1 - inverse.diagonal() * noise / prior  # each slope's degrees of freedom
        left = max(squares - slopes @ (2 * moment - gram @ slopes), 0) + squares / n
        noise = left / max(n - used.sum(), 1)
        variance = np.bincount(group, slopes**2) / (penalty * np.bincount(group, np.abs(used)) + 1e-12)
        prior = np.clip(variance[group], 1e-12 * noise, 1e9 * noise / n)
    return inverse


class Columns:
    """Functions of a row and an action: their logged values, and their means under the target."""

    def __init__(self, problem: Problem, model: Values) -> None:
        self.logged: list[Array] = []
        self.target: list[float] = []
        self.group: list[int] = []  # columns in one group share a prior variance
        self._line(model.q, model.v.mean())
        self._line(model.v, model.v.mean())
        if not problem.knows("target"):
            return
        log_pi, log_mu = _target_draws(problem)
        supported = log_mu > -np.inf  # unsupported actions count as the supported do
        if not supported.any():
            return
        agreement = np.median(np.where(supported, log_mu, 0), axis=0)  # how likely the target's choice is
        log_pi = log_pi[supported]
        log_mu = log_mu[supported]
        logged_pi = np.maximum(problem.log_ratios + problem.log_propensity, log_pi.min())
        logged_mu = problem.log_propensity if problem.knows("behavior") else np.zeros(len(logged_pi))
        self._line(agreement, agreement.mean())
        self._line(logged_pi, log_pi.mean())
        self._line(logged_mu, log_mu.mean())
        self._curve(logged_pi - logged_mu, log_pi - log_mu)

    def _line(self, logged: Array, target_mean: float) -> None:
        center = logged.mean()
        spread = logged.std()
        if spread > max(1e-5 * abs(center), 1e-300):
            self.logged.append((logged - center) / spread)
            self.target.append((target_mean - center) / spread)
            self.group.append(len(self.group))

    def _curve(self, logged: Array, drawn: Array) -> None:
        """Ramps with one prior variance, which makes the curve a random walk."""
        low = min(np.quantile(drawn, 0.001), logged.min())
        high = max(np.quantile(drawn, 0.999), logged.max())
        if high - low > 1e-4:
            logged, drawn = ((x - low) * (RAMPS / (high - low)) for x in (logged, drawn))
            self.logged += [np.clip(logged - k, 0, 1) for k in range(RAMPS)]
            self.target += [np.clip(drawn - k, 0, 1).mean() for k in range(RAMPS)]
            self.group += [len(self.group)] * RAMPS


def _target_draws(problem: Problem) -> tuple[Array, Array]:
    """Both policies' log-probabilities (the behavior's are 0 if unknown) of actions that the target draws.

    The draws are stratified, so they add next to no noise. Each result is draws x rows.
    """
    n = len(problem.log)
    count = int(np.clip(TOTAL_DRAWS // n, 4, 32))
    behavior = problem.mu if problem.knows("behavior") else None
    if isinstance(target := problem.pi, Continuous):
        actions = target.draws(count, problem.seed)
        own = np.array([target.log_prob(action) for action in actions])
        if not isinstance(behavior, Continuous):
            return own, np.zeros_like(own)
        return own, np.array([behavior.log_prob_as(action, target.atoms(action)) for action in actions])
    pi = problem.pi_table.tabulated()
    u = (problem.rng("target draws").permutation(n) + 0.5) / n
    action, probability = np.array([pi.inverse_cdf((u + k) / count) for k in range(count)]).swapaxes(0, 1)
    if behavior is None:
        return np.log(probability), np.zeros_like(probability)
    mu = problem.mu_table.tabulated()
    action = action.astype(int)
    if isinstance(mu, Computed):  # one pass for all draws
        propensity = mu.by_block(lambda rows, p: np.take_along_axis(p, action.T[rows], 1)).T.astype(float)
    else:
        propensity = np.array([mu.prob(drawn) for drawn in action])
    with np.errstate(divide="ignore"):
        return np.log(probability), np.log(propensity)
