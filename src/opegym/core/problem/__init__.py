"""The estimation problem: a log, the policies, and the value that is wanted."""

from opegym.core.log import action_count, observations
from opegym.core.problem.batch import Batch
from opegym.core.problem.problem import FOLDS, Problem

__all__ = ["FOLDS", "Batch", "Problem", "action_count", "observations"]
