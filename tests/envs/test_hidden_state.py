import gymnasium as gym
import numpy as np
import pytest

import opegym
from opegym import InputError, TabularPolicy
from opegym.envs.hidden_state import Confounding, revealed


def test_a_behavior_that_sees_the_coin_biases_ips():
    env = gym.make("opegym/ConfoundedBandit-v0", n_contexts=1)
    confounding = Confounding(env, TabularPolicy([[0.8, 0.2], [0.2, 0.8]]))
    assert confounding.odds == pytest.approx(4)
    log, target = confounding.collect(20_000), TabularPolicy([1, 0])
    assert set(log.propensity) == {0.5}
    assert not log.obs.any()
    estimate = opegym.estimate(opegym.Problem(log, target, behavior=confounding.nominal), "snips").value
    assert estimate - opegym.ground_truth(env, target).value == pytest.approx((0.8 - 0.2) * 0.3, abs=0.02)


def test_nominal_propensities_are_the_logged_frequencies():
    env = gym.make("opegym/Sepsis-v0", hidden=True)
    confounding = Confounding(env, opegym.EpsilonGreedyPolicy(opegym.action_values(revealed(env)), 0.3))
    log = confounding.collect(20_000)
    common = np.bincount(log.obs).argmax()
    frequencies = np.bincount(log.action[log.obs == common]) / (log.obs == common).sum()
    np.testing.assert_allclose(confounding.nominal.probs([common])[0], frequencies, atol=0.01)
    assert log.time_limit == 20


@pytest.mark.parametrize(("probs", "odds"), [([0.3, 0.7], 1), ([1, 0], 1), ([[1, 0], [0.5, 0.5]], np.inf)])
def test_odds_at_the_extremes(probs, odds):
    assert (
        Confounding(gym.make("opegym/ConfoundedBandit-v0", n_contexts=1), TabularPolicy(probs)).odds == odds
    )


def test_only_tables_can_be_revealed():
    with pytest.raises(InputError, match="tabular"):
        revealed(gym.make("CartPole-v1"))
