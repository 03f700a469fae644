import csv
import io
import json
import os
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from cdtrack.cli import main, output
from cdtrack.db import query
from cdtrack.db.statement import execute

AWKWARD = r"""SELECT 0.1::float8 + 0.2 AS sum, 'NaN'::float8 AS nan, NULL AS nothing, 12345678901234567890 AS big,
                     '=1+1' AS formula, E'é, "100%"\n:x' AS text, '\x00ff'::bytea AS bytes, date '2026-01-02' AS day;"""


def test_no_text_changes_anything(database, add, cdtrack):
    add()
    outside = Path(tempfile.gettempdir(), f"cdtrack-{database.url.database}-{os.getpid()}")
    change = "UPDATE cdtrack.cells SET priority = 9"
    for text in (
        change,
        f"{change} RETURNING id",
        f"WITH changed AS ({change} RETURNING id) SELECT * FROM changed",
        f"EXPLAIN ANALYZE {change}",
        f"COMMIT; {change}; SELECT 1",
        f"SET TRANSACTION READ WRITE; {change}",
        f"DO $$ BEGIN RESET transaction_read_only; {change}; END $$",
        "SELECT setval('cdtrack.cells_id_seq', 1)",
        "SELECT * INTO copied FROM cells",
        "DROP SCHEMA cdtrack CASCADE",
        "COPY cells FROM STDIN",
        f"/* SELECT */ COPY cells TO '{outside}'",
        "VACUUM",
        "",
    ):
        assert "read-only" in cdtrack("sql", text, status=1).stderr, text
    assert execute(database, "SELECT DISTINCT priority FROM cdtrack.cells") == [(0,)]
    assert not outside.exists()


@pytest.mark.parametrize(
    "text", ["EXPLAIN SELECT 1", "SHOW server_version", "-- why\n(VALUES (1));", "TABLE cells"]
)
def test_whatever_only_reads_is_run(database, text):
    assert query.run(database, text).columns


def test_json_and_csv_keep_every_digit_and_character(database, cdtrack):
    (row,) = json.loads(cdtrack("sql", AWKWARD, "--format", "json").stdout)
    assert row == {
        "sum": 0.1 + 0.2,
        "nan": None,
        "nothing": None,
        "big": 12345678901234567890,
        "formula": "=1+1",
        "text": 'é, "100%"\n:x',
        "bytes": r"\x00ff",
        "day": "2026-01-02",
    }
    (row,) = csv.DictReader(io.StringIO(cdtrack("sql", AWKWARD, "--format", "csv").stdout))
    assert (float(row["sum"]), row["formula"], row["text"]) == (0.1 + 0.2, "'=1+1", 'é, "100%"\n:x')
    assert "Rename one" in cdtrack("sql", "SELECT 1 AS a, 2 AS a", "--format", "json", status=1).stderr


def test_a_table_has_a_line_per_row_and_cannot_steer_the_terminal(database, cdtrack):
    text = r"SELECT * FROM (VALUES (E'[b]\x1b[2J\n', 0.123456::float8), ('語', 123456.7)) AS t (name, x)"
    assert cdtrack("sql", text).stdout.splitlines() == [
        "name               x",
        "────────────  ──────",
        r"[b]\x1b[2J\n  0.1235",
        "語            123457",
    ]


def test_a_narrow_terminal_loses_no_column(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    names, values = [f"column_{n}" for n in range(6)], [1000 + n for n in range(6)]
    assert list(output.listing(names, [values]))[1:] == [f"column_{n}  100{n}" for n in range(6)]
    output.show(output.table(names, [values]))
    assert capsys.readouterr().out.splitlines()[-1].split() == list(map(str, values))


@pytest.mark.parametrize(
    ("encoding", "status"), [("utf-8", 0), ("utf-8-sig", 0), ("utf-16-le", 1), ("latin-1", 1)]
)
def test_a_saved_query_gives_its_result_or_names_its_encoding(database, encoding, status):
    result = CliRunner().invoke(main, ["sql", "-"], input="SELECT 'café'\r\n".encode(encoding))
    assert result.exit_code == status
    assert ("UTF-8" if status else "café") in result.output


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SELECT nmes FROM cell_results", "cell_results.nmse"),
        ("SELEC 1", "syntax error"),
        ("SELECT ln(0)", "logarithm of zero"),
        ("SELECT 'infinity'::timestamp", "too large"),
        ("SELECT pg_terminate_backend(pg_backend_pid())", "terminating connection"),
    ],
)
def test_a_query_that_fails_gives_the_servers_reason(database, cdtrack, text, cause):
    assert cause in cdtrack("sql", text, status=1).stderr


def test_show_gives_a_cells_measures_attempts_and_provenance(demo, cdtrack, monkeypatch):
    monkeypatch.setenv("CDTRACK_DATABASE_URL", demo.url)
    picked = (
        "SELECT cell_id, kl, checkpoint, mlflow_run_id FROM cell_results WHERE objective = 'transfer' LIMIT 1"
    )
    cell_id, kl, checkpoint, run_id = query.run(demo.engine, picked).rows[0]
    shown = json.loads(cdtrack("show", cell_id, "--json").stdout)
    assert (shown["measures"]["kl"], shown["cell"]["checkpoint"]) == (kl, checkpoint)
    assert [attempt["outcome"] for attempt in shown["attempts"]] == ["done"]
    page = cdtrack("show", cell_id).stdout
    assert all(text in page for text in (f"{kl:.4g}", run_id, "torch", demo.study))
    assert "There is no cell 999999" in cdtrack("show", 999999, status=1).stderr
