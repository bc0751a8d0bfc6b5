"""The scripts in examples/ run, and every estimate in them succeeds."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_script(script, tmp_path):
    """One script sends its own code to workers. The others save the time of starting those."""
    cores = {} if script.stem == "new_environment" else {"LOKY_MAX_CPU_COUNT": "1"}
    subprocess.run([sys.executable, script], cwd=tmp_path, env=os.environ | cores, check=True)
    (estimates,) = tmp_path.glob("results/*/estimates.csv")
    assert set(pd.read_csv(estimates).status) == {"ok"}
    assert list(tmp_path.rglob("*.png"))
