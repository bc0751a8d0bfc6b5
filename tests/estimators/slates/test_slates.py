import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opegym
from opegym import NotApplicable, Problem, estimate
from opegym.core.slates.plackett_luce import PlackettLuce
from opegym.core.slates.problem import slate_problem
from opegym.envs.ranking import Ranking
from opegym.envs.world import WorldEnv
from opegym.estimators.slates.choice import choose
from opegym.estimators.slates.pseudoinverse import pseudoinverse_weights

CASES = json.loads((Path(__file__).parents[2] / "data/slates.json").read_text())["cases"]
NINE = ["sips", "iips", "rips", "snsips", "sniips", "snrips", "cascade-dr", "pseudoinverse", "pbm"]


def policies(case):
    return {role: PlackettLuce(case[f"{role}_logits"], case["repeats"]) for role in ("target", "behavior")}


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_the_reference_values(case):
    problem = slate_problem(case["slate"], case["reward"], **policies(case), q=case["q"])
    shape = np.shape(case["slate"])
    for role, policy in ("target", problem.pi), ("behavior", problem.mu):
        prefix = policy.prob(problem.log.action).reshape(shape).cumprod(axis=1)
        marginal = policy.marginals()[np.arange(policy.rows), policy.slot].reshape(shape)
        assert prefix == pytest.approx(np.array(case["probabilities"][f"{role}_prefix"]), rel=1e-9)
        assert marginal == pytest.approx(np.array(case["probabilities"][f"{role}_marginal"]), rel=1e-9)
    for tolerance, entries in (1e-9, case["expected"]), (1e-7, case["not_from_obp"]):
        for entry in entries:
            name, params = entry["estimator"], entry["params"]
            if name == "snpseudoinverse":
                name, params = "pseudoinverse", {"normalize": True}
            assert estimate(problem, name, **params).value == pytest.approx(entry["value"], rel=tolerance), (
                name
            )


def expectation(name, mean_rewards, target, behavior, slots, **params):
    """The estimator's exact mean: its values on single slates, weighted by their chances."""
    total = 0
    for slate in permutations(range(behavior.logits.shape[1]), slots):
        q = np.arange(slots * behavior.logits.shape[1], dtype=float).reshape(1, slots, -1) ** 0.5
        problem = slate_problem([slate], [mean_rewards(list(slate))], target, behavior, q=q)
        total += problem.propensity.prod() * estimate(problem, name, **params).value
    return total


ATTRACTION = np.array([0.8, 0.5, 0.2])
WORKED = {"target": PlackettLuce(np.log([3, 2, 1])), "behavior": PlackettLuce(np.log([1, 2, 3])), "slots": 2}


@pytest.mark.parametrize("name", ["sips", "rips", "iips", "pbm", "pseudoinverse", "cascade-dr"])
def test_all_are_unbiased_for_position_based_clicks(name):
    assert expectation(name, lambda slate: ATTRACTION[slate] * [1, 0.5], **WORKED) == pytest.approx(0.865)


@pytest.mark.parametrize(
    ("name", "mean"), [("sips", 0.839), ("rips", 0.839), ("cascade-dr", 0.839), ("iips", 0.956714)]
)
def test_a_cascade_biases_independent_scoring(name, mean):
    def clicks(slate):
        return ATTRACTION[slate] * [1, 1 - ATTRACTION[slate[0]]]

    assert expectation(name, clicks, **WORKED) == pytest.approx(mean, abs=1e-6)


@given(st.integers(0, 10**6), st.integers(1, 4), st.sampled_from([0, 1]))
def test_the_pseudoinverse_equals_its_definition(seed, slots, scale):
    rng = np.random.default_rng(seed)
    target, behavior = PlackettLuce(rng.normal(size=4)), PlackettLuce(scale * rng.normal(size=4))
    slates = np.array(list(permutations(range(4), slots)))
    problem = slate_problem(slates, np.ones(slates.shape), target, behavior)
    pi, mu = (p.reshape(slates.shape).prod(axis=1) for p in (problem.target_probs, problem.propensity))
    s = np.eye(4)[slates].reshape(len(slates), -1)
    weights = pseudoinverse_weights(problem)
    assert weights == pytest.approx(s @ np.linalg.pinv((s.T * mu) @ s, 1e-10) @ (pi @ s), rel=1e-6, abs=1e-6)
    assert mu @ weights == pytest.approx(1)
    assert pseudoinverse_weights(problem.replace(target=behavior)) == pytest.approx(1)
    if slots == 1:
        assert weights == pytest.approx(problem.ratios)


def test_marginals_in_place_of_logits():
    case = CASES[0]
    both = policies(case)
    full = slate_problem(case["slate"], case["reward"], **both)
    tables = {role: policy.marginals(3) for role, policy in both.items()}
    logged = {role: case["probabilities"][f"{role}_marginal"] for role in both}
    for given_, names in [
        (tables, ["iips", "sniips", "pbm"]),
        (logged, ["iips", "sniips"]),
        (both | {"target": tables["target"]}, ["iips", "sniips", "pbm"]),
        (both | {"behavior": logged["behavior"]}, ["iips", "sniips"]),
    ]:
        problem = slate_problem(case["slate"], case["reward"], **given_)
        for name in NINE:
            if name in names:
                assert estimate(problem, name).value == pytest.approx(estimate(full, name).value)
            else:  # a product of marginals is not the chance of a slate
                with pytest.raises(NotApplicable):
                    estimate(problem, name)
        assert choose(problem).value == pytest.approx(estimate(full, "sniips").value)


@pytest.mark.parametrize("name", ["sips", "rips", "iips", "pbm", "pseudoinverse", "cascade-dr"])
def test_slates_of_unequal_length_add_up_like_their_parts(name):
    case = CASES[1]
    lengths = np.resize([4, 1, 2], 20)

    def value(rows):
        cut = {key: [case[key][row][: lengths[row]] for row in rows] for key in ("slate", "reward", "q")}
        own = {role: PlackettLuce(np.array(case[f"{role}_logits"])[rows]) for role in ("target", "behavior")}
        return len(rows) * estimate(slate_problem(**cut, **own), name).value

    parts = [value(np.flatnonzero(lengths == length)) for length in (1, 2, 4)]
    assert value(np.arange(20)) == pytest.approx(sum(parts))


def test_totals_alone_serve_the_estimators_that_need_no_more():
    case = CASES[0]
    by_slot = slate_problem(case["slate"], case["reward"], **policies(case))
    totals = slate_problem(case["slate"], np.sum(case["reward"], axis=1), **policies(case))
    for name in "sips", "pseudoinverse":
        assert estimate(totals, name).value == pytest.approx(estimate(by_slot, name).value)
    assert np.isfinite(choose(totals).value)
    with pytest.raises(NotApplicable, match="each slot's reward"):
        estimate(totals, "iips")


def simulated(click_model, episodes):
    env = WorldEnv(Ranking(n_items=5, click_model=click_model, competition=4, n_users=20))
    values = opegym.action_values(env)
    target, behavior = PlackettLuce(lambda obs: 3 * values(obs)), PlackettLuce(lambda obs: -values(obs))
    problem = Problem(opegym.collect(env, behavior, episodes, seed=0), target, behavior=behavior)
    return problem, opegym.ground_truth(env, target).value


@pytest.mark.parametrize(
    ("click_model", "depends_on"),
    [("position", "its own item"), ("cascade", "the items down to it"), ("neighbours", "the whole slate")],
)
def test_the_choice_finds_the_click_model(click_model, depends_on):
    problem, truth = simulated(click_model, 20_000)
    result = choose(problem)
    assert result.details["depends_on"] == depends_on
    assert result.value == pytest.approx(truth, abs=0.02)


def test_the_default_model_lowers_the_variance():
    problem, truth = simulated("cascade", 3000)
    robust = estimate(problem, "cascade-dr")
    assert robust.stderr < 0.9 * estimate(problem, "rips").stderr
    assert abs(robust.value - truth) < 3 * robust.stderr


def test_every_estimator_has_an_interval_around_the_truth():
    problem, truth = simulated("position", 1000)
    for name in [*NINE, "auto"]:
        low, high = estimate(problem, name).interval
        assert low < truth < high < low + 1, name


class TestFormsOfInput:
    behavior = PlackettLuce(np.zeros((20, 4)))
    target = PlackettLuce([1.0, 0, 0, -1])
    slate = behavior.sample(2)
    reward = 1.0 * (slate == 0)

    def test_totals_as_a_column_cannot_be_discounted_later(self):
        totals = self.reward.sum(axis=1, keepdims=True)
        problem = slate_problem(self.slate, totals, self.target, self.behavior)
        by_slot = slate_problem(self.slate, self.reward, self.target, self.behavior)
        assert estimate(problem, "sips").value == estimate(by_slot, "sips").value
        with pytest.raises(opegym.InputError, match="each slot's reward"):
            problem.replace(gamma=0.5)

    def test_marginals_never_pass_for_the_chance_of_a_slate(self):
        marginals = np.repeat(self.target.marginals(2), 20, axis=0)
        problem = slate_problem(self.slate, self.reward, marginals, self.behavior)
        with pytest.raises(opegym.InputError, match="only slot marginals"):
            problem.replace(behavior=self.behavior)

    def test_plain_logits_are_told_apart_from_marginals(self):
        with pytest.raises(opegym.InputError, match="wrap them in PlackettLuce"):
            slate_problem(self.slate, self.reward, np.zeros((20, 4)), self.behavior)

    def test_a_problem_shows_its_target_and_its_frame_holds_slates(self):
        problem = slate_problem(self.slate, self.reward, self.target, self.behavior)
        assert "target PlackettLuce(4 items)" in repr(problem.take(np.arange(3)))
        again = Problem(opegym.Log.from_frame(problem.log.to_frame()), self.target, behavior=self.behavior)
        assert estimate(again, "iips").value == estimate(problem, "iips").value

    def test_a_trained_model_gives_the_logits(self):
        class Scorer:
            def predict(self, features):
                return features * [1.0, 0, 0, -1]

        np.testing.assert_allclose(PlackettLuce(Scorer()).marginals(2, [[1.0]]), self.target.marginals(2))
