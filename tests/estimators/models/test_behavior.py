import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from opegym import Log, NotApplicable
from opegym.estimators.models.behavior import fit_behavior


def case(kind, rng, n=4000):
    """(obs, the behavior's probabilities)."""
    x, state = rng.normal(size=(n, 3)), rng.integers(20, size=n)
    by_state = rng.dirichlet([2] * 4, 20)[state]
    return {
        "no obs": (None, np.tile([0.7, 0.2, 0.1], (n, 1))),
        "states": (state, by_state),
        "named states": (state.astype(str), by_state),
        "linear": (x, softmax(x @ rng.normal(size=(3, 5)), axis=1)),
        "not linear": (x, np.where(abs(x[:, :1]) > 0.7, [0.9, 0.1], [0.1, 0.9])),
        "noise": (rng.normal(size=(n, 10)), np.tile([0.5, 0.5], (n, 1))),
    }[kind]


@pytest.mark.parametrize("kind", ["no obs", "states", "named states", "linear", "not linear", "noise"])
def test_close_to_the_truth_and_calibrated(kind):
    obs, probs = case(kind, rng := np.random.default_rng(0))
    action = (probs.cumsum(axis=1) < rng.random((len(probs), 1))).sum(axis=1)
    log = fit_behavior(Log.from_arrays(action=action, reward=0 * action, obs=obs))
    true = probs[np.arange(len(action)), action]
    assert log.estimated
    # Below 0 the fit has seen the answers; far above, it has missed the pattern.
    assert -0.003 < np.log(true / log.propensity).mean() < 0.02
    assert (true / log.propensity).mean() == pytest.approx(1, abs=0.06)


def test_an_episode_never_predicts_itself():
    """Each episode has an action and a state of its own, so only a leak could make them likely."""
    episode = np.random.default_rng(0).permutation(np.repeat(np.arange(20), 30))
    log = Log.from_arrays(action=episode, reward=0 * episode, obs=episode, episode=episode)
    assert fit_behavior(log).propensity.max() < 0.01


def test_many_rare_actions_with_large_ids():
    rng = np.random.default_rng(1)
    probs = 1 / np.arange(1, 1001) / (1 / np.arange(1, 1001)).sum()
    action = rng.choice(1000, 3000, p=probs)
    log = Log.from_arrays(action=action * 9000, reward=0 * action, obs=rng.normal(size=(3000, 2)))
    ratio = fit_behavior(log).propensity / probs[action]
    assert 0.7 < np.median(ratio) < 1.3
    assert ratio.min() > 0.02


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=2, max_size=12))
def test_always_a_positive_probability(rows):
    action, obs = np.array(rows).T
    log = Log.from_arrays(action=action, reward=obs, obs=obs)
    p = fit_behavior(log, seed=1).propensity
    assert ((p > 0) & (p <= 1)).all()
    np.testing.assert_array_equal(p, fit_behavior(log.replace(propensity=p / 2), seed=1).propensity)


def test_a_missing_feature_can_be_what_the_behavior_acted_on():
    rng = np.random.default_rng(0)
    missing = rng.random(600) < 0.5
    action = 1 * (rng.random(600) < np.where(missing, 0.9, 0.1))
    obs = np.where(missing, np.nan, rng.normal(size=600))[:, None]
    found = fit_behavior(Log.from_arrays(action=action, reward=0 * action, obs=obs)).propensity
    assert np.abs(found - np.where(missing == action, 0.9, 0.1)).mean() < 0.04


def test_one_episode_cannot_be_cross_fitted():
    with pytest.raises(NotApplicable, match="two episodes"):
        fit_behavior(Log.from_arrays(action=[0, 1], reward=[0, 0], episode=[0, 0]))
