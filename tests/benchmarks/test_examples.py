"""The worked examples come out right, and the enumeration behind them is exact."""

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import opegym
from opegym.benchmarks.checks import examples
from opegym.benchmarks.checks.enumeration import Outcomes
from opegym.cli import main
from opegym.envs.mdps.toy import left_right, random_mdp


def test_every_number_agrees():
    result = CliRunner().invoke(main, ["examples"])
    assert result.exit_code == 0, result.output
    assert result.output.endswith("\n75 of 75 numbers agree\n")


@pytest.mark.parametrize("error", [2e-6, np.nan])
def test_a_wrong_estimator_fails_the_command(monkeypatch, error):
    def wrong(*args, **params):
        return (result := opegym.estimate(*args, **params)).replace(value=result.value + error)

    monkeypatch.setattr(examples, "estimate", wrong)
    monkeypatch.setattr(examples, "EXAMPLES", {"Two-step": examples.two_step})
    result = CliRunner().invoke(main, ["examples"])
    assert result.exit_code == 1
    assert "DIFFERS" in result.output


@given(st.integers(0, 1000), st.floats(0, 1), st.integers(1, 2))
def test_the_mean_return_over_all_outcomes_is_the_exact_value(seed, p, steps):
    world = random_mdp(2, branching=2, termination=0.3, world_seed=seed)
    outcomes = Outcomes(world, [p, 1 - p], steps)
    mean, _ = outcomes.moments(lambda log: 0.7**log.step @ log.reward)
    assert outcomes.chance.sum() == pytest.approx(1)
    assert mean == pytest.approx(world.exact_value(opegym.TabularPolicy([p, 1 - p]), 0.7, steps))


@pytest.mark.parametrize("ordered", [True, False])
def test_the_variance_of_a_mean_falls_with_n(ordered):
    moments = Outcomes(left_right(), [0.5, 0.5]).moments(lambda log: log.reward.mean(), 4, ordered)
    assert moments == pytest.approx((2, 1.5 / 4))


def test_an_ideal_log_has_each_outcome_in_its_share():
    rewards, counts = np.unique(Outcomes(left_right(), [0.9, 0.1]).ideal(20).reward, return_counts=True)
    assert (rewards.tolist(), counts.tolist()) == ([1, 2, 4], [18, 1, 1])
