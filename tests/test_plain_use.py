"""Problems posed as users pose them, through the public names: a right number or a clear refusal."""

import contextlib
import itertools
import math
import tracemalloc

import gymnasium
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier

import opegym
from opegym import InputError, Log, NotApplicable, Problem, TabularPolicy, estimate
from opegym.estimators.registry import built_ins
from opegym.estimators.uncertainty import missing_support

N, RNG = 600, np.random.default_rng(0)
ACTION, STATE, CONTEXT = RNG.integers(2, size=N), RNG.integers(3, size=N), RNG.normal(size=(N, 2))
EPISODE = np.arange(N) // 3
TARGET, EVEN = TabularPolicy([0.2, 0.8]), TabularPolicy([0.5, 0.5])


def logged(**changes):
    """Action 0 pays 1 and action 1 pays 3, so a step of TARGET is worth 2.6."""
    columns = {"action": ACTION, "reward": 1 + 2 * ACTION, "propensity": np.full(N, 0.5)}
    return Log.from_arrays(**columns | changes)


def value(problem, name, **params):
    return estimate(problem, name, **params).value


@pytest.mark.parametrize(
    ("columns", "estimand", "truth"),
    [
        ({}, {}, 2.6),
        ({"obs": np.array(list("abc"))[np.c_[STATE, STATE]]}, {}, 2.6),
        ({"obs": CONTEXT.astype(np.float32), "time_limit": 5}, {}, 2.6),
        ({"episode": EPISODE}, {"horizon": 9}, 7.8),
        ({"episode": EPISODE, "obs": STATE}, {"horizon": 2}, 5.2),
        ({"episode": EPISODE, "obs": STATE}, {"gamma": 0}, 2.6),
        ({"episode": EPISODE, "obs": STATE, "terminated": [False] * N}, {"gamma": 0.9}, 26),
    ],
)
def test_every_estimator_is_near_the_truth_or_says_why_not(columns, estimand, truth):
    action = np.tile(list(itertools.product([0, 1], repeat=3)), (N // 24, 1)).ravel()  # no sampling error
    log = logged(action=action, reward=1 + 2 * action, **columns)
    problem = Problem(log, TARGET, behavior=EVEN, embeddings=[0, 1], **estimand)
    found = {}
    for name in [name for name, method in built_ins().items() if not method.package]:
        with contextlib.suppress(NotApplicable):
            found[name] = value(problem, name)
    assert {"dr", "fqe", "state-ratio", "double-rl", "auto"} <= found.keys()
    assert found == pytest.approx(dict.fromkeys(found, truth), rel=0.04)


@pytest.fixture(scope="module")
def ending():
    """Long enough logs of a world that ends with chance 0.3 a step, and the target's value."""
    env = gymnasium.make("opegym/RandomMDP-v0", n_states=4, termination=0.3)
    return opegym.collect(env, EVEN, 6000, max_steps=4), opegym.ground_truth(env, TARGET, gamma=0.9).value


@pytest.mark.parametrize("name", ["dr", "magic", "fqe", "lstd", "retrace", "double-rl", "auto"])
@pytest.mark.parametrize("cuts", ["alike", "at random times"])
def test_cuts_without_next_obs_do_not_make_ending_look_likelier(ending, cuts, name):
    log, truth = ending
    limit = np.full(6000, 2) if cuts == "alike" else np.random.default_rng(1).geometric(0.4, 6000)
    kept = log.step < log.per_step(limit)
    columns = "action", "reward", "propensity", "obs", "episode", "terminated"
    cut = Log.from_arrays(**{column: getattr(log, column)[kept] for column in columns})
    assert value(Problem(cut, TARGET, gamma=0.9), name) == pytest.approx(truth, rel=0.04)


@pytest.mark.parametrize("name", ["dr", "fqe", "double-rl"])
def test_nor_does_a_target_array_which_has_no_row_after_a_cut(ending, name):
    log = ending[0].select(np.arange(3000), steps=2)[0]
    log = log.replace(obs=log.obs + 0.5, next_obs=log.next_obs + 0.5)
    problem = Problem(log, [[0.2, 0.8]] * len(log), gamma=0.9)
    assert value(problem, name) == pytest.approx(ending[1], rel=0.05)


def test_memory_follows_the_log_where_the_target_differs_at_every_step(ending):
    log, truth = ending
    first = np.random.default_rng(1).uniform(0, 0.4, len(log))  # TARGET on average
    problem = Problem(log, np.c_[first, 1 - first], gamma=0.9)
    tracemalloc.start()
    found = [value(problem, name) for name in ("fqe", "dualdice", "dr")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == pytest.approx([truth] * 3, rel=0.04) and peak < 3000 * len(log)


def test_single_transitions_need_next_obs_and_a_policy():
    log = logged(obs=CONTEXT, next_obs=np.roll(CONTEXT, 1, axis=0), terminated=[False] * N, episode=range(N))
    assert value(Problem(log, TARGET, gamma=0.9), "fqe") == pytest.approx(26, rel=1e-3)
    with pytest.raises(NotApplicable, match="no step shows what follows"):
        estimate(Problem(log, [[0.2, 0.8]] * N, gamma=0.9), "dr")


@pytest.mark.parametrize("name", ["lstd", "state-ratio", "marginal-is"])
def test_no_weight_at_all_is_not_a_value_of_zero(name):
    result = estimate(Problem(logged(action=0 * ACTION, episode=EPISODE), TabularPolicy([0, 1])), name)
    assert math.isnan(result.value) and "every weight is zero" in result.reason


def test_a_bandits_occupancy_ratios_are_its_action_ratios():
    problem = Problem(logged(obs=CONTEXT, reward=ACTION + CONTEXT[:, 0] ** 2), TARGET)
    assert value(problem, "double-rl") == pytest.approx(value(problem, "dr"))
    assert value(problem, "state-ratio") == pytest.approx(value(problem, "lstd"))


def test_a_classifier_models_the_mean_reward_not_the_likeliest():
    clicks = np.random.default_rng(1).random(N) < 0.1 + 0.2 * ACTION
    problem = Problem(logged(obs=CONTEXT, reward=clicks), TARGET, q=LogisticRegression())
    assert value(problem, "dm") == pytest.approx(value(problem, "snips"), abs=0.01)
    assert value(Problem(logged(reward=[2] * N), TARGET, q=LogisticRegression()), "dm") == 2
    with pytest.raises(InputError, match="predict_proba"):
        estimate(problem, "dm", model=RidgeClassifier())
    with pytest.raises(NotApplicable, match="regressor"):
        estimate(Problem(logged(episode=EPISODE), TARGET, q=LogisticRegression()), "dm")


def test_a_regressor_with_new_settings_is_fitted_anew():
    problem, model = Problem(logged(obs=CONTEXT), TARGET), Ridge(1e-9)
    assert value(problem, "dm", model=model) == pytest.approx(2.6)
    flat = value(problem, "dm", model=model.set_params(alpha=1e9))
    assert flat == pytest.approx(problem.log.reward.mean(), abs=0.01)


@pytest.mark.parametrize(("features", "obs"), [("fourier", CONTEXT[:, 0]), ("one-hot", STATE - 1.5)])
def test_a_bandits_model_uses_named_features(features, obs):
    log = logged(obs=obs, reward=np.cos(obs))

    def error(**given):
        return np.std(opegym.model_values(Problem(log, TARGET, q="ridge", **given)).q - log.reward)

    assert error(features=features) < error() / 10


def test_policies_take_what_tables_and_frames_give():
    by_state = TabularPolicy([[0.2, 0.8], [0.6, 0.4]])
    expected = Problem(logged(obs=STATE % 2), by_state).ratios
    for obs in STATE % 2 == 1, pd.DataFrame({"state": STATE % 2}):
        assert (Problem(logged(obs=obs), by_state).ratios == expected).all()
    assert value(Problem(logged(), lambda state: [[0.2, 0.8]][state]), "dm") == pytest.approx(2.6, rel=1e-3)
    assert opegym.SoftmaxPolicy(pd.DataFrame).probs([[0, np.log(4)]])[0] == pytest.approx([0.2, 0.8])


def test_propensities_that_are_too_small_show_in_the_verdict():
    assert estimate(Problem(logged(), TARGET), "ips").verdict.level == "ok"
    verdict = estimate(Problem(logged(propensity=[0.25] * N), TARGET), "ips").verdict
    assert verdict.level == "unreliable" and "mean ratio is 2" in verdict.reasons[0]


@pytest.mark.parametrize("form", ["array", "greedy"])
def test_a_rare_unsupported_state_survives_sampling(monkeypatch, form):
    monkeypatch.setattr(missing_support, "ENTRIES", 200)
    rare = np.arange(N) == 7
    table = np.where(rare[:, None], [1, 0], [0.5, 0.5])
    behavior = table if form == "array" else opegym.EpsilonGreedyPolicy(lambda obs: table[obs], epsilon=0)
    log = logged(action=ACTION * ~rare, obs=np.arange(N), propensity=None)
    result = estimate(Problem(log, TARGET, behavior=behavior), "ips")
    assert result.diagnostics["unsupported_mass"] == pytest.approx(0.8 / N)
    assert result.interval == (-math.inf, math.inf)


def test_an_endless_bandwidth_pools_everything_in_the_papers_form_too():
    problem = Problem(logged(), TARGET, behavior=EVEN, embeddings=[0, 1])
    pooled = value(problem, "pc-ips", tau1=math.inf, tau2=math.inf, normalize=False)
    assert pooled == pytest.approx(problem.log.reward.mean())


def test_a_tabular_environment_carries_embeddings():
    env = opegym.TabularEnv(1, 0, [[[1], [3]]], True, embeddings=[[0], [2]])
    assert env.embeddings.tolist() == [[0], [2]]


def on_bandit(name, problem=None, **params):
    given = {"behavior": EVEN, "embeddings": [0, 1]} | (problem or {})
    return estimate(Problem(logged(obs=CONTEXT, embedding=ACTION), TARGET, **given), name, **params)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Problem(logged(), [0.2, 0.8]), "use TabularPolicy"),
        (lambda: Problem(logged(), lambda state: [[0.2, 0.8], [1, 0]][state]), "the log has no obs"),
        (lambda: Problem(logged(), lambda obs: [obs[2] > 0, obs[2] <= 0]), "the log has no obs"),
        (lambda: opegym.lspi(logged(action=10 + 9000000 * ACTION)), "look like ids"),
        (lambda: Problem(logged(), TARGET, embeddings=[]), "actions x dimensions"),
        (lambda: Problem(logged(), TARGET, embeddings=[0, 1e200]), "up to 1e150"),
        (lambda: on_bandit("dm", model=Ridge), r"such as Ridge\(\)"),
        (lambda: on_bandit("dm", model=lambda obs: [0.4, 0.6]), "training problem, test problem"),
        (lambda: on_bandit("dm", {"features": "furier"}), "did you mean 'fourier'"),
        (lambda: on_bandit("dm", {"features": lambda obs: obs * np.nan}), "features, row 0"),
        (lambda: on_bandit("mips", {"embedding_probs": [[1, 0], [1, 1]]}), "embedding_probs, row 1"),
        (lambda: on_bandit("mips", {"embedding_probs": [[2, -1], [0, 1]]}), "embedding_probs, row 0"),
        (lambda: on_bandit("pc-ips", convolution=["knn"]), "not list"),
        (lambda: on_bandit("pc-ips", taus=[]), "taus is empty"),
        (lambda: on_bandit("pc-ips", normalize="false"), "true or false"),
        (lambda: TARGET.deficient(0.5, seed=None).probs([0]), "seed"),
        (lambda: TARGET.probs(0), "obs must be an array"),
        (lambda: opegym.TabularEnv(np.full((2, 2, 2), 0.5), [0, 1], [[0, 1], [0, 1]]), "axis for outcomes"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()
