"""Running the checks that fit an estimator, chosen by what it declares and by how it behaves."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opegym.benchmarks.checks import tabular
from opegym.benchmarks.checks.declared import declared_checks, estimates_the_mean
from opegym.benchmarks.checks.subject import Failure, Subject, show
from opegym.core.errors import NotApplicable
from opegym.estimators.declaration import EstimatorFunction
from opegym.estimators.registry import resolve


@dataclass(frozen=True)
class Finding:
    """One check's result. A failure comes with the lines of an example."""

    name: str
    status: Literal["passed", "FAILED", "not run"]
    detail: str = ""
    example: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n    ".join([f"{self.status:<9}{self.name:<23}{self.detail}".rstrip(), *self.example])


def findings(estimator: str | EstimatorFunction, /, **params: object) -> Iterator[Finding]:
    """Run each check on a name, "file.py:name" or function, with these parameters."""
    subject = Subject(resolve(estimator), params)
    subject.estimator.check(params)
    checks = declared_checks(subject.estimator)
    if "discrete" in subject.estimator.actions and estimates_the_mean(subject.estimator):
        checks = tabular.CHECKS | checks

    any_ran = False
    for name, one_check in checks.items():
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            finding = _finding(name, one_check, subject)
        any_ran |= finding.status != "not run"
        yield finding
    if not any_ran:
        why = "it refused every problem" if checks else "no check covers what it declares"
        yield Finding("any check", "FAILED", why)


def _finding(name: str, one_check: tabular.Check, subject: Subject) -> Finding:
    try:
        one_check(subject)
    except NotApplicable as why:
        return Finding(name, "not run", str(why))
    except Failure as failure:
        problem = failure.problem
        example = show(problem)
        is_meant_for_episodes = name in tabular.ON_EPISODES or "returns" in subject.estimator.needs
        if not (problem.is_bandit or problem.log.is_slate or is_meant_for_episodes):
            example.append("If it is meant for bandits only, declare bandit_only=True.")
        if subject.held is not subject.given:
            example.append(f"The best point of its grid is {subject.held}.")
        return Finding(name, "FAILED", failure.detail, tuple(example))
    return Finding(name, "passed")


def check(estimator: str | EstimatorFunction, /, **params: object) -> list[Finding]:
    """Run the checks that fit an estimator. Raises AssertionError, with a small example, if one fails."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    found = list(findings(estimator, **params))
    if failed := [str(finding) for finding in found if finding.status == "FAILED"]:
        raise AssertionError("\n".join([f"{len(failed)} of {len(found)} checks failed", *failed]))
    return found
