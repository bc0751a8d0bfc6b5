"""A log's file: a saved log, or a table."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from opegym.core import storage
from opegym.core.errors import InputError
from opegym.core.log import Log, load
from opegym.core.tables.options import TableOptions
from opegym.core.tables.reader import JSON, PARQUET, read_table
from opegym.core.tables.roles import header_names
from opegym.core.tables.steps import Steps, of_table

# The endings of the tables that are written, and DuckDB's name for each format.
WRITTEN = {
    ".csv": "csv",
    ".tsv": "csv, DELIMITER '\t'",
    **dict.fromkeys(PARQUET, "parquet"),
    **dict.fromkeys(JSON, "json"),
}


def read_log(path: str | Path | Sequence[str | Path], **columns: Unpack[TableOptions]) -> Log:
    """A saved log, or a table with one row a step. Keywords are as for `Log.from_frame`.

    A table is delimited text, JSON Lines, a workbook, arrays in .npz or HDF5, or Parquet: a file, or parts
    as a folder, a pattern or a list.
    """
    paths = [Path(path)] if isinstance(path, str | Path) else list(map(Path, path))
    if is_saved_log(paths):
        return load_saved(paths[0], columns)
    with read_table(paths, header_names(columns), sheet=columns.get("sheet")) as table:
        return log_of(of_table(table, columns))


def log_of(steps: Steps) -> Log:
    with steps.numbering_rows():
        return Log.from_arrays(**steps.arrays).replace(**steps.fields)


def is_saved_log(paths: Sequence[Path]) -> bool:
    """Whether `Log.save` wrote the file. One that is damaged counts as such, since `load` says so."""
    if len(paths) != 1 or paths[0].suffix.lower() != storage.SUFFIX:
        return False
    try:
        with zipfile.ZipFile(paths[0]) as archive:
            return "opegym_log.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return True


def load_saved(path: Path, options: Mapping[str, Any]) -> Log:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{path.name} is a saved log, which has no use for {given[0]}")
    return load(path)


def write_log(log: Log, path: str | Path) -> None:
    """Write a log in the form that the name's ending asks for. Only .npz keeps more than the steps."""
    from opegym.core.tables.formats.parquet import connect, literal

    suffix = written_suffix(path)
    if suffix == storage.SUFFIX:
        log.save(path)
        return
    with storage.replacing(path) as draft, connect() as database:
        database.register("steps", log.to_frame())
        database.execute(f"COPY steps TO {literal(str(draft))} (FORMAT {WRITTEN[suffix]})")


def written_suffix(path: str | Path) -> str:
    """The ending of a file to write a log to."""
    known = (storage.SUFFIX, *WRITTEN)
    suffix = Path(path).suffix.lower()
    if suffix not in known:
        raise InputError(f"{str(path)!r} must end in one of {', '.join(known)}")
    return suffix
