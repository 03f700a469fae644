"""Which schema revision a database has, and bringing it up to date."""

from importlib.resources import files
from pathlib import Path

import sqlalchemy as sa

from cdtrack.errors import CdtrackError

FOLDER = Path(str(files("cdtrack.migrations")))
OLDEST_SERVER = 15


def revisions() -> list[str]:
    """All revisions, oldest first. Read from file names, since importing Alembic would slow every command."""
    return sorted(path.name[:4] for path in (FOLDER / "versions").glob("[0-9][0-9][0-9][0-9]_*.py"))


def current(engine: sa.Engine) -> str | None:
    with engine.connect() as connection:
        if connection.scalar(sa.text("SELECT to_regclass('cdtrack.alembic_version')")) is None:
            return None
        return connection.scalar(sa.text("SELECT version_num FROM cdtrack.alembic_version"))


def is_behind(engine: sa.Engine) -> bool:
    return current(engine) in (None, *revisions()[:-1])


def check(engine: sa.Engine) -> None:
    """Raise unless database and code agree, saying which of them is behind."""
    found, known = current(engine), revisions()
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


def upgrade(engine: sa.Engine, revision: str = "head") -> None:
    """Migrate in one transaction."""
    from alembic import command
    from alembic.config import Config

    if not is_behind(engine):
        check(engine)
        return
    config = Config()
    config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
    with engine.begin() as connection:
        major = int(connection.exec_driver_sql("SHOW server_version_num").scalar_one()) // 10000
        if major < OLDEST_SERVER:
            raise CdtrackError(f"The server runs PostgreSQL {major}; cdtrack needs {OLDEST_SERVER} or later.")
        config.attributes["connection"] = connection
        command.upgrade(config, revision)


def run_sql(connection: sa.Connection, revision: str, *names: str) -> None:
    """For revisions: execute `sql/NAME.REVISION.sql` for each name, in order."""
    for name in names:
        text = (FOLDER / "sql" / f"{name}.{revision}.sql").read_text(encoding="utf-8")
        connection.exec_driver_sql(text, execution_options={"no_parameters": True})
