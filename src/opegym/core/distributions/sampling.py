"""The one sampler of a categorical outcome: a uniform number picks from a row of running sums."""

import numpy as np

from opegym.core.compute import Array, compiled

SCAN = 8  # outcomes among which counting is quicker than bisecting
CHUNK = 128  # outcomes whose probabilities are added up in one vectorized step


def cumulative(p: Array) -> Array:
    """Running sums along the last axis that end at exactly 1."""
    sums = np.cumsum(p, axis=-1, dtype=np.float64)
    return sums / sums[..., -1:]


def pick(sums: Array, row: int, u: float) -> int:
    """The outcome that a uniform number selects from one row of `cumulative` sums."""
    low = 0
    high = sums.shape[1] - 1
    while high - low > SCAN:
        middle = (low + high) // 2
        if sums[row, middle] <= u:
            low = middle + 1
        else:
            high = middle
    outcome = low
    for k in range(low, high):  # counting, unlike searching, has no branch to mispredict
        outcome += int(sums[row, k] <= u)
    return outcome


@compiled(pick)
def pick_each(sums: Array, rows: Array, u: Array) -> Array:
    """`pick` for each pair of a row and a uniform number."""
    outcome = np.empty(len(u), np.int64)
    for i in range(len(u)):
        outcome[i] = pick(sums, rows[i], u[i])
    return outcome


@compiled(reorder=True)
def pick_once(p: Array, u: Array) -> Array:
    """The same outcomes from rows of probabilities. A row that is used once is not worth its running sums."""
    outcome = np.full(len(u), -1, np.int64)
    for i in range(len(u)):
        left = u[i]
        for start in range(0, p.shape[1], CHUNK):
            chunk = p[i, start : start + CHUNK]
            mass = 0.0
            for a in range(len(chunk)):
                mass += np.float64(chunk[a])
            if left < mass or start + CHUNK >= p.shape[1]:
                break
            left -= mass
        for a in range(len(chunk)):
            if chunk[a] > 0 and left >= 0:
                outcome[i] = start + a
                left -= np.float64(chunk[a])
        if outcome[i] < 0:  # rounding left the row just short of u
            outcome[i] = np.argmax(p[i])
    return outcome


def stratified(rng: np.random.Generator, count: int, shape: tuple[int, ...]) -> Array:
    """`count` uniform numbers for each entry of `shape`: one in each of `count` equal strata.

    They come in mirrored pairs u and 1 - u, so that the mean of a linear function of Gaussian draws is exact.
    Along the last axis the strata are shuffled apart, as in a Latin hypercube. An odd count is rounded up.
    """
    half = (count + 1) // 2
    strata = np.arange(half, dtype=float).reshape(half, *[1] * len(shape))
    u = (strata + rng.random((half, *shape))) / (2 * half)
    u = np.maximum(u, 1e-15)  # neither u nor 1 - u may round to an end
    if len(shape) > 1 and shape[-1] > 1:
        u = rng.permuted(u, axis=0)
        u = np.where(rng.random(u.shape) < 0.5, u, 1 - u)
    return np.concatenate([u, 1 - u])
