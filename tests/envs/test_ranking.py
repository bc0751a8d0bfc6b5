from itertools import permutations

import numpy as np
import pytest

import opegym
from opegym import InputError
from opegym.core.slates.plackett_luce import PlackettLuce
from opegym.envs.ranking import Ranking
from opegym.envs.world import WorldEnv

MODELS = [
    {"click_model": "position"},
    {"click_model": "cascade", "continuation": 0.3},
    {"click_model": "neighbours"},
]


def world(**options):
    env = WorldEnv(Ranking(**{"n_items": 5, "n_users": 7} | options))
    values = opegym.action_values(env)
    return env, lambda beta, repeats=False: PlackettLuce(lambda obs: beta * values(obs), repeats)


@pytest.mark.parametrize("options", MODELS)
@pytest.mark.parametrize("repeats", [False, True])
def test_the_exact_truth_is_what_the_sampler_averages(options, repeats):
    env, policy = world(**options)
    exact = opegym.ground_truth(env, policy(4, repeats), gamma=0.9)
    sampled = opegym.ground_truth(env, policy(4, repeats), gamma=0.9, method="monte-carlo", episodes=40_000)
    assert exact.exact
    assert abs(exact.value - sampled.value) < 3.5 * sampled.stderr


@pytest.mark.parametrize("options", MODELS[:2])
def test_quadrature_equals_listing_and_the_range_is_that_of_all_slates(options):
    env, policy = world(**options)
    rankings = policy(4).rankings(obs=env.world.contexts)
    assert env.world._by_quadrature(rankings) == pytest.approx(env.world._by_listing(rankings), rel=1e-10)
    slates = np.array(list(permutations(range(5), 3)))
    values = np.array([env.world.mean_rewards(np.full(60, user), slates).sum(axis=1) for user in range(7)])
    worst, best = env.world.value_range(1, np.inf)
    assert [worst, best] == pytest.approx([values.min(axis=1).mean(), values.max(axis=1).mean()])
    assert opegym.ground_truth(env, policy(1e6)).value == pytest.approx(best)


def test_each_slates_clicks_follow_its_own_user():
    env, policy = world(n_items=300, slots=2)
    log = opegym.collect(env, policy(0), 20_000, seed=0)
    chance = opegym.action_values(env)(log.obs)[np.arange(len(log)), log.action] / (log.step + 1)
    assert log.action.max() == 299
    assert np.polyfit(chance, log.reward, 1) == pytest.approx([1, 0], abs=0.03)
    assert not np.array_equal(log.action, opegym.collect(env, policy(0), 20_000, seed=1).action)


def test_a_step_takes_a_slate_and_tells_each_slots_click():
    env, _ = world(click_model="cascade")
    env.reset(seed=0)
    for _ in range(30):
        env.reset()
        _, reward, terminated, _, info = env.step(np.array([4, 0, 2]))
        assert terminated
        assert reward == info["slot_reward"].sum() <= 1
    with pytest.raises(InputError, match="3 items from 0 to 4"):
        env.step(np.array([5, 0, 2]))


def test_the_truth_is_sampled_where_there_are_too_many_slates():
    env, policy = world(n_items=40, slots=6, click_model="neighbours")
    assert not opegym.ground_truth(env, policy(1), episodes=100).exact


def test_a_policy_over_single_items_is_refused():
    env, _ = world()
    with pytest.raises(InputError, match="PlackettLuce"):
        opegym.collect(env, opegym.UniformPolicy(5), 2)
