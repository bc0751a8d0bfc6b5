import pytest

from opegym.reports import style


@pytest.fixture(autouse=True)
def quick_pdfs(monkeypatch):
    """Embedding TrueType fonts takes much of a report's time. The test of that undoes this."""
    monkeypatch.setitem(style.PAPER, "pdf.fonttype", 3)
