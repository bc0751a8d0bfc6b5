import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import opegym
from opegym import InputError, Log, NotApplicable, Problem, TabularPolicy, bootstrap, estimate, interval
from opegym.estimators.uncertainty import bounds
from opegym.estimators.uncertainty.resampling import resample_counts

WEIGHTED = ["is", "wis", "pdis", "wpdis", "dr", "wdr"]


def bandit(rng, n, behavior, target, rewards, known=False, **settings):
    behavior, target = np.asarray(behavior), np.asarray(target)
    action = rng.choice(len(behavior), n, p=behavior)
    log = Log.from_arrays(action=action, reward=rewards(rng, action), propensity=behavior[action])
    settings.setdefault("q", "table")
    return Problem(
        log, TabularPolicy(target), behavior=TabularPolicy(behavior) if known else None, **settings
    )


def chain(rng, n, lengths, behavior=0.5, target=0.8, noise=0.0, **settings):
    """Action 1 pays 1 at each step."""
    episode = np.repeat(np.arange(n), lengths)
    action = (rng.random(len(episode)) < behavior).astype(int)
    log = Log.from_arrays(
        action=action, reward=action + noise * rng.normal(size=len(action)), episode=episode
    )
    policies = [TabularPolicy([1 - p, p]) for p in (target, behavior)]
    q = np.tile([0.3, 0.9], (len(log), 1))
    return Problem(log, policies[0], behavior=policies[1], q=q, **settings)


def noisy(means, noise=1.0):
    return lambda rng, action: np.asarray(means)[action] + noise * rng.normal(size=len(action))


def clicks(rates):
    return lambda rng, action: 1.0 * (rng.random(len(action)) < np.asarray(rates)[action])


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum()


def coverage(make, truth, names, runs, method="safe"):
    """The least over the estimators, among the runs that have an estimate."""
    rng, hits = np.random.default_rng(1), {name: [] for name in names}
    for problem, name in itertools.product([make(rng) for _ in range(runs)], names):
        if not math.isnan((result := estimate(problem, name)).value):
            low, high = interval(result, method)
            assert method != "safe" or math.isfinite(high - low)
            hits[name].append(low <= truth <= high)
    return min(np.mean(found) for found in hits.values())


SCORES = stats.norm.ppf((np.arange(300) + 0.5) / 300)
GREEDY = 0.05 / 300 + 0.95 * (SCORES.max() == SCORES)
HARD = {  # rows, behavior, target, mean rewards, how they are drawn
    "tiny log": (10, [0.8, 0.2], [0.1, 0.9], [0, 3], noisy),
    "target's action rarely logged": (300, softmax(0 * SCORES), GREEDY, SCORES, lambda m: noisy(m, 0)),
    "heavy tail": (500, softmax(-SCORES), softmax(SCORES), SCORES, lambda m: noisy(m, 0.1)),
    "opposed policies": (500, softmax(-3 * SCORES), softmax(3 * SCORES), SCORES, lambda m: noisy(m, 0)),
    "exploration is never logged": (500, softmax(5 * SCORES), GREEDY, SCORES, lambda m: noisy(m, 0.3)),
    "about one click": (300, [0.8, 0.2], [0.3, 0.7], [0.001, 0.01], clicks),
}


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("case", HARD)
def test_safe_covers_where_delta_does_not(case, known):
    n, behavior, target, means, draw = HARD[case]

    def make(rng):
        return bandit(rng, n, behavior, target, draw(means), known, q=np.full((n, len(means)), 0.002))

    truth = np.dot(target, means)
    assert coverage(make, truth, ["ips", "snips", "dr", "sndr"], 120) >= 0.92
    assert coverage(make, truth, ["snips"], 120, "delta") < 0.9


@pytest.mark.parametrize(("n", "horizon", "noise"), [(15, 3, 1.0), (200, 12, 0.0), (40, 100, 0.5)])
def test_safe_covers_over_horizons(n, horizon, noise):
    assert coverage(lambda rng: chain(rng, n, horizon, noise=noise), 0.8 * horizon, WEIGHTED, 80) >= 0.92


@pytest.mark.parametrize("name", WEIGHTED)
def test_safe_is_close_to_delta_in_easy_cases(name):
    rng = np.random.default_rng(0)
    for problem in (
        bandit(rng, 1000, [0.5, 0.5], [0.2, 0.8], noisy([0, 1])),
        bandit(rng, 1000, [0.5, 0.5], [0.2, 0.8], clicks([0.2, 0.4]), known=True, reward_range=(0, 1)),
        chain(rng, 1000, 5, target=0.6, noise=1.0),
    ):
        result = estimate(problem, name)
        assert 1 <= np.ptp(result.interval) / np.ptp(interval(result, "delta")) <= 1.5


@pytest.mark.parametrize("method", ["delta", "bootstrap", "likelihood", "betting"])
def test_each_method_covers_an_easy_case(method):
    def make(rng):
        return bandit(rng, 300, [0.5, 0.5], [0.2, 0.8], clicks([0.2, 0.6]), reward_range=(0, 1))

    covered = coverage(make, 0.52, ["snips"], 300, method)
    assert covered >= 0.92
    assert covered < 0.99 or method == "betting"


def test_delta_is_the_t_interval_of_the_terms():
    problem = bandit(np.random.default_rng(0), 30, [0.5, 0.5], [0.2, 0.8], noisy([0, 1]))
    expected = stats.ttest_1samp(problem.ratios * problem.log.reward, 0).confidence_interval(0.9)
    assert interval(estimate(problem, "ips"), "delta", level=0.9) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("name", WEIGHTED)
def test_standard_error_agrees_with_the_bootstrap_for_uneven_episodes(name):
    rng = np.random.default_rng(0)
    result = estimate(chain(rng, 1500, rng.integers(1, 5, 1500), target=0.6, noise=1.0, gamma=0.9), name)
    assert result.stderr == pytest.approx(bootstrap([result])[0].std(), rel=0.07)


def test_a_plain_function_gets_the_jackknife():
    problem = bandit(np.random.default_rng(0), 10, [0.5, 0.5], [0.2, 0.8], noisy([0, 1]))
    result = estimate(problem, lambda p: (p.ratios * p.log.reward).mean())
    assert result.stderr == pytest.approx(stats.sem(problem.ratios * problem.log.reward))


def test_bootstrap_equals_the_estimators_on_the_resampled_logs():
    rng = np.random.default_rng(0)
    problem = chain(rng, 9, rng.integers(1, 6, 9), noise=1.0, gamma=0.9)
    names = [*WEIGHTED, "dm"]
    values = bootstrap([estimate(problem, name) for name in names], draws=70, seed=3)
    for draw, counts in enumerate(np.vstack([block.copy() for block in resample_counts(problem, 70, 3)])):
        resample = problem.take(np.repeat(np.arange(9), counts.astype(int)))
        assert values[:, draw] == pytest.approx([estimate(resample, name).value for name in names])


def test_resamples_are_multinomial():
    counts = np.vstack(
        [block.copy() for block in resample_counts(chain(np.random.default_rng(0), 7, 1), 20_000, 0)]
    )
    assert (counts.sum(axis=1) == 7).all()
    assert np.cov(counts.T) == pytest.approx(np.eye(7) - 1 / 7, abs=0.04)
    assert counts.mean(axis=0) == pytest.approx(1, abs=0.03)


def test_bootstrap_normalizes_each_resample():
    log = Log.from_arrays(action=[0] * 4, reward=[1] * 4, propensity=[0.25] * 4)
    result = estimate(Problem(log, np.array([0.1, 0.1, 0.1, 3.7]) / 4), "snips")
    assert bootstrap([result]) == pytest.approx(1)


def test_bootstrap_counts_undefined_resamples_against_both_ends():
    log = Log.from_arrays(action=[0] * 4, reward=[1, 2, 3, 4], propensity=[0.25] * 4)
    assert interval(estimate(Problem(log, [1, 0, 0, 0]), "snips"), "bootstrap") == (-math.inf, math.inf)


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("name", WEIGHTED)
def test_missing_support_widens_by_what_it_could_be_worth(name, known):
    def result(**settings):
        rng, q = np.random.default_rng(0), np.tile([0.5, 0.9], (2000, 1))
        return estimate(bandit(rng, 2000, [1, 0], [0.2, 0.8], clicks([0.5, 0]), known, q=q, **settings), name)

    low, high = result(reward_range=(-1, 2)).interval
    assert -1 <= low <= 0.1 - 0.8 and 0.1 + 1.6 <= high <= 2
    assert result().interval == (-math.inf, math.inf)


def test_missing_support_counts_the_steps_that_follow_it():
    problem = chain(np.random.default_rng(0), 500, 4, behavior=0, target=0.1, reward_range=(0, 1))
    most = sum(1 - 0.9**steps for steps in (1, 2, 3, 4))
    for name in ("pdis", "wpdis"):
        assert most <= estimate(problem, name).interval[1] <= 1.1 * most


def test_steps_after_a_cut_are_allowed_for():
    n, steps = 20_000, 7
    log = Log.from_arrays(
        action=np.zeros(n * steps, int),
        reward=np.ones(n * steps),
        episode=np.repeat(np.arange(n), steps),
        terminated=np.zeros(n * steps, bool),
    )
    one = TabularPolicy([1.0])
    result = estimate(Problem(log, one, behavior=one, gamma=0.5, reward_range=(0, 1)), "pdis")
    assert result.value < 1.99 and result.interval[1] == pytest.approx(2)


@pytest.mark.parametrize("reward", [0.0, 1.0, -7.0])
def test_constant_rewards_on_policy_give_a_narrow_interval(reward):
    problem = bandit(np.random.default_rng(0), 1000, [0.5, 0.5], [0.5, 0.5], noisy([reward] * 2, 0))
    low, high = estimate(problem, "ips").interval
    assert low <= reward <= high and 0 < high - low < 0.01 * max(abs(reward), 1)


def test_no_value_gives_no_interval_and_one_row_no_bound():
    log = Log.from_arrays(action=[0], reward=[2.5], propensity=[0.5])
    assert np.isnan(estimate(Problem(log, [0.0]), "snips").interval).all()
    assert estimate(Problem(log, [0.5]), "ips").interval == (-math.inf, math.inf)
    assert estimate(Problem(log, [0.5], reward_range=(0, 3)), "ips").interval == (0, 3)


@given(st.integers(0, 10**6), st.integers(2, 30), st.integers(1, 6), st.sampled_from(WEIGHTED))
def test_safe_holds_the_value_and_grows_with_the_level(seed, n, longest, name):
    rng = np.random.default_rng(seed)
    lengths, behavior, target = rng.integers(1, longest + 1, n), *rng.uniform(0.05, 0.95, 2)
    result = estimate(chain(rng, n, lengths, behavior, target, noise=1.0, gamma=0.9), name)
    (low, high), (lower, higher) = interval(result, level=0.8), interval(result, level=0.99)
    assert -math.inf < lower <= low <= result.value <= high <= higher < math.inf


@given(st.integers(0, 10**6), st.floats(1e-3, 1e3), st.floats(-100, 100))
def test_safe_follows_the_rewards_units(seed, scale, shift):
    def ends(rewards):
        problem = bandit(np.random.default_rng(seed), 40, [0.9, 0.1], [0.3, 0.7], rewards)
        return np.array(estimate(problem, "snips").interval)

    moved = ends(lambda rng, action: scale * noisy([0, 1])(rng, action) + shift)
    assert moved == pytest.approx(scale * ends(noisy([0, 1])) + shift)


@pytest.mark.parametrize("seed", range(4))
def test_likelihood_solves_the_primal_problem(seed):
    rng, n = np.random.default_rng(seed), 25
    w, g = rng.exponential(0.7 + 0.2 * seed, n), rng.random(n)
    feasible = [{"type": "ineq", "fun": lambda p: 1 - np.array([p.mean(), np.mean(p * w)])}]

    def least(loss, constraints):
        start, limits = np.full(n, 0.5), [(1e-6, None)] * n
        return optimize.minimize(loss, start, bounds=limits, constraints=constraints, tol=1e-12).fun

    floor = -least(lambda p: -np.log(p).sum(), feasible) - stats.chi2.ppf(0.95, 1) / 2
    likely = {"type": "ineq", "fun": lambda p: np.log(p).sum() - floor}
    expected = least(lambda p: np.mean(p * w * g), [*feasible, likely])
    assert bounds.likelihood(w, g, 0.05) == pytest.approx(expected, abs=1e-4)


def test_likelihood_nears_the_normal_interval_on_policy():
    g = np.random.default_rng(0).random(100_000)
    assert g.mean() - bounds.likelihood(np.ones(len(g)), g, 0.05) == pytest.approx(
        1.96 * stats.sem(g), rel=0.02
    )


@pytest.mark.parametrize("n", [1, 5, 40])
def test_betting_errs_rarely_at_any_size(n):
    """The exact chance of a lower bound above the truth, for weights of 0 or 1 / p."""
    lower = np.array([bounds.betting(1.0 * (np.arange(n) < k), np.ones(n), 0.05) for k in range(n + 1)])
    for p in np.linspace(0.01, 0.99, 50):
        assert stats.binom.pmf(np.arange(n + 1), n, p)[lower > p].sum() <= 0.025
    assert lower[-1] > 0


@pytest.mark.parametrize("method", ["likelihood", "betting"])
def test_bounds_allow_for_missing_support_but_need_a_range(method):
    def problem(**settings):
        return bandit(np.random.default_rng(0), 2000, [1, 0], [0.2, 0.8], clicks([0.5, 0]), **settings)

    low, high = interval(estimate(problem(reward_range=(0, 1)), "ips"), method)
    assert 0.08 < low < 0.1 and 0.9 < high < 0.92
    with pytest.raises(NotApplicable, match="reward_range"):
        interval(estimate(problem(), "ips"), method)
    with pytest.raises(NotApplicable, match="plain importance weights"):
        interval(estimate(problem(reward_range=(0, 1)), "dm"), method)


def test_bad_requests_are_refused():
    first, second = (estimate(chain(np.random.default_rng(0), 5, 2), "pdis") for _ in range(2))
    with pytest.raises(InputError, match="did you mean 'bootstrap'"):
        interval(first, "bootstrp")
    with pytest.raises(InputError, match="level"):
        interval(first, level=95)
    with pytest.raises(InputError, match="one problem"):
        bootstrap([first, second])
    with pytest.raises(InputError, match="draws"):
        bootstrap([first], draws=0)
    with pytest.raises(InputError, match=r"opegym\.estimate"):
        interval(opegym.Estimate(1.0))


def test_a_reward_that_only_an_episodes_end_pays_counts_once():
    rng, lengths = np.random.default_rng(0), np.arange(30) + 20
    reward = np.full(lengths.sum(), -0.01)
    reward[lengths.cumsum() - 1] = 1
    action = rng.integers(2, size=len(reward))
    log = Log.from_arrays(action=action, reward=reward, episode=np.repeat(np.arange(30), lengths))
    problem = Problem(log, TabularPolicy([0.05, 0.95]), behavior=TabularPolicy([0.5, 0.5]))
    assert 0.99 <= estimate(problem, "wpdis").interval[1] < 1.5


def test_the_share_of_unsupported_contexts_is_itself_uncertain():
    """The target earns 1 wherever the behavior never follows it, and 0 elsewhere."""

    def make(rng):
        log = Log.from_arrays(action=[0] * 400, reward=[0] * 400, obs=rng.integers(2, size=400))
        behavior = TabularPolicy([[1, 0], [1, 0]])
        return Problem(log, TabularPolicy([[1, 0], [0, 1]]), behavior=behavior, reward_range=(0, 1))

    assert coverage(make, 0.5, ["ips", "snips"], 200) >= 0.92
