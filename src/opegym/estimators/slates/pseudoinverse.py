"""The pseudoinverse estimator's weights."""

from functools import lru_cache
from itertools import combinations
from math import comb

import numpy as np

from opegym.core.compute import Array, blocks, shared
from opegym.core.errors import NotApplicable
from opegym.core.problem import Problem
from opegym.core.slates.rankings import NextItem, Rankings, softmax
from opegym.estimators.slates.weights import in_each_slot, in_own_slot, ranking_policy, slot_ratios

MOST_NUMBERS = 2e7  # held at once for one context, in the pass over sets of shown items
MOST_WORK = 1e11  # multiply-adds for all contexts: about a minute
RIDGE = 1e-11  # on a unit diagonal. It stands in for the cutoff of a pseudoinverse, and is quicker.


@shared
def pseudoinverse_weights(problem: Problem) -> Array:
    """E_pi[s]' pinv(E_mu[s s']) s for each slate, where s indicates its (slot, item) pairs."""
    log = problem.log
    mu = ranking_policy(problem, "behavior")
    pi = ranking_policy(problem, "target")
    if mu is None or pi is None:
        raise NotApplicable("needs both policies as PlackettLuce, for the chances of pairs of slots")
    first_steps = log.starts[:-1]
    if mu.logged.rankings.repeats:  # independent slots
        return 1 - log.lengths + np.add.reduceat(slot_ratios(problem), first_steps)
    if _is_uniform(mu.logged.rankings):
        return _under_uniform_logging(problem, mu.n_actions)
    weights = np.empty(log.n_episodes)
    for slots in np.unique(log.lengths).tolist():
        steps = first_steps[log.lengths == slots]
        items = log.action[steps[:, None] + np.arange(slots)]
        weights[log.lengths == slots] = _by_solving(pi.take(steps), mu.take(steps), items)
    return weights


def _is_uniform(rankings: Rankings) -> bool:
    firsts, _ = rankings.contexts
    return not any(rankings.logits(firsts[part]).any() for part in blocks(len(firsts), rankings.n_items))


def _under_uniform_logging(problem: Problem, n_items: int) -> Array:
    """The closed form of Swaminathan et al. (2017), for slates in which no item repeats."""
    first_steps = problem.log.starts[:-1]
    slots = problem.log.lengths
    in_place = np.add.reduceat(in_own_slot(problem, "target"), first_steps)
    anywhere = np.add.reduceat(in_each_slot(problem, "target").sum(axis=1), first_steps)
    partial = 1 + (n_items - 1) * (in_place + (anywhere - slots) / np.maximum(n_items - slots, 1))
    return np.where(slots < n_items, partial, (n_items - 1) * in_place - n_items + 2)


def _by_solving(pi: NextItem, mu: NextItem, items: Array) -> Array:
    """For slates of one length. Each distinct context needs one linear system."""
    target = pi.logged.rankings
    behavior = mu.logged.rankings
    n_items = behavior.n_items
    slots = items.shape[1]
    pair = target.contexts[1][pi.slate] * behavior.rows + behavior.contexts[1][mu.slate]
    _, firsts, context = np.unique(pair, return_index=True, return_inverse=True)

    numbers = sum(comb(n_items, k) for k in range(slots)) * slots * n_items + (slots * n_items) ** 2
    if numbers > MOST_NUMBERS or len(firsts) * numbers * n_items > MOST_WORK:
        raise NotApplicable(
            f"{slots} slots of {n_items:,} items in {len(firsts):,} contexts are too many for the exact "
            "chances of pairs of slots; any size will do if the behavior is uniform or has independent slots"
        )
    solutions = np.empty((len(firsts), slots * n_items))
    step = max(int(MOST_NUMBERS / 20 / numbers), 1)
    for part in (slice(start, start + step) for start in range(0, len(firsts), step)):
        moments = pair_marginals(behavior.logits(mu.slate[firsts[part]], slots), slots)
        wanted = target.marginals(pi.slate[firsts[part]], slots).reshape(len(moments), -1)
        diagonal = np.einsum("cii->ci", moments)
        scale = np.divide(1, np.sqrt(diagonal), out=np.zeros(diagonal.shape), where=diagonal > 1e-100)
        system = moments * scale[:, :, None] * scale[:, None, :] + RIDGE * np.eye(slots * n_items)
        solutions[part] = scale * np.linalg.solve(system, (scale * wanted)[:, :, None])[:, :, 0]
    return solutions[context[:, None], np.arange(slots) * n_items + items].sum(axis=1)


def pair_marginals(logits: Array, slots: int) -> Array:
    """E[s s'] for each row of logits: the chance of item a in slot j together with item b in slot k.

    The next item depends only on the set of items above it, so the pass goes over sets and not over slates.
    """
    rows, n_items = logits.shape
    moments = np.zeros((rows, slots * n_items, slots * n_items))
    chance = np.ones((rows, 1))  # of each set
    joint = np.zeros((rows, 1, 0))  # of each set together with each (slot, item) so far
    for slot in range(slots):
        here = slice(slot * n_items, (slot + 1) * n_items)
        shown = _sets(n_items, slot)[0]
        following = softmax(np.where(shown, -np.inf, logits[:, None, :]))
        flow = chance[:, :, None] * following
        moments[:, : here.start, here] = joint.transpose(0, 2, 1) @ following
        moments[:, here, : here.start] = moments[:, : here.start, here].transpose(0, 2, 1)
        moments[:, here, here] = flow.sum(axis=1)[:, None, :] * np.eye(n_items)
        if slot + 1 < slots:
            _, members, parents = _sets(n_items, slot + 1)
            newest = np.zeros((rows, len(members), n_items))
            newest[:, np.arange(len(members))[:, None], members] = flow[:, parents, members]
            earlier = (following[:, parents, members][:, :, None, :] @ joint[:, parents])[:, :, 0]
            joint = np.concatenate([earlier, newest], axis=2)
            chance = newest.sum(axis=2)
    return moments


@lru_cache(maxsize=16)
def _sets(n_items: int, size: int) -> tuple[Array, Array, Array]:
    """The sets of this size: (as flags, their members, the position of each without each member)."""
    sets = list(combinations(range(n_items), size))
    smaller = {members: index for index, members in enumerate(combinations(range(n_items), max(size - 1, 0)))}
    parents = [[smaller[members[:k] + members[k + 1 :]] for k in range(size)] for members in sets]
    members = np.array(sets, int).reshape(len(sets), size)
    flags = np.zeros((len(sets), n_items), bool)
    np.put_along_axis(flags, members, True, axis=1)
    return flags, members, np.array(parents, int)
