"""A classification data set as a bandit (Dudik, Langford & Li, 2011)."""

import numpy as np

from opegym.core import validation as valid
from opegym.core.compute import frozen
from opegym.core.errors import InputError
from opegym.envs.bandits.labelled import Source, read_labelled
from opegym.envs.bandits.table import MAX_CELLS, GivenBandit


class Classification(GivenBandit):
    """Guess the label of a random row of a data set. The right label pays 1, any other 0.

    Args:
        data: One of scikit-learn's bundled sets, a table's file, the name of a file in $OPEGYM_DATA/uci,
            a DataFrame, a pair (features, labels), or "openml:NAME".
        label: The column of a table that holds the class.
        noise: The chance that a row's label is replaced, for one episode, by another class at random.
        reward_flip: The chance that the reward is flipped between 0 and 1.
        holdout: The share of rows that are never played, and are kept in `training` to train policies on.
        replace: If false, a log goes through all rows in a random order before it repeats one.
        world_seed: Draws the held-out rows.

    Attributes:
        classes: The class that each action stands for, in sorted order.
        labels: The right action for each row of `contexts`.
        training: (features, right actions) of the held-out rows.
    """

    def __init__(
        self,
        data: Source = "digits",
        label: str = "label",
        noise: float = 0.0,
        reward_flip: float = 0.0,
        holdout: float = 0.3,
        replace: bool = True,
        world_seed: int = 0,
    ) -> None:
        noise = valid.between(noise, "noise", 0, 1)
        reward_flip = valid.between(reward_flip, "reward_flip", 0, 1)
        holdout = valid.between(holdout, "holdout", 0, 1)
        rng = valid.generator(world_seed, "world_seed")
        features, labels, self.classes = read_labelled(data, label)
        n_classes = len(self.classes)
        valid.count(len(labels) * n_classes, "rows x classes", MAX_CELLS)

        held_out = rng.permutation(len(labels)) < round(holdout * len(labels))
        if held_out.all():
            raise InputError(f"holdout = {holdout} leaves none of the {len(labels)} rows to play")
        self.training = frozen(features[held_out]), frozen(labels[held_out])
        self.labels = frozen(labels[~held_out])

        is_right = self.labels[:, None] == np.arange(n_classes)
        matches = np.where(is_right, 1 - noise, noise / (n_classes - 1))
        chance = reward_flip + (1 - 2 * reward_flip) * matches
        super().__init__(features[~held_out], chance, binary=True, replace=replace, world_seed=world_seed)
