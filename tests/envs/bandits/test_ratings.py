import io
import zipfile

import numpy as np
import pytest

from opegym import InputError
from opegym.envs.bandits import ratings

ROWS = [(1, 10, 5, 881250949), (1, 30, 2, 881250950), (2, 10, 4, 881250951), (7, 30, 1, 881250952)]


def text(separator="\t", header=""):
    return header + "".join(separator.join(map(str, row)) + "\n" for row in ROWS)


def zipped():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("ml-100k/u.data", text())
        archive.writestr("ml-100k/u.item", "other")
    return data.getvalue()


def read(path=None):
    return np.column_stack(ratings.read_ratings(ratings.find_ratings(path))).tolist()


CLEAN = [list(row[:3]) for row in ROWS]


@pytest.fixture(autouse=True)
def serve_ratings(server, monkeypatch):
    """Every test here downloads from this server alone."""
    url, sha256 = server.serve(zipped())
    monkeypatch.setattr(ratings, "URL", url)
    monkeypatch.setattr(ratings, "SHA256", sha256)


def test_downloads_once(server):
    assert read() == read() == CLEAN
    assert server.requests == 1


@pytest.mark.parametrize("fault", ["hash", "cut", "missing", "offline"])
def test_failed_download_leaves_nothing_and_can_be_retried(server, tmp_path, monkeypatch, fault):
    with monkeypatch.context() as patch:
        if fault == "offline":
            patch.setenv("OPEGYM_OFFLINE", "1")
        elif fault == "missing":
            patch.setattr(server, "status", 404)
        else:
            patch.setattr(server, "body", server.body[::-1] if fault == "hash" else server.body[:50])
        with pytest.raises(InputError, match="could not be downloaded.*OPEGYM_DATA.*path="):
            read()
    assert server.requests == (fault != "offline")
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]
    assert read() == CLEAN


def test_a_local_copy_needs_no_download(server, tmp_path):
    (folder := tmp_path / "data/ml-100k").mkdir(parents=True)
    (folder / "u.data").write_text(text())
    (tmp_path / "copy.zip").write_bytes(zipped())
    assert read() == read(folder) == read(folder.parent) == read(tmp_path / "copy.zip") == CLEAN
    with pytest.raises(InputError, match="no file or folder"):
        read(tmp_path / "misspelt")
    assert server.requests == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ratings.dat", text("::")),
        ("ratings.csv", text(",", "userId,movieId,rating,timestamp\n")),
        ("ratings.csv", "\ufeffMy ratings\r\n\r\n" + text(";", "USER ID;Movie Id;Rating;Time\r\n")),
        ("ratings.csv", "rating,item,user\n" + "".join(f"{r}.0,{i},{u}\n" for u, i, r, _ in ROWS)),
    ],
)
def test_forms(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("u.data", "9\t9\n" + text(), "has 4 cells, but the first row has 2"),
        ("u.data", text() + "3\t3\tgood\t0\n", "rating, row 4: 'good'"),
        ("u.data", "1\t2\t881250949\t5\n", "not from 0 to 5"),
        ("u.data", "", "empty"),
        ("ratings.csv", "user,item\n1,2\n", "no column is called rating"),
        ("ml.zip", "not a zip", "damaged"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_real_ratings(data_dir):
    file = data_dir / "ml-100k/u.data"
    np.testing.assert_array_equal(read(file), np.loadtxt(file)[:, :3])
