from typing import ClassVar

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

from opegym import InputError, Log, NotApplicable, Problem, TabularPolicy, estimate, model_values


def linear_problem(products=False, offset=0.0, embedded=True, n_actions=6, **options):
    """A noise-free linear bandit, and its table of rewards."""
    rng = np.random.default_rng(0)
    x, e, action = (
        rng.normal(size=(900, 3)),
        rng.normal(size=(n_actions, 2)),
        rng.integers(n_actions, size=900),
    )
    table = (x @ [1, 2, 3])[:, None] + e @ [1, -1] + products * np.outer(x[:, 0], e[:, 1])
    log = Log.from_arrays(action=action, reward=table[range(900), action], obs=x + offset)
    pi = rng.dirichlet(np.ones(n_actions), 900)
    return Problem(log, pi, embeddings=e if embedded else None, **options), (table * pi).sum(axis=1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"offset": 1000000000.0},
        {"q": LinearRegression()},
        {"products": True, "q": "ridge-products"},
        {"products": True, "embedded": False, "q": "ridge-products"},
    ],
)
def test_a_linear_world_is_recovered(options):
    problem, truth = linear_problem(**options)
    values = model_values(problem)
    assert values.v == pytest.approx(truth, abs=1e-4)
    assert values.q == pytest.approx(problem.log.reward, abs=1e-4)


def test_many_actions_without_embeddings_get_their_own_means():
    problem, _ = linear_problem(embedded=False, n_actions=150)
    assert np.median(np.abs(model_values(problem).q - problem.log.reward)) < 0.2


def test_the_table_recovers_cell_means_and_backs_off_for_unseen_actions():
    rng = np.random.default_rng(0)
    state, action = rng.integers(2, size=(2, 600))
    log = Log.from_arrays(
        action=action, reward=10 + (state == action), obs=np.array(["x", "y"])[state], n_actions=3
    )
    assert model_values(Problem(log, TabularPolicy([1, 0, 0])), "table").v == pytest.approx(11 - state)
    assert estimate(Problem(log, TabularPolicy([0, 0, 1]), q="table"), "dm").value == pytest.approx(
        log.reward.mean()
    )


def test_a_log_that_cycles_through_actions_is_learned():
    log = Log.from_arrays(action=[0, 1, 2] * 30, reward=[0, 1, 5] * 30)
    assert estimate(Problem(log, TabularPolicy([0, 0, 1])), "dm").value == pytest.approx(5)


def test_a_model_never_predicts_rows_that_it_was_fitted_on():
    class Spy:
        overlaps: ClassVar = []

        def fit(self, x, y):
            self.seen = set(x[:, 0])

        def predict(self, x):
            self.overlaps.append(len(self.seen & set(x[:, 0])))
            return np.zeros(len(x))

    model_values(linear_problem(q=Spy())[0])
    assert set(Spy.overlaps) == {0}


def test_a_users_model_is_a_function_of_two_problems():
    problem, _ = linear_problem(q=lambda train, test: np.full((len(test.log), 6), 2.0))
    assert estimate(problem, "dm").value == pytest.approx(2)
    with pytest.raises(InputError, match="steps x actions"):
        estimate(problem, "dm", model=lambda train, test: np.zeros(len(test.log)))
    with pytest.raises(InputError, match=r"a function of \(obs, action\) is not a value model"):
        estimate(problem.replace(q=lambda obs, action: 2.0 * action), "dm")
    with pytest.raises(InputError, match="did you mean 'ridge'"):
        estimate(problem, "dm", model="rigde")


def test_one_episode_cannot_be_cross_fitted():
    with pytest.raises(NotApplicable, match="two episodes"):
        estimate(Problem(Log.from_arrays(action=[0], reward=[1]), TabularPolicy([1, 0])), "dm")


def test_a_classifier_takes_any_levels_of_reward():
    log = Log.from_arrays(action=[0, 1] * 30, reward=[0, 2.5, 2.5] * 20)
    problem = Problem(log, TabularPolicy([0.5, 0.5]), q=LogisticRegression())
    assert estimate(problem, "dm").value == pytest.approx(2.5 * 2 / 3, abs=0.1)


def test_an_unseeded_regressor_gives_the_same_values_each_time():
    def values(seed):
        return model_values(linear_problem(q=ExtraTreesRegressor(2), seed=seed)[0]).q

    assert (values(0) == values(0)).all() and (values(0) != values(1)).any()


def test_shared_values_cannot_be_edited():
    values = model_values(linear_problem()[0])
    for array in values.q, values.v, values.influence():
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    with pytest.raises(TypeError):
        values.details["mine"] = 1


def test_a_model_can_be_a_function_of_observations_actions_and_steps_left():
    class Countdown:
        def fit(self, train):
            return lambda obs, action, steps_left: obs + 10 * action + 100 * steps_left

    obs = np.array([1, 2, 3, 4])
    flags = {"episode": [0, 0, 1, 1], "terminated": [0, 1, 0, 0]}
    log = Log.from_arrays(obs=obs, next_obs=obs + 1, action=[0, 1, 1, 0], reward=[0] * 4, **flags)
    values = model_values(Problem(log, TabularPolicy([0.5, 0.5]), horizon=5), Countdown())
    assert values.q.tolist() == [501, 412, 513, 404]
    assert values.v.tolist() == [506, 407, 508, 409]
    assert values.tail.tolist() == [0, 310]
