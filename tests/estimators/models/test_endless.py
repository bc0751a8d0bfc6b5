import math

import numpy as np

import opegym


def test_an_undiscounted_log_without_ends_says_what_it_needs():
    path = np.random.default_rng(0).normal(size=(21, 2))
    log = opegym.Log.from_arrays(
        obs=path[:-1],
        next_obs=path[1:],
        action=np.arange(20) % 2,
        reward=np.ones(20),
        episode=np.arange(20) // 4,
        terminated=np.zeros(20, bool),
    )
    result = opegym.estimate(opegym.Problem(log, opegym.UniformPolicy(2)), "fqe")
    assert math.isnan(result.value)
    assert "needs gamma < 1 or a horizon" in result.reason
