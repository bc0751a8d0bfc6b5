"""The tutorial runs, and shows a scorecard, a figure and a table."""

from pathlib import Path

import pytest

NOTEBOOK = Path(__file__).parents[2] / "examples/tutorial.ipynb"


def test_the_tutorial_runs(tmp_path):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.data for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    results, scorecard, figure, table = shown
    assert "has the lowest error" in results["text/html"]
    assert "★ Recent (k=3)" in scorecard["text/html"]
    assert "image/png" in figure and (tmp_path / "horizon.pdf").exists()
    assert "<b>" in table["text/html"] and "Recent ($k=3$)" in (tmp_path / "horizon.tex").read_text("utf-8")
