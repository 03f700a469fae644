import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa

from cdtrack.db import connection, migrate, query, tables
from cdtrack.domain.errors import CdtrackError

CATALOGUE = """
    SELECT c.relname, a.attname, concat_ws(' ', format_type(atttypid, atttypmod), attnotnull, attidentity,
                                           pg_get_expr(adbin, adrelid), obj_description(c.oid))
    FROM pg_class c JOIN pg_attribute a ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    LEFT JOIN pg_attrdef ON adrelid = c.oid AND adnum = attnum
    WHERE relnamespace = 'cdtrack'::regnamespace AND relkind = 'r'
    UNION ALL
    SELECT conrelid::regclass::text, conname, pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'cdtrack'::regnamespace AND contype <> 't'
    UNION ALL
    SELECT tablename, indexname, indexdef FROM pg_indexes WHERE schemaname = 'cdtrack'
"""


def catalogue(engine):
    return {row for row in query.run(engine, CATALOGUE).rows if row[0] != "alembic_version"}


def test_the_declared_schema_equals_the_migrated_one(server, database):
    declared = connection.open_engine(server.create("template0"))
    with declared.begin() as open_:
        open_.execute(sa.schema.CreateSchema(tables.SCHEMA))
        tables.metadata.create_all(open_)
    assert len(catalogue(declared)) > 200
    assert catalogue(declared) == catalogue(database)


def test_every_view_and_its_columns_have_a_comment(database):
    rows = query.run(
        database,
        """SELECT relname, attname, obj_description(c.oid), col_description(c.oid, attnum)
           FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
           WHERE relnamespace = 'cdtrack'::regnamespace AND relkind = 'v'""",
    ).rows
    assert {"cell_status", "cell_results", "concept_results"} <= {row[0] for row in rows}
    assert [row[:2] for row in rows if None in row] == []


def test_alembic_upgrades_from_a_checkout_and_leaves_public_alone(server, monkeypatch):
    url = server.create("template0")
    monkeypatch.setenv("CDTRACK_DATABASE_URL", url.render_as_string())
    subprocess.run(
        [sys.executable, "-m", "alembic", "upgrade", "head"], cwd=Path(__file__).parents[2], check=True
    )
    in_public = "SELECT count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace"
    assert query.run(connection.connect(), in_public).rows == [(0,)]


def test_only_db_upgrade_migrates_a_teams_server(server, monkeypatch, cdtrack):
    monkeypatch.setenv("CDTRACK_DATABASE_URL", server.create("template0").render_as_string())
    with pytest.raises(CdtrackError, match=r"no cdtrack schema.*db upgrade"):
        connection.connect()
    cdtrack("db", "upgrade")
    cdtrack("db", "upgrade")
    assert migrate.current(connection.connect()) == migrate.revisions()[-1]


def test_a_newer_database_says_that_the_code_is_behind(database, cdtrack):
    with database.begin() as open_:
        open_.execute(sa.text("UPDATE cdtrack.alembic_version SET version_num = '9999'"))
    with pytest.raises(CdtrackError, match="This cdtrack is behind"):
        connection.connect()
    assert "This cdtrack is behind" in cdtrack("db", "upgrade", status=1).stderr
