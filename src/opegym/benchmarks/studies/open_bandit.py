"""The Open Bandit Dataset (Saito et al., 2021) as an environment, by the data set's own protocol.

A fashion site ran a uniform policy and Thompson sampling side by side. A log here is a resample of one
policy's rows, and a policy's true value is the click rate of its own rows.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import opegym
from opegym.core.compute import Array, codes
from opegym.core.errors import InputError, unknown
from opegym.core.policies import Lookup, Policy
from opegym.envs.datasets import data_folder
from opegym.envs.world import Outcome, World, WorldEnv

LOGGERS = ("random", "bts")
CAMPAIGNS = ("all", "men", "women")
USER_FEATURES = [f"user_feature_{number}" for number in range(4)]
POSITIONS = 3


@dataclass(frozen=True)
class Rows:
    """One policy's impressions. `context` has the position, and a code for each of the user's features."""

    context: Array
    item: Array
    click: Array
    propensity: Array


class Deployed(opegym.TabularPolicy):
    """One of the two policies, as the share of each item at each position of its own log.

    Neither looks at the user. Thompson sampling changed during the week, and these shares are its mean.
    """

    def __init__(self, env: Any, logger: str) -> None:
        if logger not in LOGGERS:
            raise unknown("logger", logger, LOGGERS)
        self.logger = logger
        world = env.unwrapped.world
        shown = np.ones((POSITIONS, world.n_actions))
        if logger == "bts":
            rows = world.rows[logger]
            shown[:] = 0
            np.add.at(shown, (rows.context[:, 0], rows.item), 1)
        super().__init__(Lookup(shown / shown.sum(axis=1, keepdims=True), _position))


def _position(obs: Array) -> Array:
    return obs[:, :POSITIONS].argmax(axis=1)


class Replay(World):
    """It can only play the two policies that were deployed."""

    reward_range = (0.0, 1.0)

    def __init__(self, folder: Path, campaign: str) -> None:
        import pandas as pd

        files = [folder / logger / campaign / f"{campaign}.csv" for logger in LOGGERS]
        if missing := [file for file in files if not file.is_file()]:
            raise InputError(f"there is no {missing[0]}; put the Open Bandit Dataset in $OPEGYM_DATA/obd")
        context_columns = ["position", *USER_FEATURES]
        tables = [
            pd.read_csv(file, usecols=[*context_columns, "item_id", "click", "propensity_score"])
            for file in files
        ]
        both = pd.concat(tables, ignore_index=True)
        context = np.column_stack([pd.factorize(both[name], sort=True)[0] for name in context_columns])
        items, item = codes(both["item_id"].to_numpy())
        columns = context, item, both["click"].to_numpy(float), both["propensity_score"].to_numpy(float)
        halves = zip(*(np.split(column, [len(tables[0])]) for column in columns), strict=True)
        self.rows = {logger: Rows(*half) for logger, half in zip(LOGGERS, halves, strict=True)}
        self.sizes = context.max(axis=0) + 1
        self.n_actions = len(items)
        self.observation_space = gymnasium.spaces.Box(0, 1, (int(self.sizes.sum()),), np.float32)

    def _rows_of(self, policy: Policy) -> Rows:
        if getattr(policy, "logger", None) not in LOGGERS:
            raise InputError("logged data has a truth only for the two policies that were deployed")
        return self.rows[policy.logger]  # type: ignore[attr-defined]

    def observe(self, state: Array) -> Array:
        """Contexts as one-hot rows."""
        obs = np.zeros((len(state), self.sizes.sum()), np.float32)
        np.put_along_axis(obs, state + np.cumsum(self.sizes) - self.sizes, 1, axis=1)
        return obs

    def start(self, rng: np.random.Generator, n: int) -> Array:
        return rng.choice(self.rows["random"].context, n)

    def rollout(
        self, rng: np.random.Generator, policy: Policy, episodes: int, *_: Any, **__: Any
    ) -> opegym.Log:
        rows = self._rows_of(policy)
        drawn = rng.integers(len(rows.item), size=episodes)
        return opegym.Log.from_arrays(
            obs=self.observe(rows.context[drawn]),
            action=rows.item[drawn],
            reward=rows.click[drawn],
            propensity=rows.propensity[drawn],
            n_actions=self.n_actions,
        )

    def measured_value(self, policy: Policy) -> tuple[float, float]:
        click = self._rows_of(policy).click
        return float(click.mean()), float(click.std(ddof=1) / np.sqrt(len(click)))

    def step(self, rng: np.random.Generator, state: Array, action: Array) -> Outcome:
        raise InputError("logged data cannot tell what another action would have earned")


def replay(campaign: str = "all", path: str | None = None) -> WorldEnv:
    """`path` holds random/ and bts/. By default it is $OPEGYM_DATA/obd."""
    if campaign not in CAMPAIGNS:
        raise unknown("campaign", campaign, CAMPAIGNS)
    folder = data_folder() / "obd" if path is None else Path(path).expanduser()
    return WorldEnv(Replay(folder, campaign))
