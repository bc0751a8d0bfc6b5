"""Logs and problems from Open Bandit Pipeline's feedback dictionaries."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from opegym.core import actions
from opegym.core import validation as valid
from opegym.core.compute import Array
from opegym.core.errors import InputError
from opegym.core.log import Log
from opegym.core.problem import Problem


def from_obp(feedback: Mapping[str, Any]) -> Log:
    """The log in an Open Bandit Pipeline feedback dictionary. Positions join the context, one-hot."""
    is_continuous = "n_actions" not in feedback and np.asarray(feedback.get("action")).dtype.kind == "f"
    needed = ["action", "reward"] if is_continuous else ["action", "reward", "n_actions"]
    if absent := [key for key in needed if key not in feedback]:
        raise InputError(f"feedback has no {absent[0]!r}")
    obs = feedback.get("context")
    position = _positions(feedback)
    if position.any():
        slots = 1.0 * (position[:, None] == np.unique(position))
        obs = slots if obs is None else np.column_stack([valid.numbers(obs, "context", len(slots)), slots])
    embedding = feedback.get("action_embed")
    if embedding is not None and np.shape(embedding)[1:] == (1,):
        embedding = np.ravel(embedding)
    return Log.from_arrays(
        action=feedback["action"],
        reward=feedback["reward"],
        propensity=feedback.get("pscore"),
        obs=obs,
        embedding=embedding,
        n_actions=feedback.get("n_actions"),
        action_space=actions.unbounded(1) if is_continuous else None,
    )


def obp_problem(
    feedback: Mapping[str, Any], action_dist: ArrayLike, q: ArrayLike | None = None, **options: Any
) -> Problem:
    """A Problem from that library's arrays, which are rounds x actions x positions.

    Each round is read at its own position. `pi_b` is the behavior, `action_context` the actions'
    embeddings, and `p_e_a` the distribution of the logged `action_embed`. `options` go to `Problem`.
    """
    log = from_obp(feedback)
    position = _positions(feedback)

    def at_position(values: Any, field: str) -> Any:
        if np.ndim(values) != 3:
            return values
        table = valid.numbers(values, field, len(log))
        if table.shape[2] > 1 and feedback.get("position") is None:
            raise InputError(f"{field} has {table.shape[2]} positions, but feedback has no position")
        valid.require(position < table.shape[2], "position", position, f"is out of range for {field}")
        return table[np.arange(len(log)), :, position] if position.any() else table[:, :, 0]

    embedding_probs = None if log.embedding is None else feedback.get("p_e_a")
    if embedding_probs is not None and np.shape(embedding_probs)[2:] == (1,):
        embedding_probs = np.asarray(embedding_probs)[:, :, 0]
    known = {
        "behavior": at_position(feedback.get("pi_b"), "pi_b"),
        "embeddings": feedback.get("action_context"),
        "embedding_probs": embedding_probs,
    }
    return Problem(log, at_position(action_dist, "action_dist"), q=at_position(q, "q"), **known | options)


def _positions(feedback: Mapping[str, Any]) -> Array:
    rows = len(feedback["action"])
    given = feedback.get("position")
    position = np.zeros(rows) if given is None else valid.finite(given, "position", rows)
    valid.require((position >= 0) & (position % 1 == 0), "position", position, "is not a whole number from 0")
    return position.astype(np.int64)
