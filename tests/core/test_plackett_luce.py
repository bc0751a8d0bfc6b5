from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opegym.core.errors import InputError
from opegym.core.slates.marginals import slot_marginals
from opegym.core.slates.plackett_luce import PlackettLuce
from opegym.core.slates.problem import slate_problem
from opegym.core.slates.rankings import conditionals


def listed(logits, slots):
    """Every slate that can occur, with its probability."""
    for slate in permutations(np.flatnonzero(np.isfinite(logits)), slots):
        logs = [
            logits[item] - np.logaddexp.reduce(np.delete(logits, np.array(slate[:k], int)))
            for k, item in enumerate(slate)
        ]
        yield np.array(slate), np.exp(sum(logs))


@given(st.integers(0, 10**6), st.sampled_from([0, 1, 10, 1000]), st.integers(1, 4), st.booleans())
def test_marginals_equal_those_of_all_slates(seed, scale, slots, hide_one):
    rng = np.random.default_rng(seed)
    logits = scale * rng.normal(size=4 + hide_one) + 1e4
    if hide_one:
        logits[rng.integers(5)] = -np.inf
    passing = rng.random(len(logits))
    plain, passed = np.zeros((2, slots, len(logits)))
    for slate, chance in listed(logits, slots):
        plain[np.arange(slots), slate] += chance
        passed[np.arange(slots), slate] += chance * np.cumprod([1, *passing[slate[:-1]]])
        assert conditionals(logits[None], slate[None]).prod() == pytest.approx(chance, rel=1e-8, abs=1e-300)
    assert PlackettLuce(logits).marginals(slots)[0] == pytest.approx(plain, abs=1e-10)
    assert slot_marginals(logits[None], slots, passing=passing[None])[0] == pytest.approx(passed, abs=1e-10)
    some = slot_marginals(logits[None], slots, items=np.array([[3, 0, 2]]))
    assert some[0] == pytest.approx(plain[:, [3, 0, 2]], abs=1e-10)


def test_a_worked_example():
    assert PlackettLuce(np.log([1, 2, 3])).marginals(2)[0, 1] == pytest.approx([0.25, 0.4, 0.35], rel=1e-11)


@pytest.mark.parametrize(("items", "scale"), [(1000, 0), (1000, 3), (50, 2)])
def test_fifty_slots_each_hold_one_item(items, scale):
    marginals = PlackettLuce(scale * np.random.default_rng(0).normal(size=items)).marginals(50)[0]
    assert marginals.sum(axis=1) == pytest.approx(1, abs=1e-10)
    assert marginals.sum(axis=0).max() <= 1 + 1e-10
    if scale == 0:
        assert marginals == pytest.approx(1 / items, rel=1e-9)


def test_samples_follow_the_marginals():
    policy = PlackettLuce(lambda obs: np.tile([0.0, 1, 2, -np.inf, 0.5], (len(obs), 1)))
    slates = policy.sample(3, obs=np.zeros(20_000), seed=0)
    shares = [np.bincount(column, minlength=5) / 20_000 for column in slates.T]
    assert shares == pytest.approx(policy.marginals(3, obs=[0.0])[0], abs=0.012)


def test_slates_of_unequal_length_read_alike_as_lists_and_padded():
    policy = PlackettLuce(np.log([1, 2, 3]))
    ragged = slate_problem([[2, 0], [1]], [[1, 0], [1]], policy, policy)
    padded = slate_problem([[2, 0], [1, -1]], [[1, 0], [1, np.nan]], policy, policy)
    nones = slate_problem([[2, 0], [1, None]], [[1, 0], [1, None]], policy, policy)
    for problem in ragged, padded, nones:
        assert problem.log.lengths.tolist() == [2, 1]
        assert problem.propensity == pytest.approx([1 / 2, 1 / 3, 1 / 3])
        assert problem.pi.dense(slice(None))[1] == pytest.approx([1 / 3, 2 / 3, 0])


def test_items_past_127_keep_their_numbers():
    policy = PlackettLuce(np.zeros(300))
    assert slate_problem([[299, 128]], [[0, 1]], policy, policy).log.action.tolist() == [299, 128]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slate": [[0, 0], [1, 2]]}, "shows item 0 twice.*repeats=True"),
        ({"slate": [[0, 3], [1, 2]]}, "the policy has 3 items"),
        ({"slate": [[-1, 1], [1, 2]]}, "an item follows an empty slot"),
        ({"slate": [[0, -1], [1, 2]]}, "reward of an empty slot"),
        ({"slate": [["a", "b"], ["c", "a"]]}, "position in the logits"),
        ({"slate": [0, 1]}, "slates x slots"),
        ({"reward": [[1, 1, 1], [1, 1, 1]]}, "an entry for each slot"),
        ({"reward": [[1, np.nan], [1, 1]]}, "not a finite number"),
        ({"target": PlackettLuce(np.zeros((5, 3)))}, "logits has 5 rows, but there are 2 slates"),
        ({"target": PlackettLuce(lambda obs: obs)}, "no obs"),
        ({"target": PlackettLuce([0, -np.inf, -np.inf])}, "more slots than the policy has items"),
        ({"target": lambda obs: obs}, "wrap it in PlackettLuce"),
        ({"behavior": [[0.5, 0], [0.5, 0.5]]}, "impossible"),
        ({"obs": [1, 2, 3]}, "obs has 3 rows"),
    ],
)
def test_bad_input_is_named(changes, message):
    uniform = PlackettLuce(np.zeros(3))
    arguments = {"slate": [[0, 1], [1, 2]], "reward": np.ones((2, 2)), "target": uniform, "behavior": uniform}
    with pytest.raises(InputError, match=message):
        slate_problem(**arguments | changes)
