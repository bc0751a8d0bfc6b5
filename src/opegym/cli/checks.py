"""The commands that test arithmetic: check and examples."""

from typing import Any

import click

from opegym.cli.studies import set_option


@click.command()
@click.argument("estimator")
@set_option("params", "Fix a parameter.")
def check(estimator: str, params: dict[str, Any]) -> None:
    """Test ESTIMATOR, a name or mine.py:name, on small problems with known answers."""
    from opegym.benchmarks.checks.suite import findings

    statuses: list[str] = []
    shown = set()
    for finding in findings(estimator, **params):
        repeated = finding.detail in shown  # one cause needs one example
        click.echo(str(finding).partition("\n")[0] if repeated else finding)
        statuses.append(finding.status)
        shown.add(finding.detail)
    counts = (f"{statuses.count(status)} {status.lower()}" for status in ("passed", "FAILED", "not run"))
    click.echo(f"\n{estimator}: {', '.join(counts)}")
    if "FAILED" in statuses:
        raise SystemExit(1)


@click.command()
def examples() -> None:
    """Compute the worked examples, and print each number beside the expected one."""
    from opegym.benchmarks.checks.examples import EXAMPLES

    matches = []
    for title, example in EXAMPLES.items():
        click.echo(f"{title:<62}{'computed':>12}{'expected':>12}")
        for number in example():
            matches.append(number.agrees)
            rounded = round(number.computed, 6) + 0.0  # adding 0 drops the sign of -0.0
            mark = "" if number.agrees else "  DIFFERS"
            click.echo(f"  {number.what:<60}{rounded:>12.9g}{number.expected:>12.9g}{mark}")
        click.echo()
    click.echo(f"{sum(matches)} of {len(matches)} numbers agree")
    if not all(matches):
        raise SystemExit(1)


COMMANDS: list[click.Command] = [check, examples]
