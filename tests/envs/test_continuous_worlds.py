import math

import numpy as np
import pytest

from opegym import DeterministicPolicy, GaussianPolicy, InputError, UniformPolicy, collect, ground_truth
from opegym.envs.continuous.dosing import Dosing
from opegym.envs.continuous.lqg import LQG
from opegym.envs.world import WorldEnv

SCALAR = {"states": 1, "A": 1, "B": 1, "Q": 1, "R": 1, "noise": 0.5}


@pytest.mark.parametrize(("std", "value"), [(0, 0.93906), (0.1, 0.93496)])
def test_dosing_by_hand(std, value):
    def dose(x):
        return 0.3 + 0.8 * x

    policy = GaussianPolicy(dose, std) if std else DeterministicPolicy(dose)
    truth = ground_truth(WorldEnv(Dosing(features=1, ideal=1)), policy)
    assert truth.exact and truth.value == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize(("horizon", "value"), [(2, -2.56875), (math.inf, -11.370968)])
def test_lqg_by_hand(horizon, value):
    policy = GaussianPolicy(lambda s: -0.5 * s, 0.5)
    truth = ground_truth(WorldEnv(LQG(**SCALAR)), policy, gamma=0.9, horizon=horizon)
    assert truth.exact and truth.value == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize(
    "world",
    [Dosing(3, 2, width=0.8, world_seed=1), LQG(3, 2, start_mean=[1, 0, -1], noise=0.3, world_seed=1)],
)
def test_the_closed_form_agrees_with_playing(world):
    gain = 0.8 * world.best_gain
    policy = GaussianPolicy(lambda obs: (obs @ gain.T + [0.3, -0.2]).astype(np.float32), [0.2, 0.5])
    options = {"gamma": 0.9, "horizon": 6}
    exact = ground_truth(WorldEnv(world), policy, method="exact", **options)
    played = ground_truth(WorldEnv(world), policy, method="monte-carlo", episodes=20_000, **options)
    assert abs(exact.value - played.value) < 3.5 * played.stderr < 0.02 * abs(exact.value)


@pytest.mark.parametrize(
    "policy",
    [
        DeterministicPolicy(lambda s: np.clip(-0.5 * s, -5, 5)),
        DeterministicPolicy(lambda s: -0.5 * s + 0.01 * np.sin(s)),
        GaussianPolicy(lambda s: -0.5 * s, lambda s: 0.1 + s**2 / 100),
        GaussianPolicy(lambda s: -0.5 * s, 0.5, low=-1, high=1),
    ],
)
def test_a_policy_that_is_not_linear_is_played(policy):
    assert not ground_truth(WorldEnv(LQG(**SCALAR)), policy, horizon=2, episodes=10).exact


def test_bounded_doses():
    env = WorldEnv(Dosing(features=1, ideal=0, limit=1, noise=0))
    truth = ground_truth(env, UniformPolicy(env.action_space), episodes=20_000)
    assert abs(truth.value - math.sqrt(math.pi / 2) * math.erf(0.5**0.5)) < 3 * truth.stderr
    log = collect(env, GaussianPolicy(0.0, 2.0), 100)
    assert log.action.min() == -1 and log.action.max() == 1


def test_an_unstable_policy_has_no_endless_value():
    with pytest.raises(InputError, match="grows without limit"):
        ground_truth(WorldEnv(LQG(**SCALAR)), DeterministicPolicy(lambda s: s), gamma=0.9, horizon=math.inf)


def test_no_other_gain_beats_the_best():
    world = LQG(3, 2)

    def value(gain):
        return ground_truth(WorldEnv(world), DeterministicPolicy(lambda s: s @ gain.T), horizon=200).value

    changes = 0.05 * np.random.default_rng(0).standard_normal((5, 2, 3))
    assert value(world.best_gain) > max(value(world.best_gain + change) for change in changes)
