"""Unused columns that would change the result if they are what they look like."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opegym.core.compute import Array
from opegym.core.episodes import steps_of
from opegym.core.errors import InputError
from opegym.core.tables.column import Column
from opegym.core.tables.roles import RoleError, option
from opegym.core.tables.table import Table
from opegym.core.tables.timeline import Timeline, restarts, step_values

# Patterns for a column's whole name, in lower case with underscores between its words.
_ID = r"_?(id|ids|idx|index|no|nr|num|number|key|uid|uuid)"
EPISODE = re.compile(
    r"(\w+_)?(episode|trajectory|traj|rollout|session)s?|(ep|eps|epi|stay|icustay|patient|subject|game)|level_0|id"
    r"|(\w+_)?(episode|ep|eps|epi|trajectory|traj|rollout|session|sequence|seq|run|trial|case|game|match"
    r"|stay|icustay|hadm|admission|encounter|patient|subject|participant|conversation|dialog|dialogue"
    rf"|journey){_ID}"
)
# Whoever has episodes of their own. Episode numbers often start again for each.
OWNER = re.compile(rf"(user|patient|subject|participant|agent|env|worker|actor|seed|run)({_ID})?")
# Whoever may have an episode, but as often recurs in a bandit's log. The order of the rows tells which.
SUBJECT = re.compile(
    r"(user|customer|client|member|account|visitor|person|individual|participant|player|student|learner"
    rf"|driver|household|device|animal|unit|trial|run|case|match|visit)({_ID})?|uid|pid"
)
INDEX = re.compile(r"index|level_0|unnamed_0|index_level_0|1")  # saved row numbers; R's heading is ...1
MASK = re.compile(r"mask|valid|(is_)?(pad|padding|padded)")
SLATE = re.compile(r"slate(_?id)?|impression_?id")
IDS = (EPISODE, OWNER, SUBJECT, SLATE)  # these group nothing where each row has its own
END = re.compile(
    r"(\w+_)?(dones?|terminals?|terminat\w+|trunc\w*|time_?outs?|timed_out|time_?limit\w*|game_?over|absorbing)(_\w+)?"
    r"|((is|episode|ep|session|game|trajectory)_?)?(end|ends|ended|last|final|finished|over|reset|term|eos)"
    r"(_(flag|step|state|of_\w+))?"
)
FIRST = re.compile(r"is_first|first(_step)?|new_episode")
GOES_ON = re.compile(r"masks|continues?")
DISCOUNT = re.compile(r"(\w+_)?(discounts?|gammas?)(_factor)?")
STEP_TYPE = re.compile(r"(next_)?step_types?")
SHORT_DONE = re.compile(r"d")
PROPENSITY = re.compile(
    r"(\w+_)?(p_?scores?|propensit\w+|probs?|probabilit\w+|proba|log_?p|log_?probs?|logged_p|ipw|iptw)(_\w+)?"
    r"|p|ps|mu|pi_?[b0]|p_(action|logged|logging|behaviou?r|treat\w*|chosen)|(behaviou?r|logging)(_policy|_p)?|density"
    r"|p_?b|prop(_score)?|e_?(x|hat)|(\w+_)?pdf|neg_?log_?p\w*"
)
NOT_THE_BEHAVIORS = re.compile(
    r"(^|_)(target|eval\w*|new|candidate|click|conversion|reward|churn|pred\w*)(_|$)"
)
WEIGHT = re.compile(
    r"((sample|sampling|row|case|survey|freq|frequency|importance|obs|p|f)_?)?(weights?|wts?|wgt)"
    r"|(row_)?count|n_(rows|obs)|freq|multiplicity"
    r"|p_?drop|(sample|sampling|downsample|downsampling|keep|drop|inclusion)_(rate|prob|probability|fraction)"
)
COUNTER = re.compile(
    r"(\w+_)?(time|steps?|stage|period|turn|round|move|tick|frame|bloc|visit|trial|seq|sequence|order|day|week"
    r"|month)"
    rf"({_ID})?|h"
)
TIME = re.compile(r"(\w+_)?(time_?stamp|date_?time|date|ts)|time|(event|chart)_?time|\w+_at")
CYCLE = re.compile(r"day|hour|turn|round")  # may fall back now and then, as hours do at midnight
CHAINED = 0.6  # the share of rows that lead to the next one, above what two states give by chance
BACKWARDS = 0.75  # the share of steps on which a number must fall, to be taken for a clock that runs back
TOGETHER = 0.75  # how far ids must be from a random order (0) towards one run each (1), to mark episodes
FEW_BATCHES = 10  # fewer pieces than this are batches, not episodes, if one has over LONG_BATCH rows
LONG_BATCH = 1000
LEAST_GAMMA = 0.8  # a lower discount is taken for a cut in price


@lru_cache(256)
def words(name: str) -> str:
    """A name in lower case, with underscores between its words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", spaced).strip("_").casefold()


def _masks_rows(column: Column, timeline: Timeline) -> bool:
    return not timeline.is_bandit and len(np.unique(column.flags())) > 1


def _weighs_rows(column: Column, timeline: Timeline) -> bool:
    values = column.numbers(gaps=True)
    return bool(not (values < 0).any() and len(np.unique(values)) > 1)


def _is_propensity(column: Column, timeline: Timeline) -> bool:
    if NOT_THE_BEHAVIORS.search(words(column.name)):
        return False
    values = column.matrix() if column.is_nested else column.numbers(gaps=True)
    if values is None or (len(column.name) <= 2 and (values > 1).any()):  # p may be a price
        return False
    return bool((values != np.floor(values))[np.isfinite(values)].any() or (values == 1).all())


def _regroups(column: Column, timeline: Timeline) -> bool:
    """Whether ids that repeat would join a bandit's rows, or split the episodes that are known."""
    ids = column.labels(gaps=True)[0]
    if timeline.is_bandit:
        return bool((ids != ids[0]).any())
    ordered = ids[timeline.order]
    changes = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    return not np.isin(changes, timeline.episodes.starts).all()


def _stands_in_runs(column: Column, timeline: Timeline) -> bool:
    """Whether each id's rows stand together, as an episode's do, where nothing else groups them so."""
    ids = column.labels(gaps=True)[0]
    joined = np.count_nonzero(ids[1:] == ids[:-1])
    if 4 * joined <= len(ids):  # a few double clicks make no episodes
        return False
    counts = np.unique(ids, return_counts=True)[1]
    by_chance = (counts * (counts - 1)).sum() / len(ids)
    at_most = len(ids) - len(counts)
    return bool(joined - by_chance > TOGETHER * (at_most - by_chance)) and _regroups(column, timeline)


def _starts_again(column: Column, timeline: Timeline) -> bool:
    """Whether row numbers restart as an episode's steps do. A few long pieces are a bandit's batches."""
    if not (timeline.is_bandit and restarts(column)):
        return False
    values = column.numbers(gaps=True)
    pieces = np.count_nonzero(values == values[0])
    return bool(pieces >= FEW_BATCHES or np.ptp(values) < LONG_BATCH)


def _discounts_steps(column: Column, timeline: Timeline) -> bool:
    """Whether a discount is 0 on last steps and gamma on the others, or is gamma to the power of the step."""
    if not timeline.is_bandit:
        return False
    values = column.numbers()
    levels = np.unique(values)
    if len(levels) < 2 or not LEAST_GAMMA <= levels[-1] <= 1:
        return False
    if len(levels) == 2 and levels[0] == 0:
        return bool(np.mean(values == 0) <= 0.5)
    gamma = levels[-2]
    decays = np.isclose(values[1:], gamma * values[:-1], atol=1e-3) | (values[1:] == 1)
    return bool(values[0] == 1 and gamma >= LEAST_GAMMA and decays.all())


def _types_steps(column: Column, timeline: Timeline) -> bool:
    """Whether a column says which steps are first, in the middle and last, as dm_env and TF-Agents do."""
    if not timeline.is_bandit:
        return False
    kinds = {words(str(kind)).removeprefix("step_type_") for kind in np.unique(column.ids())}
    return len(kinds) > 1 and (kinds <= {"0", "1", "2"} or kinds <= {"first", "mid", "last"})


def _flags_last_rows(column: Column, timeline: Timeline) -> bool:
    """Whether flags end with the table, and leave at least every other row for the steps before an end."""
    if not timeline.is_bandit:
        return False
    flags = column.flags() == 1
    return bool(flags[-1] and flags.mean() <= 0.5)


def _shares_episodes(column: Column, timeline: Timeline) -> bool:
    """Whether an episode's id stands for an episode of one owner and then for one of another."""
    if timeline.episode is None or timeline.step is not None:  # steps would repeat, which is refused
        return False
    return _regroups(column, timeline)


def _marks_episodes(column: Column, timeline: Timeline) -> bool:
    return timeline.is_bandit and len(np.unique(column.flags())) > 1


def _ends_otherwise(column: Column, timeline: Timeline) -> bool:
    """Whether flags would end episodes elsewhere, or say that some ended in another way."""
    flags = column.flags() == 1
    if timeline.is_bandit:
        return bool(flags.any() and not flags.all())
    at_last = flags[timeline.last]
    if np.count_nonzero(flags) > np.count_nonzero(at_last):
        return timeline.ends is None or (timeline.episode is None and timeline.step is None)
    episodes = timeline.episodes
    if re.search(r"trunc|time", words(column.name)):
        return bool((at_last & ~episodes.timed_out).any())
    if not at_last.any():
        return timeline.ends is None
    return not at_last.all() and not any(
        (at_last == ends).all() for ends in (episodes.finished, episodes.timed_out)
    )


def _counts_steps(column: Column, timeline: Timeline) -> bool:
    """Whether numbers count the steps of episodes that nothing else shows, or count them in another order."""
    if timeline.is_bandit:
        return restarts(column)
    counts = column.numbers()[timeline.order]
    starts = timeline.episodes.starts
    episode = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    counted = counts[np.lexsort((counts, episode))]
    return bool((counted == steps_of(starts) + counts.min()).all() and (counted != counts).any())


def _reorders(column: Column, timeline: Timeline) -> bool:
    """Whether times run backwards within episodes: ever, or mostly where the numbers may be no clock."""
    if timeline.is_bandit:
        return False
    times = step_values(column)[timeline.order]
    within = np.ones(len(times) - 1, bool)
    within[timeline.episodes.starts[1:-1] - 1] = False
    backwards = np.count_nonzero((times[1:] < times[:-1]) & within)
    name = words(column.name)
    # A time may be a duration. End flags on the last rows then bear out the order.
    is_clock = not column.is_numeric() or "stamp" in name or (TIME.fullmatch(name) and timeline.ends is None)
    return bool(backwards > (0 if is_clock else BACKWARDS * np.count_nonzero(within)))


class Lookalike(NamedTuple):
    names: re.Pattern[str]
    matters: Callable[[Column, Timeline], bool]
    roles: tuple[str, ...]  # once these are all settled, the column is taken for something else
    what: str
    use: str  # {0} is the column's name


LOOKALIKES = [
    Lookalike(MASK, _masks_rows, (), "a mark on the rows that are not real steps", "Drop those rows"),
    Lookalike(
        WEIGHT,
        _weighs_rows,
        (),
        "a sampling weight, and opegym counts each row once",
        "Repeat or resample the rows by it, use it as a feature with --obs {0}",
    ),
    Lookalike(SLATE, _regroups, ("impression",), "the id of a slate", "Use it with --impression {0}"),
    Lookalike(OWNER, _shares_episodes, (), "part of the episode's id", "Use both with --episode {0},ID"),
    Lookalike(
        INDEX,
        _starts_again,
        ("episode",),
        "row numbers that start again with each episode",
        "Use it with --step {0}",
    ),
    Lookalike(EPISODE, _regroups, ("episode",), "an episode id", "Use it with --episode {0}"),
    *(
        Lookalike(
            names,
            _stands_in_runs,
            ("episode",),
            "an episode id, since each one's rows stand together",
            "Use it with --episode {0}",
        )
        for names in (SUBJECT, INDEX)
    ),
    *(
        Lookalike(names, matters, ("episode",), what, "Flag each episode's last row in a column called done")
        for names, matters, what in [
            (DISCOUNT, _discounts_steps, "a discount that shows where episodes end"),
            (STEP_TYPE, _types_steps, "a mark on the first and last steps of episodes"),
        ]
    ),
    Lookalike(SHORT_DONE, _flags_last_rows, ("terminated",), "an end flag", "Use it with --terminated {0}"),
    Lookalike(FIRST, _marks_episodes, ("episode",), "a flag on first steps", "Call it episode_starts"),
    Lookalike(GOES_ON, _marks_episodes, ("episode",), "a flag on all but last steps", "Call it not_done"),
    Lookalike(
        END,
        _ends_otherwise,
        ("terminated", "truncated"),
        "an end flag",
        "Use it with --terminated {0} or --truncated {0}",
    ),
    Lookalike(COUNTER, _counts_steps, ("step",), "a count of an episode's steps", "Use it with --step {0}"),
    *(
        Lookalike(
            names, _reorders, ("step",), "a time, in another order than the rows", "Use it with --step {0}"
        )
        for names in (TIME, CYCLE)
    ),
    Lookalike(
        PROPENSITY,
        _is_propensity,
        ("propensity",),
        "a propensity",
        "Use it with --propensity {0} or --log-propensity {0}",
    ),
]


def refuse_lookalikes(table: Table, unused: Iterable[int], timeline: Timeline, settled: set[str]) -> None:
    """Stop at an unused column whose name and values both suggest a role that is not `settled`."""
    kinds = [kind for kind in LOOKALIKES if not kind.roles or not settled.issuperset(kind.roles)]
    for position in unused:
        name = table.names[position]
        for kind in kinds:
            if kind.names.fullmatch(words(name)) and _matters(kind, table, position, timeline):
                raise RoleError(
                    f"the column {name!r} is not used, but looks like {kind.what}. "
                    f"{kind.use.format(repr(name))}, or leave it out with {option('ignore', repr(name))}",
                    *kind.roles[:1],
                )


def _matters(kind: Lookalike, table: Table, position: int, timeline: Timeline) -> bool:
    try:
        if kind.names in IDS and not table.repeats(position):
            return False
        return kind.matters(table[position], timeline)
    except InputError:  # a column that cannot be read as such a thing is not one
        return False


def refuse_unmarked_episodes(obs: Array, next_obs: Array) -> None:
    """Rows that lead to each other are steps of episodes, and not a bandit's rounds."""
    follows = (next_obs[:-1] == obs[1:]).all(axis=tuple(range(1, obs.ndim)))
    if (obs != obs[0]).any() and np.mean(follows) > CHAINED:
        raise InputError(
            "most rows' next_obs is the next row's obs, but no id, step or end flag shows the episodes; "
            "name one, or if each row is an episode, give " + option("episode", '""')
        )
