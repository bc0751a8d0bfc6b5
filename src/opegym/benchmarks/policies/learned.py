"""Policies that do not know the truth: each is trained on data of its own, as real ones are.

The training is written out here, apart from the estimators' models, so that a better default model never
changes a study's logs.
"""

from typing import Any

import numpy as np

from opegym.benchmarks.policies.context import PolicyContext
from opegym.benchmarks.policies.softening import Softening
from opegym.core import validation as valid
from opegym.core.compute import Array
from opegym.core.errors import InputError, unknown
from opegym.core.policies import Lookup, Policy, UniformPolicy
from opegym.envs.collecting import collect
from opegym.estimators.sequential.lspi import lspi

RIDGE = 1.0  # the penalty of a reward model, on standardized features
MAX_COEFFICIENTS = 2048  # that are solved for at once, which takes their number cubed


def classifier(
    context: PolicyContext,
    rows: int | None = None,
    features: str = "all",
    resample: bool = False,
    standardize: bool = True,
    seed: int = 0,
    **softening: Any,
) -> Policy:
    """Logistic regression on the held-out rows of a classification set. Its scores are its probabilities."""
    from scipy.special import softmax
    from sklearn.linear_model import LogisticRegression

    rule = Softening(**softening)
    if getattr(context.world, "training", None) is None:
        raise InputError("the classifier policy needs held-out labelled rows, as Classification has")
    rng = context.generator(seed)
    x, labels = _training_rows(context, rng, rows, resample)
    columns = _columns(features, x.shape[1])
    x = x[:, columns]
    center, scale = _moments(x) if standardize else (0.0, 1.0)
    if len(np.unique(labels)) < 2:
        raise InputError("the classifier's training rows have one label only; give it more rows")
    solver = "newton-cholesky" if x.shape[1] * context.n_actions <= MAX_COEFFICIENTS else "newton-cg"
    model = LogisticRegression(solver=solver, tol=1e-6).fit((x - center) / scale, labels)
    weights = np.zeros((x.shape[1], context.n_actions))
    intercepts = np.full(context.n_actions, -np.inf)  # a label that it never saw has no probability
    intercepts[model.classes_] = 0
    fitted = model.classes_[-len(model.coef_) :]  # of two labels, only the second has coefficients
    weights[:, fitted] = model.coef_.T
    intercepts[fitted] = model.intercept_

    def scores(obs: Array) -> Array:
        return softmax((obs[:, columns] - center) / scale @ weights + intercepts, axis=1)

    return rule.policy(scores, context.n_actions, rng)


def _training_rows(
    context: PolicyContext, rng: np.random.Generator, rows: int | None, resample: bool
) -> tuple[Array, Array]:
    x, labels = context.world.training
    count = len(x) if rows is None else valid.count(rows, "rows", valid.MAX_ROWS if resample else len(x))
    chosen = rng.choice(len(x), count, replace=resample)
    return x[chosen].astype(np.float64), labels[chosen]


def _columns(features: str, width: int) -> slice:
    halves = {"all": slice(None), "first-half": slice(-(-width // 2)), "second-half": slice(width // 2, None)}
    if features not in halves:
        raise unknown("value of features", features, halves)
    return halves[features]


def _moments(x: Array) -> tuple[Array, Array]:
    """What standardizes each column. A constant one is left unscaled."""
    spread = x.std(axis=0)
    return x.mean(axis=0), np.where(spread > 0, spread, 1.0)


def reward_model(context: PolicyContext, rows: int = 1000, seed: int = 0, **softening: Any) -> Policy:
    """Ridge regression of a bandit's rewards, on a separate log of `rows` uniform actions.

    Its scores are its predictions, scaled to a standard deviation of 1 over the actions, so that one `beta`
    means the same in every world.
    """
    rule = Softening(**softening)
    rng = context.generator(seed)
    obs, action, reward = _uniform_log(context, rng, valid.count(rows, "rows"))
    center, scale = _moments(_vectors(context, obs))

    def with_intercept(obs: Array) -> Array:
        return np.column_stack([np.ones(len(obs)), (_vectors(context, obs) - center) / scale])

    x = with_intercept(obs)
    embeddings = getattr(context.world, "embeddings", None)
    if embeddings is not None and x.shape[1] * (embeddings.shape[1] + 1) <= MAX_COEFFICIENTS:
        weights = _fit_on_embeddings(x, action, reward - reward.mean(), embeddings)
    else:
        weights = _fit_each_action(x, action, reward - reward.mean(), context.n_actions)
    weights /= np.sqrt((x[:256] @ weights).var(axis=1).mean()) or 1.0
    return rule.policy(lambda obs: with_intercept(obs) @ weights, context.n_actions, rng)


def _uniform_log(context: PolicyContext, rng: np.random.Generator, rows: int) -> tuple[Array, Array, Array]:
    """(obs, action, reward). A classification set gives its held-out rows, which no study's log has."""
    if getattr(context.world, "training", None) is not None:
        obs, labels = _training_rows(context, rng, rows, resample=True)
        action = rng.integers(context.n_actions, size=rows)
        return obs, action, (action == labels).astype(float)
    log = collect(context.env, UniformPolicy(context.n_actions), rows, seed=rng, max_steps=2)
    if len(log) > rows or log.obs is None:
        raise InputError('the reward-model policy needs a bandit; for episodes, use "q-learning" or "lspi"')
    return log.obs, log.action, log.reward


def _vectors(context: PolicyContext, obs: Array) -> Array:
    """Observations as rows of numbers. State numbers become one-hot."""
    if obs.ndim == 1:
        return (obs[:, None] == np.arange(getattr(context.observation_space, "n", 1))).astype(float)
    return obs.reshape(len(obs), -1).astype(np.float64)


def _ridge(x: Array, y: Array) -> Array:
    return np.linalg.solve(x.T @ x + RIDGE * np.eye(x.shape[1]), x.T @ y)


def _fit_each_action(x: Array, action: Array, reward: Array, n_actions: int) -> Array:
    """features x actions: a regression for each action."""
    weights = np.zeros((x.shape[1], n_actions))
    for logged in np.unique(action):
        rows = action == logged
        weights[:, logged] = _ridge(x[rows], reward[rows])
    return weights


def _fit_on_embeddings(x: Array, action: Array, reward: Array, embeddings: Array) -> Array:
    """features x actions: one regression on the products of the context and the action's embedding."""
    center, scale = _moments(embeddings)
    e = np.column_stack([np.ones(len(embeddings)), (embeddings - center) / scale])
    products = (x[:, :, None] * e[action][:, None, :]).reshape(len(x), -1)
    return _ridge(products, reward).reshape(x.shape[1], -1) @ e.T


def from_log(context: PolicyContext, episodes: int = 100, seed: int = 0, **softening: Any) -> Policy:
    """What LSPI learns from a separate log of uniform actions. Its chosen action scores 1, the others 0."""
    rule = Softening(**softening)
    rng = context.generator(seed)
    steps = None if context.horizon in (None, np.inf) else int(context.horizon or 0)
    log = collect(context.env, UniformPolicy(context.n_actions), episodes, seed=rng, max_steps=steps)
    greedy = lspi(log, gamma=context.gamma, horizon=context.horizon).policy
    n_states = getattr(context.observation_space, "n", None)
    scores = greedy.probs if n_states is None else Lookup(greedy.probs(np.arange(n_states)))
    return rule.policy(scores, context.n_actions, rng)
