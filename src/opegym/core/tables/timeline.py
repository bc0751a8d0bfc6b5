"""The columns that say which rows make an episode, and the rows that are not steps at all."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opegym.core import episodes
from opegym.core.compute import Array
from opegym.core.errors import InputError
from opegym.core.tables.column import Column, joint_labels
from opegym.core.tables.roles import USUAL, Roles
from opegym.core.tables.table import Table, key

FLAGS = ("terminated", "truncated", "done", "not_done", "first")  # the roles that are true or false


@dataclass(frozen=True, eq=False)
class Timeline:
    """The arrays from which `episodes.split` finds the episodes."""

    rows: int
    episode: Array | None = None
    step: Array | None = None
    terminated: Array | None = None
    truncated: Array | None = None
    names: Array | None = None  # names[episode] is the id, where ids are text

    def arrays(self) -> dict[str, Array | None]:
        return {name: getattr(self, name) for name in ("episode", "step", "terminated", "truncated")}

    @property
    def ends(self) -> Array | None:
        return episodes.end_flags(self.terminated, self.truncated)

    @property
    def is_bandit(self) -> bool:
        """Whether nothing joins rows, so that each is an episode."""
        return self.episode is None and self.step is None and self.ends is None

    @cached_property
    def episodes(self) -> episodes.Episodes:
        return episodes.split(self.rows, **self.arrays())

    @cached_property
    def order(self) -> Array:
        """The rows, by episode and step."""
        return np.arange(self.rows) if self.episodes.order is None else self.episodes.order

    @cached_property
    def last(self) -> Array:
        """Each episode's last row."""
        return self.order[self.episodes.starts[1:] - 1]


def read_timeline(table: Table, roles: Roles, named: bool) -> Timeline:
    """The episodes' columns. `named` says whether the user named the step."""
    column = {role: table[found[0]] for role, found in roles.items() if role in (*FLAGS, "step", "position")}
    if "impression" in roles:
        return _slates(table[roles["impression"][0]], column.get("position"))

    flags = {role: column[role].flags() == 1 for role in FLAGS if role in roles}
    episode, names = joint_labels(table.columns(roles["episode"])) if "episode" in roles else (None, None)
    if episode is None and "first" in flags:
        episode = np.cumsum(flags["first"])

    terminated = flags.get("terminated")
    truncated = flags.get("truncated")
    done = flags.get("done", ~flags["not_done"] if "not_done" in flags else None)
    if done is not None:
        if terminated is None:
            terminated = done if truncated is None else done & ~truncated
        elif _is_block_end(column["terminated"], terminated, done):
            episode = np.cumsum(terminated) - terminated if episode is None else episode
            terminated = done
        else:
            cut = done & ~terminated
            truncated = cut if truncated is None else cut | truncated

    timeline = Timeline(table.rows, episode, None, terminated, truncated, names)
    if "step" not in roles:
        return timeline
    if not named and timeline.is_bandit and _is_no_step(table, roles["step"][0]):
        del roles["step"]
        return timeline
    return replace(timeline, step=step_values(column["step"]))


def _slates(impression: Column, position: Column | None) -> Timeline:
    """A slate is an episode whose steps are its positions."""
    ids, names = impression.labels()
    timeline = Timeline(len(ids), ids, None if position is None else step_values(position), names=names)
    try:
        _ = timeline.episodes
    except InputError as error:
        reworded = str(error).replace("step", "position").replace("episode", "slate")
        raise InputError(reworded.replace("time order", "order")) from error
    return timeline


def _is_no_step(table: Table, position: int) -> bool:
    """Whether a column with one of a step's rarer names is a bandit's round, its time or its treatment."""
    name = key(table.names[position])
    if name == "t":
        return not restarts(table[position])
    return name not in USUAL["step"][0] and not table.repeats(position)


def require_flags(table: Table, roles: Roles) -> None:
    """An empty flag is false only if all that are not true are empty."""
    for column in table.columns(roles[role][0] for role in FLAGS if role in roles):
        empty = column.missing()
        if empty.any() and (column.flags() == 0).any():
            column.refuse(empty, "is neither true nor false")


def _is_block_end(column: Column, flags: Array, done: Array) -> bool:
    """Whether `terminal` is SCOPE-RL's, which marks the end of each block of so many rows beside `done`."""
    if key(column.name) != "terminal" or not flags[-1]:
        return False
    lengths = np.diff(np.flatnonzero(flags), prepend=-1)
    return bool((lengths == lengths[0]).all() and (len(lengths) > 1 or not done[-1]))


def step_values(column: Column) -> Array:
    """Numbers in the order of the steps."""
    column = column.single()
    if column.cells.dtype.kind in "iumM":
        return episodes.sortable(column.cells)
    if not column.is_numeric():
        if column.is_ranked and column.index is not None:
            return column.index + 0.5  # an order alone, which does not count the rows
        position, texts = column.labels()
        return position if texts is None else episodes.sortable_texts(texts, position)
    values = column.numbers()
    return column.ids() if column.is_text and abs(values).max() > 2**53 else values  # nanoseconds


def restarts(column: Column) -> bool:
    """Whether a column counts 0, 1, 2 and so on, and then starts again."""
    if column.is_nested or not column.is_numeric():
        return False
    values = column.numbers(gaps=True)
    again = values[1:] == values[0]
    counts = (again | (np.diff(values) == 1)).all()
    return bool(values[0] in (0, 1) and counts and again.any() and np.ptp(values) > 0)


@dataclass(frozen=True)
class Trimmed:
    """A table's steps, without the rows that follow their episodes' ends."""

    rows: Array  # the table's rows that are steps
    successor: Array  # for each, the table's row that holds the next observation, or -1
    timeline: Timeline


def trim(table: Table, roles: Roles, timeline: Timeline) -> Trimmed | None:
    """Find padding of zero reward after an end flag, and last rows that hold the final state alone."""
    ends = timeline.ends
    if timeline.is_bandit:
        return None
    idle = table[roles["action"][0]].missing()
    if not idle.any() and not _may_be_padded(timeline):
        return None

    unrewarded = np.nan_to_num(table[roles["reward"][0]].numbers(gaps=True)) == 0
    idle &= unrewarded  # rows with neither an action nor a reward
    if ends is not None and timeline.episode is None:  # a final state belongs to the flagged row above it
        moved = np.append(False, ends[:-1]) & idle
        ends = (ends & ~np.roll(moved, -1)) | moved
    starts, _, order = episodes.group(table.rows, timeline.episode, timeline.step, ends)
    order = np.arange(table.rows) if order is None else order

    acts_later = _count_before(~idle[order][::-1], table.rows - starts[::-1])[::-1] > 0
    final = idle[order] & ~acts_later & (episodes.steps_of(starts) > 0)
    dropped = final | _padding(timeline, order, starts, unrewarded)
    if not dropped.any():
        return None

    successor = np.full(table.rows, -1)
    successor[order[:-1]] = np.where(dropped & ~final, -1, order)[1:]
    successor[order[starts[1:] - 1]] = -1
    leads_to_final = idle[successor] & (successor >= 0)
    kept = np.sort(order[~dropped])

    def of_steps(flags: Array | None) -> Array | None:
        """A final state's flag goes to the step that led there."""
        if flags is None:
            return None
        return (flags | (leads_to_final & flags[successor]))[kept]

    steps = Timeline(
        len(kept),
        episode=None if timeline.episode is None else timeline.episode[kept],
        step=None if timeline.step is None else timeline.step[kept],
        terminated=of_steps(timeline.terminated),
        truncated=of_steps(timeline.truncated),
        names=timeline.names,
    )
    return Trimmed(kept, successor[kept], steps)


def _may_be_padded(timeline: Timeline) -> bool:
    """False where it is plain, without sorting, that no row follows an end flag."""
    ends = timeline.ends
    if ends is None or timeline.episode is None:
        return ends is not None and timeline.step is not None
    change = np.diff(timeline.episode)
    return bool((change < 0).any() or (ends[:-1] & (change == 0)).any())


def _padding(timeline: Timeline, order: Array, starts: Array, unrewarded: Array) -> Array:
    """The rows, in order, that follow an end flag, if all of them look like padding."""
    if timeline.ends is None:
        return np.zeros(len(order), bool)
    ends = timeline.ends[order]
    after = _count_before(ends, starts) > 0
    ends_again = after[1:] & ends[1:] & ~ends[:-1]  # a second episode under the same id
    return after & bool(unrewarded[order][after].all() and not ends_again.any())


def _count_before(flags: Array, starts: Array) -> Array:
    """How many earlier rows of each row's episode are flagged."""
    earlier = np.cumsum(flags) - flags
    return earlier - np.repeat(earlier[starts[:-1]], np.diff(starts))
