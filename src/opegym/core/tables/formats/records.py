"""JSON with an object for each row. Ids stay as they are written."""

import re
from itertools import chain, repeat
from typing import Any

from opegym.core.errors import InputError
from opegym.core.tables.column import Column
from opegym.core.tables.table import Table


def of_json(text: str) -> Table:
    """Objects one after another, as in JSON Lines, or one array of them."""
    from pydantic_core import from_json

    try:  # a line break is never inside a string, so one between } and { is between two rows
        records = from_json("[" + re.sub(r"}(?=[ \t]*\n\s*{)", "},", text) + "]")
    except ValueError as error:
        raise InputError(f"it is not valid JSON: {error}") from error
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    elif len(records) == 1 and isinstance(records[0], dict) and _has_no_single_values(records[0]):
        raise InputError(
            "it is one JSON object, as pandas saves by default, and not an object for each row; "
            'save it with to_json(file, orient="records", lines=True)'
        )
    if set(map(type, records)) - {dict}:
        row = next(row for row, record in enumerate(records) if not isinstance(record, dict))
        raise InputError(f"row {row} is not a JSON object with a key for each column")
    names = list(dict.fromkeys(chain.from_iterable(records)))

    def column(i: int) -> Column:
        return Column.of(names[i], list(map(dict.get, records, repeat(names[i]))))

    return Table.of_columns(names, len(records), column)


def _has_no_single_values(record: dict[str, Any]) -> bool:
    return all(isinstance(value, list | dict) for value in record.values())
