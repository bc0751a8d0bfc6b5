import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opegym
from opegym import Log, Problem, TabularPolicy, estimate
from opegym.estimators.selection.blending import believed_steps
from opegym.estimators.sequential.magic import least_on_simplex, partial_returns
from opegym.estimators.weights import window_weights

FIVE = ["dm", "pdis", "wpdis", "dr", "wdr"]


def episodes(name, seed=0, n=200, mu=0.4, pi=0.8, q=None, **arguments):
    env = gymnasium.make(f"opegym/{name}-v0", **arguments)
    behavior, target = TabularPolicy([mu, 1 - mu]), TabularPolicy([pi, 1 - pi])
    problem = Problem(opegym.collect(env, behavior, n, seed=seed), target, behavior=behavior, q=q)
    return problem, opegym.ground_truth(env, target).value


def bandit(seed, beta=3, scale=1.0, shift=0.0):
    env = gymnasium.make("opegym/LatentTopic-v0", n_actions=50, world_seed=5)
    values = opegym.action_values(env)
    behavior, target = opegym.SoftmaxPolicy(values, beta), opegym.EpsilonGreedyPolicy(values, 0.5)
    log = opegym.collect(env, behavior, 1000, seed=seed)
    log = log.replace(reward=scale * log.reward + shift)
    problem = Problem(log, target, behavior=behavior, embeddings=env.unwrapped.embeddings, q="ridge")
    return problem, opegym.ground_truth(env, target, episodes=10_000).value


def mse(make, names, seeds=10):
    errors = [[estimate(p, name).value - truth for name in names] for p, truth in map(make, range(seeds))]
    return np.mean(np.square(errors), axis=0)


def test_auto_beats_all_five_where_the_model_is_weak_and_the_log_misses_large_weights():
    *five, auto = mse(bandit, [*FIVE, "auto"], seeds=5)
    assert auto < min(five) / 2


@pytest.mark.parametrize(
    ("name", "options"),
    [("ModelWin", {}), ("ModelFail", {}), ("Graph", {"horizon": 10, "aliased": True}), ("LeftRight", {})],
)
def test_auto_follows_whichever_of_the_model_and_the_weights_is_right(name, options):
    *five, auto = mse(lambda seed: episodes(name, seed, **options), [*FIVE, "auto"])
    assert auto < 2 * min(five)


def test_auto_sets_aside_a_model_that_adds_noise():
    def noise(train, test):
        return np.random.default_rng(0).normal(0, 30, (len(test.log), 2))

    wdr, auto = mse(lambda seed: episodes("TwoStep", seed, q=noise, horizon=3), ["wdr", "auto"])
    assert auto < wdr / 100


def test_auto_moves_with_the_rewards_and_reports_its_parts():
    plain, moved = estimate(bandit(0)[0], "auto"), estimate(bandit(0, scale=1e6, shift=-7e6)[0], "auto")
    assert moved.value == pytest.approx(1e6 * plain.value - 7e6, rel=1e-6)
    assert sum(plain.diagnostics["parts"].values()) == pytest.approx(plain.value)
    assert plain.tuning == "data"
    assert "regression" in plain.notes[0]


def test_auto_uses_what_little_it_is_given():
    problem, truth = episodes("LeftRight", n=5000, mu=0.9, pi=0.5)
    assert estimate(Problem(problem.log, problem.target_probs), "auto").value == pytest.approx(truth, abs=0.1)
    blind = Problem(problem.log.replace(propensity=None), problem.target)
    assert estimate(blind, "auto").value == estimate(blind, "dm").value


@given(st.integers(0, 10**6), st.integers(1, 12), st.booleans(), st.sampled_from([0, 1, 1e-9, 1e9]))
def test_auto_gives_a_number_on_any_small_log(seed, rows, sequential, scale):
    rng = np.random.default_rng(seed)
    episode = np.sort(rng.integers(4, size=rows)) if sequential else None
    log = Log.from_arrays(
        action=rng.integers(3, size=rows), reward=scale * rng.integers(2, size=rows), episode=episode
    )
    pi, mu = (TabularPolicy(p) for p in rng.dirichlet(np.ones(3), 2))
    assert abs(estimate(Problem(log, pi, behavior=mu, gamma=0.9), "auto").value) <= 100 * scale


def test_steps_are_believed_as_far_as_they_exceed_their_noise():
    steps = believed_steps(np.array([30.0, 1.0]), noise=np.eye(2), largest=50, odds=1)
    assert steps[0] == pytest.approx(30, abs=0.2)
    assert 0 < steps[1] < 1
    assert abs(believed_steps(np.array([1.0, 1.0]), np.eye(2), largest=50, odds=4)).max() < 0.1


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_windows_are_products_of_the_last_ratios(seed, window):
    rng = np.random.default_rng(seed)
    log = Log.from_arrays(
        action=[0] * 20, reward=[0] * 20, propensity=[0.5] * 20, episode=np.sort(rng.integers(4, size=20))
    )
    problem = Problem(log, rng.random(20) * (rng.random(20) > 0.2))
    w = window_weights(problem, window)
    expected = [problem.ratios[i - min(t, window - 1) : i + 1].prod() for i, t in enumerate(log.step)]
    assert w.scaled * np.exp(w.shift[log.step]) == pytest.approx(expected)


def test_the_windows_and_magics_returns_run_from_dm_to_wdr():
    problem, _ = episodes("Graph", horizon=40, aliased=True)
    ends = [estimate(problem, name).value for name in ("dm", "wdr")]
    assert [estimate(problem, "windowed-dr", window=k).value for k in (0, 40)] == pytest.approx(ends)
    steps, shares = partial_returns(estimate(problem, "wdr").weighted_sum)
    returns, by_step = shares.sum(axis=0), estimate(problem, "wdr").weighted_sum.by_step
    assert returns == pytest.approx([ends[0] + by_step[:k].sum() for k in steps])
    assert (steps[0], steps[-1]) == (0, 40)
    assert returns.min() <= estimate(problem, "magic").value <= returns.max()


@given(st.integers(0, 10**6), st.integers(1, 9))
def test_magics_blend_is_optimal(seed, rows):
    factor = np.random.default_rng(seed).normal(size=(rows, 5))
    x, m = least_on_simplex(factor), factor.T @ factor
    assert x.min() >= 0
    assert x.sum() == pytest.approx(1)
    assert (m @ x >= x @ m @ x - 1e-9).all()


def test_auto_keeps_a_useful_model_where_rewards_are_rare():
    env = gymnasium.make("FrozenLake8x8-v1")
    q = opegym.action_values(env, gamma=0.99)(np.arange(64))
    target = opegym.EpsilonGreedyPolicy(q, 0.05)
    behavior = opegym.EpsilonGreedyPolicy(q + np.random.default_rng(0).normal(0, 0.03, q.shape), 0.4)
    logs = [opegym.collect(env, behavior, 200, seed=seed) for seed in range(7)]
    values = [estimate(Problem(log, target, behavior=behavior, gamma=0.99), "auto").value for log in logs]
    assert np.median(values) > 0.12  # the truth is 0.33, and the weights alone say nearly 0


def test_auto_has_no_outliers_with_rare_clicks():
    behavior, target = np.array([0.9, 0.095, 0.005]), TabularPolicy([0.1, 0.3, 0.6])
    values = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        action = rng.choice(3, 2000, p=behavior)
        log = Log.from_arrays(action=action, reward=rng.random(2000) < 0.01, propensity=behavior[action])
        problem = Problem(log, target, q=np.full((2000, 3), 0.01))
        values.append([estimate(problem, name).value for name in ("auto", "sndr")])
    auto, sndr = np.max(values, axis=0)
    assert auto < 0.03 and sndr > 0.05  # the truth is 0.01


def test_auto_corrects_a_wrong_model_of_a_deterministic_target():
    rng = np.random.default_rng(0)
    action = rng.uniform(-2, 2, (2000, 1))
    log = Log.from_arrays(
        action=action,
        reward=np.cos(action[:, 0]),
        propensity=np.full(2000, 0.25),
        action_space=gymnasium.spaces.Box(-2, 2, (1,)),
    )
    problem = Problem(log, opegym.DeterministicPolicy(np.zeros((2000, 1))), q="zero")
    assert estimate(problem, "auto").value == pytest.approx(1, abs=0.02)


def test_auto_pools_loggers_that_each_lack_an_action():
    logger = np.repeat([0, 1], 200)
    action = logger + np.tile([0, 1], 200)
    log = Log.from_arrays(action=action, reward=1.0 * (action == 2), logger=logger)
    behaviors = {0: TabularPolicy([0.5, 0.5, 0]), 1: TabularPolicy([0, 0.5, 0.5])}
    result = estimate(Problem(log, TabularPolicy([0.3, 0.1, 0.6]), behavior=behaviors), "auto")
    assert result.value == pytest.approx(0.6, abs=0.02) and np.ptp(result.interval) < 0.2
