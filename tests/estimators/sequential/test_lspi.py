"""Least-squares policy iteration."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opegym import (
    EpsilonGreedyPolicy,
    InputError,
    Log,
    TabularPolicy,
    UniformPolicy,
    action_values,
    collect,
    ground_truth,
    lspi,
)


@pytest.mark.parametrize("features", [None, "fourier", lambda obs: np.ones(len(obs))])
def test_the_textbook_form_falls_for_an_unseen_action(features):
    env = gymnasium.make("opegym/CautiousAggressive-v0")
    log = collect(env, TabularPolicy([1, 0]), episodes=2, max_steps=5, seed=0)
    textbook = lspi(log, gamma=0.9, unseen="textbook", features=features)
    assert np.allclose([step.q for step in textbook.history], [[-10, 0], [-1, 0]])
    assert textbook.converged and textbook.believed == 0
    assert ground_truth(env, textbook.policy, gamma=0.9).value == pytest.approx(-50)
    careful = lspi(log, gamma=0.9, features=features)
    assert careful.believed == pytest.approx(-10)
    assert ground_truth(env, careful.policy, gamma=0.9).value == pytest.approx(-10)


@given(st.integers(0, 10**6))
def test_it_finds_the_optimum_of_a_deterministic_world(seed):
    env = gymnasium.make("opegym/RandomMDP-v0", n_states=6, n_actions=3, branching=1, world_seed=seed)
    learned = lspi(collect(env, UniformPolicy(3), episodes=400, max_steps=3, seed=0), gamma=0.9)
    best = ground_truth(env, EpsilonGreedyPolicy(action_values(env, 0.9), 0), gamma=0.9).value
    assert learned.converged and ground_truth(env, learned.policy, gamma=0.9).value == pytest.approx(best)
    assert (np.diff([step.value for step in learned.history]) > -1e-9).all()


@pytest.mark.parametrize("features", [None, lambda obs: np.eye(64)[obs]])
def test_it_keeps_to_the_actions_logged_in_each_state(features):
    log = collect(gymnasium.make("opegym/Gridworld-v0"), UniformPolicy(4), episodes=10, seed=0)
    logged, visited = set(zip(log.obs, log.action, strict=True)), np.unique(log.obs)
    for unseen in "avoid", "textbook":
        chosen = lspi(log, gamma=0.9, unseen=unseen, features=features).policy.probs(visited).argmax(axis=1)
        assert (set(zip(visited, chosen, strict=True)) <= logged) == (unseen == "avoid")


def test_text_states_new_states_and_logs_without_states():
    log = Log.from_arrays(obs=["a", "a", "b"], action=[1, 2, 1], reward=[-2, -1, -3], n_actions=4)
    assert lspi(log).policy.probs(["b", "new", "a"]).argmax(axis=1).tolist() == [1, 1, 2]
    assert lspi(log.replace(obs=None)).policy.probs([5, 6]).argmax(axis=1).tolist() == [2, 2]


def test_a_finite_horizon_without_discount():
    env = gymnasium.make("opegym/Graph-v0", horizon=6, sparse=True)
    learned = lspi(collect(env, UniformPolicy(2), episodes=100, seed=0))
    assert learned.believed == pytest.approx(1) and ground_truth(env, learned.policy).value == pytest.approx(
        1
    )


def test_it_balances_cartpole_from_random_actions():
    env = gymnasium.make_vec("CartPole-v1", 10)
    log = collect(env, UniformPolicy(2), episodes=300, seed=0)
    learned = lspi(log, gamma=0.95, iterations=8)
    assert log.lengths.mean() < 30 and ground_truth(env, learned.policy, episodes=10).value > 150
    assert not lspi(log, gamma=0.95, iterations=1).converged


def test_refusals():
    log = Log.from_arrays(action=[0, 1], reward=[0, 1])
    for params, message in [
        ({"unseen": "texbook"}, "did you mean 'textbook'"),
        ({"features": "per-step"}, "ignores time"),
        ({"iterations": 0}, "iterations"),
        ({"gamma": 2}, "gamma"),
    ]:
        with pytest.raises(InputError, match=message):
            lspi(log, **params)
