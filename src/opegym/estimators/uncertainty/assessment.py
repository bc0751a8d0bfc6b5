"""The functions behind an Estimate's `stderr`, `interval`, `diagnostics` and `verdict`."""

from opegym.estimators.result import Assessor
from opegym.estimators.uncertainty.diagnostics import diagnose
from opegym.estimators.uncertainty.intervals import interval
from opegym.estimators.uncertainty.noise import standard_error
from opegym.estimators.uncertainty.verdict import judge

ASSESSOR = Assessor(stderr=standard_error, interval=interval, diagnostics=diagnose, verdict=judge)
