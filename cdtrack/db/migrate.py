"""Which schema revision a database has, and bringing it up to date."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.resources import files
from pathlib import Path

import sqlalchemy as sa

from cdtrack.db import rights
from cdtrack.domain.errors import CdtrackError

FOLDER = Path(str(files("cdtrack.migrations")))
OLDEST_SERVER = 15


def revisions() -> list[str]:
    """All revisions, oldest first. Read from file names, since importing Alembic would slow every command."""
    return sorted(path.name[:4] for path in (FOLDER / "versions").glob("[0-9][0-9][0-9][0-9]_*.py"))


def current(database: sa.Engine) -> str | None:
    with database.connect() as connection:
        found = connection.execute(
            sa.text("""
                SELECT current_user AS role, has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') AS reads
                FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                WHERE nspname = 'cdtrack' AND relname = 'alembic_version'""")
        ).first()
        if found is None:
            return None
        if not found.reads:
            raise CdtrackError(
                f"The role {found.role} has no rights in this database. "
                f"Have its owner run `cdtrack db grant {found.role} reader`, or submitter, or worker."
            )
        return connection.scalar(sa.text("SELECT version_num FROM cdtrack.alembic_version"))


def is_behind(database: sa.Engine) -> bool:
    return current(database) in (None, *revisions()[:-1])


def check(database: sa.Engine) -> None:
    """Raise unless database and code agree, saying which of them is behind."""
    found, known = current(database), revisions()
    if found is None:
        raise CdtrackError("The database has no cdtrack schema yet. Have its owner run `cdtrack db upgrade`.")
    if found in known[:-1]:
        raise CdtrackError(
            f"The database is behind: it has schema {found}, and this cdtrack needs {known[-1]}. "
            "Have its owner run `cdtrack db upgrade`."
        )
    if found != known[-1]:
        raise CdtrackError(
            f"This cdtrack is behind: it knows schema {known[-1]}, and the database has {found}. Upgrade cdtrack."
        )


def upgrade(database: sa.Engine, revision: str = "head") -> None:
    """Migrate in one transaction, and bring the rights of `db grant` up to date."""
    from alembic import command
    from alembic.config import Config

    if not (behind := is_behind(database)):
        check(database)
    config = Config()
    config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
    with database.begin() as connection:
        _check_server(connection)
        if (owner := rights.owner(connection)) and not owner.is_me:
            if behind:
                raise CdtrackError(
                    f"Only the schema's owner, {owner.name}, can upgrade it. Connect as that role."
                )
            return
        config.attributes["connection"] = connection
        command.upgrade(config, revision)


def _check_server(connection: sa.Connection) -> None:
    major = int(connection.exec_driver_sql("SHOW server_version_num").scalar_one()) // 10000
    if major < OLDEST_SERVER:
        raise CdtrackError(f"The server runs PostgreSQL {major}; cdtrack needs {OLDEST_SERVER} or later.")
    if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar_one()) != "UTF8":
        raise CdtrackError(
            f"The database's encoding is {encoding}, which cannot hold all text. "
            "Create one with `createdb --encoding=UTF8 --template=template0`."
        )
    creates = """SELECT has_database_privilege(current_database(), 'CREATE')
                        OR EXISTS (SELECT FROM pg_namespace WHERE nspname = 'cdtrack')"""
    if not connection.scalar(sa.text(creates)):
        raise CdtrackError("This role may not create a schema here. Connect as the database's owner.")


def run_sql(connection: sa.Connection, revision: str, *names: str) -> None:
    """For revisions: execute each name's file in `sql/` as it stood at that revision, in order."""
    import tomllib

    import jinja2

    def text(pattern: str) -> str:
        held = [path for path in (FOLDER / "sql").glob(pattern) if path.suffixes[0] <= f".{revision}"]
        return max(held).read_text(encoding="utf-8") if held else ""

    fragments = tomllib.loads(text("fragments.*.toml"))
    for name in names:
        if not (template := text(f"{name}.*.sql")):
            raise FileNotFoundError(f"There is no sql/{name}.{revision}.sql.")
        statements = jinja2.Template(template, undefined=jinja2.StrictUndefined).render(fragments)
        connection.exec_driver_sql(statements, execution_options={"no_parameters": True})


@contextmanager
def widening(connection: sa.Connection, old_revision: str, *functions: str) -> Iterator[None]:
    """For revisions: within this block, create these functions anew with more columns.

    PostgreSQL cannot change a function's columns, nor drop one that a user's view reads. Such a function stays, as
    NAME_REVISION, and gives its old columns from the new one.
    """
    execute = partial(connection.exec_driver_sql, execution_options={"no_parameters": True})
    for name in functions:
        execute(f"ALTER FUNCTION cdtrack.{name} RENAME TO {name}_{old_revision}")
    yield
    for name in functions:
        old = f"cdtrack.{name}_{old_revision}"
        arguments, result, names, inputs, is_used = execute(
            f"""SELECT pg_get_function_arguments(oid), pg_get_function_result(oid), proargnames, pronargs,
                       EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_proc'::regclass AND refobjid = p.oid)
                FROM pg_proc p WHERE oid = '{old}'::regproc"""
        ).one()
        body = f"SELECT {', '.join(names[inputs:])} FROM cdtrack.{name}({', '.join(names[:inputs])})"
        execute(
            f"CREATE OR REPLACE FUNCTION {old}({arguments}) RETURNS {result} LANGUAGE sql STABLE AS $${body}$$"
            if is_used
            else f"DROP FUNCTION {old}"
        )
