"""Trained models as policies, compared with what their own libraries say."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC

from opegym import (
    EpsilonGreedyPolicy,
    GaussianPolicy,
    InputError,
    Log,
    Problem,
    UniformPolicy,
    as_policy,
    collect,
)

RNG = np.random.default_rng(0)
OBS = RNG.standard_normal((40, 3))
TORQUE = Box(-2, 2, (1,))
ALL = slice(None)


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def bandit_log(action, **more):
    return Log.from_arrays(action=action, reward=np.ones(len(OBS)), obs=OBS, **more)


def test_a_classifiers_classes_are_matched_by_name():
    classes = np.where(OBS[:, 0] > 0, "email", "call")
    model = LogisticRegression().fit(pd.DataFrame(OBS, columns=list("abc")), classes)
    log = bandit_log(np.resize(["text", "email", "call"], 40), labels=["text", "email", "call"])
    table = Problem(log, model).pi.dense(ALL)
    assert not table[:, 0].any()
    assert table[:, [2, 1]] == pytest.approx(model.predict_proba(pd.DataFrame(OBS, columns=list("abc"))))


@pytest.mark.parametrize("model", [LogisticRegression(), LinearSVC()])
def test_a_greedy_classifier_that_never_saw_an_action(model):
    model.fit(OBS, np.where(OBS[:, 0] > 0, 3, 1))
    problem = Problem(bandit_log(np.arange(40) % 5), as_policy(model, greedy=True))
    assert (problem.pi.dense(ALL) == np.eye(5)[model.predict(OBS)]).all()


def test_a_class_that_is_no_action_is_refused():
    model = LogisticRegression().fit(OBS, np.where(OBS[:, 0] > 0, 7, 1))
    with pytest.raises(InputError, match="class 7 is not among the actions"):
        Problem(bandit_log(np.arange(40) % 3, n_actions=3), model)
    with pytest.raises(InputError, match="fit it"):
        as_policy(LogisticRegression())


def test_a_regressor_is_a_deterministic_policy():
    model = LinearRegression().fit(OBS, 3 * OBS[:, 0])
    problem = Problem(bandit_log(np.zeros(40), action_space=TORQUE), model)
    assert problem.pi.action == pytest.approx(np.clip(3 * OBS[:, :1], -2, 2))


def test_a_module_is_called_in_batches_without_gradients_or_dropout(torch):
    calls = []
    linear = torch.nn.Linear(3, 4)
    module = torch.nn.Sequential(torch.nn.Dropout(0.5), linear)
    linear.register_forward_hook(lambda _, given, out: calls.append((len(out), torch.is_grad_enabled())))
    obs = np.tile(OBS, (200, 1))
    table = as_policy(module).probs(obs)
    assert len(calls) <= 3 and max(calls)[0] <= 4096 and not any(grad for _, grad in calls)
    assert module.training and module[0].training
    assert table == pytest.approx(linear(torch.tensor(obs).float()).softmax(1).detach().numpy(), abs=1e-6)


def test_logits_probabilities_and_distributions_agree(torch):
    linear = torch.nn.Linear(3, 4)

    class Wrapped(torch.nn.Module):
        def __init__(self, output):
            super().__init__()
            self.linear = linear
            self.output = output

        def forward(self, obs):
            return self.output(self.linear(obs))

    expected = as_policy(linear).probs(OBS)
    for output in [
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: torch.distributions.Categorical(logits=z),
        lambda z: (z, z.sum(1)),
    ]:
        assert as_policy(Wrapped(output)).probs(OBS) == pytest.approx(expected, abs=1e-6)
    assert (as_policy(linear, greedy=True).probs(OBS) == np.eye(4)[expected.argmax(1)]).all()


@pytest.mark.parametrize("kind", ["normal", "tanh", "beta"])
def test_a_modules_continuous_distribution_keeps_its_density(torch, kind):
    d = torch.distributions

    class Actor(torch.nn.Module):
        def forward(self, obs):
            if kind == "beta":
                return d.Beta(2 + obs[:, :1].abs(), 3.0)
            normal = d.Independent(d.Normal(obs[:, :1] / 3, 0.2), 1)
            steps = [d.TanhTransform(), d.AffineTransform(0.0, 2.0)]
            return normal if kind == "normal" else d.TransformedDistribution(normal, steps)

    played = as_policy(Actor()).bind(OBS, TORQUE)
    draw = played.draw(np.random.default_rng(1))
    own = Actor()(torch.tensor(OBS)).log_prob(torch.tensor(draw.action)).numpy().ravel()
    assert draw.log_propensity == pytest.approx(own, abs=1e-4)
    assert (played.draw(np.random.default_rng(1)).action == draw.action).all()
    assert (played.prob(np.full((40, 1), -1.5)) == 0).all() == (kind == "beta")


def test_a_tensor_is_the_action_where_actions_are_continuous(torch):
    module = torch.nn.Linear(3, 1)
    problem = Problem(bandit_log(np.zeros(40), action_space=TORQUE), module)
    expected = module(torch.tensor(OBS).float()).detach().numpy().clip(-2, 2)
    assert problem.pi.action == pytest.approx(expected)


def test_a_model_can_stand_for_any_function_of_a_policy(torch):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout(0.5))
    outputs = module[0](torch.tensor(OBS).float()).detach().numpy()
    assert GaussianPolicy(module, 0.3).at(OBS).mean == pytest.approx(outputs)
    assert EpsilonGreedyPolicy(module, 0.2).probs(OBS) == pytest.approx(
        0.1 + 0.8 * np.eye(2)[outputs.argmax(1)]
    )
    actor = agent(torch, "TD3", "Pendulum-v1")
    assert GaussianPolicy(actor, 0.3).at(OBS).mean == pytest.approx(actor.predict(OBS)[0])


def test_action_masks_reach_the_policy(torch):
    env = gymnasium.make("Taxi-v4", max_episode_steps=15)
    log = collect(env, UniformPolicy(6).masked(), 4)
    masks = np.array([env.unwrapped.action_mask(state) for state in log.obs])
    assert (log.action_mask == masks).all()
    assert log.propensity == pytest.approx(1 / masks.sum(axis=1))

    table = torch.nn.Embedding(500, 6)
    best = np.where(masks, table.weight.detach().numpy()[log.obs], -np.inf).argmax(axis=1)
    assert (Problem(log, as_policy(table, greedy=True).masked()).pi.dense(ALL) == np.eye(6)[best]).all()
    assert Problem(log, lambda obs, action_mask: action_mask / action_mask.sum()).ratios == pytest.approx(1)
    with pytest.raises(InputError, match="action mask"):
        Problem(log.replace(action_mask=None), UniformPolicy(6).masked())


def agent(torch, algorithm, env, **options):
    library = pytest.importorskip("stable_baselines3")
    if algorithm != "PPO":
        options["buffer_size"] = 10
    return getattr(library, algorithm)("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [8]}, **options)


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [("PPO", "CartPole-v1"), ("DQN", "CartPole-v1"), ("PPO", "FrozenLake-v1")]
    + [(algorithm, "Pendulum-v1") for algorithm in ("PPO", "SAC", "TD3")],
)
def test_a_stable_baselines_model_plays_as_it_predicts(torch, algorithm, name):
    env = gymnasium.make(name, max_episode_steps=10)
    model = agent(torch, algorithm, env)
    model.exploration_rate = 0.3
    log = collect(env, as_policy(model, greedy=True), 2)
    assert log.action == pytest.approx(model.predict(log.obs.copy(), deterministic=True)[0], abs=1e-5)

    copies = np.repeat(log.obs[:1], 3000, axis=0)
    ours = as_policy(model).bind(copies, env.action_space).sample(np.random.default_rng(0))
    one_by_one = algorithm == "DQN"  # it explores with a whole batch or not at all
    theirs = [model.predict(obs)[0] for obs in copies[:600]] if one_by_one else model.predict(copies)[0]
    assert np.mean(ours) == pytest.approx(np.mean(theirs), abs=0.08)
    assert np.std(ours) == pytest.approx(np.std(theirs), abs=0.08)


def test_stable_baselines_probabilities_use_its_normalized_observations(torch):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    normalized = vec_env.VecNormalize(vec_env.DummyVecEnv([lambda: gymnasium.make("Acrobot-v1")]))
    normalized.obs_rms.var[:] = 1e-3
    model = agent(torch, "PPO", normalized)
    obs = RNG.standard_normal((5, 6)).astype(np.float32) / 10
    own = model.policy.get_distribution(torch.tensor(normalized.normalize_obs(obs))).distribution.probs
    assert as_policy(model).bind(obs, Discrete(3)).dense(ALL) == pytest.approx(own.detach().numpy(), abs=1e-6)
