"""The direct method, importance sampling and doubly robust estimators, for bandits and episodes."""

from opegym.core.problem import Problem
from opegym.estimators.backbone import doubly_robust, from_weighted_sum, importance_sampling
from opegym.estimators.models.crossfit import model_values
from opegym.estimators.models.values import ModelChoice
from opegym.estimators.registry import ALL_ACTIONS, estimator
from opegym.estimators.result import Estimate
from opegym.estimators.weighted_sum import WeightedSum
from opegym.estimators.weights import episode_weights

FAMILY = "Bandits and episodes"


@estimator(needs={"model"}, actions=ALL_ACTIONS)
def dm(problem: Problem, model: ModelChoice = None) -> Estimate:
    """Direct method: the value model alone.

    mean V(s_0).
    """
    values = model_values(problem, model)
    start = problem.log.per_episode(values.v)
    given = model is None and problem.given_values is not None  # then only the starts are noisy
    return Estimate(
        float(start.mean()),
        bias="the value model may be wrong",
        details=values.details,
        model=values,
        influence=(lambda: start) if given else values.influence,
    )


@estimator(name="is", needs={"propensity", "returns"}, unbiased=True, actions=ALL_ACTIONS)
def trajectory_is(problem: Problem) -> Estimate:
    """Importance sampling of whole episodes.

    mean(W G), with W the product of all ratios and G the return. Precup, Sutton & Singh, 2000.
    """
    terms = WeightedSum(episode_weights(problem), problem.returns, gamma=1.0, normalize=False)
    return from_weighted_sum(problem, terms, whole=True)


@estimator(needs={"propensity", "returns"}, actions=ALL_ACTIONS)
def wis(problem: Problem) -> Estimate:
    """Self-normalized importance sampling of whole episodes.

    sum(W G) / sum(W). Precup, Sutton & Singh, 2000.
    """
    terms = WeightedSum(episode_weights(problem), problem.returns, gamma=1.0, normalize=True)
    return from_weighted_sum(problem, terms, whole=True)


@estimator(needs={"propensity", "returns"}, unbiased=True, actions=ALL_ACTIONS)
def pdis(problem: Problem) -> Estimate:
    """Per-decision importance sampling; inverse propensity scoring for a bandit.

    mean sum_t gamma^t W_t r_t. Precup, Sutton & Singh, 2000.
    """
    return importance_sampling(problem)


@estimator(needs={"propensity", "returns"}, actions=ALL_ACTIONS)
def wpdis(problem: Problem) -> Estimate:
    """Per-decision importance sampling, self-normalized at each step.

    sum_t gamma^t sum(W_t r_t) / sum(W_t); an ended episode keeps its last weight. Thomas, 2015.
    """
    return importance_sampling(problem, normalize=True)


@estimator(needs={"propensity", "model"}, unbiased=True, actions=ALL_ACTIONS)
def dr(problem: Problem, model: ModelChoice = None) -> Estimate:
    """Doubly robust: the model, corrected by its weighted residuals.

    dm + mean sum_t gamma^t W_t delta_t. Dudik, Langford & Li, 2011; Jiang & Li, 2016.
    """
    return doubly_robust(problem, model=model)


@estimator(needs={"propensity", "model"}, actions=ALL_ACTIONS)
def wdr(problem: Problem, model: ModelChoice = None) -> Estimate:
    """Doubly robust with self-normalized weights.

    dm + sum_t gamma^t sum(W_t delta_t) / sum(W_t). Thomas & Brunskill, 2016.
    """
    return doubly_robust(problem, normalize=True, model=model)
