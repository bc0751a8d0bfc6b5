"""Small HTML tables, for what a notebook shows."""

from collections.abc import Mapping
from html import escape

from opegym.core.compute import Array

NO_MATH = "tex2jax_ignore mathjax_ignore"  # keeps a notebook from reading dollar signs as formulas


def facts_table(title: str, facts: Mapping[str, object]) -> str:
    """A title over rows of a name and a fact. A fact that is None is left out, and all text stays text."""
    cell = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {cell}>{escape(name)}</th><td {cell}>{escape(str(fact))}</td></tr>"
        for name, fact in facts.items()
        if fact is not None
    )
    caption = f"<caption {cell}><b>{escape(title)}</b></caption>"
    return f'<table class="{NO_MATH}">{caption}{rows}</table>'


def spread(values: Array) -> str:
    """The mean of some numbers and their range, or the one value that they all have."""
    low = values.min()
    high = values.max()
    return f"{low:.4g}" if low == high else f"mean {values.mean():.4g}, from {low:.4g} to {high:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
