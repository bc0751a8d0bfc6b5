"""Parquet files as a table. DuckDB reads only the columns that are asked for."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from opegym.core.compute import Array, cores
from opegym.core.errors import InputError
from opegym.core.tables.column import TEXT, Column
from opegym.core.tables.table import Table

# From this many rows, each column gets its own query, which lowers the peak memory, and text comes as its
# distinct cells. Shorter tables may be wide, where a query for each column would be slow.
LONG = 100_000
AS_THEY_ARE = (
    *("boolean", "tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger", "ubigint"),
    *("float", "double", "list", "array", "struct", "map", "date", "timestamp", "timestamp_ns"),
)


def connect() -> duckdb.DuckDBPyConnection:
    """A private database that never installs or loads an extension."""
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "threads": cores(),
        "temp_directory": "",
    }
    return duckdb.connect(config=config).execute("SET enable_progress_bar = false")


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@contextmanager
def open_parts(files: Sequence[Path]) -> Iterator[Table]:
    """The files' rows, end to end. Folders such as `day=3` between the parts give columns."""
    files = [file.resolve() for file in files]
    common = os.path.commonpath(files)
    partitioned = any("=" in str(file.relative_to(common).parent) for file in files)
    paths = ", ".join(literal(glob.escape(str(file))) for file in files)
    options = f"hive_partitioning = {partitioned}, union_by_name = {len(files) > 1}"
    if partitioned:
        options += ", hive_types_autocast = false"
    try:
        with connect() as database:
            database.execute(f"CREATE VIEW data AS FROM read_parquet([{paths}], {options})")
            yield _table(database)
    except duckdb.Error as error:
        raise InputError(f"it cannot be read as Parquet: {str(error).splitlines()[0][:300]}") from error


def _table(database: duckdb.DuckDBPyConnection) -> Table:
    data = database.table("data")
    names = data.columns
    kinds = [kind.id for kind in data.types]
    rows = len(data)

    def cells(i: int) -> str:
        return f"#{i + 1}" if kinds[i] in AS_THEY_ARE else f"coalesce(#{i + 1}::VARCHAR, '')"

    def fetch(expressions: list[str]) -> list[Array]:
        selected = ", ".join(f"{expression} AS c{i}" for i, expression in enumerate(expressions))
        return list(database.sql(f"SELECT {selected} FROM data").fetchnumpy().values())

    def long_column(i: int) -> Column:
        if kinds[i] in AS_THEY_ARE:
            return Column.of(names[i], *fetch([cells(i)]))
        database.execute(f"CREATE OR REPLACE TYPE texts AS ENUM (SELECT DISTINCT {cells(i)} FROM data)")
        texts = database.sql("SELECT enum_range(NULL::texts)").fetchall()[0][0]
        (index,) = fetch([f"enum_code({cells(i)}::texts)::BIGINT"])
        return Column(names[i], np.array(texts, TEXT), index)

    def load(wanted: list[int]) -> list[Column]:
        if rows >= LONG:
            return list(map(long_column, wanted))
        fetched = fetch(list(map(cells, wanted)))
        return [Column.of(names[i], values) for i, values in zip(wanted, fetched, strict=True)]

    class Counted(Table):
        def repeats(self, position: int) -> bool:
            """DuckDB finds that all ids differ far sooner than they could be loaded."""
            (distinct,) = fetch([f"count(DISTINCT #{position + 1})"])
            return distinct[0] < rows and super().repeats(position)

    return Counted(names, rows, load)
