"""An ensemble of learned dynamics, and the target's rollouts in it.

Each member is fitted to its own resample of the episodes. From (s, a) it predicts the mean reward, the
chance that the episode ends, and the next observation: a Gaussian change of a vector, or a distribution over
state numbers. Rollouts draw that noise, since rolling out means would lose its effect on later rewards.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from opegym.core.compute import Array
from opegym.core.errors import NotApplicable, Undefined
from opegym.core.problem import Problem
from opegym.estimators.neural.experience import Inputs, OneHot, Scaler, endings
from opegym.estimators.neural.networks import BATCH, Network, Optimizer, Training, require_finite

USUAL_UPDATES = 3000
LEARNING_RATE = 0.01
NEGLIGIBLE = 1e-4  # the share of a rollout, by discount and by survival, at which it stops
MOST_STEPS = 5000
MARGIN = 0.25  # how far beyond the logged observations a rollout may go, as a share of their range


class GaussianChange:
    """The next observation of a vector: the present one plus a Gaussian, in standardized units."""

    def __init__(self, obs: Array, next_obs: Array) -> None:
        if not (np.isfinite(obs).all() and np.isfinite(next_obs).all()):
            raise NotApplicable("needs observations with no missing values, to learn how they change")
        self.scaler = Scaler(next_obs.astype(np.float64) - obs)
        self.outputs = 2 * len(self.scaler.scale)
        seen = np.concatenate([obs, next_obs]).astype(np.float64)
        margin = MARGIN * np.ptp(seen, axis=0)
        self.limits = seen.min(axis=0) - margin, seen.max(axis=0) + margin

    def targets(self, obs: Array, next_obs: Array) -> Array:
        return self.scaler(next_obs.astype(np.float64) - obs)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """The Gaussian likelihood, weighted by the standard deviation so that hard rows are not given up
        as noise (Seitzer et al., 2022).
        """
        mean, log_sd = self._parameters(output)
        surprise = log_sd + ((target - mean) / log_sd.exp()).square() / 2
        return (log_sd.detach().exp() * surprise).sum(dim=-1)

    def _parameters(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = output.chunk(2, dim=-1)
        return mean, functional.softplus(raw + 6).clamp(max=8) - 6  # a log sd from -6 to 2

    def sample(self, output: Tensor, obs: Array, rng: np.random.Generator) -> Array:
        mean, log_sd = (part.cpu().numpy() for part in self._parameters(output))
        standard = mean + np.exp(log_sd) * rng.standard_normal(mean.shape)
        change = (self.scaler.center + self.scaler.scale * standard).reshape(obs.shape)
        after = np.clip(obs + change, *self.limits)
        return (after if obs.dtype.kind == "f" else after.round()).astype(obs.dtype)


class NextState:
    """The next observation of a state number: a softmax over the logged ones."""

    def __init__(self, states: OneHot) -> None:
        self.states = states
        self.outputs = len(states.known)

    def targets(self, obs: Array, next_obs: Array) -> Array:
        return self.states(next_obs)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return -(target * output.log_softmax(dim=-1)).sum(dim=-1)

    def sample(self, output: Tensor, obs: Array, rng: np.random.Generator) -> Array:
        logits = output.cpu().numpy()
        return self.states.known[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)]


class Ensemble:
    """Trains on a problem. A member's outputs are the reward, the logit of ending, and the transition's."""

    def __init__(self, problem: Problem, run: Training, members: int) -> None:
        self.problem = problem
        self.run = run
        self.inputs = Inputs(problem)
        batch = problem.transitions()
        ends, goes_on = endings(problem)
        self.may_end = bool(ends.any())
        self.reward_scaler = Scaler(batch.reward)
        self.reward_range = problem.reward_range or (batch.reward.min(), batch.reward.max())

        shown = batch.has_next & (goes_on | ends)
        next_obs = batch.obs.copy()  # where no next observation is shown, the row's loss is masked
        next_obs[shown] = batch.next_obs[shown]
        self.transition: GaussianChange | NextState
        if isinstance(self.inputs.obs, OneHot):
            self.transition = NextState(self.inputs.obs)
        else:
            self.transition = GaussianChange(batch.obs, next_obs)
        pairs = run.tensor(self.inputs(batch.obs, batch.action))
        self.network = Network(pairs.shape[1], 2 + self.transition.outputs, run, members)

        self.counts = run.rng.exponential(size=(members, problem.log.n_episodes))  # a Bayesian bootstrap
        outcomes = np.column_stack([self.reward_scaler(batch.reward), ends, ends | goes_on, goes_on])
        self._train(pairs, run.tensor(outcomes), run.tensor(self.transition.targets(batch.obs, next_obs)))

    def _train(self, pairs: Tensor, outcomes: Tensor, transitions: Tensor) -> None:
        log = self.problem.log
        weights = self.run.tensor(np.repeat(self.counts, log.lengths, axis=1))
        optimizer = Optimizer(self.network.parameters(), LEARNING_RATE, self.run.updates)
        for _ in range(self.run.updates):
            rows = self.run.rows(len(log), BATCH)
            output = self.network(pairs[rows])
            reward, ends, sequel_known, goes_on = outcomes[rows].T
            ending = functional.softplus(output[..., 1]) - ends * output[..., 1]  # the logistic loss
            loss = (output[..., 0] - reward).square() + sequel_known * ending
            loss = loss + goes_on * self.transition.loss(output[..., 2:], transitions[rows])
            optimizer.step((weights[:, rows] * loss).mean())

    @torch.no_grad()
    def values(self, rollouts: int) -> tuple[Array, Array]:
        """Each member's mean return of the target, from about `rollouts` logged first observations.

        It is given twice: over all starts alike, and over the member's own resample of them.
        """
        problem = self.problem
        rng = self.run.rng
        members = self.network.members
        n_episodes = problem.log.n_episodes
        episodes = np.tile(rng.permutation(n_episodes)[:rollouts], math.ceil(rollouts / n_episodes))
        starts = problem.log.starts[episodes]
        rows = np.tile(starts, members)
        obs = problem.transitions().obs[rows]
        target = problem.pi.take(rows)
        weight = np.ones(len(rows))  # the discount, times the chance that the episode is still running
        returns = np.zeros(len(rows))

        for step in range(1, MOST_STEPS + 1):
            pairs = self.run.tensor(self.inputs(obs, target.sample(rng)))
            output = self.network(pairs.reshape(members, len(starts), -1)).flatten(end_dim=1)
            require_finite(output, "the predictions")
            reward = self.reward_scaler.center + self.reward_scaler.scale * output[:, 0].cpu().numpy()
            returns += weight * np.clip(reward, *self.reward_range)
            weight *= problem.gamma
            if self.may_end:
                weight *= torch.sigmoid(-output[:, 1]).cpu().numpy()
            if problem.is_bandit or step >= problem.horizon or weight.mean() < NEGLIGIBLE:
                by_member = returns.reshape(members, -1)
                return by_member.mean(axis=1), np.average(by_member, axis=1, weights=self.counts[:, episodes])
            obs = self.transition.sample(output[:, 2:], obs, rng)
            target = problem.target_at(obs)
        unfinished = math.ceil(100 * weight.mean())
        raise Undefined(
            f"{unfinished}% of the rollouts go on after {MOST_STEPS:,} steps; lower gamma or the horizon"
        )
