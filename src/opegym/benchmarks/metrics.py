"""How good estimates are: their error, their intervals, and the order in which they put policies."""

import math

import numpy as np
from scipy.special import bdtr, betaincinv

from opegym.core.compute import Array
from opegym.reports.statistics import ROUNDING, margin

FALSE_TAILS = 0.001  # the chance that normal errors pass for heavy-tailed ones
FEWEST_FOR_A_TAIL = 5  # seeds; fewer show no shape, and their interval is wide anyway
CLEARLY_ABOVE = 2.0  # an exact MSE this many times the measured one, and outside its interval, was missed
RANGES = {  # of each measure of a ranking; its interval stays within them
    "rank_correlation": (-1.0, 1.0),
    "regret": (0.0, 1.0),
    "sharpe": (0.0, math.inf),
    "absolute_error": (0.0, math.inf),
}


@np.errstate(over="ignore", invalid="ignore")
def errors(estimates: Array, truth: float) -> dict[str, float]:
    """MSE = bias2 + variance, and the median absolute error, with their 95% intervals.

    Squared errors are skewed, so the MSE's interval is made on the log scale.
    """
    if not len(estimates):
        return {}
    squares = (estimates - truth) ** 2
    mse = squares.mean()
    mean = estimates.mean()
    spread = np.exp(margin(squares / (mse or 1)))
    median, median_low, median_high = median_interval(np.abs(estimates - truth))
    return {
        "mse": mse,
        "mse_low": mse / spread,
        "mse_high": mse * spread,
        "bias2": (mean - truth) ** 2,
        "variance": estimates.var(),
        "mean": mean,
        "median_error": median,
        "median_error_low": median_low,
        "median_error_high": median_high,
    }


def median_interval(values: Array) -> tuple[float, float, float]:
    """The median, and the order statistics that hold it with 95% chance. Under six values have none."""
    ordered = np.sort(values)
    count = len(ordered)
    outside = int((bdtr(np.arange(count), count, 0.5) <= 0.025).sum())
    median = float(np.median(ordered))
    if not outside:
        return median, math.nan, math.nan
    return median, ordered[outside - 1], ordered[-outside]


def is_lower_bound(
    estimates: Array, truth: float, *, exact_mse: float, heavy_weights: bool, unbiased: bool | None
) -> bool:
    """Whether these seeds cannot pin the MSE down, so that the measured one is reported as "at least".

    Args:
        exact_mse: NaN where it is unknown.
        heavy_weights: All the seeds' episodes together are too few to measure the weights' second moment.
        unbiased: The estimator is a plain mean of weighted terms, so its variance has that moment in it.
            None for a plug-in that does not say so, and yet may be one.
    """
    measured = errors(estimates, truth)
    if not measured:
        return False
    if not math.isnan(exact_mse):
        outside = exact_mse > CLEARLY_ABOVE * measured["mse"] and exact_mse > measured["mse_high"]
        missed = outside or (heavy_weights and exact_mse > measured["mse"])
        return bool(missed and exact_mse > (ROUNDING * truth) ** 2)
    if measured["mse"] <= max(ROUNDING * abs(truth), 1e-14) ** 2:
        return False
    if _one_dominates(estimates - truth):
        return True
    if unbiased is None:
        # Having missed the heavy episodes, such a mean is wrong by the same amount in most runs. Its errors
        # then look tame, and the tail shows only in how the runs differ.
        return heavy_weights and _one_dominates(estimates - np.median(estimates))
    return heavy_weights and unbiased


@np.errstate(invalid="ignore")
def _one_dominates(deviations: Array) -> bool:
    """Whether one value has most of the sum of squares, and more than normal ones would (Cochran's C)."""
    count = len(deviations)
    largest = np.abs(deviations).max()
    if count < FEWEST_FOR_A_TAIL or largest == 0:
        return False
    share = 1 / ((deviations / largest) ** 2).sum()
    by_chance = betaincinv(0.5, (count - 1) / 2, 1 - FALSE_TAILS / count)
    return bool(share > max(by_chance, 0.5))


def coverage(ends: Array, truth: float) -> dict[str, float]:
    """The share of intervals that hold the truth (to rounding), their median width, the share unbounded."""
    if not len(ends):
        return {}
    low, high = ends.T
    slack = 1e-12 * abs(truth)
    width = high - low
    covered = (low - slack <= truth) & (truth <= high + slack)
    return {"coverage": covered.mean(), "width": float(np.median(width)), "unbounded": np.isinf(width).mean()}


@np.errstate(invalid="ignore", over="ignore")
def ranking(estimates: Array, truths: Array, baseline: float) -> dict[str, Array]:
    """Each measure as seeds x k, from estimates as seeds x policies. Ties go to the earlier policy.

    Spearman's correlation, regret@k and the mean absolute error are those of DOPE (Fu et al., 2021); the
    last two are divided by the range of the true values. SharpeRatio@k (Kiyohara et al., 2024) is the best
    of the top k over the behavior's value `baseline`, divided by the top k's deviation.
    """
    from scipy.stats import rankdata

    middle_rank = (len(truths) + 1) / 2
    ranks = rankdata(estimates, axis=1) - middle_rank
    true_ranks = rankdata(truths) - middle_rank
    correlation = ranks @ true_ranks / np.sqrt((ranks**2).sum(axis=1) * (true_ranks**2).sum())

    value_range = np.ptp(truths) or 1
    absolute_error = np.abs(estimates - truths).mean(axis=1) / value_range

    picked = truths[np.argsort(-estimates, axis=1, kind="stable")]
    best = np.maximum.accumulate(picked, axis=1)
    risk = np.stack([picked[:, : k + 1].std(axis=1) for k in range(len(truths))], axis=1)
    risk = np.where(risk > 1e-12 * np.abs(truths).max(), risk, np.nan)
    return {
        "rank_correlation": np.broadcast_to(correlation[:, None], picked.shape),
        "regret": (truths.max() - best) / value_range,
        "sharpe": np.maximum(best - baseline, 0) / risk,
        "absolute_error": np.broadcast_to(absolute_error[:, None], picked.shape),
    }


@np.errstate(invalid="ignore", over="ignore")
def mean_interval(name: str, values: Array) -> dict[str, float]:
    """The mean of a ranking measure over the seeds where it is defined, with its 95% interval."""
    defined = values[~np.isnan(values)]
    mean = defined.mean() if len(defined) else math.nan
    half = margin(defined)
    low, high = np.clip([mean - half, mean + half], *RANGES[name])
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


@np.errstate(over="ignore")
def best_position(paths: Array, truth: float) -> int | None:
    """The oracle's choice from seeds x positions: the least MSE among the positions defined most often."""
    defined = np.isfinite(paths)
    if not defined.any():
        return None
    squares = np.where(defined, paths - truth, 0) ** 2
    return int(np.lexsort((squares.sum(axis=0), -defined.sum(axis=0)))[0])
