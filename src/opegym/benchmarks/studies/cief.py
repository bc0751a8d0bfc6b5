"""The reward model of Cief, Kveton & Kompan (2025): one ridge regression for each action, on raw features.

It predicts the rows that it was fitted on, as theirs does. opegym's own models are always cross-fitted.
"""

import numpy as np

import opegym
from opegym.core.compute import shared

RIDGE = 0.001


@shared
def with_their_model(problem: opegym.Problem) -> opegym.Problem:
    log = problem.log
    obs = np.asarray(log.obs, float)
    q = np.zeros((len(log), problem.pi_table.n_actions))
    for action in np.unique(log.action):
        rows = log.action == action
        x = obs - obs[rows].mean(axis=0)  # centred, so that the intercept goes unpenalized
        gram = x[rows].T @ x[rows] + RIDGE * np.eye(x.shape[1])
        q[:, action] = log.reward[rows].mean() + x @ np.linalg.solve(gram, x[rows].T @ log.reward[rows])
    return problem.replace(q=q)


def their_dm(problem: opegym.Problem) -> opegym.Estimate:
    return opegym.estimate(with_their_model(problem), "dm")


def their_dr(problem: opegym.Problem) -> opegym.Estimate:
    return opegym.estimate(with_their_model(problem), "dr")


def cross_validated(problem: opegym.Problem) -> opegym.Estimate:
    """Their rule, choosing among their three estimators."""
    return opegym.estimate(with_their_model(problem), "ocv", over=one_of_three)


@opegym.estimator(needs={"model"}, grid={"which": ["ips", "dr", "dm"]})
def one_of_three(problem: opegym.Problem, which: str) -> opegym.Estimate:
    return opegym.estimate(problem, which)


def auto_on_their_model(problem: opegym.Problem) -> opegym.Estimate:
    return opegym.estimate(with_their_model(problem), "auto")
