"""The tables of docs/intervals.md, from the result folder of `opegym run coverage`.

The first has each method's lowest coverage among the estimators, and the median of their median widths.
The second shows how well the verdict predicts large errors.
"""

import sys

import pandas as pd

from opegym.reports.folder import Results

METHODS = ["safe", "delta", "bootstrap", "likelihood", "betting"]

results = Results.read(sys.argv[1])
rows = results.estimates.query("status == 'ok'")

setting = rows[results.settings].apply(lambda labels: " ".join(labels.dropna().astype(str)), axis=1)
cells = {}
for method in METHODS:
    low = rows[f"low_{method}"]
    high = rows[f"high_{method}"]
    measured = pd.DataFrame({"covers": rows.truth.between(low, high), "width": high - low})[low.notna()]
    by_estimator = measured.groupby([setting, rows.estimator], sort=False).agg(
        {"covers": "mean", "width": "median"}
    )
    by_setting = by_estimator.groupby(level=0, sort=False).agg({"covers": "min", "width": "median"})
    cells[method] = by_setting.apply(lambda cell: f"{cell.covers:.1%} / {cell.width:.2g}", axis=1)
print(pd.DataFrame(cells).reindex(setting.unique()).fillna("").to_string(), end="\n\n")

error = (rows.estimate / rows.truth - 1).abs().where(rows.study != "sizes")  # its truth is close to 0
rows = rows.assign(
    error=error,
    safe_misses=~rows.truth.between(rows.low_safe, rows.high_safe),
    delta_misses=~rows.truth.between(rows.low_delta, rows.high_delta),
    surprise=(rows.estimate - rows.truth).abs() > rows.high_delta - rows.low_delta,
)
table = rows.groupby("verdict").agg(
    estimates=("surprise", "size"),
    median_error=("error", "median"),
    safe_misses=("safe_misses", "mean"),
    delta_misses=("delta_misses", "mean"),
    error_above_four_stderr=("surprise", "mean"),
)
print(table.reindex(["ok", "caution", "unreliable"]).round(3).to_string())
