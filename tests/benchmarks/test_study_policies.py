"""The policies that don't know the truth, against what each is defined to do."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opegym
from opegym import InputError
from opegym.benchmarks.policies.factories import make_policy
from opegym.benchmarks.policies.softening import fixed_uniforms

WINE = gymnasium.make("opegym/Classification-v0", data="wine")
CONTEXTS = WINE.unwrapped.world.contexts


def value(env, spec, **options):
    policy = make_policy(spec, env, **options)
    return opegym.ground_truth(env, policy, episodes=2000, **options).value


@settings(max_examples=10)
@given(
    alpha=st.floats(0.5, 0.85), spread=st.floats(0, 0.3), kind=st.sampled_from(["friendly", "adversarial"])
)
def test_a_softening_favours_the_predicted_label_or_another(alpha, spread, kind):
    predicted = make_policy("classifier", WINE).probs(CONTEXTS).argmax(axis=1)
    spec = {"policy": "classifier", "softening": kind, "alpha": alpha, "spread": spread}
    probs = make_policy(spec, WINE).probs(CONTEXTS)
    np.testing.assert_allclose(probs.sum(axis=1), 1)
    assert np.abs(probs.max(axis=1) - alpha).max() <= spread / 2 + 1e-12
    assert ((probs.argmax(axis=1) == predicted) == (kind == "friendly")).all()


def test_a_rows_draw_is_uniform_and_does_not_depend_on_its_batch():
    obs = np.arange(20_000.0).reshape(-1, 2)
    draws = fixed_uniforms(obs, salt=1)
    assert np.abs(np.sort(draws) - np.linspace(0, 1, len(draws))).max() < 0.02
    assert abs(np.corrcoef(draws[:-1], draws[1:])[0, 1]) < 0.04
    assert fixed_uniforms(obs[7:9], salt=1).tolist() == draws[7:9].tolist()


def test_the_classifier_is_scikit_learns_on_the_held_out_rows():
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    for data in "wine", "breast-cancer":
        env = gymnasium.make("opegym/Classification-v0", data=data)
        world = env.unwrapped.world
        peer = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=999)).fit(
            *world.training
        )
        expected = np.exp(3 * peer.predict_proba(world.contexts))
        probs = make_policy({"policy": "classifier", "beta": 3}, env).probs(world.contexts)
        np.testing.assert_allclose(probs, expected / expected.sum(axis=1, keepdims=True), atol=2e-3)


@pytest.mark.parametrize("correlation", [-0.5, 0, 0.6, 1])
@pytest.mark.parametrize("name", ["LatentTopic", "RandomMDP"])
def test_the_score_has_the_chosen_correlation(name, correlation):
    env = gymnasium.make(f"opegym/{name}-v0", n_actions=400)
    obs = opegym.collect(env, opegym.UniformPolicy(400), 200, max_steps=1).obs
    policy = make_policy({"policy": "correlated", "correlation": correlation}, env, gamma=0.5)
    score, truth = np.log(policy.probs(obs)), opegym.action_values(env, 0.5)(obs)
    centred = [(table - table.mean(axis=1, keepdims=True)).ravel() for table in (score, truth)]
    assert np.corrcoef(*centred)[0, 1] == pytest.approx(correlation, abs=0.05)


@pytest.mark.parametrize(
    ("spec", "key", "env_name", "options"),
    [
        ({"policy": "q-learning"}, "steps", "Graph", {}),
        ({"policy": "lspi"}, "episodes", "RandomMDP", {"gamma": 0.9, "horizon": 5}),
        ({"policy": "reward-model"}, "rows", "SyntheticBandit", {}),
    ],
)
def test_more_training_comes_near_the_best_policy(spec, key, env_name, options):
    env = gymnasium.make(f"opegym/{env_name}-v0")
    uniform, best = (
        value(env, "uniform", **options),
        value(env, {"policy": "epsilon-greedy", "epsilon": 0}, **options),
    )
    early, late = (value(env, spec | {key: amount}, **options) for amount in (2, 3000))
    assert early < late
    assert late - uniform > 0.9 * (best - uniform)


def test_q_learning_learns_from_continuous_observations():
    env = gymnasium.make("CartPole-v1")
    policy = make_policy({"policy": "q-learning", "steps": 6000}, env, gamma=0.98)
    assert opegym.collect(env, policy, 10, max_steps=100).lengths.mean() > 40  # about 22 at random


def test_the_world_and_the_seed_decide_a_policy():
    def probs(world_seed, seed):
        env = gymnasium.make("opegym/SyntheticBandit-v0", world_seed=world_seed)
        return (
            make_policy({"policy": "reward-model", "rows": 50, "beta": 1, "seed": seed}, env)
            .probs(np.eye(5))
            .tolist()
        )

    assert probs(0, 0) == probs(0, 0) != probs(0, 1)
    assert probs(0, 0) != probs(1, 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"beta": 1, "epsilon": 0.1}, "one of softening, beta and epsilon"),
        ({"beta": 1, "alpha": 0.5}, "alpha and spread need softening"),
        ({"softening": "freindly"}, "did you mean 'friendly'"),
        ({"softening": "friendly", "alpha": 0.95}, "spread must be"),
        ({"rows": 10**6}, "rows is 1,000,000; the limit"),
    ],
)
def test_a_key_that_would_be_ignored_or_cannot_hold_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        make_policy({"policy": "classifier", **keys}, WINE)


def test_a_policy_says_which_environment_it_needs():
    graph = gymnasium.make("opegym/Graph-v0")
    for policy, message in (
        ("classifier", "labelled"),
        ("reward-model", "bandit"),
        ("clinicians", "ICUSepsis"),
    ):
        with pytest.raises(InputError, match=message):
            make_policy(policy, graph)
