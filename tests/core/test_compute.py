import importlib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import opegym
from opegym.core import compute
from opegym.core.errors import InputError, describe, unknown
from opegym.core.markov import chain_value
from opegym.envs.mdps import tabular


@given(st.integers(1, 5000), st.integers(1, 10**6))
def test_blocks_cover_each_row_once(rows, width):
    assert [i for block in compute.blocks(rows, width) for i in range(rows)[block]] == list(range(rows))


@given(st.lists(st.integers(-3, 20) | st.just(10**9), min_size=1))
def test_codes_are_numpys_unique(values):
    np.testing.assert_equal(compute.codes(np.array(values)), np.unique(values, return_inverse=True))


def test_results_do_not_depend_on_threads():
    env, results = gym.make("opegym/LatentTopic-v0", n_actions=9000), []
    policy = opegym.SoftmaxPolicy(opegym.action_values(env), 3)
    for count in (1, 3):
        with opegym.threads(count):
            assert compute.cores() == count
            log = opegym.collect(env, policy, 3000)
            results.append(
                (log.action, log.propensity, opegym.ground_truth(env, policy, episodes=3000).value)
            )
    np.testing.assert_equal(*results)


def test_a_loop_gives_the_same_log_interpreted_and_compiled(monkeypatch):
    env, logs = gym.make("opegym/Gridworld-v0", stochastic=True), []
    for allowance in (10**9, 0):
        monkeypatch.setattr(tabular._walk, "allowance", allowance)
        logs.append(opegym.collect(env, opegym.UniformPolicy(4), 50))
    np.testing.assert_array_equal(logs[0].next_obs, logs[1].next_obs)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_chain_values(form):
    """State 0 ends half of the time; 1 earns for ever; 2 pays once and moves to 3, which idles for ever."""
    moves = form([[0.5, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1.0]])
    reward = np.array([1.0, 1, 1, 0])
    np.testing.assert_allclose(chain_value(moves, reward, 1, 3), [1.75, 3, 1, 0])
    np.testing.assert_allclose(chain_value(moves, reward, 0.99, np.inf), [1 / 0.505, 100, 1, 0])
    np.testing.assert_allclose(chain_value(moves, reward, 0.5, 10**8), [4 / 3, 2, 1, 0])
    np.testing.assert_allclose(chain_value(moves, reward, 1, np.inf), [2, np.nan, 1, 0])
    np.testing.assert_array_equal(chain_value(moves, 0 * reward, 1, np.inf), 0)


def test_error_messages():
    assert str(unknown("estimator", "WPIDS", ["dm", "wpdis"])).endswith("did you mean 'wpdis'?")
    assert str(unknown("estimator", "zzz", ["dm", "wpdis"])).endswith("known: dm, wpdis")
    assert (describe(InputError("a\n b")), describe(KeyError("a"))) == ("a b", "KeyError: 'a'")


def test_a_half_written_numba_cache_is_rebuilt(tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text("def double(values):\n    return 2 * values[0]\n")
    monkeypatch.syspath_prepend(tmp_path)
    double = importlib.import_module("doubling").double
    assert compute.compiled()(double)(np.ones(1), work=1e9) == 2
    (index,) = Path(compute.compiled()(double).native.stats.cache_path).glob("doubling.*.nbi")
    index.write_bytes(b"")
    assert compute.compiled()(double)(np.ones(1), work=1e9) == 2


@pytest.mark.parametrize("rows", [3, 300_001])
def test_a_copy_of_any_size_is_its_own(rows):
    values = np.arange(2 * rows, dtype=np.float32).reshape(2, rows).T
    copy = compute.float_copy(values)
    assert copy.dtype == np.float64 and copy.flags.c_contiguous
    assert np.array_equal(copy, values) and not np.shares_memory(copy, values)
