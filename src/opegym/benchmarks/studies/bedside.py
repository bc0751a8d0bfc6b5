"""The target of the confounding study on Sepsis: a rule that needs no hidden part of the state."""

import gymnasium
import numpy as np

from opegym.core.policies import EpsilonGreedyPolicy, Policy
from opegym.envs.mdps.sepsis import ANTIBIOTICS, STATE_SHAPE, VASOPRESSORS, VENTILATION


def treat_what_is_abnormal(env: gymnasium.Env, epsilon: float = 0.3) -> Policy:
    """Give each treatment when the vital sign that it corrects is abnormal, and explore a little."""
    observations = np.arange(env.observation_space.n)  # type: ignore[attr-defined]
    *_, heart_rate, pressure, oxygen, _ = np.unravel_index(observations, STATE_SHAPE)
    action = ANTIBIOTICS * ((heart_rate == 2) | (pressure == 2))
    action += VENTILATION * (oxygen == 0)
    action += VASOPRESSORS * (pressure == 0)
    return EpsilonGreedyPolicy(np.eye(STATE_SHAPE[-1])[action], epsilon)
