import dataclasses
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box
from sklearn.linear_model import Ridge

import opegym
from opegym import (
    CDF,
    CVaR,
    EpsilonGreedyPolicy,
    GaussianPolicy,
    InputError,
    Log,
    Mean,
    NotApplicable,
    Problem,
    Quantile,
    TabularPolicy,
    UniformPolicy,
    Variance,
)
from opegym.core.estimands import as_estimand

TARGET = TabularPolicy([[0.5, 0.5], [0.2, 0.8], [1, 0]])
ALL = slice(None)


def episodes(**changes):
    """Two episodes of two steps. The first terminates, and the second is cut."""
    columns = {
        "obs": [0, 1, 1, 0],
        "next_obs": [1, 9, 0, 2],
        "action": [0, 1, 1, 0],
        "reward": [1, 2, 3, 4],
        "propensity": [0.5] * 4,
        "episode": [0, 0, 1, 1],
        "terminated": [0, 1, 0, 0],
    }
    return Log.from_arrays(**columns | changes)


def test_nothing_that_estimators_share_can_be_changed():
    behavior = EpsilonGreedyPolicy(lambda obs: np.zeros((len(obs), 2)))
    problem = Problem(episodes(), pickle.loads(pickle.dumps(TARGET)), behavior=behavior, gamma=0.5)
    for owner, name in [
        (problem, "gamma"),
        (problem, "ratios"),
        (problem, "folds"),
        (problem.log, "reward"),
        (problem.pi, "table"),
        (problem.target, "lookup"),
        (problem.estimand, "alpha"),
    ]:
        with pytest.raises(AttributeError):
            setattr(owner, name, None)
    values = opegym.model_values(problem)
    for array in [
        *(getattr(problem, name) for name in ("ratios", "log_ratios", "target_probs", "folds", "returns")),
        *(getattr(problem.transitions(), field.name) for field in dataclasses.fields(opegym.Batch)),
        *(problem.pi.table, problem.mu.floor, problem.mu.spikes.data, problem.target.lookup.table),
        *(values.q, values.v, pickle.loads(pickle.dumps(problem.log)).reward),
    ]:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_a_regressors_settings_cannot_be_changed_through_the_problem():
    regressor = Ridge(alpha=1)
    problem = Problem(episodes(), TARGET, q=regressor)
    problem.q.set_params(alpha=100)
    assert problem.q.alpha == problem.replace(horizon=1).q.alpha == regressor.alpha == 1


def test_a_users_own_arrays_stay_writable():
    @dataclasses.dataclass
    class Rule:
        weights: np.ndarray

        def __call__(self, obs):
            return obs * self.weights

    rule = Rule(np.ones(1))
    GaussianPolicy(rule, 1.0)
    rule.weights += 1
    assert rule.weights == 2


def test_replace_is_the_constructor_with_other_arguments():
    log = episodes()
    problem = Problem(log, TARGET.probs(log.obs), horizon=1, q=np.ones((4, 2)))
    assert problem.returns.tolist() == [1, 3]
    longer = problem.replace(horizon=2).replace(gamma=0.5)
    assert longer.returns.tolist() == [2, 5] and longer.given_values.shape == (2, 4)
    assert problem.gamma == 1 and len(problem.log) == 2
    assert problem.replace(q="zero").given_values is None
    assert problem.replace(estimand="cvar(0.5)").replace(horizon=2).estimand == CVaR(0.5)
    with pytest.raises(InputError, match="did you mean 'gamma'"):
        problem.replace(gama=0.5)
    with pytest.raises(InputError, match="gamma must be"):
        problem.replace(gamma=2)


def test_replace_on_a_part_and_on_reordered_rows():
    problem = Problem(episodes(episode=[1, 1, 0, 0]), TARGET, behavior=np.full((4, 2), 0.5))
    part = problem.take(np.array([0])).replace(target=UniformPolicy(2))
    assert part.log.reward.tolist() == [3, 4] and part.ratios.tolist() == [1, 1] and part.knows("behavior")
    q = np.arange(8.0).reshape(4, 2)
    with pytest.raises(InputError, match="could follow either"):
        problem.replace(q=q)
    assert problem.replace(q=q, log=problem.log).given_values[0].tolist() == [1, 2, 4, 7]


def test_transitions_and_expectations():
    problem = Problem(episodes(), TARGET, gamma=0.9)
    batch = problem.transitions()
    assert batch.has_next.tolist() == [True, False, True, True]

    def q(obs, action):
        return 10.0 * obs + action

    assert problem.expect(q) == pytest.approx([0.5, 10.8, 10.8, 0.5])
    assert problem.expect_next(q) == pytest.approx([10.8, 0, 0.5, 20])
    assert problem.replace(log=episodes(next_obs=None)).expect_next(q) == pytest.approx([10.8, 0, 0.5, 0])
    with pytest.raises(NotApplicable, match="a target that is a policy"):
        problem.replace(target=TARGET.probs(batch.obs)).expect_next(q)


def test_each_row_has_its_own_loggers_probabilities():
    logger = np.array(["new", "old", "old"] * 30)
    log = Log.from_arrays(action=[0, 1, 0] * 30, reward=np.ones(90), logger=logger)
    behavior = {"old": TabularPolicy([0.1, 0.9]), "new": np.tile([0.8, 0.2], (90, 1))}
    problem = Problem(log, UniformPolicy(2), behavior=behavior, seed=3)
    assert problem.logger_names == ("new", "old")
    assert problem.propensity[:3] == pytest.approx([0.8, 0.9, 0.1])
    assert problem.take(np.array([1, 0])).mu.dense(ALL).tolist() == [[0.1, 0.9], [0.8, 0.2]]
    assert np.exp(problem.logger_log_probs[:, :2]) == pytest.approx(np.array([[0.8, 0.2], [0.1, 0.9]]))
    assert np.bincount(problem.folds[logger == "new"]).tolist() == [10, 10, 10]
    assert (problem.folds != problem.replace(seed=4).folds).any()
    with pytest.raises(InputError, match="no policy for logger 'new'"):
        problem.replace(behavior={"old": behavior["old"]})
    with pytest.raises(InputError, match="not the logger of its episode"):
        episodes(logger=[0, 1, 1, 1])


def test_loggers_with_continuous_actions():
    space = Box(-1, 1, (1,))
    log = Log.from_arrays(action=[1.0, 0.0], reward=[1, 1], logger=[0, 1], action_space=space)
    problem = Problem(log, GaussianPolicy(0, 1), behavior={0: GaussianPolicy(0, 1), 1: UniformPolicy(space)})
    assert problem.ratios == pytest.approx([1, 2 * 0.39894228])
    assert np.exp(problem.logger_log_probs[1]).tolist() == [0, 0.5]


def test_estimands_by_hand():
    returns = [2, 0, 1]
    weights = [64, 4, 32]
    expected = {
        Mean(): 1.6,
        Variance(): 0.32,
        CDF(1): 0.36,
        Quantile(0.36): 1,
        Quantile(0.37): 2,
        CVaR(0.1): 0.6,
        CVaR(0.5): 1.2,
        CVaR(1): 1.6,
    }
    for estimand, value in expected.items():
        assert estimand.of(returns, weights) == pytest.approx(value), estimand
        assert as_estimand(str(estimand)) == estimand
        low, high = estimand.bounds(0, 2)
        assert low <= value <= high
    for text in "cvar", "cvar(0)", "cvar(2)", "median", "mean(1)":
        with pytest.raises(InputError):
            as_estimand(text)


def test_returns_follow_the_episodes_ids():
    assert episodes(episode=["b", "b", "a", "a"]).returns(0.5).tolist() == [5, 2]


def test_a_frame_reads_back_as_the_log():
    log = episodes(action=["x", "y", "y", "x"], obs=np.eye(4)[:, :2], next_obs=None, logger=[3, 3, 4, 4])
    again = Log.from_frame(log.to_frame())
    for name in "action", "labels", "reward", "obs", "propensity", "starts", "finished", "logger":
        np.testing.assert_array_equal(getattr(again, name), getattr(log, name))


def test_notebook_displays_say_what_is_there_and_keep_text_as_text():
    log = episodes(action=["<b>", "y", "y", "<b>"])
    assert "2, of which 1 did not terminate" in log._repr_html_() and "&lt;b&gt;" in log._repr_html_()
    assert "mean 1.3, from 1 to 1.6" in Problem(log, TARGET)._repr_html_()
    assert "target TabularPolicy(3 x 2 table)" in repr(Problem(log, TARGET))
    assert repr(GaussianPolicy(np.sin, 0.5, low=-1)) == "GaussianPolicy(sin, std=0.5, low=-1, bounds='clip')"


def test_a_problem_that_has_been_used_can_be_pickled_and_stays_read_only():
    rng = np.random.default_rng(0)
    log = Log.from_arrays(action=rng.integers(2, size=30), reward=rng.random(30), propensity=np.full(30, 0.5))
    problem = Problem(log, TabularPolicy([0.8, 0.2])).replace(folds=np.arange(30) // 10)
    value = opegym.estimate(problem, "dr").value
    again = pickle.loads(pickle.dumps(problem))
    assert opegym.estimate(again, "dr").value == value
    assert not any(array.flags.writeable for array in (again.folds, again.target_probs, again.log.reward))


def test_a_list_of_actions_by_state_is_refused_with_the_way_out():
    log = Log.from_arrays(action=[0, 1, 0], reward=[0, 1, 0], obs=[0, 1, 1])
    with pytest.raises(InputError, match=r"actions\[obs\]"):
        Problem(log, opegym.DeterministicPolicy([1, 0]))


def test_policies_that_lack_something_say_what():
    log = Log.from_arrays(action=["a", "b"], reward=[0, 1], logger=[0, 1])
    uniform = opegym.UniformPolicy(2)
    with pytest.raises(InputError, match="in a dict"):
        Problem(log, uniform, behavior=[uniform, uniform])
    with pytest.raises(InputError, match="labels="):
        Problem(log, opegym.DeterministicPolicy("c"))
    with pytest.raises(InputError, match="n_actions"):
        opegym.DeterministicPolicy(1).probs([0])
