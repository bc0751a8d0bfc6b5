"""MovieLens ratings as a bandit, as in the Policy Convolution paper. Data: Harper & Konstan, 2015."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from opegym.core import validation as valid
from opegym.core.compute import Array, codes, frozen, reciprocal
from opegym.core.errors import InputError
from opegym.envs.bandits.ratings import find_ratings, read_ratings
from opegym.envs.bandits.table import MAX_CELLS, TableBandit

LIKED = 4  # the least rating that pays
NEGLIGIBLE = 1e-6  # a singular value below this share of the largest is rounding error


class Factors(NamedTuple):
    """A truncated SVD U S V' of the users x items matrix of likes."""

    users: Array  # U sqrt(S)
    singular_values: Array
    items: Array  # V sqrt(S)


class MovieLens(TableBandit):
    """Recommend one film to a random user. A rating of 4 or more pays 1, any other 0.

    An SVD of that matrix gives the contexts and embeddings; their dot product is the reward of an unrated
    film. `path` is a ratings file, folder or zip; `world_seed` draws the two-stage policy's shortlists.
    """

    def __init__(self, path: str | Path | None = None, embedding_size: int = 16, world_seed: int = 0) -> None:
        user, item, rating = read_ratings(find_ratings(path))
        users, self.user = codes(user)
        items, self.item = codes(item)
        self.n_contexts = len(users)
        self.n_actions = len(items)
        valid.count(self.n_contexts * self.n_actions, "users x items", MAX_CELLS)
        pair = self.user * self.n_actions + self.item
        valid.distinct(pair, "ratings", item, "is an item that this user has already rated")
        self.liked = rating >= LIKED
        if not self.liked.any():
            raise InputError(f"ratings: none is {LIKED} or more")
        self.rank = valid.count(embedding_size, "embedding_size", min(self.n_contexts, self.n_actions))
        self.world_seed = world_seed
        bound = float(np.sqrt(max(self.n_contexts, self.n_actions)))
        self.observation_space = gymnasium.spaces.Box(-bound, bound, (self.rank,), np.float32)

    @cached_property
    def factors(self) -> Factors:
        """Both factors are projections of the likes, so equal rows or columns get exactly equal ones."""
        from scipy.sparse import csr_array

        likes = csr_array((self.liked.astype(float), (self.user, self.item)))
        if self.n_contexts <= self.n_actions:  # decompose the smaller of the two Gram matrices
            left, singular, inverse = _left_singular_vectors(likes, self.rank)
        else:
            right, singular, inverse = _left_singular_vectors(likes.T, self.rank)
            left = likes @ right * inverse
        largest = left[np.abs(left).argmax(axis=0), np.arange(self.rank)]
        left = left * np.sign(largest)  # a singular vector's sign is arbitrary: fix it
        items = likes.T @ left * np.sqrt(inverse)
        return Factors(likes @ items * inverse, singular, items)

    @cached_property
    def embeddings(self) -> Array:  # type: ignore[override]
        return frozen(self.factors.items)

    @cached_property
    def contexts(self) -> Array:  # type: ignore[override]
        return frozen(self.factors.users.astype(np.float32, order="C"))

    @cached_property
    def rewards(self) -> Array:  # type: ignore[override]
        table = self.factors.users @ self.factors.items.T
        table[self.user, self.item] = self.liked
        return frozen(table)


def _left_singular_vectors(matrix: Any, rank: int) -> tuple[Array, Array, Array]:
    """(U, S, the pseudo-inverse of S) of a sparse matrix, for its `rank` largest singular values."""
    from scipy.linalg import eigh

    rows = matrix.shape[0]
    squares, vectors = eigh((matrix @ matrix.T).toarray(), subset_by_index=[rows - rank, rows - 1])
    singular = np.sqrt(np.maximum(squares[::-1], 0))
    return vectors[:, ::-1], singular, reciprocal(singular * (singular > NEGLIGIBLE * singular[0]))
