import math

import numpy as np
import pytest

from opegym import InputError, Log, NotApplicable, Problem, TabularPolicy, estimate
from opegym.estimators.estimating import estimate_all, list_estimators
from opegym.estimators.registry import Estimator, built_ins
from opegym.estimators.result import Estimate


def bandit(n=300, seed=0):
    rng = np.random.default_rng(seed)
    action = rng.integers(2, size=n)
    log = Log.from_arrays(action=action, reward=action + rng.normal(size=n), propensity=np.full(n, 0.5))
    return Problem(log, TabularPolicy([0.2, 0.8]))


def test_the_table_of_named_estimators_keeps_those_that_are_skipped():
    problem = bandit()
    table = estimate_all(problem, ["snips", "mips"])
    result = estimate(problem, "snips")
    assert tuple(table.loc["snips", ["value", "low", "high"]]) == (result.value, *result.interval)
    assert table.verdict["mips"] == "skipped" and "behavior" in table.reason["mips"]


def test_the_whole_table_has_each_estimator_that_applies_once():
    table = estimate_all(bandit(60))
    assert {"ips", "sndr", "switch-dr", "auto"} <= set(table.index)
    assert not {"pdis", "mips"} & set(table.index) and table.index.is_unique


def test_the_list_has_every_estimator_with_its_parameters():
    table = list_estimators()
    assert list(table.index) == list(built_ins())
    assert table.parameters["switch-dr"] == {"lam": "tuned"}
    assert table.parameters["magic"]["level"] == 0.5


def test_an_estimate_formats_like_a_number():
    result = estimate(bandit(), "snips")
    assert f"{result:8.3f}|{result:.0%}" == f"{result.value:8.3f}|{result.value:.0%}"
    assert round(result, 2) == round(result.value, 2)
    assert f"{result}".startswith(f"snips = {result.value:.2f} [")


def test_a_notebook_shows_a_name_as_text():
    page = estimate(bandit(), Estimator(lambda problem: 1.0, name="<b>"))._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "95% interval" in page


def test_a_pilot_log_tells_how_many_episodes_give_an_error():
    needed = estimate(bandit(), "snips").episodes_needed(0.03)
    errors = [estimate(bandit(needed, seed), "snips").value - 0.8 for seed in range(1, 201)]
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(0.03, rel=0.2)
    assert estimate(bandit(1), "ips").episodes_needed(0.1) == math.inf


def test_declarations_decide_where_an_estimator_applies():
    with pytest.raises(NotApplicable, match="needs continuous actions"):
        estimate(bandit(), Estimator(lambda problem: 0.0, actions="continuous"))
    with pytest.raises(NotApplicable, match="pip install no_such_package"):
        estimate(bandit(), Estimator(lambda problem: 0.0, package="no_such_package"))
    with pytest.raises(InputError, match="did you mean 'discrete'"):
        Estimator(lambda problem: 0.0, actions="discreet")


def test_an_estimator_can_supply_its_own_noise():
    calls = []

    def own(problem, **noise):
        calls.append(problem)
        return Estimate(1.0, **noise)

    problem, method = bandit(4), Estimator(own, refit=False)
    values = np.array([0.0, 0, 2, 2])
    for source in ("influence", "fold_values"):
        assert estimate(problem, method, **{source: lambda: values}).stderr == pytest.approx(3**-0.5)
    assert estimate(problem, method).stderr == math.inf
    assert calls == [problem] * 3
