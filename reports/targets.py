"""The default models, `auto` and its interval against those of 0.1.0: python reports/targets.py FOLDER

FOLDER is a run of `standard` with the safe interval. standard-0.1.0.csv has the same settings under the
defaults of 0.1.0, without the two challenges that it could not run.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from opegym import Results

FIVE = ["dm", "pdis", "wpdis", "dr", "wdr"]
TABLES = ["horizon-random", "horizon-corridor", "support-random", "data-sepsis", "rewards-corridor", "hidden"]


def by_setting(summary, column):
    """settings x estimators."""
    rungs = summary.assign(rung=summary.groupby(["study", "estimator"]).cumcount())
    return rungs.pivot(index=["study", "rung"], columns="estimator", values=column)


def geometric_mean(ratios):
    return np.exp(np.log(ratios.dropna()).mean())


def main(folder):
    results = Results.read(folder)
    before = pd.read_csv(Path(__file__).with_name("standard-0.1.0.csv"))
    old, new = by_setting(before, "mse"), by_setting(results.summary, "mse")
    best = new[FIVE].min(axis=1)
    worst = (new["auto"] / old[FIVE].min(axis=1)).dropna()
    print(f"MSE of dm over 0.1.0's:                 {geometric_mean(new['dm'] / old['dm']):.2f}")
    print(f"MSE of auto over 0.1.0's:               {geometric_mean(new['auto'] / old['auto']):.2f}")
    print(f"... over each setting's best of five:   {geometric_mean(new['auto'] / best):.2f}")
    print(f"... over that best in 0.1.0:            {geometric_mean(worst):.2f}")
    print(f"... the same in the worst setting:      {worst.max():.2f} ({worst.idxmax()[0]})")
    five = new[[*FIVE, "auto"]].dropna().apply(geometric_mean)
    single = five[FIVE].idxmin()
    print(f"... over the best single one of five:   {five['auto'] / five[single]:.2f} ({single})")

    widths = by_setting(results.summary, "width_safe")["auto"] / by_setting(before, "width_safe")["auto"]
    widths = widths[np.isfinite(widths) & (widths > 0)]
    on_tables = widths.index.get_level_values("study").isin(TABLES)
    print(f"Width for auto over 0.1.0's, on tables: {geometric_mean(widths[on_tables]):.2f}")
    print(f"... elsewhere:                          {geometric_mean(widths[~on_tables]):.2f}")

    runs = results.estimates.query("status == 'ok'")
    runs = runs.assign(
        challenge=runs["study"].str.partition("-")[0],
        covers=(runs["low_safe"] <= runs["truth"]) & (runs["truth"] <= runs["high_safe"]),
    )
    print(
        "\nCoverage",
        runs.pivot_table("covers", "estimator", "challenge").round(2).to_string(na_rep=""),
        sep="\n",
    )
    judged = runs.query("challenge != 'propensities'").groupby("verdict")["covers"].agg(["size", "mean"])
    print("\nCoverage by verdict, wrong propensities aside", judged.round(3).to_string(), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
