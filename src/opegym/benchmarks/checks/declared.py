"""The checks that a declaration turns on: continuous actions, slates, several loggers and other estimands.

Each gives the estimator two problems with different answers. A grid is held at its best point for the first.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box
from scipy.special import ndtri

from opegym.benchmarks.checks.enumeration import SEED, Outcomes
from opegym.benchmarks.checks.subject import TOLERANCE, Subject
from opegym.benchmarks.checks.tabular import Check, expect_repeatable
from opegym.benchmarks.checks.worlds import BANDIT, BEHAVIOR, GAMMA, LARGE, TARGET, UNEQUAL, problem_on, truth
from opegym.core.compute import Array
from opegym.core.errors import NotApplicable
from opegym.core.estimands import CDF, CVaR, Estimand, Quantile, Variance
from opegym.core.log import Log
from opegym.core.policies import DeterministicPolicy, GaussianPolicy, TabularPolicy
from opegym.core.problem import Problem
from opegym.core.slates.plackett_luce import PlackettLuce
from opegym.core.slates.problem import slate_problem
from opegym.estimators.registry import Estimator

SMALL = 96  # episodes in the log on which repeatability is checked
CONTINUOUS_EPISODES = 1000
CONTINUOUS_TOLERANCE = 0.04  # no such log is free of sampling error, or of a kernel's bias
OTHER_TARGET = [[0.7, 0.3], [0.5, 0.5], [0.8, 0.2]]
# Their arguments fall between the returns of the tabular worlds, and between the steps of their CDFs.
ESTIMANDS: tuple[Estimand, ...] = (CDF(0.65), Quantile(0.4), CVaR(0.7), Variance())


class Question(NamedTuple):
    """A problem for any number of episodes, and its answer."""

    problem: Callable[[int], Problem]
    answer: float
    what: str


def _ask(
    subject: Subject, pairs: Sequence[Sequence[Question]], episodes: int = LARGE, tolerance: float = TOLERANCE
) -> None:
    """Put each pair of questions to the estimator, which may refuse some pairs but not all."""
    refusals: list[NotApplicable] = []
    for position, questions in enumerate(pairs):
        try:
            if subject.estimator.consistent:
                problems = [question.problem(episodes) for question in questions]
                params = subject.best_params(problems[0], questions[0].answer)
                for question, problem in zip(questions, problems, strict=True):
                    subject.expect(problem, question.answer, question.what, tolerance, params)
            if len(refusals) == position:  # the first pair that it takes
                expect_repeatable(subject, partial(questions[0].problem, SMALL))
        except NotApplicable as why:
            refusals.append(why)
    if len(refusals) == len(pairs):
        raise refusals[0]


def _is_for_episodes(subject: Subject) -> bool:
    """With discrete actions its answers can tell. Otherwise only its declarations can."""
    estimator = subject.estimator
    if estimates_the_mean(estimator) and "discrete" in estimator.actions:
        return subject.is_for_episodes
    return not estimator.bandit_only and bool(estimator.needs & {"returns", "model"})


def estimates_the_mean(estimator: Estimator) -> bool:
    return estimator.estimands is None or any(kind.__name__ == "Mean" for kind in estimator.estimands)


def _dosing_problem(shift: float, std: float, steps: int, episodes: int) -> Problem:
    """Each step pays 4 + a - x, for an action a in a state x. The target's mean action is x + `shift`."""
    rng = np.random.default_rng(SEED)
    rows = episodes * steps
    obs = rng.integers(2, size=rows)
    noise = ndtri((rng.permutation(rows) + 0.5) / rows)[:, None]  # stratified, to keep sampling error small
    log = Log.from_arrays(
        obs=obs,
        action=obs[:, None] + noise,
        reward=4 + noise[:, 0],
        episode=np.arange(rows) // steps,
        logger=np.zeros(rows, int),
        action_space=Box(-np.inf, np.inf, (1,)),
    )

    def mean(obs: Array) -> Array:
        return obs[:, None] + shift

    target = GaussianPolicy(mean, std) if std else DeterministicPolicy(mean)
    return Problem(log, target, behavior=GaussianPolicy(lambda obs: obs[:, None], 1.0), gamma=GAMMA)


def continuous_actions(subject: Subject) -> None:
    pairs = []
    for std, steps in itertools.product([0.6, 0], [1, 2] if _is_for_episodes(subject) else [1]):
        what = f"the true value of a {'Gaussian' if std else 'deterministic'} target"
        length = sum(GAMMA**step for step in range(steps))
        pairs.append(
            [
                Question(partial(_dosing_problem, shift, std, steps), (4 + shift) * length, what)
                for shift in (0.5, -0.5)
            ]
        )
    _ask(subject, pairs, CONTINUOUS_EPISODES, CONTINUOUS_TOLERANCE)


SLATES = np.array(list(itertools.permutations(range(3), 2)))  # every slate of two of three items
ATTRACTION = np.array([0.8, 0.5, 0.2])
EXAMINATION = np.array([1, 0.5])


def _slate_chances(scores: Array) -> Array:
    first, second = scores[SLATES].T
    return first / scores.sum() * second / (scores.sum() - first)


def _slate_problem(target_scores: Array, episodes: int) -> Problem:
    """Position-based clicks, at their means. Every slate estimator's assumption holds for those."""
    behavior_scores = np.array([1.0, 2.0, 3.0])
    counts = np.rint(episodes * _slate_chances(behavior_scores)).astype(int)
    slates = np.random.default_rng(SEED).permutation(np.repeat(SLATES, counts, axis=0))
    target, behavior = (PlackettLuce(np.log(scores)) for scores in (target_scores, behavior_scores))
    return slate_problem(slates, EXAMINATION * ATTRACTION[slates], target=target, behavior=behavior)


def slates(subject: Subject) -> None:
    what = "the true value, as slot k pays an item's attraction over k"
    rewards = ATTRACTION[SLATES] @ EXAMINATION
    all_scores = np.array([[3.0, 2.0, 1.0], [1.0, 1.0, 6.0]])
    questions = [
        Question(partial(_slate_problem, scores), _slate_chances(scores) @ rewards, what)
        for scores in all_scores
    ]
    _ask(subject, [questions])


def _two_logger_problem(outcomes: Outcomes, target: list[list[float]], episodes: int) -> Problem:
    """Logger 0 plays a third of the episodes, and logger 1, which differs in every state, the rest."""
    behaviors = [BEHAVIOR, [[0.25, 0.75]] * 3]
    rng = np.random.default_rng(SEED)
    loggers = rng.permutation(np.arange(episodes) % 3 > 0).astype(int)
    chosen = np.empty(episodes, int)
    for logger, behavior in enumerate(behaviors):
        chance = Outcomes(outcomes.world, behavior).chance  # the outcomes are the same for each behavior
        count = np.count_nonzero(loggers == logger)
        evenly_spaced = (rng.permutation(count) + 0.5) / count
        chosen[loggers == logger] = np.searchsorted(np.cumsum(chance), evenly_spaced)
    log = outcomes.log(chosen)
    policies = dict(enumerate(map(TabularPolicy, behaviors)))
    return Problem(
        log.replace(logger=log.per_step(loggers)), TabularPolicy(target), behavior=policies, gamma=GAMMA
    )


def several_loggers(subject: Subject) -> None:
    what = "the true value, from two loggers with a third and two thirds of the log"
    pairs = [
        [
            Question(partial(_two_logger_problem, outcomes, target), truth(outcomes, target), what)
            for target in (TARGET, OTHER_TARGET)
        ]
        for outcomes in ([BANDIT, UNEQUAL] if _is_for_episodes(subject) else [BANDIT])
    ]
    _ask(subject, pairs)


def _estimand_question(estimand: Estimand, outcomes: Outcomes, target: list[list[float]]) -> Question:
    def problem(episodes: int) -> Problem:
        return problem_on(outcomes.ideal(episodes), target).replace(estimand=estimand)

    of_target = Outcomes(outcomes.world, target)
    answer = estimand.of(of_target.all.returns(GAMMA), of_target.chance)
    return Question(problem, answer, f"the target's {estimand}, as this log has no sampling error")


def other_estimand(estimand: Estimand, subject: Subject) -> None:
    pairs = [
        [_estimand_question(estimand, outcomes, target) for target in (TARGET, OTHER_TARGET)]
        for outcomes in ([BANDIT, UNEQUAL] if _is_for_episodes(subject) else [BANDIT])
    ]
    _ask(subject, pairs)


def declared_checks(estimator: Estimator) -> dict[str, Check]:
    """The checks, by name, for what the estimator declares beyond discrete actions and the mean."""
    checks: dict[str, Check] = {}
    if estimates_the_mean(estimator):
        if "continuous" in estimator.actions:
            checks["continuous actions"] = continuous_actions
        if "slates" in estimator.actions:
            checks["slates"] = slates
        if "loggers" in estimator.needs:
            checks["several loggers"] = several_loggers
    served = (*(estimator.estimands or ()), *estimator.variants)
    for estimand in ESTIMANDS:
        if isinstance(estimand, served):
            checks[type(estimand).__name__] = partial(other_estimand, estimand)
    return checks
