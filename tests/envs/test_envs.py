import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import opegym
from opegym import InputError, TabularEnv, UniformPolicy
from opegym.envs.registration import WORLDS


@pytest.fixture(params=WORLDS)
def env_id(request):
    if request.param in ("MovieLens", "ICUSepsis"):
        request.getfixturevalue("data_dir" if request.param == "MovieLens" else "icu_file")
    return f"opegym/{request.param}-v0"


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")  # Dosing and LQG are unbounded
def test_gymnasium_accepts_each_environment(env_id):
    env = gym.make(env_id)
    check_env(env.unwrapped, skip_render_check=True)
    assert gym.envs.registration.EnvSpec.from_json(env.spec.to_json()).id == env_id


def test_the_native_vector_form_has_the_true_value(env_id):
    env = gym.make_vec(env_id, 500, vectorization_mode="vector_entry_point")
    obs, _ = env.reset(seed=0)
    assert obs in env.observation_space
    assert env.step(env.action_space.sample())[0] in env.observation_space
    space = env.single_action_space
    if isinstance(space, gym.spaces.MultiDiscrete):
        return  # slates are collected by their world alone; test_ranking.py checks its truth
    if isinstance(space, gym.spaces.Box):
        policy = opegym.GaussianPolicy(lambda obs: np.zeros((len(obs), *space.shape)), 0.5)
    else:
        policy = UniformPolicy(space)
    log = opegym.collect(gym.vector.VectorWrapper(env), policy, 2000, max_steps=6)  # the wrapper forces step
    returns = np.add.reduceat(log.reward, log.starts[:-1])
    truth = opegym.ground_truth(env, policy, horizon=6, episodes=2000, seed=1)
    assert abs(returns.mean() - truth.value) <= 4 * (returns.std() / 2000**0.5 + truth.stderr) + 1e-9


def test_the_vector_form_truncates_and_resets_on_the_next_step():
    env = gym.make_vec("opegym/TwoStateLoop-v0", 2, max_episode_steps=3)
    env.reset(seed=0)
    steps = [[part[0] for part in env.step(np.zeros(2, int))[:4]] for _ in range(5)]
    assert steps == [[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0], [1, 0, 0, 0]]


def test_aliased_graph_shows_five_blocks_of_three_layers():
    env = gym.make("opegym/Graph-v0", horizon=16, aliased=True)
    assert opegym.collect(env, UniformPolicy(2), 1).obs.tolist() == [0, *np.repeat(np.arange(5), 3)]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("TwoStep", {"horizn": 3}, "did you mean 'horizon'"),
        ("TwoStep", {"horizon": 0}, "horizon"),
        ("TwoStep", {"horizon": 10**9}, "limit"),
        ("Graph", {"horizon": 2.5}, "horizon"),
        ("Graph", {"sparse": "false"}, "sparse must be true or false"),
        ("CautiousAggressive", {"aggressive_reward": np.nan}, "reward"),
        ("CautiousAggressive", {"aggressive_reward": "high"}, "reward"),
        ("RandomMDP", {"n_states": 10**8}, "limit"),
        ("RandomMDP", {"world_seed": -1}, "world_seed"),
        ("LatentTopic", {"n_actions": 10**9}, "limit"),
        ("LatentTopic", {"n_actions": 10**7, "embedding_size": 4096}, "limit"),
        ("LatentTopic", {"reward_noise": -1}, "reward_noise"),
        ("LatentTopic", {"reward_noise": np.inf}, "reward_noise"),
        ("LatentTopic", {"world_seed": None}, "world_seed"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(InputError, match=message):
        gym.make(f"opegym/{name}-v0", **arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prob": 0.9}, "sum to 0.9"),
        ({"next_state": 2}, "not a state"),
        ({"next_state": 0.5}, "not a state"),
        ({"next_state": np.zeros((3, 1, 1))}, "broadcast"),
        ({"reward": 1}, "broadcast"),
        ({"start": [1]}, "start"),
        ({"start": [0.5, 0.4]}, "start"),
        ({"observation": [0, -1]}, "observation"),
    ],
)
def test_bad_tables_are_named(change, message):
    with pytest.raises(InputError, match=message):
        TabularEnv(**{"prob": 1, "next_state": 0, "reward": np.ones((2, 2, 1))} | change)


@pytest.mark.parametrize("action", [-1, 2, 0.5, [0, 1]])
def test_a_bad_action_is_refused(action):
    env = gym.make("opegym/TwoStep-v0").unwrapped
    env.reset()
    with pytest.raises(InputError, match="action must be from 0 to 1"):
        env.step(action)
