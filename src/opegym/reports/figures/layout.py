"""Panels laid out at the size of a paper's column or page, with one legend."""

import math
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from opegym.core.errors import InputError
from opegym.reports.plots.sheet import Sheet, inches
from opegym.reports.spec import Width
from opegym.reports.style import Theme, literal

MAX_PANELS = 60
# Lengths in inches at 8 points; they grow with the font.
NARROWEST_PANEL = 1.6
CHARACTER = 0.063  # the usual width of one
LEGEND_HANDLE = 0.39
LEGEND_LINE = 0.135


class Panel(NamedTuple):
    title: str
    y: str
    draw: Callable[..., Axes]  # on the axes `ax`


def font_scale(theme: Theme) -> float:
    return theme.style.font_size / 8


def wrapped(words: str, room: float, theme: Theme) -> str:
    """Text for Matplotlib, in lines that fit `room` inches. A formula is not broken."""
    if "$" in words.replace(r"\$", ""):
        return words
    characters = max(int(room / (CHARACTER * font_scale(theme))), 12)
    return textwrap.fill(words, characters, break_long_words=False, max_lines=4, placeholder=" …")


def arrange(
    panels: list[Panel], across: int, theme: Theme, width: Width | None, share: bool, height: float = 0
) -> Sheet:
    """Panels in rows of `across`, or fewer on a narrow sheet.

    Args:
        share: Neighbours that show one measure have one axis for it.
        height: Of a row of panels, in inches at 8 points; by default it suits their width.
    """
    if len(panels) > MAX_PANELS:
        raise InputError(f"it has {len(panels)} panels, more than {MAX_PANELS}; narrow it with `where`")
    total = inches(width or theme.style.width or ("column" if across == 1 else "page"))
    if total / across < NARROWEST_PANEL:
        across = max(int(total / NARROWEST_PANEL), 1)
        across -= across > 1 and len(panels) % across > 0  # narrower rows, if the last would be ragged
    down = math.ceil(len(panels) / across)
    room = total / across
    if not height:
        height = min(0.6 * room + 1.05, 2.8) if down == 1 else min(0.55 * room + 0.6, 2.0)
    height *= font_scale(theme) ** 0.5
    sheet = Sheet(theme, total, down * height + (0.3 if down > 1 else 0))

    for count, panel in enumerate(panels):
        follows = share and count % across > 0 and panels[count - 1].y == panel.y
        ax = sheet.add_subplot(down, across, count + 1, sharey=sheet.axes[-1] if follows else None)
        panel.draw(ax=ax)
        if count < across or panels[count - across].title != panel.title:
            ax.set_title(wrapped(literal(panel.title), room - _axis_width(ax, theme), theme))
        ax.set_xlabel(wrapped(ax.get_xlabel(), room - 0.3, theme))
        ax.set_ylabel("" if follows else wrapped(ax.get_ylabel(), height - 0.2, theme))
        ax.tick_params(labelleft=not follows)
    for upper, lower in zip(sheet.axes, sheet.axes[across:], strict=False):
        if upper.get_xlabel() == lower.get_xlabel():
            upper.set_xlabel("")
    return sheet


def _axis_width(ax: Axes, theme: Theme) -> float:
    """About the inches that the y axis takes: more where it has names than where it has numbers."""
    names = ax.get_yticklabels() if ax.yaxis_inverted() else []
    longest = max((len(name.get_text()) for name in names), default=4)
    return 0.1 + 0.83 * CHARACTER * font_scale(theme) * longest


def legend_entries(sheet: Sheet) -> dict[str, Artist]:
    """Every panel's legend entries, once each: the estimators, then the notes."""
    pairs = [pair for ax in sheet.axes for pair in zip(*ax.get_legend_handles_labels(), strict=True)]
    return {label: handle for handle, label in sorted(pairs, key=lambda pair: pair[0].get_gid() is None)}


def add_legend(sheet: Sheet, entries: dict[str, Artist], theme: Theme) -> Sheet:
    """Put a legend below the panels, in as many columns as fit, and make room for it."""
    if not entries:
        return sheet
    width, height = sheet.get_size_inches()
    lengths = [len(label) for label in entries]

    def needs(across: int) -> float:
        columns = np.array_split(lengths, across)
        return font_scale(theme) * sum(LEGEND_HANDLE + 0.83 * CHARACTER * own.max() for own in columns)

    across = next((count for count in range(min(len(entries), 8), 1, -1) if needs(count) < width), 1)
    legend = sheet.legend(entries.values(), entries, loc="outside lower center", ncols=across)
    for entry, handle, words in zip(entries.values(), legend.legend_handles, legend.texts, strict=True):
        for artist in handle, words:
            if artist is not None and entry.get_gid():
                artist.set_gid(entry.get_gid())
    sheet.set_size_inches(width, height + LEGEND_LINE * font_scale(theme) * math.ceil(len(entries) / across))
    return sheet
