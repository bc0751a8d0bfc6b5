"""Everything on tiny, usual and tenfold inputs, in untuned shapes: python perf/wide.py [WORD ...]

Only jobs whose name has one of the words run, such as env, reader, command, ragged or fqe. The neural
estimators take seconds each, and run only when asked for, as with the word neural.

Times are CPU time on one
thread, with loops compiled and a new input for each run. Memory is the peak that the job allocates, and is
not measured for commands. Growth is tenfold over usual: 10 keeps pace with the job.
"""

import argparse
import math
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import duckdb
import gymnasium
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import opegym
from opegym.benchmarks.policies.factories import make_policy
from opegym.core.errors import describe
from opegym.envs.registration import WORLDS
from opegym.estimators.registry import built_ins

SIZES = (0.005, 1, 10)
SLOW = 4.0  # seconds on the usual input, past which the tenfold one is left out


def bandit(size, rng, actions=3, grow_actions=False):
    """10,000 rows of strided float32 arrays."""
    rows = 2000 if grow_actions else round(10_000 * size)
    actions = max(round(actions * size), 3) if grow_actions else actions
    target, obs = (rng.random((rows, 2 * n), np.float32)[:, ::2] for n in (actions, 5))
    target /= target.sum(axis=1, keepdims=True)
    action, reward = rng.integers(actions, size=rows, dtype=np.int32), obs[:, 0] + obs[:, 1] ** 2
    log = opegym.Log.from_arrays(action=action, reward=reward, obs=obs)
    embeddings = np.asfortranarray(rng.random((actions, 4), np.float32))
    return opegym.Problem(log, target, behavior=opegym.UniformPolicy(actions), embeddings=embeddings)


def ragged(size, rng, states=20):
    """2,000 episodes of geometric length, with 3 actions."""
    env = gymnasium.make("opegym/RandomMDP-v0", n_states=states, n_actions=3, termination=0.1)
    behavior, target = opegym.UniformPolicy(3), opegym.TabularPolicy(rng.dirichlet([9, 9, 9], states))
    log = opegym.collect(env, behavior, round(2000 * size), seed=rng)
    return opegym.Problem(log, target, behavior=behavior, gamma=0.95)


def long(size, rng):
    """100 episodes of 100 steps; the steps grow."""
    env, coin = gymnasium.make("opegym/Circle-v0"), opegym.UniformPolicy(2)
    log = opegym.collect(env, coin, 100, seed=rng, max_steps=(steps := math.ceil(100 * size) + 1))
    return opegym.Problem(log, opegym.TabularPolicy([0.6, 0.4]), behavior=coin, horizon=steps)


def continuous(size, rng):
    """1,000 episodes of 10 steps, with float32 observations."""
    rows = round(1000 * size) * 10
    path = rng.standard_normal((rows + 1, 3), np.float32)
    columns = {"action": rng.integers(3, size=rows), "reward": path[1:, 0], "episode": np.arange(rows) // 10}
    log = opegym.Log.from_arrays(**columns, obs=path[:-1], next_obs=path[1:])
    return opegym.Problem(
        log, opegym.TabularPolicy([0.5, 0.3, 0.2]), behavior=opegym.UniformPolicy(3), gamma=0.9
    )


def box(size, rng, name="Dosing", deterministic=True):
    """10,000 steps of two clipped Gaussian actions."""
    env = gymnasium.make(f"opegym/{name}-v0", **({"doses": 2} if name == "Dosing" else {}))
    gain = env.unwrapped.world.best_gain
    behavior = opegym.GaussianPolicy(lambda obs: 0.5 * obs @ gain.T, 1.0, low=-3, high=3)
    target = opegym.GaussianPolicy(lambda obs: obs @ gain.T, 0.7, low=-3, high=3)
    steps = 1 if name == "Dosing" else 10
    log = opegym.collect(env, behavior, round(10_000 * size / steps), seed=rng, max_steps=steps)
    if deterministic:
        target = opegym.DeterministicPolicy(lambda obs: np.clip(obs @ gain.T, -3, 3))
    return opegym.Problem(log, target, behavior=behavior, horizon=steps)


def slates(size, rng):
    """2,000 rankings of 4 from 17 items."""
    logits = rng.standard_normal((2, round(2000 * size), 17), np.float32)
    slate = np.argsort(-logits[0] - rng.gumbel(size=logits[0].shape), axis=1)[:, :4]
    clicks = 1.0 * (rng.random(slate.shape) < 0.2)
    behavior, target = opegym.PlackettLuce(logits[0]), opegym.PlackettLuce(logits[0] + logits[1] / 2)
    return opegym.slate_problem(slate, clicks, target=target, behavior=behavior)


def loggers(size, rng):
    """10,000 rows from three loggers."""
    rows = round(10_000 * size)
    policies, logger = rng.dirichlet(np.full(7, 3), 3), rng.integers(3, size=rows)
    action = (rng.random((rows, 1)) > policies.cumsum(axis=1)[logger, :-1]).sum(axis=1)
    log = opegym.Log.from_arrays(
        obs=rng.normal(size=(rows, 5)), action=action, reward=rng.random(rows), logger=logger
    )
    return opegym.Problem(
        log, opegym.UniformPolicy(7), behavior=dict(enumerate(map(opegym.TabularPolicy, policies)))
    )


SHAPES = {
    "3-actions": bandit,
    "more-actions": partial(bandit, actions=200, grow_actions=True),
    "ragged": ragged,
    "100,000-states": lambda size, rng: ragged(size, rng, states=round(10_000 * size)),
    "longer": long,
    "vectors": continuous,
    "doses": box,
    "control": partial(box, name="LQG", deterministic=False),
    "slates": slates,
    "loggers": loggers,
    "cvar": lambda size, rng: ragged(size, rng).replace(estimand=opegym.CVaR(0.1)),
}


def estimating(name, shape, read, size, rng):
    problem = shape(size, rng)
    return lambda: getattr(opegym.estimate(problem, name), read)


def _difference(problem):
    results = (opegym.estimate(p, "wdr") for p in (problem, problem.replace(target=opegym.UniformPolicy(3))))
    return opegym.difference(*results).interval


QUESTIONS = {
    "difference": (ragged, _difference),
    "return_distribution": (ragged, lambda problem: opegym.return_distribution(problem).band(0.0)),
    "sensitivity": (bandit, partial(opegym.sensitivity, odds=2)),
    "to_frame": (continuous, lambda problem: problem.log.to_frame()),
}


def asking(shape, question, size, rng):
    return partial(question, shape(size, rng))


def _hdf5(frame, file):
    import h5py

    with h5py.File(file, "w") as saved:
        saved.update({name: frame[name].to_numpy() for name in ("episode", "action", "reward")})


WRITERS = {
    "csv": lambda frame, file: frame.to_csv(file, index=False),
    "csv.gz": lambda frame, file: frame.to_csv(file, index=False, sep=";"),
    "jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "parquet": lambda frame, file: duckdb.from_df(frame).write_parquet(str(file)),
    "xlsx": lambda frame, file: frame.iloc[: len(frame) // 10].to_excel(file, index=False),
    "npz": lambda frame, file: np.savez(file, actions=frame["action"], rewards=frame["reward"]),
    "hdf5": _hdf5,
}


def reading(suffix, folder, size, rng):
    """20,000 rows, a tenth of them in a workbook, with each state printed as a list."""
    rows = round(20_000 * size)
    columns = {
        "episode": np.arange(rows) // 10,
        "action": rng.integers(5, size=rows),
        "reward": rng.random(rows),
    }
    states = [str(state) for state in rng.random((rows, 3)).round(4).tolist()]
    WRITERS[suffix](pd.DataFrame(columns).assign(propensity=0.2, state=states), folder / f"read.{suffix}")
    return partial(opegym.read_log, folder / f"read.{suffix}")


def any_policy(env):
    """A policy that fits the environment, whatever its kind of action."""
    space = env.action_space
    if isinstance(space, gymnasium.spaces.Box):
        return opegym.GaussianPolicy(lambda obs: np.zeros((len(obs), *space.shape)), 0.5)
    return make_policy("uniform", env)


def collecting(name, size, rng):
    env = gymnasium.make(name)
    policy = any_policy(env)
    episodes = math.ceil(size * (10_000 if hasattr(env.unwrapped, "world") else 200))
    return partial(opegym.collect, env, policy, episodes, seed=rng, max_steps=20)


def sampling_truth(name, size, rng):
    env = gymnasium.make(name)
    is_discrete = isinstance(env.action_space, gymnasium.spaces.Discrete)
    policy = make_policy("epsilon-greedy", env, horizon=20) if is_discrete else any_policy(env)
    episodes = round(10_000 * size)
    return partial(opegym.ground_truth, env, policy, horizon=20, method="monte-carlo", episodes=episodes)


def solving(name, size, rng):
    def work():
        env = gymnasium.make(name, n_states=round(10_000 * size))
        opegym.ground_truth(env, opegym.SoftmaxPolicy(opegym.action_values(env, 0.95)), gamma=0.95)

    return work


def command(line, folder, size, rng):
    rows = round(20_000 * size)
    table = np.column_stack([rng.integers(3, size=rows), rng.random(rows), np.full(rows, 1 / 3)])
    np.savetxt(folder / "log.csv", table, "%.7g", ",", header="action,reward,propensity", comments="")
    (folder / "study.toml").write_text(
        f'env = "opegym/Graph-v0"\nepisodes = {rows // 10}\nseeds = 10\nestimators = ["pdis", "wdr"]\n'
        'behavior = { policy = "uniform" }\ntarget = { policy = "tabular", probs = [0.8, 0.2] }\n'
    )
    words = line.format(new=rng.integers(10**9), size=size).split()
    run = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
    start = [sys.executable, "-c", "from opegym.cli import main; main()"]
    if words[0] == "report":
        run([*start, "run", "study.toml", "--jobs", "1", "--out", words[1]])
    return partial(run, start + words)


def jobs(folder, read):
    """(name, a function of (size, rng) that prepares the work)."""
    ours = [f"opegym/{name}-v0" for name in WORLDS]
    for name in [*ours, "FrozenLake-v1", "Taxi-v4", "CartPole-v1", "Pendulum-v1", "Blackjack-v1"]:
        yield f"env collect {name}", partial(collecting, name)
    for name in [*ours, "FrozenLake-v1"]:
        yield f"env truth {name}", partial(sampling_truth, name)
    for name in ("opegym/RandomMDP-v0", "opegym/Circle-v0"):
        yield f"env 100,000-states {name}", partial(solving, name)
    for label, shape in SHAPES.items():
        for name, method in built_ins().items():
            kind = "neural" if method.package else "estimator"
            yield f"{kind} {label} {name}", partial(estimating, name, shape, read)
    for name, (shape, question) in QUESTIONS.items():
        yield f"question {name}", partial(asking, shape, question)
    for suffix in WRITERS:
        yield f"reader {suffix}", partial(reading, suffix, folder)
    for line in (
        "list",
        "examples",
        "check wdr",
        "run study.toml --jobs 1 --out {new}",
        "report {size}",
        "collect study.toml --out {new}.csv",
        "evaluate log.csv --target uniform --n-actions 3",
        "evaluate log.csv --target uniform --n-actions 3 --against behavior --sensitivity --out {new}.html",
    ):
        yield f"command {line.split()[0]}{' page' * ('.html' in line)}", partial(command, line, folder)


def cpu_time():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(prepare, traced):
    """(seconds, megabytes) at each size."""
    rng, seconds, memory = np.random.default_rng(0), [math.nan] * 3, [math.nan] * 3
    for size in SIZES[:2]:
        prepare(size, rng)()
    for i, size in enumerate(SIZES):
        if seconds[1] > SLOW:
            break
        work, start = prepare(size, rng), cpu_time()
        work()
        seconds[i] = cpu_time() - start
        if traced and i:
            work = prepare(size, rng)
            tracemalloc.start()
            try:
                work()
                memory[i] = tracemalloc.get_traced_memory()[1] / 1e6
            finally:
                tracemalloc.stop()
    return seconds, memory


def warm_up():
    """Small jobs interpret their loops for a while. Load Numba now, so that no timing includes it."""
    collecting("opegym/Circle-v0", 10, 0)()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--read", choices=["value", "interval"], default="value", help="of each estimate")
    options = parser.parse_args()
    words, rows, failed, skipped = set(options.words), [], 0, 0
    heads = "tiny ms", "usual ms", "10x ms", "growth", "usual MB", "10x MB", "growth"
    head = f"{'job':<46}" + "".join(f"{text:>10}" for text in heads)
    print(head)
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1), opegym.threads(1):
        warm_up()
        for name, prepare in jobs(Path(folder), options.read):
            if not (words & set(name.split()) if words else not name.startswith("neural")):
                continue
            try:
                seconds, memory = measure(prepare, traced=not name.startswith("command"))
            except opegym.NotApplicable:
                skipped += 1
                continue
            except Exception as error:
                failed += 1
                print(f"{name:<46}FAILED {describe(error)}", flush=True)
                continue
            cells = *(1e3 * s for s in seconds), seconds[2] / seconds[1], *memory[1:], memory[2] / memory[1]
            rows.append((np.nan_to_num(cells), f"{name:<46}" + "".join(f"{cell:>10.1f}" for cell in cells)))
            print(rows[-1][1], flush=True)
    for title, key in {
        "Worst growth in time, from 50 ms": lambda cells: cells[3] * (cells[2] > 50),
        "Worst growth in memory, from 10 MB": lambda cells: cells[6] * (cells[5] > 10),
        "Slowest on the usual input": lambda cells: cells[1],
    }.items():
        worst = sorted((row for row in rows if key(row[0])), key=lambda row: -key(row[0]))[:8]
        print(f"\n{title}\n{head}", *(text for _, text in worst), sep="\n")
    print(f"\n{len(rows)} jobs measured, {skipped} not applicable, {failed} failed")
    sys.exit(int(failed > 0))


if __name__ == "__main__":
    main()
