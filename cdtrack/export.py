"""A study as a folder of tables."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import sqlalchemy as sa
from psycopg import sql

from cdtrack.db import views
from cdtrack.spreadsheet import write_csv

_BATCH_ROWS = 50_000
_Batch = list[tuple[Any, ...]]

_PASSAGES = """
    SELECT seed, split, position, source, document, text
    FROM cdtrack.passages
    JOIN (
        SELECT DISTINCT g.seed, i.dataset_id
        FROM cdtrack.studies s
        JOIN cdtrack.study_cells g ON g.study_id = s.id
        JOIN cdtrack.cells c ON c.id = g.cell_id
        JOIN cdtrack.inputs i ON i.id = c.input_id
        WHERE s.name = {}
    ) AS samples USING (dataset_id)
    ORDER BY seed, split, position
"""
_PASSAGE_SCHEMA = pa.schema(
    (name, pa.string() if name in ("split", "text") else pa.int64())
    for name in ("seed", "split", "position", "source", "document", "text")
)


def write_study(engine: sa.Engine, study: str, folder: Path, file_format: str = "parquet") -> list[Path]:
    """Write the study's rows of every view, and its passages, one file each."""
    views.require_study(engine, study)
    tables = {
        name: (views.select(view, {"study": study}), view.schema)
        for name, view in views.catalogue(engine).items()
        if "study" in view.schema.names
    }
    tables["passages"] = sql.SQL(_PASSAGES).format(study).as_string(), _PASSAGE_SCHEMA
    write = {"parquet": _write_parquet, "csv": _write_csv}[file_format]
    folder.mkdir(parents=True, exist_ok=True)
    # Written aside, so that a failure leaves an earlier export whole.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as aside, engine.connect() as connection:
        # One snapshot, so that the files agree with each other while workers commit.
        connection.execute(sa.text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"))
        connection.execute(sa.text("SET LOCAL cursor_tuple_fraction = 1"))
        driver = cast(psycopg.Connection, connection.connection.driver_connection)
        for name, (statement, schema) in tables.items():
            with driver.cursor("export") as cursor:
                write(
                    Path(aside, f"{name}.{file_format}"), schema, _batches(cursor.execute(statement.encode()))
                )
        return [path.replace(folder / path.name) for path in sorted(Path(aside).iterdir())]


def _batches(cursor: psycopg.ServerCursor) -> Iterator[_Batch]:
    while rows := cursor.fetchmany(_BATCH_ROWS):
        yield rows


def _write_parquet(path: Path, schema: pa.Schema, batches: Iterable[_Batch]) -> None:
    with path.open("wb") as stream, pq.ParquetWriter(stream, schema) as writer:
        for rows in batches:
            writer.write_table(views.to_arrow(schema, rows))


def _write_csv(path: Path, schema: pa.Schema, batches: Iterable[_Batch]) -> None:
    # Without the byte order mark, Excel reads UTF-8 in the machine's legacy encoding.
    with path.open("w", encoding="utf-8-sig", newline="") as stream:
        write_csv(stream, schema.names, itertools.chain.from_iterable(batches))
