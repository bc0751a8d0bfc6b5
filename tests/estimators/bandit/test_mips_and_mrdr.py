import numpy as np
import pytest

import opegym
from opegym import Log, Problem, estimate
from opegym.estimators.bandit.mrdr import least_variance


def test_mips():
    rng = np.random.default_rng(0)
    target, behavior = (opegym.SoftmaxPolicy(rng.normal(size=(7, 9))) for _ in range(2))
    obs = rng.integers(7, size=40)
    log = Log.from_arrays(action=behavior.at(obs).sample(rng), reward=rng.normal(size=40), obs=obs)
    problem = Problem(log, target, behavior=behavior, embeddings=rng.normal(size=(9, 2)))
    assert estimate(problem, "mips").value == pytest.approx(estimate(problem, "ips").value)
    probs = np.random.default_rng(0).dirichlet(np.ones(4), 9)
    shown, a = np.arange(40) % 4, problem.log.action

    def mips(embedding, **options):
        log = problem.log.replace(embedding=embedding)
        return estimate(
            Problem(log, problem.target, behavior=problem.mu.dense(slice(None)), **options), "mips"
        ).value

    w = problem.pi.expect(probs.T[shown]) / problem.mu.expect(probs.T[shown])
    assert mips(shown, embedding_probs=probs) == pytest.approx((w * problem.log.reward).mean())
    halves = rng.dirichlet(np.ones(2), (9, 2)).transpose(0, 2, 1)
    joint = (halves[:, :, None, 0] * halves[:, None, :, 1]).reshape(9, 4)
    in_two = np.column_stack(np.divmod(shown, 2))
    assert mips(in_two, embedding_probs=halves) == pytest.approx(mips(shown, embedding_probs=joint))
    assert [mips(a), mips(np.column_stack([a, a**2 + 0.5]))] == pytest.approx(
        [estimate(problem, "ips").value] * 2
    )


def test_mrdr_finds_the_model_with_the_least_variance():
    pi, mu, mean = np.array([0.1, 0.3, 0.6]), np.array([0.5, 0.3, 0.2]), np.array([1.0, 4, 2])
    action, e = np.repeat(range(3), [5, 3, 2]), np.array([0.0, 1, 2])
    log = Log.from_arrays(action=action, reward=mean[action])
    problem = Problem(log, opegym.TabularPolicy(pi), behavior=opegym.TabularPolicy(mu), embeddings=e)
    q = least_variance(problem, problem).q[[0, 5, 8]]

    def variance(q):
        return np.cov(pi / mu * (mean - q), aweights=mu, ddof=0)

    assert all(variance(q) < variance(q + step) for step in (0.01, -0.01, 0.01 * e, -0.01 * e))
