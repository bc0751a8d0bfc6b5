"""Commands on logs: evaluate a policy on one, or collect one."""

import sys
from pathlib import Path
from typing import Any

import click

from opegym.cli.studies import set_option
from opegym.core.errors import InputError, unknown

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUT = click.Path(dir_okay=False, path_type=Path)
# A list with commas in it. An option that is given twice adds to the list.
LIST: dict[str, Any] = {"multiple": True, "callback": lambda _, __, words: ",".join(words) if words else None}


@click.command()
@click.argument("log", type=click.Path(path_type=Path), nargs=-1, required=True)
@click.option(
    "--target",
    multiple=True,
    help="A column (or one for each action), a table, uniform or file.py:name. Several are ranked.",
)
@click.option(
    "--target-action", multiple=True, metavar="COL", help="The action that the target chooses in each row."
)
@click.option("--against", help="A second target, or behavior: says which is better.")
@click.option(
    "--behavior",
    multiple=True,
    help="The logging policy, in the forms of --target. With --logger, LOGGER=POLICY for each.",
)
@click.option("--logits", is_flag=True, help="The policies' columns for each action hold logits.")
@click.option("--action", metavar="COLS", help="Labels, numbers, one-hot vectors or continuous values.")
@click.option("--reward", metavar="COL")
@click.option("--propensity", metavar="COL", help="Left out and not found, it is estimated.")
@click.option("--log-propensity", metavar="COL", help="Its natural logarithm, instead.")
@click.option(
    "--propensity-of",
    metavar="WHAT",
    help="What it is the chance of: logged, one of two actions, slate or prefix.",
)
@click.option("--episode", metavar="COLS", help="Else end flags or a step that restarts show episodes.")
@click.option("--step", metavar="COL", help="Without it, an episode's rows are in time order.")
@click.option("--terminated", metavar="COL")
@click.option("--truncated", metavar="COL")
@click.option("--logger", metavar="COL", help="Which of several logging policies acted.")
@click.option("--impression", metavar="COL", help="Which rows make one slate.")
@click.option("--position", metavar="COL", help="An item's place in its slate.")
@click.option("--marginal", metavar="COL", help="The behavior's chance of the item in its position.")
@click.option("--target-marginal", metavar="COL", help="The target's.")
@click.option("--obs", "--features", **LIST, metavar="COLS", help="A state, or features such as age,user_*.")
@click.option("--next-obs", **LIST, metavar="COLS")
@click.option("--ignore", **LIST, metavar="COLS", help="Columns to leave out, whatever they are called.")
@click.option("--sheet", metavar="NAME", help="Which sheet of a workbook.")
@click.option("--embeddings", type=FILE, help="A table with one row for each action.")
@click.option("--model", metavar="NAME", help="A value model, or a column of its values for each action.")
@click.option("--n-actions", type=click.IntRange(1), help="The number of actions, logged or not.")
@click.option("--action-range", type=(float, float), metavar="LOW HIGH", help="Bounds of continuous actions.")
@click.option("--gamma", type=float, default=1.0, help="The discount.  [default: 1]")
@click.option("--horizon", type=float, help="The steps that the value covers, or inf.")
@click.option(
    "--estimand", default="mean", help="Or cvar(0.1), quantile(0.5), cdf(0), variance.  [default: mean]"
)
@click.option("--reward-range", type=(float, float), metavar="LOW HIGH", help="Known bounds on one reward.")
@click.option("--estimators", **LIST, help="Such as ips,dr,mine.py:capped.  [default: the usual ones]")
@click.option(
    "--error",
    type=click.FloatRange(0, min_open=True),
    help="Say how many episodes would give this standard error.",
)
@click.option(
    "--sensitivity", is_flag=True, help="Say how much hidden confounding would change a bandit's value."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--out", type=OUT, help="Write a page with plots to this .html file.")
def evaluate(as_json: bool, out: Path | None, **options: Any) -> None:
    """Estimate a policy's value from LOG: a table with one row a step, or a saved log.

    A table is CSV or TSV (also gzipped), JSON Lines, a workbook, arrays in .npz or HDF5, or Parquet (also a
    folder or a pattern of parts). Columns with the usual names need no option. An empty name, as in
    --step "", leaves a role out.
    """
    from opegym.cli import evaluation
    from opegym.reports import log_report

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out is a page, so its name ends in .html, unlike {str(out)!r}")
    report, problem = evaluation.evaluate(evaluation.Request.of(options))
    _echo(log_report.as_json(report) if as_json else log_report.as_text(report))
    if out:
        from opegym.cli import questions
        from opegym.reports.log_report_page import write_page

        write_page(*questions.for_page(report, problem), out)
        click.echo(f"Wrote {out}", err=True)


def _echo(text: str) -> None:
    """Print users' labels even where the terminal's encoding lacks their letters."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))


@click.command()
@click.argument("study")
@click.option("--out", type=OUT, required=True, help="A .npz, .csv, .tsv, .parquet or .jsonl file.")
@click.option("--part", help="Which part, where the study has several.")
@set_option("fixed", "Fix a key.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--development", is_flag=True, help="Use other worlds than the reported ones.")
def collect(
    study: str, out: Path, part: str | None, fixed: dict[str, Any], seed: int, development: bool
) -> None:
    """Write a log of the behavior policy in one setting of STUDY, a built-in name or a file."""
    from opegym.benchmarks.config.schema import read_study
    from opegym.benchmarks.execution.logs import collect_log
    from opegym.cli.evaluation import blaming
    from opegym.io.files import write_log, written_suffix

    is_table = written_suffix(out) != ".npz"
    plan = read_study(study, fixed, development=development)
    if part is None and len(plan.running) > 1:
        raise InputError(f"the study has several parts; choose one with --part: {', '.join(plan.running)}")
    part = part or plan.running[0]
    if part not in plan.parts:
        raise unknown("part", part, plan.parts)
    (swept, keys), *others = plan.settings(part)
    if others:
        raise InputError(f"the study sweeps {', '.join(swept)}; fix each with --set KEY=VALUE")
    with blaming("the environment or the policy"):
        log = collect_log(plan, keys, seed)
    write_log(log, out)
    click.echo(f"Wrote {log.n_episodes:,} episodes, {len(log):,} steps, to {out}")
    if log.time_limit and is_table:
        click.echo(f"A table does not hold the time limit: evaluate it with --horizon {log.time_limit}")
    if log.is_continuous and is_table:
        click.echo("A table does not hold the actions' bounds: evaluate it with --action-range LOW HIGH")


COMMANDS: list[click.Command] = [evaluate, collect]
