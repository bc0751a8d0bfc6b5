import gymnasium
import numpy as np
import pytest

import opegym
from opegym import GaussianPolicy, Log, NotApplicable, Problem, estimate


def linear_system(noise, episodes=60, steps=20):
    """s' = 0.9 s + a + noise, r = -s^2, logged with a ~ N(0, 1). The target plays -0.5 s."""
    rng = np.random.default_rng(0)
    action = rng.normal(size=(episodes, steps))
    state = np.ones((episodes, steps + 1))
    for t in range(steps):
        state[:, t + 1] = 0.9 * state[:, t] + action[:, t] + noise * rng.normal(size=episodes)
    log = Log.from_arrays(
        obs=state[:, :-1].reshape(-1, 1),
        action=action.reshape(-1, 1),
        reward=-(state[:, :-1] ** 2).ravel(),
        episode=np.repeat(np.arange(episodes), steps),
        action_space=gymnasium.spaces.Box(-np.inf, np.inf, (1,)),
    )
    second_moment = 1.0
    truth = 0.0
    for t in range(steps):
        truth -= 0.95**t * second_moment
        second_moment = 0.4**2 * second_moment + noise**2
    behavior = GaussianPolicy(np.zeros_like, 1.0)
    return Problem(log, opegym.DeterministicPolicy(lambda s: -0.5 * s), behavior=behavior, gamma=0.95), truth


@pytest.mark.parametrize(("noise", "tolerance"), [(0, 0.01), (0.7, 0.15)])
def test_rollouts_give_a_linear_systems_value_with_its_noise(noise, tolerance):
    problem, truth = linear_system(noise)
    assert estimate(problem, "ridge-rollout").value == pytest.approx(truth, rel=tolerance)


def test_auto_uses_them_only_where_the_dynamics_are_nearly_exact():
    exact, noisy = (estimate(linear_system(noise)[0], "auto") for noise in (0, 0.7))
    assert "ridge-rollout" in exact.notes[0] and "ridge-rollout" not in noisy.notes[0]


def test_episodes_that_terminate_are_skipped():
    log = Log.from_arrays(
        obs=np.ones((3, 1)),
        action=np.ones((3, 1)),
        reward=np.ones(3),
        episode=[0, 0, 1],
        action_space=gymnasium.spaces.Box(-2, 2, (1,)),
    )
    with pytest.raises(NotApplicable, match="terminate"):
        estimate(Problem(log, GaussianPolicy(np.zeros_like, 1.0), gamma=0.9), "ridge-rollout")
