"""A policy's distribution over actions at given rows."""

from opegym.core.distributions.base import Distribution, Draw
from opegym.core.distributions.categorical import Categorical, Computed, SparsePlusUniform, TableRows
from opegym.core.distributions.continuous import Continuous, Point

__all__ = [
    "Categorical",
    "Computed",
    "Continuous",
    "Distribution",
    "Draw",
    "Point",
    "SparsePlusUniform",
    "TableRows",
]
