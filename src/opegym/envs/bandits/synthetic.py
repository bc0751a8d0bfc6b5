"""The two synthetic bandits that most papers on off-policy evaluation use."""

from functools import cached_property

import numpy as np
from scipy.special import expit, softmax

from opegym.core import validation as valid
from opegym.core.compute import Array, frozen
from opegym.core.distributions.sampling import cumulative, pick_each
from opegym.core.errors import InputError
from opegym.envs.bandits.base import GaussianContexts
from opegym.envs.world import Outcome

MAX_PARAMETERS = 100_000_000  # entries in any one of a world's tables
CATEGORY_SIZE = 5  # the length of the hidden vector that stands for a category
QUADRATURE_NODES = 64  # for the mean of a sigmoid of a Gaussian


class SyntheticBandit(GaussianContexts):
    """Clicks whose log-odds are bilinear in the context and the action (Saito et al., 2021).

    P(click | x, a) = sigmoid((1, x)' M (1, onehot(a))), with the entries of M drawn from U(-1, 1).
    `click_rate` shifts all log-odds so that the uniform policy has that value.
    """

    reward_range = (0.0, 1.0)

    def __init__(
        self,
        n_actions: int = 10,
        context_size: int = 5,
        click_rate: float | None = None,
        world_seed: int = 0,
    ) -> None:
        self.n_actions = valid.count(n_actions, "n_actions", valid.MAX_ACTIONS)
        self.context_size = valid.count(context_size, "context_size")
        valid.count(self.n_actions * self.context_size, "n_actions x context_size", MAX_PARAMETERS)
        self.observation_space = self.context_space()
        self.world_seed = world_seed
        # A row that all actions share, then one for each, so that more actions extend the same world.
        rng = valid.generator(world_seed, "world_seed")
        coefficients = rng.uniform(-1, 1, (1 + self.n_actions, 1 + self.context_size))
        by_action = coefficients[0] + coefficients[1:]
        self.intercepts = by_action[:, 0]
        self.slopes = by_action[:, 1:]
        if click_rate is not None:
            self.intercepts += self._shift_for(valid.between(click_rate, "click_rate", 1e-9, 1 - 1e-9))

    def _shift_for(self, click_rate: float) -> float:
        """Over contexts, an action's log-odds are N(intercept, |slope|^2), so its rate is a 1-D integral."""
        from scipy.optimize import brentq

        nodes, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_NODES)
        weights /= weights.sum()
        spreads = np.linalg.norm(self.slopes, axis=1)

        def excess(shift: float) -> float:
            rates = [expit(self.intercepts + shift + node * spreads).mean() for node in nodes]
            return weights @ rates - click_rate

        reach = 30 + nodes.max() * spreads.max()  # beyond it, the rate is 0 or 1 for all purposes
        return brentq(excess, -reach, reach)

    def mean_rewards(self, state: Array) -> Array:
        return expit(self.checked_contexts(state) @ self.slopes.T + self.intercepts)

    def reward_variances(self, state: Array, means: Array) -> Array:
        return means * (1 - means)

    def step(self, rng: np.random.Generator, state: Array, action: Array) -> Outcome:
        log_odds = np.einsum("ik,ik->i", state, self.slopes[action]) + self.intercepts[action]
        click = rng.random(len(action)) < expit(log_odds)
        return Outcome(state, 1.0 * click, np.ones(len(action), bool))


class ActionEmbedding(GaussianContexts):
    """Actions that act only through a random categorical embedding (Saito & Joachims, 2022).

    An action draws one category e_d in each dimension d, from a softmax of N(0, 1) logits. The mean reward
    is sum_d eta_d (x' M v + t' x + u' v), where v is the hidden vector of e_d and eta is a Dirichlet draw.
    The log shows the embedding as one number, without its last `hidden_dimensions` dimensions.
    """

    def __init__(
        self,
        n_actions: int = 1000,
        context_size: int = 10,
        n_dimensions: int = 3,
        n_categories: int = 10,
        hidden_dimensions: int = 0,
        reward_noise: float = 2.5,
        world_seed: int = 0,
    ) -> None:
        self.n_actions = valid.count(n_actions, "n_actions", valid.MAX_ACTIONS)
        self.context_size = valid.count(context_size, "context_size", 4096)
        self.n_dimensions = valid.count(n_dimensions, "n_dimensions", 1000)
        self.n_categories = valid.count(n_categories, "n_categories", 1000)
        if hidden_dimensions not in range(self.n_dimensions):
            raise InputError(f"hidden_dimensions must be a whole number from 0 to {self.n_dimensions - 1}")
        self.n_shown = self.n_dimensions - int(hidden_dimensions)
        widest = max(
            self.n_categories**self.n_shown, self.n_categories * self.n_dimensions, self.context_size
        )
        if self.n_actions * widest > MAX_PARAMETERS:
            raise InputError(
                f"n_actions x n_categories to the power of the shown dimensions is past the limit of "
                f"{MAX_PARAMETERS:,}; use fewer, or more hidden_dimensions"
            )
        self.reward_noise = valid.between(reward_noise, "reward_noise", 0, 1e100)
        self.observation_space = self.context_space()
        self.world_seed = world_seed

        rng = valid.generator(world_seed, "world_seed")
        vectors = rng.standard_normal((self.n_dimensions, self.n_categories, CATEGORY_SIZE))
        importance = rng.dirichlet(np.ones(self.n_dimensions))[:, None, None]
        interaction = rng.uniform(-1, 1, (CATEGORY_SIZE, self.context_size))
        context_effect = rng.uniform(-1, 1, self.context_size)
        category_effect = rng.uniform(-1, 1, (CATEGORY_SIZE, 1))
        # A category adds a linear function of (x, 1) to the reward: dimensions x categories x coefficients.
        slopes = vectors @ interaction + context_effect
        self.effects = importance * np.concatenate([slopes, vectors @ category_effect], axis=2)
        # Drawn last, so that more actions extend the same world: actions x dimensions x categories.
        logits = rng.standard_normal((self.n_actions, self.n_dimensions, self.n_categories))
        self.category_probs = softmax(logits, axis=2)
        self.embeddings = frozen(self.category_probs[:, : self.n_shown].reshape(self.n_actions, -1))

    @cached_property
    def embedding_probs(self) -> Array:  # type: ignore[override]
        """p(logged embedding | action). The embedding's number has the shown categories as its digits."""
        joint = np.ones((self.n_actions, 1))
        for dimension in range(self.n_shown):
            joint = (joint[:, :, None] * self.category_probs[:, None, dimension]).reshape(self.n_actions, -1)
        return frozen(joint)

    @cached_property
    def _action_effects(self) -> Array:
        """coefficients x actions: the categories' effects, averaged under each action."""
        return np.einsum("adc,dck->ka", self.category_probs, self.effects)

    @cached_property
    def _category_sums(self) -> Array:
        return cumulative(self.category_probs.reshape(-1, self.n_categories))

    def mean_rewards(self, state: Array) -> Array:
        return _with_intercept(self.checked_contexts(state)) @ self._action_effects

    def reward_variances(self, state: Array, means: Array) -> Array:
        """The dimensions are independent given the action, so their variances add up."""
        variance = np.full(means.shape, self.reward_noise**2)
        for probs, effects in zip(self.category_probs.transpose(1, 2, 0), self.effects, strict=True):
            terms = _with_intercept(state) @ effects.T
            variance += terms**2 @ probs - (terms @ probs) ** 2
        return variance

    def step(self, rng: np.random.Generator, state: Array, action: Array) -> Outcome:
        inputs = _with_intercept(state)
        reward = rng.normal(0, self.reward_noise, len(action))
        embedding = np.zeros(len(action), np.int64)
        for dimension, effects in enumerate(self.effects):
            row = action * self.n_dimensions + dimension
            category = pick_each(self._category_sums, row, rng.random(len(action)))
            reward += np.einsum("ik,ik->i", inputs, effects[category])
            if dimension < self.n_shown:
                embedding = embedding * self.n_categories + category
        return Outcome(state, reward, np.ones(len(action), bool), embedding)


def _with_intercept(contexts: Array) -> Array:
    return np.column_stack([contexts, np.ones(len(contexts))])
