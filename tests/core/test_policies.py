import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from opegym import (
    EpsilonGreedyPolicy,
    FunctionPolicy,
    InputError,
    Policy,
    SoftmaxPolicy,
    TabularPolicy,
    TwoStagePolicy,
    UniformPolicy,
)
from opegym.core.distributions import TableRows


def greedy(values, epsilon):
    best = values == values.max(axis=1, keepdims=True)
    return epsilon / values.shape[1] + (1 - epsilon) * best / best.sum(axis=1, keepdims=True)


@st.composite
def cases(draw):
    """A policy over five states, and its probabilities by the plain formula."""
    rng, width = np.random.default_rng(draw(st.integers(0, 999))), draw(st.sampled_from([2, 3, 70, 300]))
    table = rng.integers(-3, 4, (5, width)) / 2
    values = draw(st.sampled_from([table, table.__getitem__]))
    beta, epsilon = draw(st.sampled_from([-3, 0, 2])), draw(st.sampled_from([0, 0.3, 1]))
    soft = softmax(beta * table, axis=1)
    return {
        "tabular": (TabularPolicy(soft), soft),
        "function": (FunctionPolicy(lambda s: soft[int(s)]), soft),
        "uniform": (UniformPolicy(width), np.full(table.shape, 1 / width)),
        "softmax": (SoftmaxPolicy(values, beta), soft),
        "greedy": (EpsilonGreedyPolicy(values, epsilon), greedy(table, epsilon)),
    }


@pytest.mark.parametrize("kind", ["tabular", "function", "uniform", "softmax", "greedy"])
@given(case=cases(), share=st.sampled_from([0, 0.5]), rows=st.sampled_from([2, 40]))
def test_every_form_agrees_with_the_plain_table(kind, case, share, rows):
    (policy, table), rng = case[kind], np.random.default_rng(0)
    width = table.shape[1]
    if share:
        allowed = UniformPolicy(width).deficient(share).probs([0])[0] > 0
        table = np.where((table * allowed).any(axis=1, keepdims=True), table, 1) * allowed
        policy, table = policy.deficient(share), table / table.sum(axis=1, keepdims=True)
    obs, action, q = rng.integers(5, size=rows), rng.integers(width, size=rows), rng.random((rows, width))
    choices, p = policy.at(obs), table[obs]
    np.testing.assert_allclose(policy.probs(obs), p, atol=1e-12)
    np.testing.assert_allclose(choices.prob(action), p[np.arange(rows), action], atol=1e-12)
    np.testing.assert_allclose(choices.mean(q.T), p @ q.T)
    np.testing.assert_allclose(choices.expect(q), (p * q).sum(axis=1))
    np.testing.assert_allclose(choices.take(np.array([1, 1, 0])).dense(slice(1, 3)), p[[1, 0]], atol=1e-12)

    evenly = np.append((np.arange(500) + 0.5) / 500, [0, 1 - 2**-53])
    drawn, propensity = policy.at(np.full(502, 3)).inverse_cdf(evenly)
    np.testing.assert_allclose(np.bincount(drawn[:500], minlength=width) / 500, table[3], atol=2.01 / 500)
    np.testing.assert_allclose(propensity, table[3, drawn])
    assert (propensity > 0).all()


def test_a_block_of_a_strided_table_does_not_copy_the_table():
    table = np.random.default_rng(0).random((2000, 400))[:, ::2]
    choices = TableRows(table)
    tracemalloc.start()
    block, peak = choices.dense(slice(3, 6)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(block, table[3:6])
    assert peak < table.nbytes / 10


def test_softmax_survives_extreme_values():
    policy = SoftmaxPolicy([0.0, 1e4, 2e4, 3e4], beta=50)
    assert policy.probs([0]).tolist() == [[0, 0, 0, 1]]
    for seed in range(5):
        allowed = np.flatnonzero(UniformPolicy(4).deficient(0.5, seed).probs([0]))
        assert policy.deficient(0.5, seed).probs([0])[0, allowed[-1]] == 1


def test_a_larger_deficient_share_avoids_a_superset():
    some, more = (UniformPolicy(100).deficient(share).probs([0])[0] == 0 for share in (0.2, 0.8))
    assert (some.sum(), more.sum(), (some & more).sum()) == (20, 80, 20)


def test_two_stage_policy_shortlists_the_best_items_and_others():
    values = np.random.default_rng(0).random((3, 1000))
    flat, sharp = (TwoStagePolicy(values, beta).probs(np.arange(3)) for beta in (0, 3))
    np.testing.assert_allclose(np.sort(flat), np.tile(np.repeat([1e-4, 1e-4 + 0.9 / 500], 500), (3, 1)))
    assert (np.take_along_axis(flat, np.argsort(-values)[:, :100], 1) > 1e-3).all()
    np.testing.assert_array_equal(flat > 1.01e-4, sharp > 1.01e-4)
    assert np.e**2.5 < (sharp.max() - 1e-4) / (sharp[sharp > 1.01e-4].min() - 1e-4) < np.e**3.5


@pytest.mark.parametrize(
    "function",
    [
        lambda x: softmax(x, axis=-1),
        lambda x: softmax(x, axis=1),
        lambda x: softmax(x, axis=0),
        lambda x: np.exp(x) / np.exp(x).sum(),
        lambda x: [np.exp(x[i]) / sum(np.exp(x)) for i in range(3)],
        lambda x: softmax([float(v) for v in x]),
    ],
)
def test_functions_of_one_observation_or_a_batch(function):
    obs = np.random.default_rng(0).normal(size=(3, 3))
    np.testing.assert_allclose(FunctionPolicy(function).probs(obs), softmax(obs, axis=1))


def test_a_function_of_one_state_with_three_actions_is_not_taken_for_a_batch():
    policy = FunctionPolicy(lambda s: np.array([s / 4, 1 - s / 2, s / 4]))
    assert policy.probs([0, 1, 2]).tolist() == [[0, 1, 0], [0.25, 0.5, 0.25], [0.5, 0, 0.5]]


def test_a_subclass_needs_only_probs():
    class Mine(Policy):
        def probs(self, obs):
            return np.eye(2)[obs]

    assert Mine().at(np.array([1, 0])).prob(np.array([1, 1])).tolist() == [1, 0]


def test_float32_thirds_are_accepted():
    assert TabularPolicy(np.full(3, 1 / 3, np.float32)).probs([0]).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TabularPolicy([[0.5, 0.5], [0.5, 0.4]]), "row 1: the probabilities sum to 0.9"),
        (lambda: TabularPolicy([-0.69, -0.69]), "log-probabilities"),
        (lambda: TabularPolicy([np.nan, 1]), "finite"),
        (lambda: TabularPolicy([[1], [0.5, 0.5]]), "different lengths"),
        (lambda: TabularPolicy([]), "one row"),
        (lambda: TabularPolicy(np.eye(2)).probs([2]), "out of range"),
        (lambda: TabularPolicy(np.eye(2)).probs([0.5]), "state numbers"),
        (lambda: UniformPolicy(0), "n_actions"),
        (lambda: UniformPolicy(2).deficient(0.9).probs([0]), "leaves none"),
        (lambda: SoftmaxPolicy([1, 2], np.nan), "beta"),
        (lambda: SoftmaxPolicy([]), "values"),
        (lambda: SoftmaxPolicy(lambda obs: [1, 2]).probs([0]), "batch"),
        (lambda: EpsilonGreedyPolicy([1, 2], 1.5), "epsilon"),
        (lambda: EpsilonGreedyPolicy(lambda obs: np.full((len(obs), 2), np.nan)).probs([0]), "finite"),
        (lambda: FunctionPolicy(lambda obs: [0.5, 0.4]).at(np.zeros(1)), "sum to 0.9"),
        (lambda: FunctionPolicy(lambda obs: 1).at(np.zeros(1)), "each action"),
        (lambda: TwoStagePolicy(np.sin), "table"),
    ],
)
def test_bad_policies_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()
