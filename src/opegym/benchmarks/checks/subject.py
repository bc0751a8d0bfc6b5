"""The estimator under test: running it, finding its kind, and showing a problem that it gets wrong."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from opegym.benchmarks.checks import worlds
from opegym.benchmarks.checks.enumeration import Outcomes
from opegym.benchmarks.checks.worlds import BANDIT, EQUAL, LARGE, UNEQUAL, WIDE_Q, WRONG_Q, problem_on
from opegym.core.errors import NotApplicable, describe
from opegym.core.log import Log, observations
from opegym.core.problem import Problem
from opegym.estimators.estimating import estimate
from opegym.estimators.registry import Estimator
from opegym.estimators.result import Estimate

TOLERANCE = 0.01  # relative
STEPS_SHOWN = 3  # of an episode in a failure's example
EPISODES_SHOWN = 12


class Failure(Exception):
    """What went wrong in a check, and the problem that shows it."""

    def __init__(self, detail: str, problem: Problem) -> None:
        super().__init__(detail)
        self.detail = detail
        self.problem = problem


@contextmanager
def _errors_as_failures(problem: Problem) -> Iterator[None]:
    try:
        yield
    except NotApplicable:
        raise
    except (Exception, SystemExit) as error:
        raise Failure(f"it raised {describe(error)}", problem) from error


def near(value: float, expected: float, tolerance: float = TOLERANCE) -> bool:
    return math.isclose(value, expected, rel_tol=tolerance, abs_tol=1e-12)


def show(problem: Problem) -> list[str]:
    """A problem as lines of text: each distinct episode once, with its count."""
    log = problem.log
    columns = {"obs": observations(log), "action": log.action, "reward": log.reward}
    if problem.has_ratios:
        columns["ratio"] = problem.ratios
    if problem.given_values is not None:
        columns["Q"], columns["V"] = problem.given_values
    steps = [tuple(step) for step in np.column_stack(list(columns.values())).tolist()]
    bounds = zip(log.starts[:-1], log.starts[1:], problem.truncated, strict=True)
    episodes = Counter((tuple(steps[start:end]), is_cut) for start, end, is_cut in bounds)

    lines = [f"gamma {problem.gamma:g}, horizon {problem.horizon:g}; a step is ({', '.join(columns)})"]
    for (episode, is_cut), count in list(episodes.items())[:EPISODES_SHOWN]:
        text = " ".join(f"({', '.join(f'{entry:.3g}' for entry in step)})" for step in episode[:STEPS_SHOWN])
        if len(episode) > STEPS_SHOWN:
            text += f" ... {len(episode):,} steps"
        lines.append(f"{count:>6,} x {text}{' cut' if is_cut else ''}")
    if len(episodes) > EPISODES_SHOWN:
        lines.append(f"and {len(episodes) - EPISODES_SHOWN:,} other kinds of episode")
    return lines


class Subject:
    """An estimator with the parameters that it was given, and what its answers reveal about its kind."""

    def __init__(self, estimator: Estimator, given: Mapping[str, Any]) -> None:
        self.estimator = estimator
        self.given = given
        self.held: Mapping[str, Any] = given  # the parameters of the latest run, for a failure's message

    def run(self, problem: Problem, params: Mapping[str, Any] | None = None) -> Estimate:
        """The estimate with these parameters or, by default, with its grid held as for the tabular worlds."""
        self.held = self.tabular_params if params is None else params
        with _errors_as_failures(problem):
            return estimate(problem, self.estimator, **self.held)

    def expect(
        self,
        problem: Problem,
        expected: float,
        what: str,
        tolerance: float = TOLERANCE,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        result = self.run(problem, params)
        if not near(result.value, expected, tolerance):
            got = f"NaN ({result.reason})" if result.reason else f"{result.value:.7g}"
            raise Failure(f"got {got}, expected {expected:.7g}: {what}", problem)

    def expect_truth(self, outcomes: Outcomes, target: ArrayLike, what: str) -> None:
        """On a log without sampling error. Weights must correct a wrong model; others get the true one."""
        q = WRONG_Q if self.uses_propensities else worlds.true_q(outcomes, target)
        self.expect(problem_on(outcomes.ideal(LARGE), target, q=q), worlds.truth(outcomes, target), what)

    def best_params(self, problem: Problem, truth: float) -> Mapping[str, Any]:
        """Its grid's best point for one problem. Tuning it on each problem could hide any fault."""
        with suppress(NotApplicable), _errors_as_failures(problem):
            self.estimator.require(problem)
            if self.estimator.left_out(problem, self.given):
                grid = self.estimator.path(problem, **self.given)
                errors = np.nan_to_num(abs(grid.values - truth), nan=np.inf)
                return {**self.given, **grid.params(int(errors.argmin()))}
        return self.given

    def _best_params_in(self, outcomes: Outcomes) -> Mapping[str, Any]:
        return self.best_params(problem_on(outcomes.ideal(LARGE), q=WRONG_Q), worlds.truth(outcomes))

    @cached_property
    def tabular_params(self) -> Mapping[str, Any]:
        return self._best_params_in(self.worlds[-1])

    def _answer(
        self, log: Log, behavior: Sequence[float] = (0.4, 0.4, 0.2), params: Mapping[str, Any] | None = None
    ) -> float:
        try:
            return self.run(problem_on(log, [0.6, 0.3, 0.1], behavior, q=WIDE_Q), params).value
        except NotApplicable:
            return math.nan

    @cached_property
    def is_for_episodes(self) -> bool:
        """Whether it says that it is, or else tells episodes from the same rows taken singly."""
        if self.estimator.bandit_only or "returns" in self.estimator.needs:
            return not self.estimator.bandit_only
        log = UNEQUAL.ideal(160)
        rows = Log.from_arrays(action=log.action, reward=log.reward, obs=log.obs, next_obs=log.next_obs)
        params = self._best_params_in(BANDIT)
        return not near(self._answer(log, params=params), self._answer(rows, params=params), 1e-9)

    @property
    def worlds(self) -> list[Outcomes]:
        return [BANDIT, UNEQUAL] if self.is_for_episodes else [BANDIT]

    @cached_property
    def uses_propensities(self) -> bool:
        """Whether they change its answer."""
        logs = (outcomes.ideal(1600) for outcomes in self.worlds)
        return any(abs(self._answer(log) - self._answer(log, [0.2, 0.7, 0.1])) > 0.01 for log in logs)

    @cached_property
    def is_normalized(self) -> bool:
        """Whether it uses the propensities, and yet doubling every ratio changes nothing."""
        log = (EQUAL if self.is_for_episodes else BANDIT).ideal(1600)
        return self.uses_propensities and near(self._answer(log), self._answer(log, [0.2, 0.2, 0.6]))
