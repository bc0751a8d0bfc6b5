import numpy as np
import pandas as pd
import pytest

from opegym import InputError, Log

B = pd.DataFrame({"action": [0, 1, 1, 0], "reward": [1, 0, 1, 0]}, index=[9, 3, 3, 1])
P = [0.5, 0.25, 0.25, 0.8]


def test_usual_names_are_found_and_reported():
    log = Log.from_frame(B.set_axis(["Item ID", "CLICK"], axis=1).assign(pscore=P, other=1j))
    assert (log.action.tolist(), log.reward.tolist(), log.propensity.tolist()) == (
        [0, 1, 1, 0],
        [1, 0, 1, 0],
        P,
    )
    assert log.columns == "action = 'Item ID'; reward = 'CLICK'; propensity = 'pscore'"


def test_naming_a_column_settles_a_tie_and_an_empty_name_leaves_one_out():
    frame = B.assign(click=[5, 6, 7, 8], propensity=1.0, log_prob=np.log(P))
    with pytest.raises(InputError, match="reward could be the column 'reward' or 'click'"):
        Log.from_frame(frame)
    with pytest.raises(InputError, match="not the exponential of log_prob"):
        Log.from_frame(frame, reward="click")
    log = Log.from_frame(frame, reward="Click", log_propensity="log_prob")
    assert log.reward.tolist() == [5, 6, 7, 8]
    np.testing.assert_allclose(log.propensity, P)
    assert Log.from_frame(B.assign(propensity=P), propensity="").propensity is None


@pytest.mark.parametrize("ids", [["x10", "x9"], [0.5, 1.5], pd.Categorical(["a", "b"])])
def test_any_labels(ids):
    log = Log.from_frame(B.assign(action=ids[B.action] if hasattr(ids, "codes") else np.take(ids, B.action)))
    assert log.action.tolist() == [0, 1, 1, 0]
    assert log.labels.tolist() == list(map(str, ids))


def test_declared_actions():
    assert Log.from_frame(B, n_actions=5).n_actions == 5
    log = Log.from_frame(B.assign(action=list("abba")), labels=["c", "b", "a"])
    assert (log.action.tolist(), log.n_actions) == ([2, 1, 1, 2], 3)


def test_digits_are_numbers_even_as_text():
    frame = B.assign(action=["10", "9", "9", "10"])
    assert Log.from_frame(frame).action.tolist() == [10, 9, 9, 10]
    assert Log.from_frame(frame, labels=["9", "10"]).action.tolist() == [1, 0, 0, 1]


def test_a_step_that_is_also_a_feature_still_orders_the_rows():
    assert Log.from_frame(B.assign(episode=0, step=[3, 2, 1, 0]), obs="step").step.tolist() == [3, 2, 1, 0]


def test_features():
    frame = B.assign(x10=[1, 2, 3, 4], x2=0.5, city=list("MFFM"), vector=[[1.0, 2.0]] * 4)
    assert Log.from_frame(frame, obs="x*,city").obs[:2].tolist() == [[0.5, 1, 0, 1], [0.5, 2, 1, 0]]
    assert Log.from_frame(frame, obs=["vector", "x2"]).obs[0].tolist() == [1, 2, 0.5]
    assert Log.from_frame(frame, obs="city").obs.tolist() == list("MFFM")
    assert Log.from_frame(frame, obs="x10").obs.dtype.kind == "i"


def test_named_features_find_their_next_values():
    frame = B.assign(age=1, size=2, next_size=4, Next_Age=3)
    assert Log.from_frame(frame, obs="age,size").next_obs[0].tolist() == [3, 4]


def test_obs_and_next_obs_share_their_categories():
    log = Log.from_frame(B.assign(obs_0="a", obs_1=1, next_obs_1=2, next_obs_0="b"))
    assert (log.obs[0].tolist(), log.next_obs[0].tolist()) == ([1, 0, 1], [0, 1, 2])


@pytest.mark.parametrize(
    ("frame", "named", "message"),
    [
        (B, {"reward": "rewad"}, "did you mean 'reward'"),
        (B, {"rewrd": "reward"}, "unknown role 'rewrd'"),
        (B.assign(reward=[1, np.nan, 0, 0]), {}, "reward, row 1"),
        (B.assign(action=pd.array([1, 2, None, 0], "Int64")), {}, "action, row 2"),
        (B.assign(log_prob=P), {}, "log_propensity, row 0"),
        (B.assign(x=["1", "2", "3", "oops"]), {"obs": "x"}, "x, row 3: 'oops'"),
        (B.assign(x=["$1", "2 kg", "1,234.5", "4%"]), {"obs": "x"}, "x, row 0.*not a plain number"),
        (B.assign(x=[[1], [2], [3], [4, 5]]), {"obs": "x"}, "different lengths"),
        (B.assign(state=1, obs=2), {}, "obs or state"),
        (B, {"obs": "*"}, "cannot include"),
        (B.to_numpy(), {}, "DataFrame"),
    ],
)
def test_refused(frame, named, message):
    with pytest.raises(InputError, match=message):
        Log.from_frame(frame, **named)


def test_columns_by_number_and_as_an_index():
    frame = pd.DataFrame([[1, 0, 0.5, 7], [0, 2, 0.25, 8]])
    log = Log.from_frame(frame, action=0, reward=1, obs=frame.columns[2:])
    assert (log.action.tolist(), log.obs.tolist()) == ([1, 0], [[0.5, 7], [0.25, 8]])
