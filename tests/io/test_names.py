"""Names beat positions, in files and in Python."""

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import InputError, Log, Problem, TabularPolicy
from opegym.core.tables.headings import named_actions

SHOWN = {
    "action": ["stop", "pass", "pass", "stop"],
    "reward": [1, 0, 1, 0],
    "propensity": [0.5, 0.25, 0.25, 0.8],
}
LOG = Log.from_arrays(**SHOWN, obs=["home", "home", "away", "away"])
CHANCES = {"stop": 0.2, "pass": 0.8}  # not in sorted order


def value(target, estimator="ips", log=LOG, **options):
    return opegym.estimate(Problem(log, target, **options), estimator).value


@pytest.mark.parametrize(
    "target",
    [
        pd.DataFrame([CHANCES] * 4),
        pd.DataFrame([CHANCES] * 4).add_prefix("P(").add_suffix(")"),
        pd.DataFrame([CHANCES | {"idle": 0.0}] * 4),
        {name: [chance] * 4 for name, chance in CHANCES.items()},
        CHANCES,
        pd.Series(CHANCES),
        [CHANCES] * 4,
        pd.Series([CHANCES] * 4),
        pd.Series([[0.8, 0.2]] * 4),
        TabularPolicy(CHANCES),
        TabularPolicy(pd.Series(CHANCES)),
        TabularPolicy(pd.DataFrame({"stop": [0.2, 0.2], "pass": [0.8, 0.8]}, index=["home", "away"])),
        opegym.SoftmaxPolicy(np.log(pd.Series(CHANCES))),
        opegym.EpsilonGreedyPolicy(pd.DataFrame([CHANCES] * 2, index=["home", "away"]), 0.4),
        lambda obs: CHANCES,
        lambda obs: pd.Series(CHANCES),
        lambda batch: pd.DataFrame([CHANCES] * batch.shape[0]),
        pd.Series([0.2, 0.8, 0.8, 0.2], index=[9, 3, 3, 1]),
        pd.DataFrame([[0.8, 0.2]] * 4),
    ],
    ids=lambda target: type(target).__name__,
)
def test_a_target_that_names_its_actions(target):
    assert value(target) == pytest.approx(0.9)
    other = Problem(LOG, TabularPolicy([0.5, 0.5]))
    if "idle" not in getattr(target, "columns", ()):
        assert opegym.estimate(other.with_target(target), "ips").value == pytest.approx(0.9)


def test_states_are_matched_by_name():
    table = pd.DataFrame({"stop": [1, 0], "pass": [0, 1]}, index=["home", "away"])
    assert value(TabularPolicy(table)) == pytest.approx((2 + 4) / 4)
    assert value(lambda place: {"stop" if place == "home" else "pass": 1}) == pytest.approx((2 + 4) / 4)


def test_numbers_are_names_too():
    log = Log.from_arrays(**SHOWN | {"action": [0, 1, 1, 0]})
    assert value(TabularPolicy({1: 0.8, 0: 0.2}), log=log) == pytest.approx(0.9)
    assert value(pd.DataFrame({1: [0.8] * 4, 0: 0.2}), log=log) == pytest.approx(0.9)
    assert value(lambda obs: {1: 0.8, 0: 0.2}, log=log) == pytest.approx(0.9)


def test_values_behavior_and_embeddings_are_matched_too():
    behavior = pd.DataFrame({"stop": [0.5, 0.75, 0.75, 0.8], "pass": [0.5, 0.25, 0.25, 0.2]})
    q = pd.DataFrame({"stop": [0.4] * 4, "pass": 0.6})
    embeddings = pd.DataFrame({"size": [7, 3]}, index=["stop", "pass"])
    problem = Problem(LOG, CHANCES, behavior=behavior, q=q, embeddings=embeddings)
    assert opegym.estimate(problem, "dr").value == pytest.approx(0.435)
    assert np.asarray(problem.embeddings).tolist() == [[3], [7]]


@pytest.mark.parametrize("target", [{"stop": 0.2, "go": 0.8}, lambda obs: {"stop": 0.2, "go": 0.8}])
def test_a_partial_match_is_refused(target):
    with pytest.raises(InputError, match="none is the action 'pass'"):
        value(target)


@pytest.mark.parametrize(
    ("headings", "logged", "expected"),
    [
        ("small_p large_p", ["large", "small"], ["small", "large"]),
        ("p_1 p_-1 p_0", [-1, 0, 1], [1, -1, 0]),
        ("p_11 p_10", [10, 11], [11, 10]),
        ("p01 p00", [0, 1], [1, 0]),
        ("p_2.0 p_1.0", [1, 2], [2, 1]),
        ("p_1.50 p_0.5", ["0.5", "1.5"], ["1.5", "0.5"]),
        ("p_true p_false", [0, 1], [1, 0]),
        ("pB pA", ["a", "b"], ["b", "a"]),
        ("p_a p_A", ["A", "a"], ["a", "A"]),
        ("p_arm2 p_arm1 p_arm3", ["arm1", "arm2"], ["arm2", "arm1", "arm3"]),
        ("probVideo bannerProb", ["banner", "video"], ["video", "banner"]),
        ("p_no_op p_go_left", ["go left", "no-op"], ["no-op", "go left"]),
        ("p_up p_left p_down", [0, 1, 2], None),
        ("p0 p1", ["a", "b"], None),
    ],
)
def test_what_headings_name(headings, logged, expected):
    found = named_actions(headings.split(), np.array(logged), "target")
    assert (found if found is None else found.tolist()) == expected


@pytest.mark.parametrize(
    ("headings", "logged"),
    [
        ("p_small p_med", ["medium", "small"]),
        ("p_vid p_ban", ["banner", "video"]),
        ("p_v p_b", ["banner", "video"]),
        ("p1 p2", [0, 1]),
    ],
)
def test_headings_that_nearly_name_the_actions_are_refused(headings, logged):
    with pytest.raises(InputError, match="seem to name actions"):
        named_actions(headings.split(), np.array(logged), "target")


def test_names_are_not_lost_inside_another_policy():
    with pytest.raises(InputError, match="wraps a policy that names its actions"):
        value(TabularPolicy(CHANCES).deficient(0))


@pytest.mark.parametrize(
    ("headings", "labels"),
    [
        (["p_sms", "p_email"], ["send_sms", "send_email"]),
        (["p_2", "p_10"], ["arm-2", "arm-10"]),
        (["p_5mg", "p_10mg"], ["5 mg", "10 mg"]),
        (["p.text.ad", "p.banner.ad"], ["Text Ad", "Banner Ad"]),  # as R rewrites them
        (["p_the", "p_cafe"], ["thé", "café"]),
    ],
)
def test_a_heading_may_spell_a_label_otherwise_or_have_a_part_of_it(headings, labels):
    assert named_actions(headings, np.sort(labels), "target").tolist() == labels


def test_headings_that_have_a_word_of_only_some_labels_are_refused():
    with pytest.raises(InputError, match="seem to name actions"):
        named_actions(["p_sms", "p_other"], np.array(["send_email", "send_sms"]), "target")


def test_a_table_may_name_states_that_are_vectors():
    log = Log.from_arrays(**SHOWN, obs=["(0, 1)", "(0, 1)", "(1, 0)", "(1, 0)"])
    table = pd.DataFrame({"stop": [0.0, 0.2], "pass": [1.0, 0.8]}, index=["(1, 0)", "(0, 1)"])
    assert value(TabularPolicy(table), log=log) == pytest.approx((0.4 + 4) / 4)
