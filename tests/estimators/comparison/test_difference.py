import math

import gymnasium
import numpy as np
import pytest
from scipy import stats

import opegym
from opegym import InputError, Log, Problem, TabularPolicy, estimate
from opegym.estimators.comparison.difference import difference


def bandit_log(rng, n, behavior, means, noise=1.0):
    action = rng.choice(len(behavior), n, p=behavior)
    reward = np.asarray(means)[action] + noise * rng.normal(size=n)
    return Log.from_arrays(action=action, reward=reward, propensity=np.asarray(behavior)[action])


def pair(log, first, second, name="snips", **settings):
    return [estimate(Problem(log, TabularPolicy(target), **settings), name) for target in (first, second)]


@pytest.mark.parametrize("name", ["wpdis", "wdr", "auto"])
def test_close_targets_are_told_apart_where_their_own_intervals_overlap(name):
    env, behavior = gymnasium.make("opegym/Graph-v0", horizon=4), TabularPolicy([0.5, 0.5])
    targets = [0.72, 0.28], [0.7, 0.3]
    a, b = pair(opegym.collect(env, behavior, 2000, seed=0), *targets, name, behavior=behavior)
    truth = np.subtract(*(opegym.ground_truth(env, TabularPolicy(target)).value for target in targets))
    found = difference(a, b)
    assert found.value == a.value - b.value and found.interval[0] <= truth <= found.interval[1]
    assert np.ptp(found.interval) < max(np.ptp(a.interval), 0.1) / 4
    assert (found.answer, difference(b, a).answer) == ("better", "worse")
    assert difference(b, a).interval == pytest.approx((-found.interval[1], -found.interval[0]))


def test_the_standard_error_is_that_of_the_paired_terms():
    log = bandit_log(np.random.default_rng(0), 10, [0.5, 0.5], [0, 1])
    expected = stats.sem(np.array([-0.2, 0.2])[log.action] * log.reward)
    for method in ("ips", lambda problem: (problem.ratios * problem.log.reward).mean()):
        assert difference(*pair(log, [0.2, 0.8], [0.3, 0.7], method)).stderr == pytest.approx(expected)


def test_a_result_does_not_differ_from_itself():
    log = bandit_log(np.random.default_rng(0), 50, [0.9, 0.1, 0], [0, 1, 2])
    behavior = TabularPolicy([0.9, 0.1, 0])
    found = difference(*pair(log, [0.2, 0.4, 0.4], [0.2, 0.4, 0.4], behavior=behavior))
    assert found.interval == (0, 0) and found.answer == "unclear"


def test_missing_support_counts_only_where_the_targets_differ():
    behavior = [0.5, 0.5, 0]
    log = bandit_log(np.random.default_rng(0), 4000, behavior, [0.2, 0.8, 0.5], noise=0)
    settings = {"behavior": TabularPolicy(behavior), "name": "ips"}
    shared = difference(*pair(log, [0.1, 0.6, 0.3], [0.6, 0.1, 0.3], **settings))
    assert shared.answer == "better" and shared.interval[0] <= 0.3 <= shared.interval[1] < 0.5
    apart = pair(log, [0.1, 0.6, 0.3], [0.4, 0.6, 0], **settings)
    assert difference(*apart).interval == (-math.inf, math.inf)


SCORES = stats.norm.ppf((np.arange(200) + 0.5) / 200)


def softmax(beta):
    return np.exp(beta * SCORES) / np.exp(beta * SCORES).sum()


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize(("logging", "first", "second"), [(0, 0.5, 0.4), (-1, 1.1, 1), (-3, 3, 2), (3, 3, 0)])
def test_it_covers_with_light_and_heavy_weights(logging, first, second, known):
    rng, behavior = np.random.default_rng(0), softmax(logging)
    settings = {"behavior": TabularPolicy(behavior)} if known else {}
    hits = []
    for _ in range(60):
        a, b = pair(bandit_log(rng, 400, behavior, SCORES, 0.3), softmax(first), softmax(second), **settings)
        for other, policy in (b, softmax(second)), ("behavior", behavior):
            low, high = difference(a, other).interval
            hits.append(low <= (softmax(first) - policy) @ SCORES <= high)
    assert np.mean(hits) >= 0.94


def test_the_verdict_is_a_sentence():
    log = bandit_log(np.random.default_rng(0), 1000, [0.5, 0.5], [0, 1])
    found = difference(pair(log, [0.2, 0.8], [0.5, 0.5])[0], "behavior")
    assert str(found.verdict) == "the first is better than the behavior" and found.verdict.level == "ok"
    assert found.value == pytest.approx(0.3, abs=0.05) and f"{found:.1f}" == "0.3"


def test_other_estimands_are_paired_too():
    @opegym.estimator(estimands=opegym.CDF)
    def weighted_cdf(problem):
        return problem.estimand.of(problem.returns, problem.ratios)

    log = bandit_log(np.random.default_rng(0), 300, [0.5, 0.5], [0, 1], noise=0.1)
    found = difference(*pair(log, [0.2, 0.8], [0.25, 0.75], weighted_cdf, estimand=opegym.CDF(0.5)))
    assert found.interval[0] <= -0.05 <= found.interval[1] < 0


def test_results_that_cannot_be_paired_are_refused():
    rng = np.random.default_rng(0)
    (a, _), (b, _) = (pair(bandit_log(rng, 20, [0.5, 0.5], [0, 1]), [1, 0], [0, 1]) for _ in range(2))
    with pytest.raises(InputError, match="one log"):
        difference(a, b)
    with pytest.raises(InputError, match='or "behavior"'):
        difference(a, "logger")
    with pytest.raises(InputError, match="different gamma"):
        difference(a, estimate(a.problem.replace(gamma=0.5), "ips"))
