"""The page in headless Chromium: highlighting and sorting."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from opegym.reports.html import code

from .made_up import rendered, results, save, swept

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
# Acts as a reader would, and leaves what it sees in the page for --dump-dom.
READER = """
<script>
const seen = {};
const line = (name) => document.querySelector(`svg [data-estimator="${name}"]`);
const point = (element) => element.dispatchEvent(new PointerEvent("pointerover", {bubbles: true}));
const click = (element) => element.dispatchEvent(new MouseEvent("click", {bubbles: true}));
const state = () => ({
  rows: [...new Set([...document.querySelectorAll("tr.chosen")].map((row) => row.dataset.estimator))],
  figures: document.querySelectorAll("svg.focused").length,
  opacities: [DR, IPS].map((name) => Number(getComputedStyle(line(name)).opacity)),
});
point(line(DR));
seen.pointed = state();
point(document.body);
seen.left = state();
click(document.querySelector(`tr[data-estimator="${DR}"] td`));
point(document.body);
seen.clicked = state();
document.dispatchEvent(new KeyboardEvent("keydown", {key: "Escape"}));
seen.released = state();

const table = document.querySelector("table");
const heading = (words) => [...table.querySelectorAll("th")].find((cell) => cell.textContent === words);
seen.orders = ["MSE", "MSE", "estimator"].map((words) => {
  click(heading(words));
  return [...table.tBodies[0].rows].map((row) => row.cells[1].textContent);
});
seen.figures = document.querySelectorAll("svg").length;
seen.requests = performance.getEntriesByType("resource").length;
document.body.innerHTML = "<pre id=seen></pre>";
document.getElementById("seen").textContent = JSON.stringify(seen);
</script>
"""


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_pointing_highlights_everywhere_and_tables_sort(tmp_path):
    found = results(swept(["ips", "dr", "wis", "dm", "magic", "auto"], n=[1, 2]), {"main": {}})
    page = rendered(save(found, tmp_path))
    names = f'<script>const DR = "{code("dr")}", IPS = "{code("ips")}";</script>'
    page.write_text(page.read_text("utf-8").replace("</body>", f"{names}{READER}</body>"), "utf-8")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # where Chromium will not start in its sandbox
    flags = [*FLAGS.split(), *["--no-sandbox"] * as_root, f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run([CHROMIUM, *flags, page.as_uri()], capture_output=True, text=True, timeout=120)
    seen = json.loads(html.unescape(re.search('<pre id="seen">(.*)</pre>', done.stdout)[1]))

    highlighted = {"rows": [code("dr")], "figures": seen["figures"], "opacities": [1, 0.13]}
    assert seen["pointed"] == seen["clicked"] == highlighted and seen["figures"] == 3
    assert seen["left"] == seen["released"] == {"rows": [], "figures": 0, "opacities": [1, 1]}
    by_mse = ["ips", "dr", "wis", "dm", "magic", "auto"]  # as text, their MSEs would sort otherwise
    assert seen["orders"] == [by_mse, by_mse[::-1], sorted(by_mse)]
    assert seen["requests"] == 0
