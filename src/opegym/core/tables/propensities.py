"""A table's propensities, and whether they can be those of the logged actions."""

import numpy as np

from opegym.core import validation as valid
from opegym.core.compute import Array, codes, reciprocal
from opegym.core.episodes import steps_of
from opegym.core.errors import InputError, unknown
from opegym.core.tables.column import Column
from opegym.core.tables.roles import option

LOGGED = "logged"
AGREEMENT = 1e-3  # how far a propensity and the exponential of its logarithm may differ, as they are printed
SAMPLE = 100_000  # rows that are enough to show what a column is

# A column is taken for one action's chance where that explains the actions much better than a coin, in
# log-likelihood, and where the errors of the usual reading exceed its own, in standard deviations.
BETTER_THAN_A_COIN = 1.5
LARGEST_ERROR = 4.0
EXCESS_ERROR = 2.25
IMPOSSIBLE = 6.0  # standard deviations, enough for the worst of many actions
FLOORS = (1e-100, 0.05)  # on propensities; the second keeps a few tiny ones from drowning the evidence

# The mean of 1 / propensity is about the number of discrete actions, or the range of continuous ones.
FEW_ACTIONS = 10  # up to this many distinct values, fractions are labels whatever that mean is
LEAST_SHARE = 0.3  # of their number, under which the mean is taken for a range


def read_propensities(direct: Column | None, logarithm: Column | None, continuous: bool) -> dict[str, Array]:
    """The keyword of `Log.from_arrays` for a column of propensities, one of their logarithms, or both."""
    values = None if direct is None else _one_a_row(direct)
    if logarithm is not None:
        logs = _one_a_row(logarithm)
        if not continuous:
            valid.require(
                logs <= valid.ROUNDING, "log_propensity", logs, "is not the logarithm of a probability"
            )
        if direct is not None and values is not None:
            agree = np.isclose(np.exp(logs), values, rtol=AGREEMENT, atol=AGREEMENT)
            advice = f"name the one to use with {option('propensity')} or --log-propensity"
            valid.require(agree, direct.name, values, f"is not the exponential of {logarithm.name}; {advice}")
        if continuous:
            return {"log_propensity": logs}
        values = np.exp(logs) if values is None else values
    return {} if values is None else {"propensity": values}


def _one_a_row(column: Column) -> Array:
    matrix = column.matrix()
    if matrix is not None and matrix.shape[1] > 1:
        raise InputError(
            f'{column.name} has a value for each action; give it as --behavior, with --propensity ""'
        )
    return column.numbers()


def require_probabilities(values: Array, name: str) -> None:
    """Refuse what is no probability of an action that was taken, and name the likely cause."""
    if values.min() > 0 and values.max() <= 1 + valid.ROUNDING:
        return
    if values.min() >= 0 and values.max() > 1 + valid.ROUNDING:
        cause = "an inverse propensity or a percentage" if values.min() >= 1 else "a percentage, or a density"
        valid.require(
            values <= 1 + valid.ROUNDING,
            name,
            values,
            f"is above 1, so it is not a probability; is it {cause}?",
        )
    valid.probabilities(values, name, len(values), positive=True)


def refuse_densities(values: Array, action: Array, column: str) -> None:
    """Refuse the densities of continuous actions that were rounded, and so repeat as labels do."""
    count = action.max() + 1
    if count > FEW_ACTIONS and values.min() > 0 and np.mean(1 / values) < LEAST_SHARE * count:
        raise InputError(
            f"{column} is too large to be the chance of one of {count:,} actions. If they are continuous and "
            "rounded, give --action-range LOW HIGH (action_space= in Python), where -inf and inf will do; "
            f"if they are labels, give {option('n_actions')}"
        )


def of_logged_actions(chance: Array, ids: Array, named: str) -> Array:
    """Propensities from the chance of the `named` one of two actions."""
    is_named = ids.astype(str) == str(Column.of("propensity_of", [named]).ids()[0])
    others = ids[~is_named]
    if len(others) and (others != others[0]).any():
        if not is_named.any():
            raise unknown("action", named, np.unique(ids)[:1000].astype(str).tolist())
        raise InputError(
            "propensity_of needs a log with two actions, since the other gets the chance that is left"
        )
    return np.where(is_named, chance, 1 - chance)


def given_items_above(
    values: Array, starts: Array, order: Array | None, chance_of: object, column: str
) -> Array:
    """Each item's chance given the items above it, from chances of the kind that `chance_of` names.

    A whole slate's chance goes to its first slot, so that every slot gets the slate's weight.
    """
    if chance_of not in (None, LOGGED, "slate", "prefix"):
        raise InputError(f"for slates, propensity_of is {LOGGED}, slate or prefix, not {chance_of!r}")
    order = np.arange(len(values)) if order is None else order
    lower = np.flatnonzero(steps_of(starts) > 0)
    rows = order[lower]
    above = values[order[lower - 1]]
    if chance_of is None and len(rows) and (values[rows] == above).all():
        raise InputError(
            f"{column} is the same in every position of a slate. If it is the whole slate's chance, give "
            f"{option('propensity_of', 'slate')}; if the item's in its position, --marginal {column!r}; "
            f"if the item's given those above it, --propensity-of {LOGGED}"
        )
    if chance_of in (None, LOGGED):
        return values
    fits = np.ones(len(values), bool)
    fits[rows] = (
        np.isclose(values[rows], above) if chance_of == "slate" else values[rows] <= above * (1 + AGREEMENT)
    )
    valid.require(fits, column, values, f"cannot be the chance of the {chance_of}, given the row above it")
    conditional = values.copy()
    conditional[rows] = np.minimum(values[rows] * reciprocal(above), 1)
    return conditional


def refuse_one_actions_chance(values: Array, action: Array, names: Array | None, column: str) -> None:
    """Refuse a column that is the chance of one of two actions in every row, as a propensity score is."""
    stride = len(values) // SAMPLE + 1
    chance = values[::stride]
    taken = action[::stride]
    low = taken.min()
    high = taken.max()
    if low == high or ((taken != low) & (taken != high)).any() or chance.min() < 0 or chance.max() > 1:
        return
    for candidate in high, low:
        took = taken == candidate
        with np.errstate(divide="ignore"):
            likelihood = np.log(2 * np.where(took, chance, 1 - chance)).sum()
        own_error = _miscalibration(took, chance)
        usual_error = _miscalibration(took, np.where(took, chance, 1 - chance))
        if (
            likelihood > BETTER_THAN_A_COIN
            and own_error < LARGEST_ERROR
            and usual_error > own_error + EXCESS_ERROR
        ):
            name = candidate if names is None else names[candidate]
            raise InputError(
                f"{column} looks like the chance of action {name} in every row, not of the action that was "
                f"logged. If it is, give {option('propensity_of', str(name))}; "
                f"if not, --propensity-of {LOGGED}"
            )


def _miscalibration(took: Array, chance: Array) -> float:
    """How far the actions are from these chances, in standard deviations: in level or in slope."""
    errors = []
    for weight in np.ones(len(chance)), chance - 0.5:
        variance = weight**2 @ (chance * (1 - chance))
        errors.append(abs(weight @ (took - chance)) / np.sqrt(variance + 1e-12))
    return float(max(errors))


def doubt(propensity: Array, action: Array, labels: Array | None) -> str | None:
    """Why these cannot be the probabilities of the logged actions, if the log shows it."""
    stride = len(action) // SAMPLE + 1
    chance = propensity[::stride]
    taken, position = codes(action[::stride])
    advice = "so they cannot be those of the logged actions, unless rows were filtered by action"

    # An action's inverse propensities add up to about the number of rows in which it could be played.
    for floor in FLOORS:
        inverse = 1 / np.maximum(chance, floor)
        excess = (np.bincount(position, inverse) - len(chance)) / np.sqrt(np.bincount(position, inverse**2))
        if excess.max() > IMPOSSIBLE:
            worst = taken[np.argmax(excess)]
            name = worst if labels is None else labels[worst]
            return f"action {name} occurs too often for its propensities, {advice}"

    # The chance that a likely action leaves to others shows as rows with a propensity under a half.
    likely = chance[chance > 0.5]
    expected = ((1 - likely) / likely).sum()
    if expected - (len(chance) - len(likely)) > IMPOSSIBLE * np.sqrt(2 * expected + 1):
        return f"too few rows have the low propensities that the high ones imply, {advice}"
    return None
