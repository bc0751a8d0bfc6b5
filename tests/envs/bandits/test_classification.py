from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.neighbors import NearestCentroid

from opegym import InputError, UniformPolicy, collect, ground_truth

FRAME = pd.DataFrame({"size": [1.5, 2, 3, 4], "colour": ["red", "blue", "red", "red"], "kind": list("baab")})
FEATURES = [[1.5, 0, 1], [2, 1, 0], [3, 0, 1], [4, 0, 1]]


def make(data, **arguments):
    return gym.make("opegym/Classification-v0", data=data, **arguments)


def assert_is_the_frame(env):
    world = env.unwrapped.world
    assert (world.contexts.tolist(), world.classes[world.labels].tolist()) == (FEATURES, list("baab"))


@pytest.mark.parametrize(("noise", "flip"), [(0, 0), (0.3, 0), (0, 0.25), (0.3, 0.25)])
def test_a_classifier_is_worth_its_accuracy(noise, flip):
    env = make("wine", noise=noise, reward_flip=flip)
    world = env.unwrapped.world
    model = NearestCentroid().fit(*world.training)
    accuracy = model.score(world.contexts, world.labels)
    matches = accuracy * (1 - noise) + (1 - accuracy) * noise / 2
    value = matches * (1 - flip) + (1 - matches) * flip

    def policy(obs):
        return np.eye(3)[model.predict(obs)]

    assert ground_truth(env, policy).value == pytest.approx(value)
    assert collect(env, policy, 20_000).reward.mean() == pytest.approx(value, abs=0.015)


def test_the_held_out_rows_are_never_played_and_follow_the_world_seed():
    data = np.arange(40)[:, None], np.arange(40) % 2
    env = make(data, holdout=0.25, replace=False)
    features, labels = env.unwrapped.world.training
    played = collect(env, UniformPolicy(2), 30).obs
    assert sorted([*features[:, 0], *played[:, 0]]) == list(range(40))
    np.testing.assert_array_equal(labels, features[:, 0] % 2)
    assert make(data, holdout=0.25, world_seed=1).unwrapped.world.training[0].tolist() != features.tolist()


@pytest.mark.parametrize("classes", [(-1, 1), (1, 2), ("no", "yes"), (False, True), (3.0, 7.0)])
def test_classes_are_numbered_in_sorted_order(classes):
    world = make((np.eye(3), [classes[1], classes[0], classes[1]]), holdout=0).unwrapped.world
    assert (world.rewards.tolist(), world.classes.tolist()) == ([[0, 1], [1, 0], [0, 1]], list(classes))


def test_every_form_of_a_table_gives_one_bandit(tmp_path, monkeypatch):
    (tmp_path / "uci").mkdir()
    FRAME.to_csv(tmp_path / "uci/mine.csv", index=False)
    FRAME.to_csv(tmp_path / "excel.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    monkeypatch.setenv("OPEGYM_DATA", str(tmp_path))
    pair = FRAME.drop(columns="kind"), FRAME["kind"]
    for data in (FRAME, pair, "mine", str(tmp_path / "uci/mine.csv"), tmp_path / "excel.csv"):
        assert_is_the_frame(make(data, label="kind", holdout=0))


def test_a_missing_feature_is_filled_and_flagged():
    frame = pd.DataFrame({"a": [1, None, 4], "b": [5, 6, 7], "label": [0, 1, 1]})
    for data in (frame, (frame[["a", "b"]].to_numpy(), frame["label"])):
        assert make(data, holdout=0).unwrapped.world.contexts.tolist() == [[1, 5, 0], [2.5, 6, 1], [4, 7, 0]]


def test_openml_goes_through_scikit_learn_unless_offline(monkeypatch, tmp_path):
    calls = []

    def fetch_openml(**arguments):
        calls.append(arguments)
        return SimpleNamespace(
            data=FRAME[["size", "colour"]].astype({"colour": "category"}), target=FRAME["kind"]
        )

    monkeypatch.setattr(datasets, "fetch_openml", fetch_openml)
    monkeypatch.setenv("OPEGYM_DATA", str(tmp_path))
    with pytest.raises(InputError, match="OPEGYM_OFFLINE"):
        make("openml:mine")
    monkeypatch.delenv("OPEGYM_OFFLINE")
    assert_is_the_frame(make("openml:mine", holdout=0))
    assert [(call["name"], call["data_home"]) for call in calls] == [("mine", str(tmp_path))]


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        ("digit", {}, "did you mean 'digits'"),
        ("nowhere.csv", {}, "no file"),
        (7, {}, "data must be"),
        (FRAME, {}, "label"),
        (FRAME, {"label": "size"}, "measurements"),
        (FRAME[["kind"]], {"label": "kind"}, "no column of features"),
        ((np.eye(2), [1, 1]), {}, "two classes"),
        ((np.eye(2), [1, np.nan]), {}, "row 1"),
        ((np.eye(2), [1, 2, 3]), {}, "2 rows of features, but 3 labels"),
        ("iris", {"holdout": 1}, "leaves none"),
        ("iris", {"noise": 2}, "noise"),
    ],
)
def test_bad_data_is_named(data, arguments, message):
    with pytest.raises(InputError, match=message):
        make(data, **arguments)


def test_labels_as_a_column_and_in_the_wrong_argument():
    features = [[0.0], [1.0], [2.0]]
    assert make((features, [[5], [7], [5]]), holdout=0).unwrapped.world.labels.tolist() == [0, 1, 0]
    with pytest.raises(InputError, match=r"data=\(features, labels\)"):
        make(np.array(features), label=[5, 7, 5])
