"""The default value model for slates."""

import numpy as np

from opegym.core.compute import Array, compiled
from opegym.core.log import Log, observations
from opegym.core.problem import Problem
from opegym.estimators.models.observations import encoder
from opegym.estimators.models.values import Values

ITEM_PENALTY = 20.0  # an item's own line counts half once it has been shown this often in the top slot
SLOT_PENALTY = 1.0  # keeps the regression of a rarely filled slot small
MOST_NUMBERS = 2e7  # items x columns^2; past it, the items' lines leave the observation out


def backward_ridge(train: Problem, test: Problem) -> Values:
    """The reward from each slot onward, fitted from the last slot up (Kiyohara et al., 2022).

    An item's appeal is a line in the observation, fitted to the rewards of all slots. Each slot's Q is then
    linear in that appeal, in the appeal of the items above, and in the target's probability of the item.
    """
    x, x_test = _contexts(train, test)
    lines = _appeal(train, x)
    logged, expected = _features(train, x, lines)
    logged_test, expected_test = _features(test, x_test, lines)
    log = train.log
    onward = log.reward.copy()
    q = np.zeros(len(test.log))
    v = np.zeros(len(test.log))
    fits: list[SlotFit] = []
    for slot in reversed(range(log.lengths.max())):
        rows = _in_slot(log, slot)
        fit = SlotFit(logged[rows], onward[rows])
        fits.insert(0, fit)
        if slot:
            onward[rows - 1] += train.gamma * fit.predict(expected[rows])
        rows = _in_slot(test.log, slot)
        q[rows] = fit.predict(logged_test[rows])
        v[rows] = fit.predict(expected_test[rows])

    def influence() -> Array:
        """Each slot's residuals, weighted by their pull on mean V_0. The appeals are taken as given."""
        terms = np.zeros(log.n_episodes)
        pull = np.ones(log.n_episodes)
        for slot, fit in enumerate(fits):
            rows = _in_slot(log, slot)
            has_slot = log.lengths > slot
            pull[has_slot] = fit.pull(expected[rows], pull[has_slot])
            terms[has_slot] += train.gamma**slot * pull[has_slot] * (onward[rows] - fit.predict(logged[rows]))
        return terms

    return Values(q, v, influence=influence)


def _in_slot(log: Log, slot: int) -> Array:
    """The steps that fill this slot."""
    return log.starts[:-1][log.lengths > slot] + slot


def _contexts(train: Problem, test: Problem) -> tuple[Array, Array]:
    """Both logs' observations as rows of standardized numbers, after a constant."""
    encode = encoder(observations(train.log))
    x, x_test = (encode(observations(problem.log)).astype(np.float64) for problem in (train, test))
    mean = x.mean(axis=0)
    spread = x.std(axis=0)
    used = spread > 1e-9 * abs(mean)
    if train.pi_table.n_actions * used.sum() ** 2 > MOST_NUMBERS:
        used[:] = False

    def standardized(rows: Array) -> Array:
        return np.column_stack([np.ones(len(rows)), (rows[:, used] - mean[used]) / spread[used]])

    return standardized(x), standardized(x_test)


def _appeal(problem: Problem, x: Array) -> Array:
    """Each item's line, as items x columns. A slot counts as much as its rewards vary."""
    log = problem.log
    shown = np.bincount(log.step)
    residual = log.reward - (np.bincount(log.step, log.reward) / shown)[log.step]
    spread = np.sqrt(np.bincount(log.step, residual**2) / shown)
    scaled = x * (spread / max(spread.max(), 1e-300))[log.step, None]
    gram = np.tile(ITEM_PENALTY * np.eye(x.shape[1]), (problem.pi_table.n_actions, 1, 1))
    moment = np.zeros(gram.shape[:2])
    _add_rows(scaled, residual, log.action, gram, moment, work=scaled.size * x.shape[1])
    return np.linalg.solve(gram, moment[:, :, None])[:, :, 0]


@compiled()
def _add_rows(x: Array, y: Array, item: Array, gram: Array, moment: Array) -> None:
    for i in range(len(y)):
        for j in range(x.shape[1]):
            moment[item[i], j] += x[i, j] * y[i]
            for k in range(x.shape[1]):
                gram[item[i], j, k] += x[i, j] * x[i, k]


def _features(problem: Problem, x: Array, lines: Array) -> tuple[Array, Array]:
    """(the features of each step's item, their expectation under the target)."""
    log = problem.log

    def averages(rows: slice, p: Array) -> Array:
        return np.column_stack([np.einsum("ij,ij->i", p @ lines, x[rows]), np.einsum("ia,ia->i", p, p)])

    mean_appeal, mean_prob = problem.pi_table.by_block(averages).T
    appeal = np.einsum("ij,ij->i", lines[log.action], x)
    running = np.cumsum(appeal) - appeal
    above = running - log.per_step(running[log.starts[:-1]])
    length = log.per_step(log.lengths)

    def features(appeal: Array, prob: Array) -> Array:
        return np.column_stack([appeal, prob, appeal * above, above, mean_appeal, length])

    return features(appeal, problem.target_probs), features(mean_appeal, mean_prob)


class SlotFit:
    """A ridge regression, with the penalty on columns of unit variance."""

    def __init__(self, x: Array, y: Array) -> None:
        self.mean = x.mean(axis=0)
        self.centered = x - self.mean
        gram = self.centered.T @ self.centered
        variance = gram.diagonal() / len(y)
        varies = variance > 1e-18 * self.mean**2
        scale = varies / np.sqrt(np.where(varies, variance, 1))
        scales = np.outer(scale, scale)
        self.inverse = scales * np.linalg.inv(gram * scales + SLOT_PENALTY * np.eye(len(scale)))
        self.slope = self.inverse @ (self.centered.T @ y)
        self.level = y.mean()

    def predict(self, x: Array) -> Array:
        return self.level + (x - self.mean) @ self.slope

    def pull(self, x: Array, weights: Array) -> Array:
        """The derivative of weights . predict(x) with respect to each y."""
        return weights.sum() / len(self.centered) + self.centered @ (
            self.inverse @ (weights @ (x - self.mean))
        )
