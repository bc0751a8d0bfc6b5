"""The small tabular environments, as data. Axes are states x actions x outcomes."""

import numpy as np
from numpy.typing import ArrayLike

from opegym.core import validation as valid
from opegym.envs.mdps.tabular import Tables

GRID = "........ ..f.H... ...H..f. .f...H.f ...H..f. .HH.f.H. .H..H.H. ...H.f.G"
GRID_ROUTE = "RRDRRRDD RRDLRRDD RDDRRRRD RRRRDRRD RUURDRRD UURRRDRD DRRURDRD RRURRRRR"
GRID_REWARDS = {".": -0.01, "f": -0.005, "H": -0.5, "G": 1.0}
GRID_SLIP = 0.2  # the chance that a stochastic Gridworld replaces the action by a uniform one
GRAPH_SLIP = 0.25  # the chance that a stochastic Graph flips a move


def _repeated(horizon: int, prob: ArrayLike, reward: ArrayLike, reward_noise: float = 0.0) -> Tables:
    """One choice, with tables of actions x outcomes, made `horizon` times. The step is a hidden state."""
    horizon = valid.count(horizon, "horizon", 10**6)
    step = np.arange(horizon)[:, None, None]
    last = step == horizon - 1
    return Tables(
        prob=np.asarray(prob)[None],
        next_state=np.where(last, step, step + 1),
        reward=np.asarray(reward)[None],
        done=last,
        observation=np.zeros(horizon),
        reward_noise=reward_noise,
    )


def two_step(horizon: int = 2, reward_noise: float = 0.0) -> Tables:
    """One visible state for `horizon` steps. Action 0 pays 1 and action 1 pays 0."""
    return _repeated(horizon, prob=[[1], [1]], reward=[[1], [0]], reward_noise=reward_noise)


def cautious_aggressive(aggressive_reward: float = -5.0, cautious_reward: float = -1.0) -> Tables:
    """One state and no end. Action 0 is cautious, action 1 aggressive."""
    return Tables(prob=1, next_state=0, reward=[[[cautious_reward], [aggressive_reward]]])


def left_right() -> Tables:
    """A bandit. Left pays 1; right pays 2 or 4."""
    return Tables(prob=0.5, next_state=0, reward=[[[1, 1], [2, 4]]], done=True)


def two_state_loop() -> Tables:
    """Two states that alternate under the only action. Leaving the second pays 1."""
    return Tables(prob=1, next_state=[[[1]], [[0]]], reward=[[[0]], [[1]]])


def graph(
    horizon: int = 4,
    stochastic: bool = False,
    sparse: bool = False,
    noisy: bool = False,
    aliased: bool = False,
    blocks: int | None = None,
) -> Tables:
    """Layers of a top state, which pays 1, and a bottom one, which pays -1 (Voloshin et al., 2019).

    Aliased, it shows only which of `blocks` runs of states it is in; by default a run is about three layers.
    """
    horizon = valid.count(valid.between(horizon, "horizon", 2, 10**6), "horizon")
    state = np.arange(2 * horizon - 1)[:, None, None]  # after the start, odd states are the top ones
    layer = (state + 1) // 2
    last = layer == horizon - 1
    on_entering = [0, 0] if sparse else [1, -1]
    on_ending = np.where(state % 2, 1, -1)
    observation = state.ravel().copy()
    if aliased or blocks:
        runs = valid.count(blocks or max(1, (horizon - 1) // 3), "blocks", len(observation) - 1)
        for block, members in enumerate(np.array_split(np.arange(1, len(observation)), runs)):
            observation[members] = block
    slip = GRAPH_SLIP if stochastic else 0
    return Tables(
        prob=np.array([[1 - slip, slip], [slip, 1 - slip]]),
        next_state=np.where(last, state, 2 * layer + [1, 2]),
        reward=np.where(last, on_ending, on_entering),
        done=last,
        observation=observation,
        reward_noise=float(noisy),
    )


def gridworld(stochastic: bool = False) -> Tables:
    """An 8 x 8 grid with holes and a goal (Voloshin et al., 2019). Actions: left, down, right, up."""
    cells = np.array(list(GRID.replace(" ", "")))
    row, column = np.divmod(np.arange(64)[:, None, None], 8)
    next_row = np.clip(row + np.array([0, 1, 0, -1]), 0, 7)  # an outcome is the move that is really made
    next_column = np.clip(column + np.array([-1, 0, 1, 0]), 0, 7)
    next_state = 8 * next_row + next_column
    on_edge = ((row == 0) | (column == 0)).ravel()
    slip = GRID_SLIP if stochastic else 0
    return Tables(
        prob=(1 - slip) * np.eye(4) + slip / 4,
        next_state=next_state,
        reward=np.array([GRID_REWARDS[cell] for cell in cells])[next_state],
        done=cells[next_state] == "G",
        start=on_edge / on_edge.sum(),
        reference=np.array(["LDRU".index(move) for move in GRID_ROUTE.replace(" ", "")]),
    )


def circle(n_states: int = 5) -> Tables:
    """A ring with no end and a uniform start. Action 0 steps clockwise and pays 1; action 1 steps back."""
    n = valid.count(n_states, "n_states", 10**7)
    next_state = (np.arange(n)[:, None, None] + [[1], [-1]]) % n
    return Tables(prob=1, next_state=next_state, reward=[[1], [0]], start=np.full(n, 1 / n))


def model_win() -> Tables:
    """Three states that a tabular model gets right (Thomas & Brunskill, 2016)."""
    return Tables(
        prob=[[[0.4, 0.6], [0.6, 0.4]], [[1.0, 0.0], [1.0, 0.0]], [[1.0, 0.0], [1.0, 0.0]]],
        next_state=[[[1, 2]], [[0, 0]], [[0, 0]]],
        reward=[[[1, -1]], [[0, 0]], [[0, 0]]],
    )


def model_fail() -> Tables:
    """Two steps and one observation: the first action secretly sets the second reward to 1 or -1."""
    return Tables(
        prob=1,
        next_state=[[[1], [2]], [[1], [1]], [[2], [2]]],
        reward=[[[0]], [[1]], [[-1]]],
        done=[[[False]], [[True]], [[True]]],
        observation=[0, 0, 0],
    )


def random_mdp(
    n_states: int = 10,
    n_actions: int = 2,
    branching: int = 3,
    termination: float = 0.0,
    reward_noise: float = 0.0,
    world_seed: int = 0,
) -> Tables:
    """Each pair has `branching` random successors, with rewards from U(0, 1). The start is uniform."""
    n_states = valid.count(n_states, "n_states")
    n_actions = valid.count(n_actions, "n_actions")
    branching = valid.count(branching, "branching")
    valid.count(n_states * n_actions * branching, "n_states x n_actions x branching", 10**8)
    termination = valid.between(termination, "termination", 0, 1)
    rng = valid.generator(world_seed, "world_seed")
    prob = rng.dirichlet(np.ones(branching), (n_states, n_actions))
    next_state = rng.integers(n_states, size=prob.shape)
    reward = rng.random(prob.shape)
    done = np.zeros(1, bool)
    if termination:  # each outcome gets a twin that ends the episode
        prob = np.concatenate([(1 - termination) * prob, termination * prob], axis=2)
        next_state = np.tile(next_state, 2)
        reward = np.tile(reward, 2)
        done = np.repeat([False, True], branching)
    start = np.full(n_states, 1 / n_states)
    return Tables(prob, next_state, reward, done, start, reward_noise=reward_noise, world_seed=world_seed)


def gamble(horizon: int = 5, crash: float = 0.05) -> Tables:
    """Two actions with a mean reward of 1 and different tails, for `horizon` steps.

    Action 0 pays 0 or 2 with equal chances. Action 1 pays 2, except with chance `crash`, when it loses enough
    to even out.
    """
    crash = valid.between(crash, "crash", 1e-9, 0.5)
    return _repeated(
        horizon, prob=[[0.5, 0.5], [crash, 1 - crash]], reward=[[0.0, 2.0], [2 - 1 / crash, 2.0]]
    )


def confounded_bandit(n_contexts: int = 4, effect: float = 0.6, world_seed: int = 0) -> Tables:
    """A bandit with a hidden coin that decides which of two actions is the better one.

    The state is 2 x context + coin, and only the context is seen. An action pays 1 with a chance near a half,
    which is higher by `effect` when the action matches the coin than when it does not.
    """
    n_contexts = valid.count(n_contexts, "n_contexts", 10**6)
    effect = valid.between(effect, "effect", 0, 1)
    rng = valid.generator(world_seed, "world_seed")
    context, coin = np.divmod(np.arange(2 * n_contexts), 2)
    room = (1 - effect) / 4  # keeps every chance well inside (0, 1)
    average = 0.5 + rng.uniform(-room, room, (n_contexts, 2))
    chance = average[context] + np.where(coin[:, None] == np.arange(2), effect, -effect) / 2
    return Tables(
        prob=np.stack([1 - chance, chance], axis=2),
        next_state=np.arange(2 * n_contexts)[:, None, None],
        reward=[0, 1],
        done=True,
        start=np.full(2 * n_contexts, 0.5 / n_contexts),
        observation=context,
        world_seed=world_seed,
    )
