"""Files that list actions: a policy's probabilities, and embeddings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opegym.core import validation as valid
from opegym.core.compute import Array, codes
from opegym.core.errors import InputError
from opegym.core.log import Log
from opegym.core.policies import Policy, TabularPolicy
from opegym.core.problem.named import Listed, action_ids, by_state, logged_ids, spread
from opegym.core.tables.action_columns import read_actions
from opegym.core.tables.column import MAX_CELLS
from opegym.core.tables.features import features, states_of
from opegym.core.tables.headings import positions
from opegym.core.tables.reader import read_table
from opegym.core.tables.roles import usual_names
from opegym.core.tables.table import Table, is_row_number

PROBABILITY = ("probability", "prob", "p", "target", "propensity")
MOST_ROUNDING = 0.02  # of a sum of printed probabilities, however many there are


def _names(role: str, options: Mapping[str, Any]) -> list[str]:
    """A second table may call a column what the log does."""
    return [*usual_names(role), *filter(None, [options.get(role)])]


def _actions(table: Table, options: Mapping[str, Any]) -> tuple[list[int], Array]:
    """(the columns of the action, each row's action)."""
    several = (options.get("action") or "").split(",")
    if len(several) > 1 and not table.matches(_names("action", options)):
        columns = table.select(options["action"])
    elif not table.matches(_names("action", options)) and table.names[0] in ("index", "Unnamed: 0"):
        columns = [0]  # a DataFrame's index
    else:
        columns = [table.need("action", _names("action", options))]
    return columns, read_actions(table.columns(columns), continuous=False).ids()


def normalized(probs: Array, field: str, notes: list[str]) -> Array:
    """Rows that sum to 1, where they miss it only by the rounding of their printed digits."""
    sums = probs.sum(axis=1, keepdims=True)
    error = abs(sums - 1).max()
    if not error > valid.ROUNDING:
        return probs
    digits = next(
        (digits for digits in range(2, 8) if np.allclose(probs.round(digits), probs, rtol=1e-7, atol=0)), 8
    )
    allowed = min(probs.shape[1] * 0.5 * 10.0**-digits, MOST_ROUNDING)
    if error >= allowed * (1 - 1e-6):
        return probs
    notes.append(
        f"the probabilities of {field} are rounded to {digits} decimals, so they are scaled to sum to 1"
    )
    return probs / sums


def read_policy(path: Path, options: Mapping[str, Any], notes: list[str]) -> Listed:
    """A policy as rows of action, probability and perhaps state. Pairs left out are never played."""
    state_names = _names("obs", options)
    with read_table(path, [*_names("action", options), *state_names, *PROBABILITY]) as table:
        ids = _actions(table, options)[1]
        chance = table.numbers(table.need("probability", PROBABILITY))
        chance = valid.probabilities(chance, "probability", table.rows, positive=False)
        state_column = table.usual("state", state_names)
        states, state = codes(
            states_of(table[state_column[0]]) if state_column else np.zeros(table.rows, int)
        )
        actions, action = codes(ids)
        valid.distinct(state * len(actions) + action, "action", ids, "is listed twice")

        valid.count(len(states) * len(actions), "states x actions", MAX_CELLS)
        probs = np.zeros((len(states), len(actions)))
        probs[state, action] = chance
        probs = normalized(probs, path.name, notes)
        sums = probs.sum(axis=1)[state]
        whose = "its state's" if state_column else "the"
        valid.require(
            abs(sums - 1) <= valid.ROUNDING,
            "probability",
            sums,
            f"is what {whose} probabilities sum to, not 1",
        )

    def build(log: Log) -> Policy:
        lacking = f"{path.name} must list each logged action, if only with probability 0, but lacks"
        positions(logged_ids(log), actions, lacking)
        rows = spread(probs, actions, log, path.name)
        return by_state(rows, states, log, path.name) if state_column else TabularPolicy(rows)

    return Listed(actions, build)


def read_embeddings(path: Path, options: Mapping[str, Any], notes: list[str]) -> Listed:
    """One row an action. Every other column is a feature, except row numbers."""
    with read_table(path, _names("action", options)) as table:
        keys, ids = _actions(table, options)
        valid.distinct(ids, "action", ids, "is listed twice")
        columns = [i for i, name in enumerate(table.names) if i not in keys and not is_row_number(name)]
        if not columns:
            raise InputError("there are no columns of embeddings")
        vectors = valid.finite(features(table.columns(columns)), "embeddings")
    notes.append(f"read {path.name} ({table.describe({'embeddings': columns})})")
    return Listed(ids, lambda log: vectors[positions(action_ids(log), ids, f"{path.name} lacks the actions")])
