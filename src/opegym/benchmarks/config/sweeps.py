"""A part's sweeps, and the table of keys at each of their points."""

import itertools
import math
from collections.abc import Collection, Iterator
from functools import reduce
from typing import Any

from opegym.benchmarks.config.labels import label
from opegym.benchmarks.config.merging import Table, merge, nested
from opegym.core.errors import InputError, unknown
from opegym.reports.columns import is_result_column

NEVER_SWEPT = ("seeds", "estimators", "learners", "time_limit")


def size(part: Table) -> int:
    """The number of points of a part's sweeps."""
    for key, values in part["sweep"].items():
        if not isinstance(values, list) or not values:
            raise InputError(f"sweep.{key} must be a list of values, not {values!r}")
    return math.prod(map(len, part["sweep"].values()))


def check(part: Table, keys: Collection[str]) -> None:
    """A swept key is one of `keys`, or else the user's word for a list of cases or for a $variable."""
    for key, values in part["sweep"].items():
        if key in NEVER_SWEPT:
            raise InputError(f"{key} cannot be swept")
        if is_result_column(key):
            raise InputError(f"{key} cannot be swept, since the result tables have a column of that name")
        is_key = key.partition(".")[0] in keys
        is_cases = "." not in key and all(isinstance(value, dict) for value in values)
        if not (is_key or is_cases or _mentions(part, f"${key}")):
            raise unknown("swept key", key, [*keys, f"env_args.{key}"])
        if len({str(label(value)) for value in values}) < len(values):
            raise InputError(f"sweep.{key} has two values with one label, among {label(values[:20])}")


def points(part: Table, keys: Collection[str], overrides: Table) -> Iterator[tuple[Table, Table]]:
    """Each combination of a part's swept values: their labels, and the part with them in place."""
    for values in itertools.product(*part["sweep"].values()):
        chosen = dict(zip(part["sweep"], values, strict=True))
        changes = []
        variables = {}
        for key in sorted(chosen, key=lambda key: key.count(".")):  # a whole table before a key inside it
            value = chosen[key]
            if key.partition(".")[0] in keys:
                changes.append(nested(key, value))
            elif isinstance(value, dict):
                changes.append({name: item for name, item in value.items() if name != "name"})
            else:
                variables[f"${key}"] = value
        point = reduce(merge, [*changes, overrides], part)
        del point["sweep"]
        labels = {key: label(value) for key, value in chosen.items()}
        yield labels, _filled(point, variables) if variables else point


def _mentions(value: object, variable: str) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(_mentions(item, variable) for item in value)
    return isinstance(value, str) and value == variable


def _filled(value: Any, variables: Table) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, variables) for item in value]
    return variables.get(value, value) if isinstance(value, str) else value
