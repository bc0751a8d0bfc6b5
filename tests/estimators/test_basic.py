import itertools
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opegym
from opegym import InputError, Log, NotApplicable, Problem, TabularPolicy, estimate

DATA = Path(__file__).parents[1] / "data"
BANDITS = json.loads((DATA / "bandit.json").read_text())["cases"]
EPISODES = json.loads((DATA / "sequential.json").read_text())["cases"]
WEIGHTED = ["is", "wis", "pdis", "wpdis", "dr", "wdr"]


def values(problem, names):
    return [estimate(problem, name).value for name in names]


def bandit(repeats=1, **changes):
    columns = {"action": [0, 1, 1, 0], "reward": [1, 0, 1, 0], "propensity": [0.5, 0.25, 0.25, 0.8]} | changes
    log = Log.from_arrays(**{k: np.tile(v, repeats) for k, v in columns.items() if v is not None})
    return Problem(log, TabularPolicy([0.2, 0.8]), q=np.tile([0.4, 0.6], (len(log), 1)))


def ragged(seed, gamma=0.9, spread=1.0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 6, rng.integers(2, 8))
    n = lengths.sum()
    log = Log.from_arrays(
        action=rng.integers(3, size=n),
        reward=rng.normal(size=n),
        propensity=rng.uniform(0.05, 1, n) ** spread,
        episode=np.repeat(np.arange(len(lengths)), lengths),
    )
    return Problem(log, rng.dirichlet(np.ones(3), n), gamma=gamma, q=rng.normal(size=(n, 3)))


def padded(problem):
    """The six weighted estimators, written plainly on episodes x steps."""
    log = problem.log

    def pad(x, fill):
        table = np.full((log.n_episodes, log.lengths.max()), fill, float)
        table[log.episode, log.step] = x
        return table

    w, r = pad(problem.ratios, 1).cumprod(axis=1), pad(log.reward, 0)
    q, v = (pad(x, 0) for x in problem.given_values)
    g = problem.gamma ** np.arange(w.shape[1])
    delta = r + problem.gamma * np.pad(v[:, 1:], ((0, 0), (0, 1))) - q
    plain = [(w[:, -1] * (r @ g)).mean(), w[:, -1] @ (r @ g) / w[:, -1].sum()]
    forms = [(r, 0), (delta, v[:, 0].mean())]
    return plain + [base + (w * x / z).sum(axis=0) @ g for x, base in forms for z in (len(w), w.sum(axis=0))]


@pytest.mark.parametrize("case", BANDITS, ids=lambda case: case["name"])
def test_bandit_values_match_open_bandit_pipeline(case):
    log = Log.from_arrays(action=case["action"], reward=case["reward"])
    problem = Problem(log, case["target"], behavior=case["behavior"], q=case["q"])
    for row in case["expected"]:
        assert estimate(problem, row["estimator"], **row["params"]).value == pytest.approx(
            row["value"], rel=1e-9
        )


@pytest.mark.parametrize("case", EPISODES, ids=lambda case: case["name"])
def test_sequential_values_match_cobs(case):
    n, steps = np.shape(case["action"])
    flat = {key: np.reshape(case[key], (n * steps, -1)) for key in ("target", "behavior", "q")}
    log = Log.from_arrays(
        action=np.ravel(case["action"]), reward=np.ravel(case["reward"]), episode=np.repeat(range(n), steps)
    )
    problem = Problem(log, **flat, gamma=case["gamma"])
    for row in case["expected"]:
        assert estimate(problem, row["estimator"]).value == pytest.approx(row["value"], rel=1e-9)


@pytest.mark.parametrize("repeats", [1, 150_000])
def test_small_bandit(repeats):
    got = values(bandit(repeats), ["ips", "snips", "dm", "dr", "sndr"])
    assert got == pytest.approx([0.9, 0.510638, 0.56, 0.435, 0.489078], abs=1e-6)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_ended_episode_keeps_its_weight_in_any_row_order(order):
    columns = {"reward": [1, 0, 4], "propensity": [0.25, 1, 0.25], "episode": [0, 1, 1], "step": [0, 0, 1]}
    log = Log.from_arrays(action=[0] * 3, **{key: np.take(x, order) for key, x in columns.items()})
    problem = Problem(log, np.full((3, 2), 0.5), gamma=0.5, q=np.ones((3, 2)))
    assert values(problem, WEIGHTED) == pytest.approx([2, 4 / 3, 2, 22 / 15, 1.625, 1.4])


@given(st.integers(0, 10**6), st.sampled_from([0, 0.5, 1]))
def test_ragged_logs_match_the_padded_formulas(seed, gamma):
    problem = ragged(seed, gamma)
    assert values(problem, WEIGHTED) == pytest.approx(padded(problem), rel=1e-9, abs=1e-12)


@given(st.integers(0, 10**6), st.sampled_from(WEIGHTED))
def test_resampling_and_influence_match_recomputing(seed, name):
    problem = ragged(seed)
    terms, n = estimate(problem, name).weighted_sum, problem.log.n_episodes
    drawn = np.random.default_rng(seed).integers(n, size=n)

    def resampled(counts):
        return terms.resampled([counts[None] @ table for table in terms.columns])[0]

    again = estimate(problem.take(drawn), name).value
    assert resampled(np.bincount(drawn, minlength=n).astype(float)) == pytest.approx(
        again, rel=1e-8, abs=1e-9
    )
    steps = 1e-6 * (n * np.eye(n) - 1)
    slopes = [(resampled(1 + step) - resampled(1 - step)) / 2e-6 for step in steps]
    assert terms.influence == pytest.approx(slopes, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(("target", "propensity"), [(0.5, 0.25), (0.25, 0.5)])
def test_products_neither_overflow_nor_underflow(target, propensity):
    reward, mu = np.zeros(2200), np.full(2200, propensity)
    reward[[1099, 2199]], mu[1100] = [1, 4], target
    log = Log.from_arrays(action=[0] * 2200, reward=reward, propensity=mu, episode=np.repeat([0, 1], 1100))
    problem = Problem(log, np.full(2200, target))
    assert values(problem, ["wis", "wpdis"]) == pytest.approx([2, 2] if target > propensity else [3, 3])
    if target > propensity:
        assert "too large" in estimate(problem, "is").reason


def test_normalizing_adds_no_epsilon():
    log = Log.from_arrays(
        action=[0] * 300, reward=[1] * 300, propensity=[0.9] * 300, episode=np.repeat(range(3), 100)
    )
    assert values(Problem(log, TabularPolicy([0.01, 0.99])), ["wis", "wpdis"]) == pytest.approx([100, 100])


def test_all_weights_zero():
    log = Log.from_arrays(action=[0, 0], reward=[1, 2], propensity=[0.5, 0.5])
    problem = Problem(log, TabularPolicy([0, 1]), q=[[0.4, 0.6]] * 2)
    assert values(problem, ["ips", "dr", "sndr"]) == [0, 0.6, 0.6]
    result = estimate(problem, "snips")
    assert np.isnan(result.value)
    assert "every weight is zero" in result.reason


def test_without_propensities_only_the_model_applies():
    problem = bandit(propensity=None)
    assert estimate(problem, "dm").value == pytest.approx(0.56)
    with pytest.raises(NotApplicable, match="propensities"):
        estimate(problem, "ips")


def test_a_cut_log_is_not_taken_for_a_whole_one():
    policy = TabularPolicy([1, 0])
    env = gymnasium.make("opegym/CautiousAggressive-v0")
    short, long = (opegym.collect(env, policy, 4, max_steps=steps) for steps in (3, 300))
    with pytest.raises(NotApplicable, match="horizon=3"):
        estimate(Problem(short, policy, gamma=0.9), "pdis")
    assert estimate(Problem(short, policy, gamma=0.9, horizon=3), "pdis").value == pytest.approx(-2.71)
    assert estimate(Problem(long, policy, gamma=0.9), "pdis").value == pytest.approx(-10)


@pytest.mark.parametrize(
    ("name", "lam", "same"),
    [
        ("clipped-ips", np.inf, "ips"),
        ("clipped-dr", np.inf, "dr"),
        ("clipped-dr", 0, "dm"),
        ("switch-dr", np.inf, "dr"),
        ("switch-dr", 0, "dm"),
        ("dr-os", np.inf, "dr"),
        ("dr-os", 0, "dm"),
        ("sg-ips", 0, "ips"),
        ("sg-dr", 0, "dr"),
        ("log-smoothing", 0, "ips"),
    ],
)
def test_shrinkage_reduces_to_the_plain_estimators(name, lam, same):
    assert estimate(bandit(), name, lam=lam).value == pytest.approx(estimate(bandit(), same).value)


def test_closed_forms_of_the_other_shrinkage_estimators():
    assert estimate(bandit(), "sg-ips", lam=1).value == 0.5
    assert estimate(bandit(), "log-smoothing", lam=2).value == pytest.approx(np.log(1.8 * 7.4) / 8)
    assert estimate(bandit(), "scale-control", scale=3).value == 1.5
    shifted = estimate(bandit(reward=[8, 7, 8, 7]), "beta-ips").value
    assert shifted == pytest.approx(estimate(bandit(), "beta-ips").value + 7)


def test_names_and_parameters_are_checked():
    with pytest.raises(InputError, match="did you mean 'wpdis'"):
        estimate(bandit(), "wpdiss")
    with pytest.raises(InputError, match="ips parameter 'lam'"):
        estimate(bandit(), "ips", lam=3)
    with pytest.raises(InputError, match="already an estimator named 'wis'"):
        opegym.estimator(name="wis")(lambda problem: 0.0)
    with pytest.raises(InputError, match="must return one number"):
        estimate(bandit(), lambda problem: problem.ratios)


def test_a_users_function_is_an_estimator():
    @opegym.estimator
    def capped_at(problem, cap=10.0):
        return (np.minimum(problem.ratios, cap) * problem.log.reward).mean()

    assert estimate(bandit(), capped_at).value == pytest.approx(0.9)
    assert estimate(bandit(), "capped_at", cap=1).value == pytest.approx(0.35)
