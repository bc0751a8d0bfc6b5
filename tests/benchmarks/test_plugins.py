"""Users' own code: loading it, recognizing an edit, and surviving its faults."""

import importlib
import os
import subprocess
import sys
import threading

import gymnasium
import pytest

import opegym
from opegym.benchmarks.config.labels import plain
from opegym.benchmarks.execution.payloads import pack
from opegym.core.plugins import load
from opegym.reports.folder import Results

HELPER = "SHIFT = 1\n\ndef shifted(x):\n    return x + SHIFT\n"
CODE = """
import dataclasses, functools
import numba, numpy as np
import opegym, beside

TABLE, WORDS = np.array([1.0, 2.0]), {"a", "b", "c"}
RNG, SEEDED = np.random.default_rng(), np.random.default_rng(1)

@dataclasses.dataclass
class Box:
    size: int = 3
    @property
    def double(self):
        return 2 * self.size

@functools.cache
def slow(n):
    return 5 if n == 0 else slow(n - 1)

@numba.njit
def jitted():
    return 0

def unused():
    return 10

@opegym.estimator(needs={"propensity", "target"}, grid={"k": [7, 8]})
def mine(problem, k):
    assert jitted
    return beside.shifted(TABLE[1] + Box().double + slow(2) + len(WORDS) + 0 * RNG.random() * SEEDED.random())
"""
OWN = """
import os, sys
import gymnasium, numpy as np
import opegym

class Coin(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)
    embeddings = np.eye(2)
    def __init__(self, prize):
        self.prize = prize
    def reset(self, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, self.prize * action, True, False, {}

def always(obs):
    return [0.0, 1.0]

def leaning(env, p):
    return opegym.TabularPolicy([1 - p, p])

def model(train, test):
    return np.tile([0.0, 7.0], (len(test.log), 1))

def propensity(problem):
    return problem.propensity.max()

def raises(problem):
    return 1 / 0

def nan(problem):
    return float("nan")

def text(problem):
    return "one"

def exits(problem):
    sys.exit(3)

def dies(problem):
    os._exit(7)
"""


def saved(folder, code=CODE, helper=HELPER):
    (folder / "mine.py").write_text(code)
    (folder / "beside.py").write_text(helper)
    return load("mine.py:mine", folder)


def test_loading_says_what_is_wrong(tmp_path):
    saved(tmp_path)
    (tmp_path / "bad.py").write_text("import sys; sys.exit(2)")
    assert load("math:pi") == pytest.approx(3.14159, abs=1e-5)
    causes = {"mine.py:mien": "did you mean 'mine'", "mine.py": "file.py:name", "no.py:f": "no file"}
    for spec, cause in (causes | {"bad.py:f": "SystemExit", "no_such_module:f": "No module"}).items():
        with pytest.raises(opegym.InputError, match=cause):
            load(spec, tmp_path)
    assert "beside" not in sys.modules and str(tmp_path) not in sys.path


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("2.0]", "2.5]", True),
        ("2 * self", "3 * self", True),
        ("int = 3", "int = 4", True),
        ("return 5", "return 6", True),
        ("rng(1)", "rng(2)", True),
        ("[7, 8]", "[7, 9]", True),
        ("SHIFT = 1", "SHIFT = 2", True),
        ("x + SHIFT", "x - SHIFT", True),
        ("return 10", "return 11", True),
        ("import opegym", "# a remark\nimport opegym", False),
    ],
)
def test_any_edit_but_a_comment_changes_the_key(tmp_path, old, new, matters):
    before = pack(saved(tmp_path), "it").key
    after = pack(saved(tmp_path, CODE.replace(old, new), HELPER.replace(old, new)), "it").key
    assert (before != after) == matters


@pytest.mark.parametrize(
    "code",
    [
        "import typing\nclass C(typing.NamedTuple):\n  k: int\n  def go(s): return VALUE\nmine = C(1).go",
        "class C(dict):\n  def __call__(s, p): return VALUE\nmine = C()",
        "import collections\nD = collections.defaultdict(lambda: VALUE)\ndef mine(p): return D[0]",
        "def g(): pass\ng.cap = VALUE\ndef mine(p): return g.cap",
        "import beside\ndef mine(p): return getattr(beside, 'a')()",
        "import beside\nclass E:\n  def __call__(s, p): return s.m.a()\nmine = E()\nmine.m = beside",
    ],
)
def test_an_edit_shows_however_the_code_is_reached(tmp_path, code):
    def key(value):
        helper = f"def a(): return {value}"
        return pack(saved(tmp_path, code.replace("VALUE", value), helper), "it").key

    assert key("1") == key("1") != key("2")


def test_code_with_no_file_is_told_apart_by_its_body_and_its_values():
    def key(body, cap):
        notebook = {"__name__": "__main__", "cap": cap}
        exec(f"def mine(problem): return {body}", notebook)
        return pack(notebook["mine"], "it").key

    assert len({key("cap", 1), key("cap", 1), key("cap", 2), key("-cap", 1)}) == 3


def test_a_policy_keeps_its_name_once_it_has_been_used():
    policy = opegym.SoftmaxPolicy([0.0, 1.0], 2)
    before = plain(policy)
    opegym.collect(gymnasium.make("opegym/LeftRight-v0"), policy, 3)
    assert plain(policy) == before != plain(opegym.SoftmaxPolicy([0.0, 1.0], 3))


def test_code_travels_whole_and_keeps_its_key_in_another_process(tmp_path):
    payload = pack(saved(tmp_path), "it")
    script = "from opegym.benchmarks.execution.payloads import pack; from opegym.core.plugins import load;"
    command = [sys.executable, "-c", script + "print(pack(load('mine.py:mine'), '').key)"]
    other = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": "7"}, text=True
    )
    assert other.strip() == payload.key
    for file in tmp_path.glob("*.py"):
        file.unlink()
    assert payload.open().value(None, 7) == 2 + 6 + 5 + 3 + 1


def test_what_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(opegym.InputError, match="mine cannot be sent to a worker"):
        pack(lambda problem: lock.locked(), "mine")


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports a module from a folder that only the path leads to, as PYTHONPATH or a .pth file does."""

    def write_and_import(folder, code):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "elsewhere.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path / folder)
        sys.modules.pop("elsewhere", None)
        return importlib.import_module("elsewhere")

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write_and_import
    del sys.modules["elsewhere"]


@pytest.mark.parametrize(
    ("folder", "recorded", "is_users"),
    [
        ("site-packages", "", False),
        ("dist-packages", "", False),
        ("target", "elsewhere.py", False),
        ("project", "other.py", True),
    ],
)
def test_a_library_travels_by_name_wherever_it_is_installed(tmp_path, imported, folder, recorded, is_users):
    (info := tmp_path / folder / "some-1.dist-info").mkdir(parents=True)
    (info / "RECORD").write_text(f"{recorded},sha256=0,1\n")
    before, after = (
        pack(imported(folder, f"WORD = {word!r}\ndef f():\n    return WORD\n").f, "it")
        for word in ("first", "second")
    )
    assert (before.key != after.key) == (b"second" in after.content) == is_users


def test_an_editable_package_that_cannot_travel_as_code_goes_by_name(imported):
    module = imported("checkout", "import threading\nLOCK = threading.Lock()\ndef f():\n    return LOCK\n")
    assert pack(module.f, "it").open().value is module.f


def test_own_parts_work_and_faulty_ones_fail_alone(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "extra.py").write_text("def two(problem):\n    return 2\n")
    (tmp_path / "extra-1.dist-info").mkdir()
    (tmp_path / "extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1\n")
    (tmp_path / "extra-1.dist-info/entry_points.txt").write_text("[opegym.estimators]\ninstalled = extra:two")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    faults = {"raises": "ZeroDivision", "nan": "nan", "text": "one number", "exits": "SystemExit: 3"}
    faults["dies"] = "worker process died: EXIT(7)"
    study = {
        "env": "own.py:Coin",
        "env_args": {"prize": 4.0},
        "behavior": {"policy": "own.py:leaning", "p": 0.75},
        "target": "own.py:always",
        "q": "own.py:model",
        "episodes": 40,
        "seeds": 2,
        "estimators": ["snips", *(f"own.py:{name}" for name in [*faults, "propensity"]), "dm", "installed"],
    }
    summary = opegym.run(study, "out", jobs=1, report=False).set_index("estimator")
    good = summary[summary.failures == 0]
    assert dict(good["mean"]) == pytest.approx({"snips": 4, "propensity": 0.75, "dm": 7, "installed": 2})
    assert set(summary.truth) == {4} and len(Results.read("out").estimates) == 2 * 9
    for name, cause in faults.items():
        assert summary.failures[name] == 2 and cause in summary.reason[name]
