"""What the text of one cell means: nothing, a number, an id, or a printed list or object."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import takewhile
from typing import Any

import numpy as np

# How programs and people write a missing number. Among labels, only the empty cell is missing.
GAPS = frozenset({"", "nan", "na", "n/a", "#n/a", "<na>", "nat", "null", "none", "nil", "\\n", "-", "?", "."})
GAPS |= {"#div/0!", "#value!", "#num!", "#ref!"}  # a spreadsheet's formula that failed
TRUTHS = {"true": 1, "false": 0}
ANSWERS = {"yes": 1, "y": 1, "t": 1, "no": 0, "n": 0, "f": 0}

# 1,234 and 1.234 are thousands in one country and decimals in the next.
GROUPED = re.compile(r"[-+]?[1-9]\d?\d?[.,]\d\d\d")
# Meant as numbers, but not plain ones: $3, 5%, 1.5 kg, 1,234.5.
AMOUNT = re.compile(r"[-+(]?[$€£¥₹]?[-+ ]?\d[\d.,' ]*(%|[$€£¥₹]| [^\W\d]+)?\)?")
INTERVAL = re.compile(r"\[[^][()]+\)|\([^][()]+\]")
RANGE = re.compile(rf"{INTERVAL.pattern}|[<>≤≥]=? ?[\d.]+|[\d.]+ ?(\+|or more)|\d+ ?(-|–|to) ?\d+")

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_OTHER_DIGITS = str.maketrans("−－．０１２３４５６７８９", "--.0123456789")
_PLAIN_NUMBER = re.compile(rf"{_NUMBER}|[-+]?(?i:inf|infinity)")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")  # not 007, whose zeros would be lost
_WHOLE_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)(\.0*|,0+)|-?[0-9](\.[0-9]+)?[eE]\+[0-9]{2}")
_SHORTENED = re.compile(r"-?[1-9][.,]([0-9]{1,14})E\+(1[1-9]|[2-9][0-9])")

_CONSTRUCTOR = r"(?:np\.\w+|[\w.]*(?i:array|tensor)|DenseVector|SparseVector|c|list|OrderedDict|dict)"
_BRACKETED = re.compile(rf"\[.*\]|\{{.*\}}|{_CONSTRUCTOR}?\(.*\)|\w+\(\w+=.*\)", re.DOTALL)
_THOUSANDS = r"[-+]?\d+(?:(?:[ ,]\d\d\d)+\.|(?:\.\d\d\d)+,)\d*"
_BARE_LIST = re.compile(rf"(?=.*\.)(?!{_THOUSANDS}$){_NUMBER}(?:[\s,;|]+{_NUMBER})+")
# Whole numbers without brackets, which only among features are a list. 1,5 and 1 200 are single numbers.
BARE_WHOLES = re.compile(r"(?!-?\d+,\d+$|-?\d{1,3}([ ,]\d\d\d)+$)-?\d+(?:[\s,;|]+-?\d+)+")
_ARRAY_DETAILS = re.compile(r",\s*(?:dtype|device|requires_grad|grad_fn)=[^,)]*|,\s*shape=\([^)]*\)")
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w.]*\(|[][{}):=]|[^][(){}:=\s,;|]+""")
# Spark's two ways to print a sparse vector. Python would put spaces in a tuple of the first form.
_SPARSE = re.compile(r"\((\d+),\[([\d,]*)\],\[([^][ ]*)\]\)")
_SPARSE_REPR = re.compile(r"SparseVector\((\d+), ?\{(.*)\}\)")
_SPARK_KEYS = {"type", "size", "indices", "values"}  # of a vector as Spark saves it; type 1 is dense

NESTED_TYPES = (list, tuple, Mapping, np.ndarray)


def tidy(text: str) -> str:
    """Text without what cannot be seen: outer spaces, no-break spaces and the Unicode form of accents."""
    if text.isascii():
        return text.strip()
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\u200b", "").strip()


def as_text(cell: object) -> str:
    """A Python object as a cell's text, which is empty if it is missing."""
    if cell is None or (isinstance(cell, float | np.floating) and math.isnan(cell)):
        return ""
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)


def number(text: str) -> float | None:
    """The number in tidy text, with either decimal mark: NaN for a gap, and None if it is something else."""
    plain = (text if text.isascii() else text.translate(_OTHER_DIGITS)).replace(",", ".")
    if _PLAIN_NUMBER.fullmatch(plain):
        return float(plain)
    return math.nan if text.lower() in GAPS else TRUTHS.get(text.lower())


def identifier(text: str) -> str:
    """An id as it is written, except that 10.0 and 1e+01 are 10."""
    if not _WHOLE_FLOAT.fullmatch(text) or (GROUPED.fullmatch(text) and "," in text):
        return text
    value = Decimal(text.replace(",", "."))
    return str(int(value)) if value == value.to_integral_value() else text


def is_whole(text: str) -> bool:
    return _WHOLE.fullmatch(text) is not None


def is_shortened(text: str) -> bool:
    """Whether a spreadsheet has dropped the digits of a long id, as in 1.23457E+17."""
    match = _SHORTENED.fullmatch(text)
    return match is not None and len(match[1]) < int(match[2])


def is_nested(text: str) -> bool:
    """Whether tidy text is a printed list or object."""
    return bool(_BRACKETED.fullmatch(text) or _BARE_LIST.fullmatch(text))


def is_printed(cell: object) -> bool:
    return isinstance(cell, str) and is_nested(cell)


def parse_nested(text: str) -> Any:
    """The list or object that JSON, Python, an array library, R or SQL printed. Nothing is evaluated."""
    if match := _SPARSE.fullmatch(text):
        indices, values = (re.findall(r"[^,]+", part) for part in match.group(2, 3))
        return {"type": 0, "size": match[1], "indices": indices, "values": values}
    if match := _SPARSE_REPR.fullmatch(text):
        pairs = re.findall(r"[^,:\s]+", match[2])
        return {"type": 0, "size": match[1], "indices": pairs[::2], "values": pairs[1::2]}
    try:
        return json.loads(text)
    except ValueError:
        tokens = iter(_TOKEN.findall(_ARRAY_DETAILS.sub("", text)))
        items = _container(tokens)
        is_vector = isinstance(items, list) and len(items) == 1 and is_spark_vector(items[0])
        return next(iter(items)) if is_vector else items


def is_spark_vector(cell: object) -> bool:
    if not isinstance(cell, dict) or not {"type", "values"} <= cell.keys() <= _SPARK_KEYS:
        return False
    return str(cell["type"]) == "1" or (str(cell["type"]) == "0" and cell.keys() == _SPARK_KEYS)


def dense(vector: Mapping[str, Any], most: int) -> np.ndarray:
    """All entries of a Spark vector. ValueError if it is malformed, or has more than `most`."""
    values = np.array(vector["values"], np.float64).ravel()
    if str(vector["type"]) == "1":
        return values
    size = int(float(vector["size"]))
    if size > most:
        raise ValueError(f"its size is {size:,}, and the limit for so many rows is {most:,}")
    indices = np.array(vector["indices"], np.int64).ravel()
    if len(indices) != len(values) or ((indices < 0) | (indices >= size)).any():
        raise ValueError("its indices do not fit its size and its values")
    entries = np.zeros(size)
    entries[indices] = values
    return entries


def _container(tokens: Iterator[str]) -> list[Any] | dict[str, Any]:
    """The items up to the next closing bracket. Those with keys make an object."""
    items: list[Any] = []
    keyed: dict[str, Any] = {}
    key = None
    for token in tokens:
        if token in ("]", "}", ")"):
            break
        if token in (":", "=") and items:
            key = str(items.pop())
            continue
        value = _container(tokens) if token[-1] in "[{(" else token.strip("'\"")
        if key is None:
            items.append(value)
        else:
            keyed[key] = value
            key = None
    return keyed | {str(i): item for i, item in enumerate(items)} if keyed else items


def leaves(cell: Any) -> tuple[list[Any], dict[str, Any]]:
    """The single values in a list or object: (those known by position, those known by a key)."""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    listed: list[Any] = []
    keyed: dict[str, Any] = {}
    if isinstance(cell, list | tuple):
        for position, item in enumerate(cell):
            if not isinstance(item, NESTED_TYPES):
                listed.append(item)
                continue
            inner, named = leaves(item)
            listed += inner
            keyed |= {key if len(cell) == 1 else f"{position}.{key}": value for key, value in named.items()}
    elif isinstance(cell, Mapping):
        for key, item in cell.items():
            inner, named = leaves(item)
            keyed |= {f"{key}.{i}" if len(inner) > 1 else str(key): value for i, value in enumerate(inner)}
            keyed |= {f"{key}.{name}": value for name, value in named.items()}
    else:
        listed.append(cell)
    return listed, keyed


def common_start(texts: Sequence[str]) -> int:
    """How many characters all the texts begin with."""
    return sum(1 for _ in takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False)))


def natural_order(text: str) -> str:
    """A sort key that puts x2 before x10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)
