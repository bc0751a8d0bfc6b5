"""Trains the policies of the policy-selection study, and prints snapshots.json. It takes about half a minute.

Evolution strategies train one small network on each task. Of its iterates, those are kept whose returns are
nearest to evenly spaced levels, from the worst seen to the best, so that the snapshots vary in quality.
"""

import json
import sys

import gymnasium
import numpy as np

from opegym.benchmarks.studies.snapshots import HIDDEN, network

# task: (iterations, step size, noise of the snapshots)
TASKS = {"CartPole-v1": (30, 0.015, 0.1), "Acrobot-v1": (30, 0.015, 0.1), "Pendulum-v1": (130, 0.12, 0.3)}
SNAPSHOTS = 7
POPULATION = 32
PERTURBATION = 0.2
GAMMA = 0.99
STEPS = 200


def returns(envs, population, noise, seeds, rng):
    """The discounted return of one episode for each row of `population`."""
    space = envs.single_action_space
    obs = envs.reset(seed=seeds.tolist())[0]
    total = np.zeros(len(population))
    running = np.ones(len(population), bool)
    for step in range(STEPS):
        if hasattr(space, "n"):
            greedy = network(population, obs, space.n).argmax(axis=1)
            action = np.where(rng.random(len(obs)) < noise, rng.integers(space.n, size=len(obs)), greedy)
        else:
            mean = space.high * np.tanh(network(population, obs, 1))
            action = np.clip(rng.normal(mean, noise), space.low, space.high)
        obs, reward, terminated, _, _ = envs.step(action)
        total += GAMMA**step * reward * running
        running &= ~terminated
        if not running.any():
            break
    return total


def train(task, iterations, step_size, noise):
    rng = np.random.default_rng(0)
    envs = gymnasium.make_vec(task, POPULATION, vectorization_mode="sync", disable_env_checker=True)
    outputs = getattr(envs.single_action_space, "n", 1)
    weights = rng.normal(0, 0.3, (envs.single_observation_space.shape[0] + 1 + outputs) * HIDDEN)
    iterates = []
    for _ in range(iterations):
        iterates.append(weights)
        directions = rng.standard_normal((POPULATION // 2, len(weights)))
        population = weights + PERTURBATION * np.concatenate([directions, -directions])
        seeds = np.tile(rng.integers(2**31, size=POPULATION // 2), 2)  # a mirrored pair shares its start
        ahead, behind = returns(envs, population, noise, seeds, rng).reshape(2, -1)
        gradient = (ahead - behind) @ directions
        weights = weights + step_size * gradient / (gradient.std() or 1)

    iterates = iterates[:: max(1, iterations // 30)]
    seeds = np.arange(POPULATION)
    scores = np.array(
        [returns(envs, np.tile(w, (POPULATION, 1)), noise, seeds, rng).mean() for w in iterates]
    )
    print(task, scores.round(1), file=sys.stderr)
    kept = []
    for level in np.linspace(scores.min(), scores.max(), SNAPSHOTS):
        kept.append(next(i for i in np.argsort(np.abs(scores - level)) if i not in kept))
    return [iterates[i].round(3).tolist() for i in sorted(kept)]


if __name__ == "__main__":
    print(json.dumps({task: train(task, *settings) for task, settings in TASKS.items()}))
