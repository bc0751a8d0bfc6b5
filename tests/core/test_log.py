import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opegym import InputError, Log

STEPS = {"action": [0, 1, 1], "reward": [1, 0, 4], "episode": ["a", "b", "b"]}


def test_defaults():
    assert Log.from_arrays(action=[0, 1], reward=[1, 0]).terminated.tolist() == [True, True]
    log = Log.from_arrays(**STEPS)
    assert (log.terminated.tolist(), log.step.tolist(), log.n_actions) == (
        [True, False, True],
        [0, 0, 1],
        None,
    )


def test_a_cut_is_not_an_end_and_both_flags_may_be_true():
    log = Log.from_arrays(**STEPS, terminated=[1, 0, 0], truncated=[1, 0, 0])
    assert (log.finished.tolist(), log.timed_out.tolist()) == ([True, False], [True, True])


def test_arrays_are_copied_and_read_only():
    reward = np.ones(2)
    log = Log.from_arrays(action=[0, 1], reward=reward)
    reward[0] = 5
    assert log.reward.tolist() == [1, 1]
    with pytest.raises(ValueError, match="read-only"):
        log.reward[0] = 2


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.randoms(), st.integers(0, 1))
def test_rows_in_any_order(lengths, random, first):
    rows = [(10 * k, first + t, 100 * k + t) for k, n in enumerate(lengths) for t in range(n)]
    episode, step, reward = np.array(random.sample(rows, len(rows))).T
    log = Log.from_arrays(action=0 * step, reward=reward, episode=episode, step=step)
    assert (log.episode.tolist(), log.step.tolist()) == (episode.tolist(), (step - first).tolist())
    assert log.select(np.arange(len(lengths)))[0].reward.tolist() == [row[2] for row in rows]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"propensity": [0.5, np.nan, 0.5]}, "propensity, row 1"),
        ({"propensity": [0.5, 0.5, 0]}, "propensity, row 2"),
        ({"propensity": [1.2, 0.5, 0.5]}, "propensity, row 0"),
        ({"propensity": [0.5, -0.69, 0.5]}, "row 1.*log-probabilities"),
        ({"reward": [1, np.nan, 0]}, "reward, row 1"),
        ({"reward": [1, 0]}, "reward has 2 rows"),
        ({"step": [0, 0, 2]}, "row 2: its episode lacks step 1"),
        ({"step": [0, 0, 0]}, "row 2: its episode repeats step 0"),
        ({"terminated": [1, 1, 1]}, "terminated, row 1"),
        ({"action": ["a", None, "b"]}, "action, row 1"),
        ({"episode": [1e19, 2e19, 2e19]}, "episode, row 0.*too large"),
        ({"n_actions": 1}, "action, row 1"),
        ({"n_actions": 10**9}, "the limit is"),
    ],
)
def test_refused(change, message):
    with pytest.raises(InputError, match=message):
        Log.from_arrays(**STEPS | change)
