"""Matching names to a log's actions: the headings of columns, and the ids that other tables list."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from opegym.core.compute import Array
from opegym.core.errors import InputError
from opegym.core.tables import cells
from opegym.core.tables.table import brief

ABBREVIATION = 2  # letters from which "med" is taken for a try at "medium"
WORD = re.compile(r"(?:(?<![^\W_])-)?\d+(?:\.\d+)?|[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*")  # or number


def alike(*ids: Array) -> list[Array]:
    """Where some ids are text or fractions, all are compared as text."""
    if all(values.dtype.kind in "biu" for values in ids):
        return list(ids)
    return [_as_text(values) for values in ids]


def _as_text(ids: Array) -> Array:
    return (
        np.array([cells.identifier(str(value)) for value in ids])
        if ids.dtype.kind == "f"
        else ids.astype(str)
    )


def positions(ids: Array, listed: Array, lacking: str) -> Array:
    """Where each id stands in `listed`. The error for those that are absent begins with `lacking`."""
    ids, listed = alike(ids, listed)
    order = np.argsort(listed)
    found = order[np.minimum(np.searchsorted(listed, ids, sorter=order), len(listed) - 1)]
    absent = listed[found] != ids
    if absent.any():
        raise InputError(f"{lacking} {brief(np.unique(ids[absent]))}")
    return found


def as_logged(ids: Array, logged: Array) -> Array:
    """Text ids, with a fraction such as 0.50 written as the log writes it."""
    known = set(map(str, logged))
    by_value = {cells.number(text): text for text in known if "." in text}
    by_value.pop(None, None)
    return np.array(
        [text if text in known else by_value.get(cells.number(text), text) for text in ids.tolist()]
    )


def named_actions(headings: Sequence[str], logged: Array, field: str) -> Array | None:
    """The action that each heading names, as in p_video or P(video); None if no heading names one.

    Headings may name actions that were never logged, but then every logged one must have its heading.
    """
    known = {str(label): label for label in logged.tolist()}
    for label in logged.tolist():
        known.setdefault(_spelling(str(label)), label)

    def action_of(text: str) -> object:
        return known.get(text, known.get(_spelling(text)))

    def matched(texts: list[str]) -> set[object]:
        return set(map(action_of, texts)) - {None}

    candidates = _without_common_ends(headings)
    remainders = max(candidates, key=lambda texts: len(matched(texts)))
    if len(matched(remainders)) < len(logged):  # the headings may not share one form: p_video, banner_prob
        by_word = [_named_word(text, known) for text in candidates[0]]
        remainders = max(remainders, by_word, key=lambda texts: len(matched(texts)))

    found = matched(remainders)
    if len(found) < len(logged) and (labels := _labels_with(candidates[0], logged)):
        return np.array(labels)
    if not found and not _abbreviates(candidates[0], logged):
        return None
    ids = [text if (action := action_of(text)) is None else action for text in remainders]
    if len(found) < len(logged) or len(set(map(str, ids))) < len(ids):
        lacking = [label for label in logged.tolist() if label not in found]
        fault = f"none is the action {brief(lacking)}" if lacking else "two name the same one"
        raise InputError(
            f"the headings of {field}, {brief(headings)}, seem to name actions, but {fault}; "
            "write each action's id in its heading as the log has it"
        )
    texts = [str(action) if action in found else cells.identifier(str(action)) for action in ids]
    whole = logged.dtype.kind in "iu" and all(map(cells.is_whole, texts))
    return np.array(texts).astype(np.int64) if whole else np.array(texts)


def _spelling(text: str) -> str:
    """An id whatever its letter case, its spacing, and the way that a number is written."""
    text = cells.tidy(text).casefold()
    number = cells.number(text)
    if number is not None and np.isfinite(number) and abs(number) < 2**53:
        return repr(float(number))
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text))
    spaced = re.sub(r"[\s_.-]+", "_", unaccented)
    return re.sub(r"(?<=\D)_(?=.)|(?<=.)_(?=\D)", "", spaced)  # 5 mg is 5mg, but 1.5 is not 15


def _without_common_ends(headings: Sequence[str]) -> list[list[str]]:
    """The headings without each part of their common beginning and ending, the shortest first.

    Cuts between words come before cuts inside one, and none falls inside a number.
    """
    lowered = [heading.lower() for heading in headings]
    start = cells.common_start(lowered)
    end = cells.common_start([heading[::-1] for heading in lowered])

    def may_cut(heading: str, at: int) -> bool:
        return not (0 < at < len(heading) and re.match(r"\d\d|\d\.\d", heading[at - 1 :]))

    def is_word_edge(heading: str, at: int) -> bool:
        return not (0 < at < len(heading) and heading[at - 1 : at + 1].isalpha())

    cuts = [
        (first, last)
        for first in range(start, -1, -1)
        for last in range(end, -1, -1)
        if all(first + last < len(h) and may_cut(h, first) and may_cut(h, len(h) - last) for h in headings)
    ] or [(0, 0)]
    cuts.sort(
        key=lambda cut: (
            not all(is_word_edge(h, cut[0]) and is_word_edge(h, len(h) - cut[1]) for h in headings)
        )
    )
    return [[heading[first : len(heading) - last] for heading in headings] for first, last in cuts]


def _runs(text: str) -> list[str]:
    """Each word of a text, and each run of its words."""
    words = list(WORD.finditer(text))
    return [text[first.start() : last.end()] for i, first in enumerate(words) for last in words[i:]]


def _named_word(text: str, known: dict[str, object]) -> str:
    """The longest run of words in the text that is an action, or else the text."""
    return max((run for run in _runs(text) if _spelling(run) in known), key=len, default=text)


def _labels_with(remainders: list[str], logged: Array) -> list[str] | None:
    """The label that has each text among its words, as send_sms has sms, if that pairs them one to one."""
    if logged.dtype.kind != "U" or len(remainders) != len(logged):
        return None
    having: dict[str, set[str]] = {}
    for label in logged.tolist():
        for run in _runs(label):
            having.setdefault(_spelling(run), set()).add(label)
    choices = [having.get(_spelling(text), set()) for text in remainders]
    labels = [min(own) for own in choices if len(own) == 1]
    return labels if len(set(labels)) == len(logged) else None


def _abbreviates(remainders: list[str], logged: Array) -> bool:
    """Whether a heading is the beginning of an action's label or of a word in it, or the other way round."""
    if logged.dtype.kind != "U":
        return False
    labels = [label.casefold() for label in logged.tolist() if label[:1].isalpha()]
    texts = [text.casefold() for text in remainders if text[:1].isalpha()]
    initials = sorted(texts) == sorted(label[0] for label in labels) and bool(texts)
    words = [word.casefold() for label in logged[:100].tolist() for word in WORD.findall(label)]
    return initials or any(
        min(len(text), len(word)) >= ABBREVIATION and (word.startswith(text) or text.startswith(word))
        for text in texts[:100]
        for word in words
    )
