"""The policies of the cartpole study."""

import numpy as np

from opegym.core.policies import FunctionPolicy, Policy


def lean(env: object, epsilon: float) -> Policy:
    """Push the cart toward the side that the pole is falling to; at random with probability epsilon."""
    rows = (1 - epsilon) * np.eye(2) + epsilon / 2
    return FunctionPolicy(lambda obs: rows[1 * (obs[:, 2] + 0.5 * obs[:, 3] > 0)], batched=True)
