"""Verdicts on the Policy Convolution paper's claims: python reports/claims.py CLAIMS [PAPER] --out FOLDER

CLAIMS is the result folder of `pc-claims`, and PAPER that of `pc-paper`. This writes claims.csv, with every
figure in every world, and claims.md, with the verdicts. Means are geometric. A gain is a backbone's MSE over
that of its convolution, which is tuned by the oracle unless the figure says otherwise.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from opegym import Results

ACTIONS = "env_args.n_actions"
BETA = "behavior.beta"
UNSUPPORTED = "behavior.deficient"
LOGGING = {"uniform logging": "actions", "good logging": "actions-good-logging"}
SWEEPS = [*LOGGING.values(), "beta", "rows", "support"]

CLAIMS = {
    1: "Weighted estimators get worse as actions grow, and the gain grows",
    2: "Good logging lowers the MSE by almost two orders",
    3: "`pc-dr` beats `dr` by up to five orders at 10,000 actions",
    4: "Convolution helps at every beta, and most at the ends",
    5: "It helps most with little data, and the best taus shrink as rows grow",
    6: "Its MSE stays nearly flat as support shrinks, and the kernel does best",
    7: "Pooling trades variance for bias; free taus beat equal ones, which beat the target alone",
    8: "`pc-sndr`, and the kernel and kNN, are usually best",
    9: "Convolution helps on average, tuned by the oracle and tuned from the log",
}
OVERALL = 9  # this claim's figures are shown beside the verdicts


class Figure(NamedTuple):
    """A measured number. With `least` or `most`, it is also a test that the claim must pass."""

    claim: int
    name: str
    value: float
    least: float = -np.inf
    most: float = np.inf

    @property
    def test(self) -> str:
        if np.isfinite(self.least):
            return f"above {self.least:g}"
        return f"below {self.most:g}" if np.isfinite(self.most) else ""


def mean(values: pd.Series) -> float:
    return np.exp(np.log(values).mean())


def convolved(summary: pd.DataFrame, tuning: str = "oracle") -> pd.DataFrame:
    """The rows of Policy Convolution with this tuning, each with its backbone's MSE and its gain."""
    keys = list(summary.columns[: summary.columns.get_loc("estimator")])
    rows = summary[summary.estimator.str.startswith("pc-") & (summary.tuning == tuning)]
    names = rows.estimator.str.extract(r"pc-(?P<backbone>\w+)/(?P<convolution>.+)")
    plain = summary[[*keys, "estimator", "mse"]].rename(columns={"estimator": "backbone", "mse": "plain"})
    rows = rows.join(names).merge(plain, on=[*keys, "backbone"])
    return rows.assign(gain=rows.plain / rows.mse, setting=rows.groupby(keys, dropna=False).ngroup())


def at(rows: pd.DataFrame, part: str, key: str, value: object) -> pd.DataFrame:
    return rows[(rows.study == part) & (rows[key] == value)]


def change(rows: pd.DataFrame, column: str, part: str, key: str, start: object, end: object) -> float:
    """A column's mean at the end of a sweep, over its mean at the start."""
    return mean(at(rows, part, key, end)[column]) / mean(at(rows, part, key, start)[column])


def world_figures(summary: pd.DataFrame) -> Iterator[Figure]:
    pc = convolved(summary)

    growth = change(pc, "plain", "actions", ACTIONS, 100, 10000)
    yield Figure(1, "backbones' MSE, 10,000 over 100 actions", growth, least=10)
    for name, part in LOGGING.items():
        growth = change(pc, "gain", part, ACTIONS, 100, 10000)
        yield Figure(1, f"gain, 10,000 over 100 actions; {name}", growth, least=1)

    for column, name in ("plain", "backbones'"), ("mse", "convolved"):
        yield Figure(
            2, f"{name} MSE, uniform over good logging", change(pc, column, "beta", BETA, 3, 0), least=30
        )

    largest = pd.concat([at(pc, part, ACTIONS, 10000) for part in LOGGING.values()])
    yield Figure(3, "best gain of pc-dr", largest[largest.backbone == "dr"].gain.max(), least=1e5)
    good = (
        at(summary, "actions-good-logging", ACTIONS, 10000)
        .drop_duplicates("estimator")
        .set_index("estimator")
    )
    yield Figure(
        3, "dr's MSE over the scale control's; good logging", good.mse["dr"] / good.mse["scale-control"]
    )

    gains = pc[pc.study == "beta"].groupby(BETA).gain.agg(mean)
    for beta, gain in gains.items():
        yield Figure(4, f"gain at beta {beta:g}", gain, least=1)
    yield Figure(
        4, "the smaller gain at an end over that at beta 0", min(gains[-3], gains[3]) / gains[0], least=1
    )

    yield Figure(5, "gain, 500 over 50,000 rows", change(pc, "gain", "rows", "episodes", 50000, 500), least=1)
    few, many = (at(pc, "rows", "episodes", rows).set_index("estimator") for rows in (500, 50000))
    shrinks = many.tuned_tau1 + many.tuned_tau2 < few.tuned_tau1 + few.tuned_tau2
    yield Figure(5, "share of estimators whose taus shrink", shrinks.mean(), least=0.5)

    growth = change(pc, "plain", "support", UNSUPPORTED, 0, 0.9)
    yield Figure(6, "backbones' MSE, 90% over 0% unsupported", growth)
    growth = change(pc, "mse", "support", UNSUPPORTED, 0, 0.9)
    yield Figure(6, "convolved MSE, 90% over 0% unsupported", growth, most=2)
    by_kind = pc[pc.study == "support"].groupby("convolution").mse.agg(mean)
    yield Figure(
        6, "the kernel's MSE over the best other's", by_kind.kernel / by_kind.drop("kernel").min(), most=1
    )

    equal = summary[summary.estimator == "pc-snips/equal"]
    yield Figure(
        7, "variance, tree level 12 over 2", change(equal, "variance", "levels", "level", 2, 12), most=1
    )
    yield Figure(7, "squared bias, the same", change(equal, "bias2", "levels", "level", 2, 12), least=1)
    yield Figure(
        7, "MSE, equal over free taus", change(pc, "mse", "pairs", "pairs", "free", "equal"), least=1
    )
    alone = change(pc, "mse", "pairs", "pairs", "equal", "target")
    yield Figure(7, "MSE, the target alone over equal taus", alone, least=1)

    swept = pc[pc.study.isin(SWEEPS)]
    best = swept.loc[swept.groupby("setting").mse.idxmin()]
    yield Figure(8, "share of settings that pc-sndr wins", (best.backbone == "sndr").mean(), least=0.5)
    wins = best.convolution.isin(["kernel", "knn"]).mean()
    yield Figure(8, "share that the kernel or kNN wins", wins, least=0.5)

    from_log = convolved(summary, "data")
    from_log = from_log[from_log.study.isin(SWEEPS)]
    direct = summary[summary.study.isin(SWEEPS) & (summary.estimator == "dm")]
    yield Figure(OVERALL, "Gain, tuned by the oracle", mean(swept.gain), least=1)
    yield Figure(OVERALL, "Gain, tuned from the log", mean(from_log.gain), least=1)
    default = from_log[from_log.estimator == "pc-sndr/kernel"]
    yield Figure(
        OVERALL,
        "MSE of `dm` over that of `pc-sndr`, tuned from the log",
        mean(direct.mse) / mean(default.mse),
    )


def paper_figures(summary: pd.DataFrame) -> Iterator[tuple[str, float]]:
    """What only the whole of `pc-paper` shows."""
    pc = convolved(summary)
    fine = pc[pc.study == "fine-grid"]
    for name, beta in ("uniform", 0), ("good", 3):
        rows = fine[(fine[BETA] == beta) & (fine[ACTIONS] == 10000) & (fine.backbone == "dr")]
        yield (
            f"Best gain of `pc-dr` with 48 bandwidths, at 10,000 actions under {name} logging",
            rows.gain.max(),
        )
    control = at(summary, "fine-grid", BETA, 3).query("estimator == 'scale-control'")
    best = fine[fine[BETA] == 3].groupby("setting").mse.min()
    yield (
        "MSE of the scale control over the best of those convolutions, under good logging",
        mean(control.mse) / mean(best),
    )
    yield "Largest gain anywhere", pc.gain.max()
    movielens = pc[pc.study.str.startswith("movielens") & (pc.study != "movielens-levels")]
    yield "Gain on MovieLens", mean(movielens.gain)
    yield "Largest gain on MovieLens", movielens.gain.max()


def verdict(figures: list[Figure], claim: int) -> str:
    passed = [
        figure.least < figure.value < figure.most
        for figure in figures
        if figure.claim == claim and figure.test
    ]
    return "holds" if all(passed) else "in part" if any(passed) else "fails"


def markdown(rows: list[list[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def number(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.12g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("claims", type=Path)
    parser.add_argument("paper", type=Path, nargs="?")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    summary = Results.read(options.claims).summary
    worlds = {str(name): list(world_figures(rows)) for name, rows in summary.groupby("world", sort=False)}
    first = next(iter(worlds.values()))
    table = pd.DataFrame([(f.claim, f.name, f.test) for f in first], columns=["claim", "figure", "test"])
    table = table.assign(**{name: [figure.value for figure in figures] for name, figures in worlds.items()})

    rows = [["Claim", *worlds]]
    for claim, text in CLAIMS.items():
        rows.append([f"{claim}. {text}", *(verdict(figures, claim) for figures in worlds.values())])
    for _, line in table[table.claim == OVERALL].iterrows():
        rows.append([line.figure, *(number(line[name]) for name in worlds)])
    page = markdown(rows)
    if options.paper:
        figures = paper_figures(Results.read(options.paper).summary)
        page += "\n" + markdown([["In `pc-paper`", ""], *([name, number(value)] for name, value in figures)])

    options.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(options.out / "claims.csv", index=False, float_format="%.3g")
    (options.out / "claims.md").write_text(page, encoding="utf-8")
    print(page, end="")


if __name__ == "__main__":
    main()
