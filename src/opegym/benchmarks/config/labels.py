"""Names for a study's values: as JSON data, as a cell of a table, and as a hash."""

import hashlib
import json
import math
from typing import Any

import numpy as np

from opegym.benchmarks.config.user_code import fingerprint


def plain(value: object) -> Any:
    """A value as JSON data. Code is shown by its name, and 3.0 is 3."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    name = getattr(value, "__name__", None) or getattr(value, "name", None)
    return name if isinstance(name, str) else f"{type(value).__name__}#{fingerprint(value).hash[:8]}"


def is_data(value: object) -> bool:
    """Whether a study file could hold the value, which rules out code and other objects."""
    if isinstance(value, dict):
        return all(map(is_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_data, value))
    return value is None or isinstance(value, str | int | float)


def label(value: object) -> Any:
    """A value as one cell of a table."""
    shown = plain(value)
    if not isinstance(shown, dict):
        return json.dumps(shown) if isinstance(shown, list | bool | None) else shown
    words = [str(item) if key == "policy" else f"{key}={label(item)}" for key, item in shown.items()]
    return shown.get("name", " ".join(words) or "default")


def digest(*values: object) -> str:
    """A hash of plain values that is the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(plain(values), sort_keys=True).encode()).hexdigest()[:32]
