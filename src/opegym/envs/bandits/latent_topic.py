"""The synthetic bandit of the Policy Convolution paper (Sachdeva et al., 2024)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, eye_array

from opegym.core import validation as valid
from opegym.core.compute import Array, frozen
from opegym.core.embeddings import Embeddings
from opegym.envs.bandits.base import GaussianContexts
from opegym.envs.bandits.reward_network import RewardNetwork
from opegym.envs.world import Outcome

# Each part of the world has its own random stream, so that more actions leave the earlier ones as they are.
TOPICS, TOPIC_SHAPES, EMBEDDINGS, WEIGHTS, HIDDEN_NOISE = range(5)


@dataclass(eq=False)
class LatentTopic(GaussianContexts):
    """Actions cluster in topics; a random network maps context, embedding and hidden noise to the reward.

    `world_seed` fixes the world, and a larger `n_actions` adds actions to the same one. With probability
    `embedding_noise` a random action of the same topic is delivered instead, and logged as the embedding.
    """

    n_actions: int = 2000
    n_topics: int = 32
    context_size: int = 32
    embedding_size: int = 16
    noise_size: int = 8
    reward_noise: float = 0.0
    embedding_noise: float = 0.0
    sigmoid: bool = False
    world_seed: int = 0

    def __post_init__(self) -> None:
        self.n_actions = valid.count(self.n_actions, "n_actions", valid.MAX_ACTIONS)
        for size in ("n_topics", "context_size", "embedding_size", "noise_size"):
            setattr(self, size, valid.count(getattr(self, size), size, 4096))
        valid.count(self.n_actions * self.embedding_size, "n_actions x embedding_size", 10**9)
        valid.generator(self.world_seed, "world_seed")
        valid.between(self.reward_noise, "reward_noise", 0, 1e100)
        valid.between(self.embedding_noise, "embedding_noise", 0, 1)
        self.observation_space = self.context_space()
        self.reward_range = (0.0, 1.0) if self.sigmoid and not self.reward_noise else None

    def _stream(self, part: int) -> np.random.Generator:
        return np.random.default_rng([self.world_seed, part])

    @cached_property
    def topics(self) -> Array:
        return (self._stream(TOPICS).random(self.n_actions) * self.n_topics).astype(int)

    @cached_property
    def embeddings(self) -> Array:  # type: ignore[override]
        mean, spread = self._stream(TOPIC_SHAPES).standard_normal((2, self.n_topics, self.embedding_size))
        draws = self._stream(EMBEDDINGS).standard_normal((self.n_actions, self.embedding_size))
        draws *= np.abs(spread)[self.topics]
        draws += mean[self.topics]
        return Embeddings(frozen(draws))

    @cached_property
    def _same_topic(self) -> csr_array:
        """topics x actions: the uniform distribution over each topic's actions."""
        share = 1 / np.bincount(self.topics)[self.topics]
        return csr_array((share, (self.topics, np.arange(self.n_actions))))

    @cached_property
    def embedding_probs(self) -> csr_array | None:  # type: ignore[override]
        """p(delivered action | chosen action), or None where they are the same."""
        if not self.embedding_noise:
            return None
        swapped = self.embedding_noise * self._same_topic[self.topics]
        return (1 - self.embedding_noise) * eye_array(self.n_actions, format="csr") + swapped

    @cached_property
    def _network(self) -> RewardNetwork:
        streams = self._stream(WEIGHTS), self._stream(HIDDEN_NOISE)
        return RewardNetwork(self.context_size, np.asarray(self.embeddings), self.noise_size, *streams)

    def _squashed(self, output: Array) -> Array:
        return 0.5 + 0.5 * np.tanh(output / 2) if self.sigmoid else output

    def step(self, rng: np.random.Generator, state: Array, action: Array) -> Outcome:
        delivered = self._delivered(rng, action) if self.embedding_noise else action
        reward = self._squashed(self._network.at(state, delivered)).astype(np.float64)
        if self.reward_noise:
            reward += rng.normal(0, self.reward_noise, len(reward))
        return Outcome(state, reward, np.ones(len(action), bool), delivered if self.embedding_noise else None)

    def _delivered(self, rng: np.random.Generator, action: Array) -> Array:
        members = self._same_topic
        topic = self.topics[action]
        other = members.indices[rng.integers(members.indptr[topic], members.indptr[topic + 1])]
        return np.where(rng.random(len(action)) < self.embedding_noise, other, action)

    def mean_rewards(self, state: Array) -> Array:
        table = self._squashed(self._network.table(self.checked_contexts(state)))
        if self.embedding_noise:
            topic_means = (self._same_topic @ table.T).T.astype(np.float32)
            table += self.embedding_noise * (topic_means.take(self.topics, axis=1) - table)
        return table

    def reward_variances(self, state: Array, means: Array) -> float | None:
        return None if self.embedding_noise else self.reward_noise**2
