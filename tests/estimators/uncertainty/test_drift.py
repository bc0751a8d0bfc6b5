import numpy as np
import pytest

from opegym import Log, Problem, TabularPolicy, estimate
from opegym.estimators.uncertainty.drift import drift

TARGET = TabularPolicy([0.3, 0.7])


def problem(rng, n, rate, chance=0.5, order=lambda action: slice(None)):
    """Action 1 is played with this chance, and `rate(action)` is the chance of a reward."""
    action = (rng.random(n) < chance).astype(int)
    columns = {
        "action": action,
        "reward": 1.0 * (rng.random(n) < rate(action)),
        "propensity": np.where(action, chance, 1 - chance),
    }
    return Problem(Log.from_arrays(**{name: x[order(action)] for name, x in columns.items()}), TARGET)


@pytest.mark.parametrize("name", ["ips", "dm", "auto"])
def test_falling_rewards_are_named(name):
    falling = problem(np.random.default_rng(0), 500, lambda action: np.linspace(0.9, 0.1, 500))
    verdict = estimate(falling, name).verdict
    assert verdict.level != "ok" and "drift" in str(verdict)


def test_a_sudden_change_is_located():
    found = drift(
        problem(np.random.default_rng(0), 2000, lambda _: np.where(np.arange(2000) < 500, 0.8, 0.2))
    )
    assert found.episode == pytest.approx(500, abs=30)
    assert (found.before, found.after) == pytest.approx((0.8, 0.2), abs=0.06)


@pytest.mark.parametrize(
    "steady",
    [
        {"rate": lambda action: 0.2 + 0.6 * action},
        {"rate": lambda action: 0.005},
        {"rate": lambda action: 0.2 + 0.6 * action, "order": np.argsort},
        {"rate": lambda action: 0.2 + 0.6 * action, "chance": np.linspace(0.05, 0.95, 1000)},
    ],
    ids=["plain", "rare rewards", "sorted by action", "a behavior that learns"],
)
def test_false_alarms_are_rare(steady):
    rng = np.random.default_rng(0)
    assert sum(drift(problem(rng, 1000, **steady)) is not None for _ in range(200)) <= 2
