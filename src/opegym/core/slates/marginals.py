"""The chance that Plackett-Luce puts an item in a slot, without listing slates.

Plackett-Luce is a race. By the time exp(u), item b has arrived with the chance 1 - exp(-h_b), where
h_b = exp(logit_b + u), and the order of arrival is the ranking. So

    M(k, a) = integral over u of h_a exp(-h_a) Pr(exactly k other items have arrived).

That probability is a coefficient of a polynomial with one factor for each other item. The integrand is
smooth, so the trapezoid rule gives about ten digits from a few dozen nodes.
"""

import numpy as np

from opegym.core.compute import BLOCK, Array, compiled, map_blocks

NEGLIGIBLE = 27.0  # the integral leaves out tails of about exp(-27)
WIDEST_GAP = 40.0  # a wider gap between two logits settles their order just as surely, so it is narrowed
FIRST_NODE = -3.3  # on the scale s of `_nodes`; exp(-27) of the arrivals come earlier
LANES = 8  # the number of nodes is a multiple of this, for vector instructions
USUAL_NODES = 64  # sizes the blocks of rows


def slot_marginals(
    logits: Array, slots: int, items: Array | None = None, passing: Array | None = None
) -> Array:
    """M(k, a) as rows x slots x items.

    Args:
        logits: rows x all items. An item whose logit is -inf is never shown.
        items: The items that are wanted in each row, none of them twice. By default all.
        passing: rows x all items. Each slate then counts with the product of these over the items above a.
    """
    n_rows, n_items = logits.shape
    wanted = n_items if items is None else items.shape[1]

    def block(part: slice) -> Array:
        z, last_arrival = _standardized(logits[part], slots)
        factor = np.ones(z.shape) if passing is None else passing[part]
        if items is not None:
            order = _wanted_first(items[part], n_items)
            z = np.take_along_axis(z, order, axis=1)
            factor = np.take_along_axis(factor, order, axis=1)
        u, weight = _nodes(last_arrival.max(), slots)
        out = np.zeros((len(z), slots, wanted))
        step = max(BLOCK // (n_items * len(u)), 1)  # so that memory holds few rows of items x nodes
        for rows in (slice(start, start + step) for start in range(0, len(z), step)):
            waiting, hazard = _waiting(z[rows], u)
            passes = np.ascontiguousarray(factor[rows])
            _integrate(hazard, waiting, passes, weight, out[rows], work=hazard.size * slots)
        return out

    return np.concatenate(map_blocks(block, n_rows, n_items * USUAL_NODES))


def _standardized(logits: Array, slots: int) -> tuple[Array, Array]:
    """(the same races with narrow gaps and rates that sum to 1, the u by which each has filled its slots)."""
    order = np.argsort(-logits, axis=1)
    ranked = np.take_along_axis(logits, order, axis=1)
    with np.errstate(invalid="ignore"):
        gaps = np.fmin(-np.diff(ranked, prepend=ranked[:, :1]), WIDEST_GAP)
    ranked = np.where(np.isneginf(ranked), -np.inf, -np.cumsum(gaps, axis=1))
    ranked -= np.log(np.exp(ranked).sum(axis=1, keepdims=True))
    z = np.empty(ranked.shape)
    np.put_along_axis(z, order, ranked, axis=1)

    # The slots are filled once each of the best few has arrived, or once enough of many are due (Chernoff).
    enough = slots + NEGLIGIBLE + np.sqrt(NEGLIGIBLE * (2 * slots + NEGLIGIBLE))
    best = np.arange(1, ranked.shape[1] + 1)
    hazard = np.where(best >= slots, NEGLIGIBLE + np.log(slots), np.inf)
    hazard[best > enough + 1] = -np.log1p(-enough / best[best > enough + 1])
    last_arrival = (np.log(hazard) - ranked).min(axis=1)
    last_finite = np.where(np.isfinite(ranked), ranked, 0).min(axis=1)  # for rows with too few items
    return z, np.minimum(last_arrival, np.log(NEGLIGIBLE + np.log(slots)) - last_finite)


def _nodes(last: float, slots: int) -> tuple[Array, Array]:
    """(u, its weight), evenly spaced in s. u = s - exp(-s) - 1 hurries through the empty early times."""
    widest = 0.85 / np.sqrt(slots + 4)  # the k-th arrival has a spread of about 1 / sqrt(k)
    length = last + 1.1 - FIRST_NODE
    count = int(np.ceil(length / widest / LANES)) * LANES
    s = FIRST_NODE + length / count * np.arange(1, count + 1)
    return s - np.exp(-s) - 1, length / count * (1 + np.exp(-s))


def _waiting(z: Array, u: Array) -> tuple[Array, Array]:
    """(exp(-h), h), as rows x items x nodes. h stops at 600, since underflows are slow."""
    overflows = u.max() > 600  # otherwise a product of two exponentials is quicker
    hazard = np.exp(np.minimum(z[:, :, None] + u, 7)) if overflows else np.exp(z)[:, :, None] * np.exp(u)
    waiting = np.negative(np.minimum(hazard, 600, out=hazard))
    return np.exp(waiting, out=waiting), hazard


def _wanted_first(items: Array, n_items: int) -> Array:
    """Each row's wanted items, then the others."""
    other = np.ones((len(items), n_items), bool)
    np.put_along_axis(other, items, False, axis=1)
    return np.hstack([items, np.nonzero(other)[1].reshape(len(items), -1)])


@compiled(reorder=True)
def _integrate(hazard: Array, waiting: Array, passing: Array, weight: Array, out: Array) -> None:
    """Each wanted item needs the race of all the others. Halving the wanted ones shares most of that work.

    races[level] holds every item outside the block of 2^level wanted items that the current one is in. Its
    row k is the chance, at each node, that exactly k of them have arrived.
    """
    rows, slots, wanted = out.shape
    nodes = len(weight)
    depth = 0
    while 1 << depth < wanted:
        depth += 1
    races = np.empty((depth + 1, slots, nodes))
    arriving = np.empty(nodes)
    one_fewer = np.empty(nodes)  # the chance of k - 1 arrivals, and then the new item's
    for i in range(rows):
        races[depth] = 1e-200  # as good as 0, but clear of slow subnormal numbers
        races[depth, 0] = 1
        for a in range(wanted):
            for level in range(depth, -1, -1):
                if a % (1 << level):  # still in the same block
                    continue
                begin = wanted if level == depth else a ^ (1 << level)
                end = hazard.shape[1] if level == depth else min(begin + (1 << level), wanted)
                for k in range(slots if level < depth else 0):
                    for node in range(nodes):
                        races[level, k, node] = races[level + 1, k, node]
                for b in range(begin, end):
                    factor = passing[i, b]
                    for node in range(nodes):
                        h = hazard[i, b, node]
                        arriving[node] = factor * (h * (1 - h / 2) if h < 1e-5 else 1 - waiting[i, b, node])
                        one_fewer[node] = 0
                    for k in range(slots):
                        for node in range(nodes):
                            before = races[level, k, node]
                            races[level, k, node] = before * waiting[i, b, node] + one_fewer[node]
                            one_fewer[node] = before * arriving[node]
            for k in range(slots):
                total = 0.0
                for node in range(nodes):
                    total += weight[node] * hazard[i, a, node] * waiting[i, a, node] * races[0, k, node]
                out[i, k, a] = total
