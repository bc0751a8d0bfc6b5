import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import opegym
from opegym import InputError, UniformPolicy, collect, ground_truth
from opegym.envs.stepping.batched import CartPoles, Pendulums
from opegym.envs.stepping.copies import copies_of

FORMS = ["as made", "single", *AutoresetMode]


def in_form(form, name, **arguments):
    def make():
        return gym.make(name, **arguments)

    if form in ("as made", "single"):
        return make() if form == "as made" else gym.Wrapper(make())
    return SyncVectorEnv([make] * 3, autoreset_mode=form)


def lean(obs):
    return np.where(obs[:, 2:3] > 0, [0.3, 0.7], [0.7, 0.3])


@pytest.mark.parametrize("wrap", [lambda env: env, wrappers.FlattenObservation])
def test_copies_call_the_policy_for_a_batch_and_keep_edits_to_the_environment(wrap):
    sizes = []

    def counted(obs):
        sizes.append(len(obs))
        return lean(obs)

    env = gym.make("CartPole-v1", max_episode_steps=30)
    env.unwrapped.force_mag = 3.0
    log = collect(wrap(env), opegym.FunctionPolicy(counted, batched=True), 200)
    assert len(sizes) <= 2 * 30
    assert env.unwrapped.state is None

    plain = env.unwrapped
    for row in range(0, len(log), 7):
        plain.reset()
        plain.state = log.obs[row].astype(float)
        obs, reward, terminated, _, _ = plain.step(log.action[row])
        np.testing.assert_allclose(log.next_obs[row], obs, atol=1e-5)
        assert (log.reward[row], log.terminated[row]) == (reward, terminated)
    np.testing.assert_array_equal(log.timed_out, log.lengths == 30)
    assert len(np.unique(log.obs[log.starts[:-1]], axis=0)) == 200


def test_a_batch_of_pendulums_moves_as_single_ones_do():
    env = gym.make("Pendulum-v1", g=5.0, max_episode_steps=20)
    assert isinstance(copies_of(env), Pendulums)
    assert isinstance(copies_of(gym.make("CartPole-v1")), CartPoles)
    log = collect(env, UniformPolicy(env.action_space), 8)
    plain = env.unwrapped
    for row, (cos, sin, speed) in enumerate(log.obs):
        plain.state = np.array([np.arctan2(sin, cos), speed], float)
        obs, reward, *_ = plain.step(log.action[row])
        np.testing.assert_allclose([*log.next_obs[row], log.reward[row]], [*obs, reward], atol=1e-4)


def test_an_environment_is_copied_only_where_that_changes_nothing():
    class Mine(type(gym.make("CartPole-v1").unwrapped)):
        pass

    patched = gym.make("CartPole-v1")
    patched.unwrapped.step = patched.unwrapped.step
    for env in (Mine(), patched, wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))):
        assert copies_of(env) is None
    assert copies_of(wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1)))


@pytest.mark.parametrize("form", FORMS)
def test_box_actions_are_clipped_and_logged_with_their_densities(form):
    env = in_form(form, "MountainCarContinuous-v0", max_episode_steps=10)
    policy = opegym.GaussianPolicy(lambda obs: 20 * obs[:, 1:], 1.0)
    log = collect(env, policy, 12)
    assert (log.action.shape, np.abs(log.action).max(), log.time_limit) == ((120, 1), 1, 10)
    np.testing.assert_allclose(log.reward, -0.1 * log.action[:, 0] ** 2, rtol=1e-5)
    np.testing.assert_allclose(opegym.Problem(log, policy).ratios, 1, rtol=1e-5)
    full_push = opegym.DeterministicPolicy(lambda obs: np.full((len(obs), 1), 5.0))
    assert ground_truth(env, full_push, episodes=3).value == pytest.approx(-1)


def test_copies_and_the_original_have_one_value_on_pendulum():
    env = wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(0), np.float32(1))
    policy = opegym.DeterministicPolicy(lambda obs: 0.5 - 0.3 * obs[:, 2:])
    copied, stepped = (ground_truth(e, policy, horizon=5, episodes=300) for e in (env, gym.Wrapper(env)))
    assert abs(copied.value - stepped.value) < 4 * np.hypot(copied.stderr, stepped.stderr)


@pytest.mark.parametrize("form", FORMS)
def test_masks_reach_the_policy_and_the_log(form):
    env = in_form(form, "Taxi-v4", max_episode_steps=8)
    mask_of = gym.make("Taxi-v4").unwrapped.action_mask
    log = collect(env, UniformPolicy(6).masked(), 10)
    np.testing.assert_array_equal(log.action_mask, [mask_of(state) for state in log.obs])
    np.testing.assert_array_equal(log.next_action_mask, [mask_of(state) for state in log.next_obs])
    np.testing.assert_allclose(log.propensity, 1 / log.action_mask.sum(axis=1))
    assert log.action_mask[np.arange(len(log)), log.action].all()
    assert ground_truth(env, UniformPolicy(6).masked(), horizon=3, episodes=5).value == pytest.approx(-3)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_infos_as_lists_give_the_same_log(mode):
    env = in_form(mode, "Taxi-v4", max_episode_steps=4)
    plain, listed = (
        collect(e, UniformPolicy(6).masked(), 7) for e in (env, wrappers.vector.DictInfoToList(env))
    )
    for column in ("next_obs", "action_mask", "next_action_mask"):
        np.testing.assert_array_equal(getattr(plain, column), getattr(listed, column))


def test_observations_of_no_fixed_size_are_refused():
    space = gym.spaces.Sequence(gym.spaces.Discrete(2))
    env = wrappers.TransformObservation(gym.make("opegym/TwoStep-v0"), lambda _: (0,), space)
    with pytest.raises(InputError, match="observations of one size"):
        collect(env, UniformPolicy(2))


@pytest.mark.parametrize("run", [collect, ground_truth])
@pytest.mark.parametrize("form", ["as made", "single", AutoresetMode.NEXT_STEP])
def test_the_progress_bar_counts_every_episode_and_is_silent_unasked(run, form, capsys):
    env = in_form(form, "CartPole-v1", max_episode_steps=12)
    run(env, lean, episodes=25)
    assert not capsys.readouterr().err
    run(env, lean, episodes=25, progress=True)
    assert "25/25" in capsys.readouterr().err


class AlwaysPushesRight:
    """A classifier that has never seen action 1."""

    classes_ = np.array([0, 2])

    def predict_proba(self, features):
        return np.tile([0.0, 1.0], (len(features), 1))


@pytest.mark.parametrize(
    "policy",
    [
        AlwaysPushesRight(),
        opegym.DeterministicPolicy(2),
        opegym.DeterministicPolicy(lambda obs: np.full(len(obs), 2)),
        opegym.DeterministicPolicy(2).deficient(0),
        opegym.TabularPolicy({2: 1.0, 1: 0.0}),
    ],
)
@pytest.mark.parametrize("episodes", [1, 8], ids=["stepped", "in copies"])
def test_a_policy_learns_the_actions_from_the_environment(policy, episodes):
    log = opegym.collect(gym.make("MountainCar-v0", max_episode_steps=3), policy, episodes)
    assert (log.action == 2).all()
    assert (log.propensity == 1).all()
