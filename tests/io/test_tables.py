import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opegym import InputError, Log
from opegym.core import validation
from opegym.core.tables.formats.parquet import connect
from opegym.io.files import read_log, write_log

CLEAN = "action,reward,propensity\né,1.5,0.5\nb,0,0.25\nb,1.125,0.25\n"
COMMAS = CLEAN.replace(",", ";").replace(".", ",")


def read(folder, content, name="log.csv", **columns):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_log(folder / name, **columns)


def steps(log):
    action = log.action if log.labels is None else log.labels[log.action]
    return action.tolist(), log.reward.tolist(), log.propensity.tolist()


FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": COMMAS,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "letter case": CLEAN.replace("action,reward", " ACTION , Reward"),
    "empty rows": "\n" + CLEAN.replace("\nb", "\n\n  \n,,\nb") + ",,\n",
    "title": "Reward by action, March\n\n" + CLEAN,
    "padded title": "My log;;\n;;\n" + COMMAS,
    "bare separators": CLEAN.replace("\n", ",\n"),
    "title with a quote": '"March\n' + CLEAN,
    "export details": "Exported,by,me\nReward,in,euros\n" + CLEAN,
    "quotes": CLEAN.replace("b,", '"b",'),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(tmp_path, form):
    assert steps(read(tmp_path, FORMS[form])) == (["é", "b", "b"], [1.5, 0, 1.125], [0.5, 0.25, 0.25])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("action,reward,x\n0,1\n1,0,5\n1,1,5\n", "row 0 has 2 cells, but the header has 3"),
        ("action,reward\n0,1\n1,0\n1,0,5\n", "row 2 has 3 cells"),
        ("action,reward\n0,1,5\n1,0,5\n", "row 0 has 3 cells"),
        ("action,reward,note\n0,1,5,\n1,0,5,\n", "row 0 has 4 cells"),
        ("action,reward\n" + "0,1\n" * 3000 + "1,2,3,4,5,6\n", "row 3000 has 6 cells"),
        ('action,reward,note\n0,1,"open\n1,0,x\n', "row 0"),
        ("action,reward\n0,1\n1,\n", "reward, row 1: the value is missing"),
        ("action,reward\n0,1\n1,$3\n", r"reward, row 1: '\$3'"),
        ("action,reward\n0,1\nNA,0\n", "action, row 1: 'NA'"),
        ("action,reward\na,1\n,0\n", "action, row 1: the value is missing"),
        ('action,reward\n0,"1,000"\n1,2.5\n', "reward, row 0: '1,000' could be thousands"),
        ("action;reward\n0;2\n1;1.000\n", "reward, row 1: '1.000' could be thousands"),
        ("action;reward;propensity\n0;1.000;0,5\n", "could be thousands"),
        ("action;reward\n0;1.234,5\n", "not a plain number"),
        ("action,Action,reward\n0,1,1\n", "could be the column 'action' or 'Action'"),
        ("0,1\n1,0\n", "no column is called action"),
        ("action,reward\n", "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_nothing_is_dropped_or_guessed(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_labels_that_look_alike_are_one_action(tmp_path):
    assert read(tmp_path, "action,reward\n\xe9 a,1\ne\u0301\xa0a,0\n").labels.tolist() == ["é a"]


def test_commas_in_cells_are_not_taken_for_the_separator(tmp_path):
    log = read(tmp_path, "action;reward;propensity\n" + "a,b,c,d;1,5;0,5\n" * 3)
    assert steps(log) == (["a,b,c,d"] * 3, [1.5] * 3, [0.5] * 3)


@pytest.mark.parametrize("ids", [["007", "7"], ["1.1", "1.10"], [str(2**70), str(2**70 + 1)], ["#a", "'a'"]])
def test_ids_stay_as_written(tmp_path, ids):
    log = read(tmp_path, "action,episode,reward\n" + "".join(f"{x},{x},1\n" for x in ids))
    assert log.labels[log.action].tolist() == log.episode.tolist() == ids


@pytest.mark.parametrize("base", [2**53, 2**63])
def test_large_ids_in_json_lines(tmp_path, base):
    lines = "".join(f'{{"action": 0, "reward": 1, "episode": {base + k}}}\n' for k in range(2))
    assert list(map(int, read(tmp_path, lines, "log.jsonl").episode)) == [base, base + 1]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
def test_a_path_is_only_a_path(tmp_path, suffix):
    (folder := tmp_path / "reward=9").mkdir()
    for reward, name in enumerate(["it's [1]", "it's 1"]):
        write_log(Log.from_arrays(action=[0], reward=[reward]), folder / f"{name}{suffix}")
    assert read_log(folder / f"it's [1]{suffix}").reward.tolist() == [0]
    with pytest.raises(FileNotFoundError):
        read_log(folder / f"absent*{suffix}")


def test_extensions_are_never_fetched():
    asked = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
    assert connect().sql(asked).fetchall() == [("false",)] * 2


def test_too_many_rows(tmp_path, monkeypatch):
    write_log(Log.from_arrays(action=[0] * 3, reward=[0] * 3), tmp_path / "log.parquet")
    monkeypatch.setattr(validation, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="the limit is 2"):
        read_log(tmp_path / "log.parquet")


@given(
    rows=st.lists(
        st.tuples(st.text('ab,;"\n|é0', max_size=4).map("x{}y".format), st.floats(-1e9, 1e9)),
        min_size=1,
        max_size=5,
    ),
    dialect=st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
)
def test_what_pandas_writes_is_read_back(tmp_path_factory, rows, dialect):
    frame = pd.DataFrame(rows, columns=["action", "reward"]).assign(propensity=0.5)
    log = read(tmp_path_factory.getbasetemp(), frame.to_csv(sep=dialect[0], decimal=dialect[1], index=False))
    assert steps(log)[0] == frame.action.tolist()
    np.testing.assert_array_equal(log.reward, frame.reward)
