"""The figure that plots are drawn on."""

from typing import Any

from matplotlib import rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opegym.reports import html
from opegym.reports.spec import Width
from opegym.reports.style import Theme

INCHES = {"column": 3.4, "page": 7.0}


def inches(width: Width) -> float:
    return INCHES[width] if isinstance(width, str) else width


class Sheet(Figure):
    """A Matplotlib figure that keeps its theme when it is saved later, and shows itself in a notebook."""

    def __init__(self, theme: Theme, width: float, height: float, constrained: bool = True) -> None:
        super().__init__((width, height), layout="constrained" if constrained else None)
        self.settings = theme.rc

    @classmethod
    def single(cls, theme: Theme) -> Axes:
        """Axes that fill a new sheet. Unless the style sets them, its size and fonts are Matplotlib's."""
        if theme.style.width is None and "font_size" not in theme.style.model_fields_set:
            sheet = cls(theme, *rcParams["figure.figsize"])
            sheet.settings = {"pdf.fonttype": theme.rc["pdf.fonttype"]}
            return sheet.add_subplot()
        width = inches(theme.style.width or "column")
        with rc_context(theme.rc):
            return cls(theme, width, min(0.75 * width, 3.5)).add_subplot()

    def savefig(self, *args: Any, **keywords: Any) -> None:
        with rc_context(self.settings):
            super().savefig(*args, **keywords)

    def fix_layout(self) -> None:
        """Lay the sheet out once, and not again for each format in which it is saved."""
        engine = self.get_layout_engine()
        if engine is not None:
            self.set_dpi(html.DPI)  # so that the PNG can use the text that is measured here
            with rc_context(self.settings):
                engine.execute(self)
            with rc_context({"figure.constrained_layout.use": False, "figure.autolayout": False}):
                self.set_layout_engine(None)

    def _repr_png_(self) -> bytes:
        return html.png(self)
