"""Linear dynamics with Gaussian noise and a quadratic cost."""

from functools import cached_property

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from opegym.core import validation as valid
from opegym.core.compute import Array
from opegym.core.errors import InputError
from opegym.core.policies import Policy
from opegym.envs.continuous.linear import LinearRule, linear_rule, matrix
from opegym.envs.world import Outcome, World

MOST_DIMENSIONS = 200
DECAY = 0.9  # of the default A, an orthogonal matrix, so that the state stays bounded without control


class LQG(World):
    """s' = A s + B a + N(0, noise^2 I), with the reward -(s Q s + a R a). No episode terminates.

    Args:
        states, actions: The dimensions of s and of a.
        A, B, Q, R: Matrices, or numbers for multiples of the identity. By default A is 0.9 times a random
            orthogonal matrix, and the columns of B are random, of length 1.
        noise: The standard deviation of each entry's noise.
        start_mean, start_std: The first state is N(start_mean, start_std^2 I).
        world_seed: Fixes the default A and B.
    """

    def __init__(
        self,
        states: int = 2,
        actions: int = 1,
        A: ArrayLike | None = None,
        B: ArrayLike | None = None,
        Q: ArrayLike = 1.0,
        R: ArrayLike = 0.1,
        noise: float = 0.1,
        start_mean: ArrayLike = 0.0,
        start_std: float = 1.0,
        world_seed: int = 0,
    ) -> None:
        n = valid.count(states, "states", MOST_DIMENSIONS)
        m = valid.count(actions, "actions", MOST_DIMENSIONS)
        rng = valid.generator(world_seed, "world_seed")
        rotation = np.linalg.qr(rng.standard_normal((n, n)))[0]
        columns = rng.standard_normal((n, m))
        self.A = matrix(DECAY * rotation if A is None else A, "A", (n, n))
        self.B = matrix(columns / np.linalg.norm(columns, axis=0) if B is None else B, "B", (n, m))
        self.Q = matrix(Q, "Q", (n, n))
        self.R = matrix(R, "R", (m, m))
        self.noise = valid.between(noise, "noise", 0, 1e12)
        every_entry = np.full(n, start_mean) if np.ndim(start_mean) == 0 else start_mean
        self.start_mean = matrix(every_entry, "start_mean", (1, n))[0]
        self.start_std = valid.between(start_std, "start_std", 0, 1e12)
        self.world_seed = world_seed
        self.observation_space = Box(-np.inf, np.inf, (n,), np.float64)
        self.action_space = Box(-np.inf, np.inf, (m,), np.float64)

    def start(self, rng: np.random.Generator, n: int) -> Array:
        return self.start_mean + self.start_std * rng.standard_normal((n, len(self.A)))

    def observe(self, state: Array) -> Array:
        return state

    def step(self, rng: np.random.Generator, state: Array, action: Array) -> Outcome:
        cost = np.sum(state @ self.Q * state, axis=1) + np.sum(action @ self.R * action, axis=1)
        after = state @ self.A.T + action @ self.B.T + self.noise * rng.standard_normal(state.shape)
        return Outcome(after, -cost, np.zeros(len(state), bool))

    @cached_property
    def best_gain(self) -> Array:
        """K of the policy a = K s that is best in the long run, from the Riccati equation."""
        from scipy.linalg import solve_discrete_are

        P = solve_discrete_are(self.A, self.B, self.Q, self.R)
        return -np.linalg.solve(self.R + self.B.T @ P @ self.B, self.B.T @ P @ self.A)

    def exact_value(self, policy: Policy, gamma: float, horizon: float) -> float | None:
        """With z = (s, 1), a linear policy's cost to go is z' P z, and J = -tr(P E[z_0 z_0'])."""
        assert isinstance(self.action_space, Box)
        rule = linear_rule(policy, len(self.A), self.action_space)
        if rule is None:
            return None
        start = np.append(self.start_mean, 1)
        second_moment = np.outer(start, start) + np.diag(
            np.append(np.full(len(self.A), self.start_std**2), 0)
        )
        with np.errstate(over="ignore", invalid="ignore"):
            value = -float(np.sum(self._cost_to_go(rule, gamma, horizon) * second_moment))
        if not np.isfinite(value):
            raise InputError(
                "the policy's cost grows without limit; give it a shorter horizon or a lower gamma"
            )
        return value

    def _cost_to_go(self, rule: LinearRule, gamma: float, horizon: float) -> Array:
        """P = C + gamma (F' P F + tr(P W) e e'), from P = 0 at the horizon.

        F is the closed loop, C one step's cost, W the covariance of z' given z, and e picks the 1 out of z.
        """
        K = np.column_stack([rule.gain, rule.offset])
        e = np.eye(K.shape[1])[-1]
        corner = np.outer(e, e)
        F = np.pad(self.A, (0, 1)) + np.vstack([self.B @ K, e])
        C = np.pad(self.Q, (0, 1)) + K.T @ self.R @ K + corner * (np.diag(self.R) @ rule.std**2)
        W = np.pad(self.B * rule.std**2 @ self.B.T + self.noise**2 * np.eye(len(self.A)), (0, 1))
        if horizon == np.inf:
            from scipy.linalg import solve_discrete_lyapunov

            if gamma * np.abs(np.linalg.eigvals(F)).max() ** 2 >= 1 - 1e-12:
                return np.full(F.shape, np.inf)
            P = solve_discrete_lyapunov(np.sqrt(gamma) * F.T, C)
            return P + corner * gamma * np.sum(P * W) / (1 - gamma)
        P = np.zeros(F.shape)
        for _ in range(int(horizon)):
            P = C + gamma * (F.T @ P @ F + corner * np.sum(P * W))
        return P
