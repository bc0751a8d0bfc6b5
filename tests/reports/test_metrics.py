"""The measures of a study, against their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from opegym.benchmarks import metrics

numbers = st.integers(-50, 50).map(lambda n: n / 4)


@given(st.lists(numbers, min_size=2, max_size=20), numbers)
def test_mse_is_bias_and_variance(estimates, truth):
    found = metrics.errors(np.array(estimates), truth)
    assert found["mse"] == pytest.approx(sum((e - truth) ** 2 for e in estimates) / len(estimates))
    assert found["mse"] == pytest.approx(found["bias2"] + found["variance"])
    assert 0 <= found["mse_low"] <= found["mse"] <= found["mse_high"]


def test_the_mse_interval_covers():
    runs = [metrics.errors(row, 0.0) for row in np.random.default_rng(0).normal(0.5, 1, (2000, 50))]
    assert 0.92 < np.mean([run["mse_low"] <= 1.25 <= run["mse_high"] for run in runs]) < 0.97


def test_coverage():
    ends = np.array([[0, 2], [2, 3], [-np.inf, np.inf], [1, 1]])
    assert metrics.coverage(ends, 1.0) == {"coverage": 0.75, "width": 1.5, "unbounded": 0.25}


def test_ranking_by_hand():
    scores = metrics.ranking(np.array([[0.0, 9, 5, 1]]), np.array([5.0, 2, 4, 1]), baseline=3)
    assert scores["regret"][0] == pytest.approx([3 / 4, 1 / 4, 1 / 4, 0])
    expected = [np.nan, 1 / 1, 1 / np.std([2, 4, 1]), 2 / np.std([5, 2, 4, 1])]
    assert scores["sharpe"][0] == pytest.approx(expected, nan_ok=True)


@given(st.lists(st.tuples(numbers, numbers), min_size=2, max_size=8))
def test_ranking_in_general(pairs):
    estimates, truths = np.array(pairs).T
    scores = metrics.ranking(estimates[None], truths, truths[0])
    expected = spearmanr(estimates, truths).statistic if np.ptp(estimates) and np.ptp(truths) else np.nan
    assert scores["rank_correlation"][0, 0] == pytest.approx(expected, nan_ok=True)
    assert (np.diff(scores["regret"]) <= 0).all() and scores["regret"][0, -1] == 0


def test_the_oracle_prefers_positions_that_are_always_defined():
    assert metrics.best_position(np.array([[1.0, 3, 2, np.nan], [np.nan, 3, 2, np.nan]]), 1.0) == 2
    assert metrics.best_position(np.full((2, 2), np.nan), 1.0) is None


def test_the_median_error_and_its_interval():
    found = metrics.errors(2 + np.arange(1.0, 51) * (-1) ** np.arange(50), 2.0)
    assert [found[f"median_error{end}"] for end in ("", "_low", "_high")] == [25.5, 18, 33]  # as tables give


def lower_bounds(errors, **facts):
    facts = {"exact_mse": np.nan, "heavy_weights": False, "unbiased": None} | facts
    return np.mean([metrics.is_lower_bound(1 + row, 1.0, **facts) for row in errors])


@pytest.mark.parametrize("seeds", [3, 10, 50])
def test_normal_errors_are_hardly_ever_a_lower_bound(seeds):
    errors = np.random.default_rng(0).normal(size=(300, seeds))
    assert lower_bounds(errors) < 0.01
    assert lower_bounds(errors, heavy_weights=True) < 0.03


def test_what_makes_an_mse_a_lower_bound():
    rng = np.random.default_rng(0)
    tame = rng.normal(size=(20, 50))
    assert lower_bounds(tame + 20 * np.eye(20, 50)) == 1
    assert lower_bounds(tame, exact_mse=10) == 1
    assert lower_bounds(tame, exact_mse=1) == 0
    assert lower_bounds(tame, heavy_weights=True, unbiased=True) == 1
    assert lower_bounds(0 * tame, heavy_weights=True, unbiased=True) == 0
    collapsed = np.exp(rng.normal(-40, 8, (20, 50))) - 1  # importance sampling at a long horizon
    assert lower_bounds(collapsed) == 0 and lower_bounds(collapsed, heavy_weights=True) > 0.8
    assert lower_bounds(collapsed, heavy_weights=True, unbiased=False) == 0


def test_ranking_intervals_stay_within_their_ranges():
    found = metrics.mean_interval("regret", np.array([0.0, 1.0]))
    assert found == {"regret": 0.5, "regret_low": 0, "regret_high": 1}
    assert metrics.mean_interval("rank_correlation", np.array([-1.0, 1.0]))["rank_correlation_low"] == -1


def test_the_absolute_error_is_over_the_range_of_values():
    scores = metrics.ranking(np.array([[1.0, 7.0]]), np.array([2.0, 4.0]), baseline=2)
    assert scores["absolute_error"][0].tolist() == [1, 1]
