"""Making the views, functions and triggers afresh from their files, around the revisions of an upgrade.

Before the revisions, each view is emptied to a stub with the same columns, so that any table can change. After them, each
file replaces its stub in place, which leaves what users have built on it untouched, whoever owns that. Only where
PostgreSQL refuses, because columns have changed, is the old view or function dropped, and `dependents.py` steps in.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import psycopg
import sqlalchemy as sa

from cdtrack.db import dependents, rights, sql_files
from cdtrack.db.catalog import DatabaseObject, acting_as, describe, grants, restore_grants, run_script
from cdtrack.domain.errors import CdtrackError

_RETIRED_SINCE_0_3_0 = ("add_excerpts_of_concept_passages", "add_excerpts_of_concept_profiles")

_OBJECTS = """
    SELECT relname AS name, 'pg_class' AS catalog, oid FROM pg_class WHERE relnamespace = 'cdtrack'::regnamespace AND relkind = 'v'
    UNION ALL
    SELECT proname, 'pg_proc', oid FROM pg_proc WHERE pronamespace = 'cdtrack'::regnamespace
"""
_LOCK_TABLES = """
    SELECT 'LOCK ' || string_agg(oid::regclass::text, ', ' ORDER BY oid) FROM pg_class
    WHERE relnamespace = 'cdtrack'::regnamespace AND relkind = 'r' AND pg_has_role(relowner, 'USAGE') HAVING count(*) > 0
"""
_DROP_TRIGGERS = """
    SELECT format('DROP TRIGGER %I ON %s', tgname, tgrelid::regclass) FROM pg_trigger JOIN pg_class t ON t.oid = tgrelid
    WHERE tgfoid = ANY(CAST(:functions AS oid[])) AND relnamespace = 'cdtrack'::regnamespace
"""
_EMPTY_VIEWS = """
    SELECT format('CREATE OR REPLACE VIEW %s AS SELECT %s WHERE false', attrelid::regclass,
                  string_agg(format('NULL::%s AS %I', format_type(atttypid, atttypmod), attname), ', ' ORDER BY attnum))
    FROM pg_attribute WHERE attrelid = ANY(CAST(:views AS oid[])) GROUP BY attrelid
    UNION ALL
    SELECT format('COMMENT ON COLUMN %s.%I IS NULL', attrelid::regclass, attname)
    FROM pg_attribute WHERE attrelid = ANY(CAST(:views AS oid[]))
"""
_COMMENT_RECURRING = """
    SELECT format('COMMENT ON COLUMN %s.%I IS %L', attrelid::regclass, attname, meaning)
    FROM pg_attribute JOIN jsonb_each_text(CAST(:meanings AS jsonb)) AS recurring (name, meaning) ON name = attname
    WHERE attrelid = ANY(CAST(:views AS oid[])) AND col_description(attrelid, attnum) IS NULL
"""
_OUTPUT_COLUMNS = """
    SELECT string_agg(quote_ident(name), ', ' ORDER BY place)
    FROM pg_proc, unnest(proargnames, proargmodes) WITH ORDINALITY AS argument (name, mode, place)
    WHERE oid = ANY(CAST(:functions AS oid[])) AND mode IN ('o', 't') GROUP BY oid
"""


def installed(connection: sa.Connection) -> dict:
    """The `release`, `digest` and `names` of the files that last made the views. Empty if there is no record."""
    comment = connection.scalar(
        sa.text("SELECT obj_description(to_regclass('cdtrack.alembic_version'), 'pg_class')")
    )
    return json.loads(comment or "{}")


def empty(connection: sa.Connection) -> None:
    """Lock the tables, if there are any yet, and leave no view or trigger that would hinder a change to them."""
    if not rights.owner(connection):
        return
    while True:
        try:
            with connection.begin_nested():
                _run_generated(connection, _LOCK_TABLES)
                _run_generated(connection, _DROP_TRIGGERS, functions=_oids(connection, "pg_proc"))
                _run_generated(connection, _EMPTY_VIEWS, views=_oids(connection, "pg_class"))
            _record(connection, digest=None, names=sorted({row.name for row in _our_rows(connection)}))
            return
        except sa.exc.OperationalError as error:
            # A running worker may hold one table and wait for another. The rollback has let it through.
            if not isinstance(error.orig, psycopg.errors.DeadlockDetected):
                raise


def make(connection: sa.Connection, upgrader: str) -> None:
    """Run today's files. `upgrader` is the connected role, which may have more rights than the schema's owner."""
    statements, old, rewrites = sql_files.statements(), _ours(connection), _rewrites(connection)
    if taken := (statements.keys() - old.keys()) & set(connection.scalars(sa.text(_OBJECTS))):
        raise CdtrackError(
            f"cdtrack now needs the name of your own cdtrack.{min(taken)}. Rename that, or move it to another schema. "
            "Nothing has changed."
        )
    dropped: list[dependents.Dependent] = []

    def drop(target: DatabaseObject) -> None:
        # First in the list: an object that was dropped earlier may rest on these, but none of these on it.
        with acting_as(connection, upgrader):
            dropped[:0] = dependents.save(connection, target, rewrites)
        run_script(connection, f"DROP {target} CASCADE")

    for name in old.keys() - statements.keys():
        drop(old[name])
    for name, sql in statements.items():
        if name not in old:
            run_script(connection, sql)
        elif not _replace_in_place(connection, sql):
            with _keeping_grants(connection, name, old[name]):
                drop(old[name])
                run_script(connection, sql)

    _record(connection, digest=sql_files.digest(), names=sorted(statements))
    meanings = json.dumps(sql_files.recurring_columns())
    _run_generated(connection, _COMMENT_RECURRING, views=_oids(connection, "pg_class"), meanings=meanings)
    rights.renew(connection)
    with acting_as(connection, upgrader):
        for dependent in dropped:
            dependents.restore(connection, dependent)


def _replace_in_place(connection: sa.Connection, sql: str) -> bool:
    try:
        # For a function whose arguments have changed, it is the COMMENT that fails: the name is then ambiguous.
        with connection.begin_nested():
            run_script(connection, sql)
    except sa.exc.ProgrammingError:
        return False
    return True


@contextmanager
def _keeping_grants(connection: sa.Connection, name: str, old: DatabaseObject) -> Iterator[None]:
    """For rights that were granted by hand, and not by `cdtrack db grant`."""
    before = grants(connection, old)
    yield
    if (new := _ours(connection)[name]).kind == old.kind:
        restore_grants(connection, new, before)


def _rewrites(connection: sa.Connection) -> dict[str, str]:
    """What must change in a user's definition, as PostgreSQL prints it, so that it reads today's functions."""
    # It prints `FROM f(...) f(a, b)`, which binds a and b by position. Without the list, they are bound by name.
    lists = connection.scalars(sa.text(_OUTPUT_COLUMNS), {"functions": _oids(connection, "pg_proc")})
    by_name = {rf'(?<=[\w"])\({re.escape(columns)}\)': "" for columns in lists}
    return by_name | {r"\b(cdtrack\.\w+)_0003\(": r"\1("}


def _ours(connection: sa.Connection) -> dict[str, DatabaseObject]:
    return {row.name: describe(connection, row.catalog, row.oid) for row in _our_rows(connection)}


def _our_rows(connection: sa.Connection) -> list[sa.Row]:
    """The views and functions that cdtrack has made. A user's own may stand in the same schema."""
    names = installed(connection).get("names")
    if names is None:
        # Releases up to 0.3.0 recorded none. Where a user's view called a function of 0.1.0, they kept that as NAME_0003.
        names = [*sql_files.paths(), *(f"{name}_0003" for name in sql_files.paths()), *_RETIRED_SINCE_0_3_0]
    return [row for row in connection.execute(sa.text(_OBJECTS)) if row.name in names]


def _oids(connection: sa.Connection, catalog: str) -> list[int]:
    return [row.oid for row in _our_rows(connection) if row.catalog == catalog]


def _record(connection: sa.Connection, digest: str | None, names: list[str]) -> None:
    """Kept as the comment of the table that holds the revision, where every role can read it."""
    record = json.dumps({"release": version("cdtrack"), "digest": digest, "names": names})
    comment = "SELECT format('COMMENT ON TABLE cdtrack.alembic_version IS %L', CAST(:record AS text))"
    _run_generated(connection, comment, record=record)


def _run_generated(connection: sa.Connection, query: str, **parameters: object) -> None:
    """Execute the statements that a query of the catalog gives."""
    run_script(connection, *connection.scalars(sa.text(query), parameters).all())
