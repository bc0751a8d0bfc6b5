"""Fitted Q evaluation on CartPole and Pendulum, beside d3rlpy's: python perf/fqe.py [--peers PYTHON]

Each task has gamma 0.99 and logs of 200 episodes. On CartPole, `steady` pushes right if angle + 0.5 x angular
speed > 0, and `lean` if angle > 0; the log is epsilon 0.6 around `steady`. On Pendulum the target swings the
pole up, and the log adds clipped N(0, 1) to it. Times are CPU time on one thread, without imports.

PYTHON has d3rlpy, as the environment of perf/peers.py does. Its FQE gets the same logs and 10,000 updates.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

GAMMA = 0.99
EPISODES = 200
OURS = ("fqe", "neural-fqe", "rollout", "neural-dice")
# Its default makes 100 backups, which see only 63% of the discounted steps. The other setting makes 1,000.
THEIRS = {"d3rlpy": {}, "d3rlpy-long": {"learning_rate": 1e-3, "target_update_interval": 10}}


def steady(obs):
    return 1 * (obs[:, 2] + 0.5 * obs[:, 3] > 0)


def lean(obs):
    return 1 * (obs[:, 2] > 0)


def swing_up(obs):
    """Pump energy until the pole is nearly upright, and then balance it."""
    cos, sin, speed = obs.T
    energy = speed**2 / 2 + 15 * (cos - 1)
    torque = np.where(cos > 0.85, -10 * np.arctan2(sin, cos) - 2 * speed, -0.5 * energy * speed)
    return np.clip(torque, -2, 2)[:, None]


TASKS = {"lean": lean, "steady": steady, "pendulum": swing_up}


def setting(task):
    """(environment, behavior, target)."""
    import gymnasium

    import opegym

    target = opegym.DeterministicPolicy(TASKS[task])
    if task == "pendulum":
        return gymnasium.make("Pendulum-v1"), opegym.GaussianPolicy(swing_up, 1.0), target
    behavior = opegym.EpsilonGreedyPolicy(lambda obs: np.eye(2)[steady(obs)], 0.6)
    return gymnasium.make("CartPole-v1"), behavior, target


def ours(name, log, target):
    import opegym

    problem = opegym.Problem(log, target, gamma=GAMMA)
    start = time.process_time()
    return opegym.estimate(problem, name).value, time.process_time() - start


def theirs(name, log, task, python):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "log.npz")
        np.savez(
            file, obs=log.obs, action=log.action, reward=log.reward, end=log.terminated, cut=log.truncated
        )
        command = [python, Path(__file__).resolve(), "--inside", task, name, file]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def inside_peer(task, name, file):
    """Runs under PYTHON, and prints the value and the seconds."""
    import d3rlpy
    import torch

    torch.set_num_threads(1)
    d3rlpy.seed(0)
    log = np.load(file)
    continuous = task == "pendulum"
    action = log["action"].astype(np.float32) if continuous else log["action"]
    data = d3rlpy.dataset.MDPDataset(log["obs"], action, log["reward"], log["end"], log["cut"] & ~log["end"])

    def act(obs):
        return torch.as_tensor(TASKS[task](obs.numpy()))

    target = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
    kind = d3rlpy.ope.FQE if continuous else d3rlpy.ope.DiscreteFQE
    fqe = kind(target, d3rlpy.ope.FQEConfig(gamma=GAMMA, **THEIRS[name]))
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    start = time.process_time()
    fqe.fit(data, n_steps=10_000, **quiet)
    first = np.stack([episode.observations[0] for episode in data.episodes])
    value = fqe.predict_value(first, TASKS[task](first)).mean()
    print(json.dumps([float(value), time.process_time() - start]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("methods", nargs="*", metavar="METHOD", help=f"of: {' '.join([*OURS, *THEIRS])}")
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--logs", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--inside", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        inside_peer(*options.inside)
        return

    from threadpoolctl import threadpool_limits

    import opegym

    print(f"{'task':<10}{'method':<13}{'truth':>8}{'RMSE':>8}{'failed':>8}{'seconds':>9}  estimates")
    with threadpool_limits(1), opegym.threads(1):
        for task in options.tasks:
            env, behavior, target = setting(task)
            truth = opegym.ground_truth(env, target, gamma=GAMMA, episodes=20_000, progress=False).value
            seeds = range(options.first_seed, options.first_seed + options.logs)
            logs = [opegym.collect(env, behavior, EPISODES, seed=seed) for seed in seeds]
            for name in options.methods or [*OURS, *(THEIRS if options.peers else ())]:
                if name in THEIRS:
                    runs = [theirs(name, log, task, options.peers) for log in logs]
                else:
                    runs = [ours(name, log, target) for log in logs]
                values, seconds = np.array(runs).T
                failed = np.isnan(values)
                rmse = np.sqrt(np.mean((values[~failed] - truth) ** 2)) if not failed.all() else np.nan
                measures = f"{truth:>8.1f}{rmse:>8.1f}{failed.sum():>8}{np.median(seconds):>9.2f}"
                print(f"{task:<10}{name:<13}{measures}  {values.round(1)}", flush=True)


if __name__ == "__main__":
    main()
