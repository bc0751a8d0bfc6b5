"""What the default value models' constants do: dm's MSE with each one halved and doubled, over the usual.

    python perf/model_constants.py [--seeds 10]

Each figure is a geometric mean over the worlds in which the constant acts. None of them is in `standard`.
Limits that only bound time or memory are left out.
"""

import argparse
from unittest import mock

import gymnasium
import numpy as np

import opegym
from opegym.benchmarks.studies.balance import lean
from opegym.estimators.models import calibrated, calibration, interactions, smooth_rewards
from opegym.estimators.models.markov import bounded, empirical_bayes, memory, validation


def around_best(env, epsilon, gamma=1.0):
    return opegym.EpsilonGreedyPolicy(opegym.action_values(env, gamma=gamma), epsilon)


def tables():
    lake = gymnasium.make("FrozenLake-v1")
    yield lake, around_best(lake, 0.4, 0.99), around_best(lake, 0.05, 0.99), 200, 0.99
    sepsis = gymnasium.make("opegym/Sepsis-v0")
    yield sepsis, around_best(sepsis, 0.5), around_best(sepsis, 0.1), 300, 1.0
    graph = gymnasium.make("opegym/Graph-v0", horizon=12, sparse=True, aliased=True)
    yield graph, opegym.UniformPolicy(2), opegym.TabularPolicy([0.8, 0.2]), 500, 1.0


def bandits():
    for n_actions, beta in (20, 1), (200, -2):
        env = gymnasium.make("opegym/LatentTopic-v0", n_actions=n_actions, context_size=8, world_seed=7)
        yield env, opegym.SoftmaxPolicy(opegym.action_values(env), beta), around_best(env, 0.1), 1500, 1.0


def doses():
    for count in 1, 3:
        env = gymnasium.make("opegym/Dosing-v0", doses=count, world_seed=7)
        gain = env.unwrapped.world.best_gain.T
        behavior = opegym.GaussianPolicy(lambda x, gain=gain: 0.5 * x @ gain, 1.0)
        yield env, behavior, opegym.DeterministicPolicy(lambda x, gain=gain: 0.7 * x @ gain), 1000, 1.0


def cartpole():
    yield gymnasium.make_vec("CartPole-v1", 200), lean(None, 0.9), lean(None, 0.6), 60, 0.97


CONSTANTS = {
    tables: [
        (empirical_bayes, "PILOTS"),
        (empirical_bayes, "UNDERSMOOTHING"),
        (memory, "LONGEST"),
        (memory, "SIGNIFICANCE"),
        (memory, "LEAST_VISITS"),
    ],
    bandits: [
        (calibration, "REACH"),
        (calibration, "UNDERSMOOTHING"),
        (calibrated, "DRAWS"),
        (interactions, "ROWS_FOR_A_PRODUCT"),
    ],
    doses: [
        (smooth_rewards, "COSINE_BANDWIDTH"),
        (smooth_rewards, "NEARNESS"),
        (smooth_rewards, "ROWS_FOR_A_COSINE"),
    ],
    cartpole: [
        (validation, "SWEEPS"),
        (validation, "SHARPNESS"),
        (validation, "BANDWIDTHS"),
        (bounded, "CLIPPED_STEPS"),
    ],
}


def scaled(value, factor):
    if isinstance(value, tuple):
        return tuple(part * factor for part in value)
    return type(value)(value * factor)


def squared_errors(cases):
    """The MSE of dm in each world. `replace` gives a problem on which nothing has been fitted."""
    errors = [
        [opegym.estimate(p.replace(), "dm").value - truth for p in problems] for problems, truth in cases
    ]
    return np.mean(np.square(errors), axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(parser.parse_args().seeds)
    print(f"{'constant':40}{'halved':>8}{'doubled':>9}")
    for worlds, constants in CONSTANTS.items():
        cases = []
        for env, behavior, target, episodes, gamma in worlds():
            logs = [opegym.collect(env, behavior, episodes, seed=seed) for seed in seeds]
            problems = [opegym.Problem(log, target, behavior=behavior, gamma=gamma) for log in logs]
            cases.append((problems, opegym.ground_truth(env, target, gamma=gamma).value))
        usual = squared_errors(cases)
        for module, name in constants:
            ratios = []
            for factor in 0.5, 2:
                with mock.patch.object(module, name, scaled(getattr(module, name), factor)):
                    ratios.append(np.exp(np.log(squared_errors(cases) / usual).mean()))
            label = f"{module.__name__.rpartition('.')[2]}.{name}"
            print(f"{label:40}{ratios[0]:8.2f}{ratios[1]:9.2f}", flush=True)


if __name__ == "__main__":
    main()
