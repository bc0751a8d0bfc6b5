"""What the options of `opegym evaluate` stand for: a log's columns, other tables, or the user's code."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from opegym.core import plugins
from opegym.core import validation as valid
from opegym.core.compute import Array, codes
from opegym.core.errors import InputError
from opegym.core.log import Log
from opegym.core.policies import DeterministicPolicy, Policy, UniformPolicy, as_policy
from opegym.core.policies.discrete import softmax
from opegym.core.problem import named
from opegym.core.problem.named import Listed
from opegym.core.slates.plackett_luce import PlackettLuce
from opegym.core.tables import propensities
from opegym.core.tables.action_columns import read_actions, require_distinct_labels
from opegym.core.tables.column import Column
from opegym.core.tables.headings import alike, as_logged
from opegym.core.tables.lookalikes import words
from opegym.core.tables.reader import READ, name_of, read_table
from opegym.core.tables.roles import RoleError, header_names
from opegym.core.tables.steps import Steps, read_steps, unpacked
from opegym.core.tables.table import Table, brief
from opegym.io.action_tables import normalized, read_embeddings, read_policy
from opegym.io.files import is_saved_log, load_saved, log_of

FORMS = "a column, a table's file, uniform or file.py:name"
CONTINUOUS_FORMS = "a column of densities of the continuous actions, or file.py:name"
UNIFORM = "uniform"
TARGET = ("target", "target_prob", "target_probability", "target_propensity")
TARGET_MARGINAL = ("target_marginal",)
TARGET_ACTION = ("target_action", "target_actions")
CHOICE = re.compile(
    r"(\w+_)?(action|arm|choice|chosen|decision|treatment)s?(_id)?"
)  # names a column of actions
DENSITY = re.compile(r"dens|pdf|prob|propensit|pscore|likelihood")  # part of a name that says what it holds
ALLOWED_ACTIONS = ("possible_actions", "available_actions", "legal_actions", "action_mask")
LEAST_ROWS = 30  # for a mean ratio to say anything
RATIO_CAP = 10  # a cap can only lower the mean, and keeps a few huge ratios from hiding an excess
RATIO_SLACK = 0.05  # how far a mean ratio may miss 1, beyond four standard errors
DISPENSABLE = {
    "obs": ["obs", "next_obs"],
    "propensity": ["propensity", "log_propensity"],
    "logger": ["logger"],
}


@dataclass(frozen=True)
class Word:
    """An option's value that stands for a policy or for a model's values."""

    role: Literal["target", "target_marginal", "against", "behavior", "q"]
    text: str
    chosen: bool = False  # whether it is a column of the actions that the policy chooses
    logits: bool = False  # whether its columns hold logits, and not probabilities


@dataclass
class Inputs:
    """A log, and what each word stands for, in the order of the log's actions."""

    log: Log
    parts: dict[Word, Any] = field(default_factory=dict)
    embeddings: Any = None
    notes: list[str] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # why the log lacks its obs, propensity or logger


def read_inputs(
    paths: Sequence[Path],
    given: Sequence[Word],
    options: Mapping[str, Any],
    embeddings: Path | None = None,
    n_actions: int | None = None,
) -> Inputs:
    """Read a log by these `TableOptions`, and everything that goes with it."""
    if is_saved_log(paths):
        inputs = Inputs(load_saved(paths[0], options))
    else:
        discrete = bool(n_actions or embeddings or any(_is_table(word.text) for word in given))
        if n_actions not in (None, 2) and options.get("propensity_of") is None:
            options = {**options, "propensity_of": propensities.LOGGED}
        with read_table(paths, header_names(options), sheet=options.get("sheet")) as table:
            names = [*header_names(options), *(word.text for word in given)]
            inputs = _from_table(unpacked(table, names), given, options, discrete)
        inputs.faults = {role: f"{name_of(paths)}: {fault}" for role, fault in inputs.faults.items()}

    columns = inputs.parts
    inputs.parts = {}
    for word in dict.fromkeys([*given, *columns]):  # in the user's order, which settles ties in a ranking
        inputs.parts[word] = columns[word] if word in columns else _elsewhere(word, inputs, options)
    if not any(word.role in ("target", "target_marginal") for word in inputs.parts):
        forms = CONTINUOUS_FORMS if inputs.log.is_continuous else FORMS
        raise InputError(f"--target is missing: give {forms}, or else --target-action")
    if embeddings:
        inputs.embeddings = read_embeddings(embeddings, options, inputs.notes)
    _settle(inputs, n_actions)
    return inputs


def _is_table(text: str) -> bool:
    return Path(text).suffix.lower() in READ or Path(text).is_file()


def _usual_targets(table: Table, given: Sequence[Word]) -> list[Word]:
    """The words for columns with a target's usual names, where the user gave no target."""
    roles = {word.role for word in given}
    if "target" in roles:
        return []
    found = [Word("target", table.names[i]) for i in table.usual("target", TARGET)]
    found = found or [
        Word("target", table.names[i], chosen=True) for i in table.usual("target", TARGET_ACTION)
    ]
    if "target_marginal" not in roles:
        found += [Word("target_marginal", table.names[i]) for i in table.usual("target", TARGET_MARGINAL)]
    return found


def _from_table(table: Table, given: Sequence[Word], options: Mapping[str, Any], discrete: bool) -> Inputs:
    """The log, and those of the words that are columns of its table."""
    given = [*given, *_usual_targets(table, given)]
    own = {word: found for word in given if (found := _columns(table, word))}
    elsewhere = [i for found in own.values() for i in found]
    has_behavior = any(word.role == "behavior" for word in given)

    faults: dict[str, str] = {}
    while True:  # a fault in a column counts only once an estimator needs the column
        try:
            steps = read_steps(
                table, options, elsewhere=elsewhere, has_behavior=has_behavior, discrete=discrete
            )
            break
        except RoleError as error:
            if error.role not in DISPENSABLE or error.role in faults:
                raise
            faults[error.role] = str(error)
            options = {**options, **dict.fromkeys(DISPENSABLE[error.role], "")}
    if any(word.text == UNIFORM for word in given):
        _require_same_actions(steps)

    columns = table.describe(steps.roles)
    for word, found in own.items():
        columns += "; " + table.describe({"target action" if word.chosen else word.role: found})
    inputs = Inputs(log_of(steps).replace(columns=columns), notes=steps.notes, faults=faults)
    chooses = any(word.chosen for word in given)
    with steps.numbering_rows():
        for word, found in own.items():
            part = _of_columns(word, steps.table.columns(found), inputs, chooses)
            if inputs.log.is_slate and np.ndim(part) == 1 and word.role != "target_marginal":
                part = _given_items_above(part, inputs.log, options.get("propensity_of"), word.text)
            inputs.parts[word] = part
    if steps.unused:
        inputs.notes.append(f"columns not used: {brief(steps.unused)}")
    return inputs


def _given_items_above(chances: Array, log: Log, chance_of: object, column: str) -> Array:
    """A policy's column on slates is of the same kind as the propensities."""
    if chance_of is None and log.propensity is not None:
        return chances
    return propensities.given_items_above(chances, log.starts, log.order, chance_of, column)


def _columns(table: Table, word: Word) -> list[int]:
    """The columns that a word names: none if it is a policy, a file or a value model."""
    text = word.text
    if text == UNIFORM and table.matches([text]):
        raise InputError(f"{word.role} could be the uniform policy, or the column of that name; rename it")
    is_name = text == UNIFORM or (word.role == "q" and "," not in text and "*" not in text)
    if (is_name or ":" in text or _is_table(text)) and not word.chosen and not table.matches([text]):
        return []
    return table.select(text)


def _require_same_actions(steps: Steps) -> None:
    """Refuse `uniform` where a column says that the actions on offer differ from row to row."""
    for position in steps.table.matches(ALLOWED_ACTIONS):
        column = steps.table[position]
        if (
            column.name in steps.unused
            and len({frozenset(re.findall(r"\w+", text)) for text in column.distinct[0]}) > 1
        ):
            raise InputError(
                f"the column {column.name!r} offers other actions in some rows, so uniform has two meanings; "
                f"give the policy's probabilities as columns, or --ignore {column.name!r} to play all actions"
            )


def _of_columns(word: Word, columns: list[Column], inputs: Inputs, chooses: bool) -> Any:
    """Probabilities or values for each row, or the actions that a policy chooses."""
    log = inputs.log
    first = columns[0]
    if word.chosen or (word.role == "against" and len(columns) == 1 and _holds_actions(first, log, chooses)):
        return _chosen(columns, inputs)
    if word.role == "target" and len(columns) == 1 and _holds_actions(first, log, False):
        raise InputError(
            f"the column {first.name!r} seems to hold actions, not probabilities; give it as "
            "--target-action, or if it holds probabilities, rename it"
        )

    headings: Sequence[object] | None = [column.name for column in columns]
    gaps = len(columns) == 1 and first.is_nested
    if gaps:  # a list has an entry for each action, and an object a key for each that is played
        parts = first.parts()
        columns = list(parts.values())
        headings = None if isinstance(next(iter(parts), 0), int) else list(parts)
    if len(columns) <= 1:
        if log.is_continuous and word.role in ("target", "against"):
            _require_densities(first, log)
        return first.numbers()
    if log.is_continuous:
        raise InputError(
            f"with continuous actions, {word.role} is one column of densities; see --target-action"
        )
    values = np.column_stack([column.numbers(gaps=gaps and bool(headings)) for column in columns])
    are_probs = word.role != "q" and not word.logits
    if are_probs:
        values = normalized(np.nan_to_num(values, copy=False), word.role, inputs.notes)
    found = values if headings is None else named.by_heading(word.role, headings, values, log, are_probs)
    if not word.logits:
        return found
    if isinstance(found, Listed):
        return Listed(found.actions, lambda log: _of_logits(found.build(log), log))
    return _of_logits(found, log)


def _require_densities(column: Column, log: Log) -> None:
    """Refuse a column that may hold actions: a density's ratios to the propensities average 1."""
    if log.action.shape[1] > 1 or DENSITY.search(words(column.name)):
        return
    values = column.numbers()
    if values.min() >= 0:
        if log.propensity is None or len(log) < LEAST_ROWS:
            return
        ratios = values / log.propensity
        capped = np.minimum(ratios, RATIO_CAP)
        if capped.mean() - _margin(capped) <= 1 <= ratios.mean() + _margin(ratios):
            return
    raise InputError(
        f"the column {column.name!r} does not look like densities of the logged actions; if it holds "
        "actions, give it as --target-action, and if it holds densities, put density in its name"
    )


def _margin(ratios: Array) -> float:
    return float(RATIO_SLACK + 4 * ratios.std() / np.sqrt(len(ratios)))


def _of_logits(logits: Array, log: Log) -> Policy | Array:
    if not log.is_slate:
        return softmax(logits)
    of_slates = log.per_episode(logits)
    same = log.per_step(np.arange(log.n_episodes))
    valid.require(logits == of_slates[same], "logits", logits, "differs from its slate's first position")
    return PlackettLuce(of_slates)


def _holds_actions(column: Column, log: Log, expected: bool) -> bool:
    """Whether a column holds actions, and not probabilities. Zeros and ones need a reason to be actions."""
    if column.is_nested:
        return False
    if not column.is_numeric():
        return log.labels is not None and bool(np.isin(column.distinct[0], log.labels.astype(str)).any())
    expected = expected or bool(CHOICE.fullmatch(words(column.name)))
    if log.is_continuous:
        return expected
    values = column.numbers()
    return bool((expected or values.max() > 1) and not (values % 1).any())


def _chosen(columns: list[Column], inputs: Inputs) -> Policy | Listed:
    log = inputs.log
    actions = read_actions(columns, log.is_continuous)
    if log.is_continuous:
        return DeterministicPolicy(actions.values)
    if actions.names is not None and log.labels is not None:
        actions = replace(actions, names=as_logged(actions.names, log.labels))
    taken = codes(actions.values)[0]
    ids = taken if actions.names is None else actions.names[taken]
    own, logged = alike(ids, named.logged_ids(log))
    unlogged = np.setdiff1d(own, logged)
    if len(unlogged) == len(own):
        raise InputError(
            f"{columns[0].name} has the actions {brief(own)}, but the log has only {brief(logged)}"
        )
    if len(unlogged):
        if unlogged.dtype.kind == "U":
            require_distinct_labels(np.concatenate([logged, unlogged]))
        inputs.notes.append(f"{columns[0].name} has actions that were never logged: {brief(unlogged)}")

    def build(log: Log) -> Policy:
        return DeterministicPolicy(alike(actions.ids(), named.action_ids(log))[0])

    return Listed(ids, build)


def _elsewhere(word: Word, inputs: Inputs, options: Mapping[str, Any]) -> Any:
    """What a word stands for that is not a column."""
    if word.chosen:
        raise InputError("--target-action names a column, and a saved log has none")
    if word.role == "q" or word.text == UNIFORM:
        return word.text
    if Path(word.text).is_file():
        return read_policy(Path(word.text), options, inputs.notes)
    if ":" not in word.text:
        raise InputError(f"{word.role} must be {FORMS}, and there is no file {word.text!r}")
    policy = as_policy(plugins.load(word.text))
    return named.listed(word.role, policy, inputs.log)


def _settle(inputs: Inputs, n_actions: int | None) -> None:
    """Give the log all the actions that the inputs show, and then build the inputs that waited for them."""
    log = inputs.log
    parts = list(inputs.parts.values())
    uniform = [word for word in inputs.parts if word.text == UNIFORM and word.role != "q"]
    lists: list[Array] = [part.actions for part in [*parts, inputs.embeddings] if isinstance(part, Listed)]
    by_position = any(isinstance(part, Policy) or np.ndim(part) == 2 for part in parts)
    if uniform and not (lists or n_actions or log.n_actions):  # a column for each action counts them
        n_actions = next((np.shape(part)[1] for part in parts if np.ndim(part) == 2), None)
    counted = bool(lists or n_actions or log.n_actions)

    if log.is_continuous:
        if lists or n_actions:
            raise InputError("the actions are continuous, so no option can list or count them")
    elif counted or (uniform and not by_position):
        ordered = by_position or inputs.embeddings is not None or any(word.chosen for word in inputs.parts)
        log = named.settle_actions(log, lists, n_actions, ordered)
    if not counted and log.labels is not None and (uniform or by_position):
        require_distinct_labels(log.labels.astype(str))

    inputs.log = log
    inputs.parts = {word: named.built(part, log) for word, part in inputs.parts.items()}
    inputs.embeddings = named.built(inputs.embeddings, log)
    if uniform:
        inputs.parts |= dict.fromkeys(uniform, _uniform(log))
        if not counted and not log.is_continuous:
            inputs.notes.append(
                "uniform is over the actions in the log; if there are others, give --n-actions"
            )


def _uniform(log: Log) -> Policy:
    space = log.action_space
    if space is None:
        raise InputError("uniform needs --n-actions here")
    if log.is_continuous and not space.is_bounded():  # type: ignore[union-attr]
        raise InputError(
            "the actions are continuous, so uniform needs their bounds: --action-range LOW HIGH; "
            "if they are labels, give their number with --n-actions"
        )
    return PlackettLuce(np.zeros(log.n_actions or 0)) if log.is_slate else UniformPolicy(space)
