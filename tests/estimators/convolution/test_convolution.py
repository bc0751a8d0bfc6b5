import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opegym
from opegym import InputError, Log, NotApplicable, Problem, Tree, estimate
from opegym.core.embeddings import Embeddings
from opegym.estimators.convolution import geometry
from opegym.estimators.convolution.geometry import geometry_of
from opegym.estimators.registry import resolve

TAUS = {"kernel": [0, 0.3, 1, 40], "ball": [0, 0.01, 1, 2.5, 1e9], "knn": [1, 2, 5, 9], "tree": [1, 2, 3, 5]}
BACKBONES = ["pc-ips", "pc-snips", "pc-dr", "pc-sndr"]
FORMS = {
    "softmax": lambda values: opegym.SoftmaxPolicy(lambda obs: values[obs]),
    "table": opegym.SoftmaxPolicy,
    "greedy": lambda values: opegym.EpsilonGreedyPolicy(lambda obs: values[obs].round(), 0.3),
    "deficient": lambda values: opegym.UniformPolicy(values.shape[1]).deficient(0.4),
    "shortlists": lambda values: opegym.EpsilonGreedyPolicy(values > 0, 0),
}


def world(
    seed=0, n_actions=9, size=2, target="greedy", behavior="softmax", lattice=False, rows=40, **options
):
    rng = np.random.default_rng(seed)
    e = rng.integers(3, size=(n_actions, size)) if lattice else rng.normal(size=(n_actions, size))
    pi, mu = (FORMS[form](rng.normal(size=(7, n_actions))) for form in (target, behavior))
    obs = rng.integers(7, size=rows)
    log = Log.from_arrays(action=mu.at(obs).sample(rng), reward=rng.normal(size=rows), obs=obs)
    return Problem(
        log, pi, **{"behavior": mu, "q": rng.normal(size=(rows, n_actions)), "embeddings": e} | options
    )


def matrix(problem, kind, tau, normalize):
    """f(a, b; tau) for all pairs, straight from its definition."""
    e = problem.embeddings
    distance, same = ((e[:, None] - e) ** 2).sum(axis=2), np.eye(len(e))
    if kind == "kernel":
        f = np.exp(-distance / (2 * tau**2)) / tau ** e.shape[1] if tau else same
        return f / f.sum(axis=1, keepdims=True) if normalize else f
    if kind == "tree":
        tree = geometry_of(problem).tree
        group = np.digitize(tree.position, tree.edges[tau - 1])
        f = group[:, None] == group
    else:
        rank = np.argsort(np.argsort(distance - same, kind="stable"))
        f = rank < tau if kind == "knn" else (distance < tau) | (same == 1)
    return f / f.sum(axis=1, keepdims=True)


def brute_force(problem, name, kind, tau1, tau2, normalize=True):
    a, everything = problem.log.action, slice(None)
    w = (problem.pi.dense(everything) * matrix(problem, kind, tau1, normalize)[a]).sum(axis=1)
    w /= (problem.mu.dense(everything) * matrix(problem, kind, tau2, normalize)[a]).sum(axis=1)
    q, v = problem.given_values * name.endswith("dr")
    return v.mean() + w @ (problem.log.reward - q) / (w.sum() if "sn" in name else len(w))


@pytest.mark.parametrize("kind", TAUS)
@given(st.integers(0, 10**6), st.booleans(), st.booleans(), st.data())
def test_convolution_matches_brute_force(kind, seed, lattice, normalize, data):
    target, behavior = (data.draw(st.sampled_from(list(FORMS))) for _ in range(2))
    problem, name = (
        world(seed, target=target, behavior=behavior, lattice=lattice),
        data.draw(st.sampled_from(BACKBONES)),
    )
    path = resolve(name).path(problem, convolution=kind, normalize=normalize, taus=TAUS[kind])
    point = data.draw(st.integers(0, len(path.values) - 1))
    expected = brute_force(problem, name, kind, **path.params(point), normalize=normalize)
    single = estimate(problem, name, convolution=kind, normalize=normalize, **path.params(point))
    assert [single.value, path.values[point]] == pytest.approx([expected] * 2, rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("kind", TAUS)
def test_many_actions_on_the_default_grid(kind, monkeypatch):
    monkeypatch.setattr(geometry, "MOST_TABULATED", 0)
    monkeypatch.setattr("opegym.estimators.convolution.probabilities.TILE", 128)
    problem = world(n_actions=300, size=3, rows=300)
    path = resolve("pc-sndr").path(problem, convolution=kind)
    assert len(path.values) >= 81
    assert path.values[path.plain] == pytest.approx([estimate(problem, "sndr").value])
    assert path.values[33] == pytest.approx(
        brute_force(problem, "pc-sndr", kind, **path.params(33)), rel=1e-9
    )


def test_bisection_finds_clusters():
    rng = np.random.default_rng(0)
    cluster = rng.permutation(64) % 4
    tree = Tree.bisect(np.array([[0, 0], [0, 10], [100, 0], [100, 10]])[cluster] + rng.normal(size=(64, 2)))
    assert [len(edges) - 1 for edges in tree.edges] == [64, 32, 16, 8, 4, 2, 1]
    assert len(set(zip(tree.position // 16, cluster, strict=True))) == 4


def test_a_users_hierarchy_needs_no_embeddings():
    problem, groups = world(embeddings=None), np.array(list("abcabcabc"))
    same = groups[problem.log.action, None] == groups
    w = problem.pi.expect(same) / problem.mu.expect(same)
    value = estimate(problem, "group-ips", convolution=Tree(groups), tau1=2).value
    assert value == pytest.approx((w * problem.log.reward).mean())
    assert estimate(problem, "group-ips", convolution=Tree(groups), tau2=3).value == pytest.approx(
        problem.log.reward.mean()
    )
    with pytest.raises(InputError, match="finest first"):
        Tree([[0, 0, 1, 1], [0, 1, 1, 2]])
    with pytest.raises(NotApplicable, match="embeddings"):
        estimate(problem, "pc-ips")


def test_a_users_convolution():
    def gaussian(a, b, tau):
        return np.exp(-((a[:, None] - b) ** 2).sum(axis=2) / (2 * tau**2))

    value = estimate(world(), "pc-dr", convolution=gaussian, tau1=0.5, tau2=2).value
    assert value == pytest.approx(brute_force(world(), "pc-dr", "kernel", 0.5, 2))
    nothing = estimate(world(), "pc-ips", convolution=lambda a, b, tau: 0 * a @ b.T, tau1=1, tau2=1)
    assert "convolved behavior probability is zero" in nothing.reason


def test_presets():
    problem = world()
    for name, same, tau2 in [("group-ips", "pc-ips", 3), ("offcem", "pc-dr", 3)]:
        assert estimate(problem, name, tau1=3).value == pytest.approx(
            brute_force(problem, same, "tree", 3, tau2)
        )
    with pytest.raises(InputError, match="must be equal"):
        estimate(problem, "offcem", tau1=2, tau2=3)


@pytest.mark.parametrize("kind", TAUS)
def test_identical_embeddings_give_a_number(kind):
    problem = world(embeddings=np.ones((9, 3)))
    path = resolve("pc-snips").path(problem, convolution=kind, pairs="equal")
    assert np.isfinite(path.values).all()
    if kind != "knn":
        assert path.values[-1] == pytest.approx(problem.log.reward.mean())


@pytest.mark.parametrize("options", [{"convolution": "ball"}, {"normalize": True}, {"normalize": False}])
def test_a_vanishing_neighbourhood_is_no_convolution(options):
    value = estimate(world(), "pc-ips", tau1=1e-200, tau2=1e-200, **options).value
    assert value == pytest.approx(estimate(world(), "ips").value)


def test_the_papers_kernel_in_512_dimensions():
    problem, options = world(size=512), {"tau1": 3, "tau2": 30, "normalize": False}
    tame = estimate(problem, "pc-snips", **options).value
    assert problem.log.reward.min() < tame < problem.log.reward.max()
    assert "too large" in estimate(problem, "pc-ips", **options).reason
    assert np.isfinite(estimate(problem, "pc-ips", normalize=False).value)


def test_bad_taus_are_refused():
    for options, message in [
        ({"convolution": "knn", "tau1": 10}, "the limit is 9"),
        ({"convolution": "tree", "tau1": 1.5}, "whole number"),
        ({"tau1": -1}, "tau1 must be"),
        ({"convolution": "kernal"}, "did you mean 'kernel'"),
    ]:
        with pytest.raises(InputError, match=message):
            estimate(world(), "pc-ips", **options)


def test_a_left_out_tau_is_chosen_and_reported():
    result = estimate(world(), "pc-sndr", tau1=0.5)
    assert result.tuning == "data"
    assert result.value == estimate(world(), "pc-sndr", **result.params).value


def test_learned_embeddings_put_like_actions_together():
    rng = np.random.default_rng(0)
    x, action = rng.normal(size=(4000, 3)), rng.integers(10, size=4000)
    log = Log.from_arrays(action=action, reward=np.where(action % 2, x[:, 0], -x[:, 0]), obs=x, n_actions=11)
    e = opegym.learn_embeddings(log, size=1)[:, 0]
    assert e * np.sign(e[1]) == pytest.approx([-1, 1] * 5 + [0], abs=0.2)


def test_a_kernel_in_32_bits_agrees_with_brute_force():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(7, 300)).astype(np.float32)
    mu = opegym.SoftmaxPolicy(lambda obs: values[obs])
    obs = rng.integers(7, size=200)
    log = Log.from_arrays(action=mu.at(obs).sample(rng), reward=rng.random(200), obs=obs)
    embeddings = 1e6 + rng.normal(size=(300, 5))
    target = opegym.EpsilonGreedyPolicy(values)
    problem = Problem(log, target, behavior=mu, embeddings=embeddings, q=np.zeros((200, 300)))
    for tau1, tau2 in (0.1, 0.7), (2, 0.3):
        value = estimate(problem, "pc-ips", tau1=tau1, tau2=tau2).value
        assert value == pytest.approx(brute_force(problem, "pc-ips", "kernel", tau1, tau2), rel=1e-5)


@pytest.mark.parametrize("name", [*BACKBONES, "similarity"])
def test_a_grid_on_reweighted_groups_equals_the_grid_on_that_log(name):
    problem = world()
    group = (np.arange(40) % 4).astype(np.int8)
    resampled = resolve(name).path(problem).resample(group, np.array([[2.0, 0, 1, 1]]))
    same = problem.take(np.repeat(np.arange(40), np.array([2, 0, 1, 1])[group]))
    assert resampled[:, 0] == pytest.approx(resolve(name).path(same).values)


def test_logs_share_the_work_on_their_embeddings_and_nothing_outlives_them():
    embeddings = Embeddings(np.random.default_rng(0).normal(size=(9, 2)))
    first, second = (world(seed, embeddings=embeddings) for seed in (0, 1))
    estimate(first, "pc-ips", convolution="knn", tau1=2, tau2=3)
    assert geometry_of(first) is geometry_of(second)
    alive = weakref.ref(geometry_of(first))
    del first, second, embeddings
    gc.collect()
    assert alive() is None


def test_embeddings_do_not_follow_later_edits_of_their_source():
    source = np.zeros((9, 2))
    problem = world(embeddings=source)
    source[:] = 1
    assert not problem.embeddings.any()


@pytest.mark.parametrize("kind", TAUS)
@given(st.integers(0, 10**6), st.booleans(), st.data())
def test_similarity_matches_brute_force(kind, seed, lattice, data):
    target, behavior = (data.draw(st.sampled_from(list(FORMS))) for _ in range(2))
    problem = world(seed, target=target, behavior=behavior, lattice=lattice, rows=12)
    tau = data.draw(st.sampled_from(TAUS[kind][1:]))
    pi, mu = problem.pi.dense(slice(None)), problem.mu.dense(slice(None))
    terms = []
    for row, action in enumerate(problem.log.action):
        spread = matrix(problem, kind, tau, True) * (mu[row] > 0)
        spread[spread.sum(axis=1) == 0] = mu[row] > 0
        spread /= spread.sum(axis=1, keepdims=True)
        terms.append(pi[row] @ spread[:, action] / mu[row, action] * problem.log.reward[row])
    value = estimate(problem, "similarity", convolution=kind, tau1=tau).value
    assert value == pytest.approx(np.mean(terms), rel=1e-9, abs=1e-12)


def test_similarity_loses_no_mass_to_unsupported_actions():
    log = Log.from_arrays(action=[0, 2] * 50, reward=np.ones(100), n_actions=4)
    behavior = opegym.TabularPolicy([0.5, 0, 0.5, 0])
    problem = Problem(log, opegym.UniformPolicy(4), behavior=behavior, embeddings=[0, 0.1, 5, 5.1])
    assert estimate(problem, "similarity", tau1=2).value == pytest.approx(1)
    assert estimate(problem, "similarity", convolution="ball", tau1=1e-6).value == pytest.approx(1)
    by_default = estimate(problem, "similarity", convolution="knn", taus=[1, 2, 4])
    assert (by_default.value, by_default.params["tau1"]) == (pytest.approx(1), 2)
    assert estimate(problem, "similarity", convolution="ball", taus=[1e-6, 1, 99]).params["tau1"] == 1
    assert estimate(problem, "similarity", tau1=1).value == estimate(problem, "ips").value == 0.5


def test_similarity_spreads_from_the_targets_action_and_not_from_the_logged_one():
    log = Log.from_arrays(action=[0, 1, 2, 3] * 25, reward=np.ones(100))
    target = opegym.TabularPolicy([0, 0, 0, 1.0])
    problem = Problem(log, target, behavior=opegym.UniformPolicy(4), embeddings=[0, 1, 1.5, 5])
    assert estimate(problem, "similarity", convolution="knn", tau1=2).value == pytest.approx(1)
