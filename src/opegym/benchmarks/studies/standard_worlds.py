"""Three worlds of the standard suite, each with one knob that no registered environment has."""

import numpy as np

import opegym


def corridor(length: int = 8, payout_chance: float = 1.0, world_seed: int = 0) -> opegym.TabularEnv:
    """A walk of `length` steps, at whose end a reward of 1 comes with `payout_chance`.

    Action 0 is safe. Action 1 ends the episode with nothing, by a chance from 0.1 to 0.3 that each state
    draws once. So a longer corridor leaves less of the log near its end, for models as well as for weights.
    """
    fall = np.zeros((length, 2))
    fall[:, 1] = np.random.default_rng(world_seed).uniform(0.1, 0.3, length)
    state = np.arange(length)[:, None, None]
    at_end = state == length - 1
    # The outcomes are: fall, go on and be paid, go on unpaid.
    prob = np.stack([fall, (1 - fall) * payout_chance, (1 - fall) * (1 - payout_chance)], axis=2)
    return opegym.TabularEnv(
        prob,
        next_state=np.minimum(state + 1, length - 1),
        reward=at_end * np.array([0, 1, 0]),
        done=at_end | np.array([True, False, False]),
    )


def fatigue(hidden_share: float = 0.5, world_seed: int = 0) -> opegym.TabularEnv:
    """Eight visible states with random moves and rewards, and a hidden level of fatigue from 0 to 3.

    Action 0 raises the fatigue, and action 1 lowers it. `hidden_share` of each reward is 1 - fatigue / 3,
    and the rest depends on the visible state and the action. At 0, nothing that matters is hidden.
    """
    visible_states, levels, outcomes = 8, 4, 3
    rng = np.random.default_rng(world_seed)
    shape = visible_states, 2, outcomes
    prob = rng.dirichlet(np.ones(outcomes), shape[:2])
    next_visible = rng.integers(visible_states, size=shape)
    visible_reward = rng.random(shape)

    level, visible = np.divmod(np.arange(levels * visible_states), visible_states)
    next_level = np.clip(level[:, None, None] + np.array([[1], [-1]]), 0, levels - 1)
    hidden_reward = 1 - level[:, None, None] / (levels - 1)
    return opegym.TabularEnv(
        prob[visible],
        next_state=next_level * visible_states + next_visible[visible],
        reward=(1 - hidden_share) * visible_reward[visible] + hidden_share * hidden_reward,
        start=(level == 0) / visible_states,
        observation=visible,
    )


def rugged(frequency: float = 1.0, world_seed: int = 0) -> opegym.BanditEnv:
    """Ten actions whose chances of a click are waves over six features.

    At a low `frequency` they are nearly linear. At a high one, no smooth model can follow them.
    """
    rows, features, n_actions = 5000, 6, 10
    rng = np.random.default_rng(world_seed)
    contexts = rng.standard_normal((rows, features))
    directions = rng.standard_normal((features, n_actions)) / np.sqrt(features)
    phases = rng.uniform(0, 2 * np.pi, n_actions)
    chances = 0.5 + 0.45 * np.sin(frequency * contexts @ directions + phases)
    return opegym.BanditEnv(contexts, chances, binary=True, world_seed=world_seed)
