"""The study format: what a file means, and how a faulty one is refused."""

import math

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opegym
from opegym.benchmarks.config.components import make_env
from opegym.benchmarks.config.merging import nested
from opegym.benchmarks.config.schema import built_in_studies, read_study
from opegym.benchmarks.execution.plan import Planner, workload
from opegym.benchmarks.policies.factories import make_policy

BASE = {
    "env": "opegym/TwoStep-v0",
    "behavior": "uniform",
    "target": {"policy": "tabular", "probs": [0.8, 0.2]},
    "estimators": ["is"],
}
DOUBLING = {"p0": {}} | {f"p{n}": {"use": [f"p{n - 1}"] * 2} for n in range(1, 40)}
TEXT = """env = "opegym/TwoStep-v0"
question = "Ça va?"
estimators = ["is"]
behavior = "uniform"
target = { policy = "tabular", probs = [0.8, 0.2] }
[sweep]
env_args.horizon = [2, 8]
"""


def plans(overrides=None, chosen=None, figure=None, **keys):
    study = read_study(BASE | keys, overrides, figure)
    study.check_size(chosen)
    return Planner(study, chosen).settings()


@given(st.lists(st.integers(1, 99), min_size=1, max_size=4, unique=True), st.integers(1, 3))
def test_sweeps_are_cartesian(episodes, horizons):
    found = plans(sweep={"episodes": episodes, "env_args.horizon": range(1, horizons + 1)})
    expected = [(n, h + 1) for n in episodes for h in range(horizons)]
    assert [(plan.keys.episodes, plan.keys.env_args["horizon"]) for plan in found] == expected
    assert [tuple(plan.labels.values())[1:] for plan in found] == expected
    assert len({plan.setting.logging.entropy for plan in found}) == len(found)


def test_cases_variables_and_whole_tables():
    sweep = {
        "behavior": ["uniform", {"policy": "softmax", "beta": 2.0}, {"name": "odd", "policy": "softmax"}],
        "model": [{"name": "wrong", "q": [0, 5]}],
        "steps": [3],
    }
    found = plans(sweep=sweep, max_steps="$steps", env_args={"horizon": "$steps"})
    assert [plan.labels["behavior"] for plan in found] == ["uniform", "softmax beta=2", "odd"]
    setting = found[0].keys
    assert (setting.q, setting.max_steps, setting.env_args) == ([0, 5], 3, {"horizon": 3})


def test_parts_presets_and_overrides():
    keys = {
        "env_args": {"horizon": 5},
        "behavior": {"policy": "softmax", "beta": 1, "deficient": 0.5},
        "sweep": {"gamma": [0.5, 0.9]},
        "presets": {"loop": {"env": "opegym/Circle-v0", "horizon": 3, "gamma": 0.7}},
        "parts": {"a": {"behavior": {"beta": 2}}, "b": {"use": ["a", "loop"]}, "c": {"behavior": "uniform"}},
    }
    a, _, b, c, _ = (plan.keys for plan in plans(**keys))
    assert a.behavior == b.behavior == {"policy": "softmax", "beta": 2, "deficient": 0.5}
    assert (a.env_args, b.env_args, b.gamma, c.behavior) == ({"horizon": 5}, {}, 0.7, "uniform")
    changed = plans({"gamma": 0.1, "parts.c.episodes": 7}, **keys)
    assert [(x.keys.gamma, x.keys.episodes) for x in changed] == [(0.1, 1000), (0.1, 1000), (0.1, 7)]


def test_equal_settings_count_once_and_targets_share_logs():
    parts = {
        "a": {"sweep": {"env_args.horizon": [2, 3]}, "behavior": {"policy": "softmax", "beta": 1.0}},
        "b": {"behavior": "softmax", "sweep": {"target.probs": [[0.8, 0.2], [0.1, 0.9]]}},
    }
    work = workload(plans(parts=parts, seeds=5, episodes=10))
    assert work == {
        "settings": 3,
        "truths": 3,
        "logs": 10,
        "episodes": 100,
        "estimates": 15,
        "tuning paths": 0,
    }


def test_development_has_other_worlds_logs_and_folders():
    study = BASE | {"env": "opegym/RandomMDP-v0", "target": "uniform"}
    reported, development = (read_study(study, development=flag) for flag in (False, True))
    first, second = (Planner(one, None).settings()[0].setting.logging for one in (reported, development))
    assert first.entropy != second.entropy and reported.identity != development.identity
    expected = make_env("opegym/RandomMDP-v0", {"world_seed": 1000}).unwrapped.world.prob
    assert np.array_equal(second.env.open().value.unwrapped.world.prob, expected)
    assert not np.array_equal(first.env.open().value.unwrapped.world.prob, expected)


def test_the_studys_tuning_is_the_default_of_estimators_with_a_grid():
    estimators = ["ips", "switch-dr", {"estimator": "switch-dr", "tuning": "data"}]
    found = plans(tuning="auto", estimators=estimators)[0].estimators
    assert [method.tuning for method in found] == ["fixed", "auto", "data"]


def test_a_figure_selects_its_parts():
    keys = {"parts": {"a": {}, "b": {"episodes": 5}}, "figures": {"f": {"parts": ["b"]}}}
    assert [plan.labels["study"] for plan in plans(figure="f", **keys)] == ["b"]
    assert read_study(BASE | keys, figure="f").identity == read_study(BASE | keys).identity


def test_entries_expand():
    entries = [
        {"estimator": ["pc-ips", "pc-dr"], "params": {"convolution": ["knn"]}, "tuning": ["oracle", "data"]},
        {"estimator": "switch-dr", "params": {"lam": [10.0]}},
        {"estimator": "switch-dr", "params": {"lam": [1]}, "name": "{estimator} at {lam}"},
    ]
    found = list(plans(estimators=entries)[0].estimators)
    labels = ["pc-ips/knn"] * 2 + ["pc-dr/knn"] * 2 + ["switch-dr/lam=10", "switch-dr at 1"]
    assert [entry.label for entry in found] == labels
    assert [entry.tuning for entry in found[:2]] == ["oracle", "data"]
    picked = plans(chosen=["pc-dr/knn", "ips"], estimators=entries)[0].estimators
    assert [entry.label for entry in picked] == ["pc-dr/knn", "pc-dr/knn", "ips"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"episode": 5}, "did you mean 'episodes'"),
        ({"episodes": "many"}, "episodes: .*integer, not 'many'"),
        ({"seeds": 0}, "seeds: "),
        ({"gamma": math.nan}, "gamma: "),
        ({"env": "opegym/TwoSteps-v0"}, "did you mean 'opegym/TwoStep-v0'"),
        ({"env": 3}, "must be a Gymnasium environment"),
        ({"env_args": {"horizn": 3}}, "did you mean 'horizon'"),
        ({"estimators": ["snipz"]}, "did you mean 'snips'"),
        ({"estimators": []}, "no estimators"),
        ({"estimators": ["is", "is"]}, "two estimators have the label 'is'"),
        ({"estimators": [{"estimator": "is", "params": {"lam": 1}}]}, "unknown is parameter 'lam'"),
        ({"estimators": [{"estimator": "is", "tuning": "oracle"}]}, "no grid"),
        ({"estimators": [{"estimator": "is", "param": {}}]}, "did you mean 'params'"),
        ({"q": "rigde"}, "did you mean 'ridge'"),
        ({"behavior": "unifrom"}, "did you mean 'uniform'"),
        ({"behavior": [0.5, 0.5]}, "a policy looks like"),
        ({"behavior": {"policy": "softmax", "epsilon": 1}}, "key of the softmax policy 'epsilon'"),
        ({"targets": {"a": "uniform"}}, "not both"),
        ({"sweep": {"episods": [1]}}, "did you mean 'episodes'"),
        ({"sweep": {"horizn": [{"name": "a", "episodez": 1}]}}, "did you mean 'episodes'"),
        ({"sweep": {"episodes": 5}}, "must be a list"),
        ({"sweep": {"episodes": [5, 5]}}, "two values with one label"),
        ({"sweep": {"seeds": [5, 6]}}, "cannot be swept"),
        ({"sweep": dict.fromkeys(["episodes", "horizon", "max_steps"], range(1, 1001))}, "limit is 10,000"),
        ({"seeds": 10**9}, "limit of 5,000,000"),
        ({"episodes": 10**9}, "episodes is 1,000,000,000; the limit is 200,000,000"),
        (
            {"estimators": [{"estimator": "pc-ips", "params": dict.fromkeys("abc", range(1000))}]},
            "limit is 10,000",
        ),
        ({"presets": DOUBLING, "parts": {"a": {"use": "p39"}}}, "more than 200 presets"),
        ({"env_args": nested("a." * 3000 + "b", 1)}, "nested more than 32 deep"),
        ({"sweep": {"failures": [{"name": "a"}]}}, "a column of that name"),
        ({"learners": ["lpsi"]}, "did you mean 'lspi'"),
        ({"learners": [{"learner": "lspi", "params": {"rigde": 1}}]}, "unexpected keyword argument 'rigde'"),
        ({"behaviors": {"a": {"policy": "uniform"}}}, "either behavior or behaviors, not both"),
        ({"value_range": [1, 0]}, "lowest, highest"),
        ({"parts": {"a": {"use": "b"}, "b": {"use": "a"}}}, "circle: a -> b -> a"),
        ({"figures": {"f": {"parts": ["x"]}}}, "unknown part 'x'"),
        ({"figures": {"f": {"kind": "pie"}}}, "figures.f.kind"),
        ({"figures": {"f": {"titel": ""}}}, "did you mean 'title'"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(opegym.InputError, match=message):
        plans(**keys)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "s.toml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    study = read_study(tmp_path / "s.toml")
    assert (study.question, study.parts["s"]["sweep"]) == ("Ça va?", {"env_args.horizon": [2, 8]})


def test_unreadable_studies(tmp_path):
    (tmp_path / "latin.toml").write_bytes(TEXT.encode("latin-1"))
    (tmp_path / "broken.toml").write_text("env = \n")
    sources = {"latin.toml": "not UTF-8", "broken.toml": "line 1", "absent.toml": "no study file"}
    for source, message in sources.items():
        with pytest.raises(opegym.InputError, match=message):
            read_study(tmp_path / source)
    with pytest.raises(opegym.InputError, match="did you mean 'quickstart'"):
        read_study("quikstart")


@pytest.mark.parametrize("name", built_in_studies())
def test_built_in_studies_are_valid(name):
    study = read_study(name)
    assert study.question
    assert all(list(study.settings(part)) for part in study.parts)


def test_policies_from_specs():
    env = make_env("opegym/LeftRight-v0")  # mean rewards 1 and 3

    def row(**spec):
        return make_policy(spec, env).probs([0])[0]

    assert row(policy="uniform") == pytest.approx([0.5, 0.5])
    assert row(policy="softmax", beta=0.5) == pytest.approx(np.array([1, math.e]) / (1 + math.e))
    assert row(policy="epsilon-greedy", epsilon=0.2) == pytest.approx([0.1, 0.9])
    assert sorted(row(policy="uniform", deficient=0.5)) == pytest.approx([0, 1])
    grid = gymnasium.make("opegym/Gridworld-v0")
    around = make_policy({"policy": "epsilon-greedy", "around": "reference"}, grid).probs(np.arange(64))
    assert (around.argmax(axis=1) == grid.unwrapped.world.reference).all()
