"""Large action spaces, the hottest loop and compile time: python perf/large.py [--scale 0.1] [PART ...]

runs     pc-sndr on LatentTopic under softmax logging, on all cores, each size in a process of its own
loop     the reward table's multiply-adds a second on one thread, beside those of a float32 matrix product
compile  a small job with an empty cache of compiled loops, and again with a full one
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit

import gymnasium
import numpy as np
from threadpoolctl import threadpool_limits

import opegym

SIZES = ((100_000, 100_000), (1_000_000, 10_000))  # actions, rows
PARTS = ("runs", "loop", "compile")
HEADS = ("actions", "rows", "world s", "log s", "target s", "pc-sndr", "total s", "cores", "peak MB", "value")
LINE = "{:>10}{:>9}{:>9}{:>9}{:>9}{:>9}{:>9}{:>7}{:>9}{:>10}".format


def replicate(actions, rows, convolution, model):
    clock = [time.perf_counter()]
    cpu = time.process_time()
    env = gymnasium.make("opegym/LatentTopic-v0", n_actions=actions)
    values = opegym.action_values(env)
    behavior = opegym.SoftmaxPolicy(values, 3)
    target = opegym.EpsilonGreedyPolicy(values, 0.05)
    behavior.probs(env.reset(seed=0)[0][None])
    clock.append(time.perf_counter())
    log = opegym.collect(env, behavior, rows, progress=False)
    clock.append(time.perf_counter())
    problem = opegym.Problem(
        log, target, behavior=behavior, embeddings=env.unwrapped.embeddings, q=model or None
    )
    clock.append(time.perf_counter())
    estimate = opegym.estimate(problem, "pc-sndr", convolution=convolution)
    clock.append(time.perf_counter())
    total = clock[-1] - clock[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = (f"{s:.1f}" for s in (*np.diff(clock), total, (time.process_time() - cpu) / total))
    megabytes = round(peak * (1e-6 if sys.platform == "darwin" else 1024e-6))
    print(LINE(f"{actions:,}", f"{rows:,}", *seconds, megabytes, f"{estimate.value:.4f}"))


def in_new_process(actions, rows, options, **variables):
    command = [sys.executable, __file__, "--one", str(actions), str(rows)]
    command += ["--convolution", options.convolution, "--model", options.model]
    subprocess.run(command, env=os.environ | variables, check=True)


def loop():
    square = np.ones((1500, 1500), np.float32)
    with threadpool_limits(1):
        limit = 1500**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=10))
    print(f"float32 matrix product: {limit / 1e9:.0f} G multiply-adds/s")
    for actions, rows in ((2000, 64), (100_000, 16), (1_000_000, 16)):  # one block, as a policy asks for it
        world = gymnasium.make("opegym/LatentTopic-v0", n_actions=actions).unwrapped.world
        state = world.start(np.random.default_rng(0), rows)
        times = timeit.repeat(lambda w=world, s=state: w.mean_rewards(s), number=1, repeat=10**7 // actions)
        rate = 64 * actions * rows / min(times)
        print(
            f"reward table, {actions:>9,} actions: {rate / 1e9:.0f} G/s, each with a max; {rate / limit:.0%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--scale", type=float, default=1, help="the share of the rows to run")
    parser.add_argument("--convolution", default="kernel")
    parser.add_argument("--model", default="", help="a value model's name; by default the default model")
    parser.add_argument("--one", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {' '.join(unknown)}")
    if options.one:
        replicate(*options.one, options.convolution, options.model)
        return
    parts = options.parts or PARTS
    if "runs" in parts:
        print(LINE(*HEADS), flush=True)
        for actions, rows in SIZES:
            in_new_process(actions, round(rows * options.scale), options)
    if "compile" in parts:
        print(f"Compiling, then cached:\n{LINE(*HEADS)}", flush=True)
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(2):
                in_new_process(2000, 10_000, options, NUMBA_CACHE_DIR=cache)
    if "loop" in parts:
        loop()


if __name__ == "__main__":
    main()
