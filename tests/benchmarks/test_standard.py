"""The standard suite keeps its worlds, policies and logs within a version.

For a new version, write its pins with: python tests/benchmarks/test_standard.py
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import opegym
from opegym.benchmarks.config.schema import built_in_studies, read_study

VERSION = built_in_studies()["standard"]["version"]
PINS = Path(__file__).parents[1] / f"data/standard-{VERSION}.csv"
ANY_ACTIONS = ("discrete", "continuous", "slates")
# Rounding on another machine may change a few actions of a log. Other random numbers change far more.
TOLERANCE = {"rtol": 0.004, "atol": 0.002}


@opegym.estimator(actions=ANY_ACTIONS)
def mean_return(problem):
    return problem.returns.mean()


@opegym.estimator(actions=ANY_ACTIONS)
def mean_log_propensity(problem):
    return problem.log_propensity.mean()


@opegym.estimator(actions=ANY_ACTIONS)
def mean_target(problem):
    """Of the target's probability of the logged action, or of its own action where that is certain."""
    return problem.target_probs.mean() if problem.has_ratios else np.abs(problem.pi.draws()).mean()


def statistics(folder):
    """A row for each setting, from its first log."""
    measures = [mean_return, mean_log_propensity, mean_target]
    options = {"seeds": 1, "set": {"truth_episodes": 200}, "jobs": 1, "report": False, "progress": False}
    opegym.run("standard", folder, estimators=measures, **options)
    rows = opegym.Results.read(folder).estimates
    assert (rows["status"] == "ok").all()
    rows["rung"] = rows.groupby(["study", "estimator"]).cumcount()
    table = rows.pivot(index=["study", "rung"], columns="estimator", values="estimate")
    return table.assign(truth=rows.groupby(["study", "rung"])["truth"].first())


def test_the_logs_and_the_truths_are_those_of_this_version(tmp_path):
    pinned = pd.read_csv(PINS, index_col=["study", "rung"])
    pd.testing.assert_frame_equal(statistics(tmp_path / "out"), pinned, check_names=False, **TOLERANCE)


def test_two_thirds_of_the_settings_have_policies_that_do_not_know_the_truth():
    study = read_study("standard")
    built_on_the_truth = {"softmax", "epsilon-greedy", "two-stage", "correlated", "linear"}

    def knows(policy):
        return (policy["policy"] if isinstance(policy, dict) else policy) in built_on_the_truth

    settings = [keys for part in study.parts for _, keys in study.settings(part)]
    assert 50 <= len(settings) <= 70
    assert np.mean([knows(keys.behavior) or knows(keys.target) for keys in settings]) <= 1 / 3


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        statistics(Path(scratch, "out")).to_csv(PINS, float_format="%.6g")
