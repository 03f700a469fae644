"""Reaching the team's database, or the local one."""

import os

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError

from cdtrack.db import local, migrate
from cdtrack.errors import CdtrackError, first_line

VARIABLE = "CDTRACK_DATABASE_URL"
_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")
_EXAMPLE = "postgresql://user:password@host:5432/database"

# Connections sit idle through long GPU work, and libpq would wait minutes for a dead peer.
_TIMEOUTS = {
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
    "tcp_user_timeout": "60000",
}


def team_url(text: str | None = None) -> sa.URL | None:
    """The given URL or the environment's; None if the local server is meant."""
    text = (text or os.environ.get(VARIABLE, "")).strip()
    if not text:
        return None
    # No message quotes the text: it may hold a password in a place where we cannot find it.
    try:
        url = sa.make_url(text)
    except (ArgumentError, ValueError):
        raise CdtrackError(f"{VARIABLE} is not a URL. Write it as {_EXAMPLE}.") from None
    if url.drivername not in _SCHEMES:
        raise CdtrackError(f"{VARIABLE} must name a PostgreSQL database, as in {_EXAMPLE}.")
    if "@" in (url.host or "") + (url.database or ""):
        raise CdtrackError(f"{VARIABLE} has more than one @. Write an @ in the password as %40.")
    return url


def shown(url: sa.URL) -> str:
    """The URL as psql takes it, without any password."""
    query = {key: value for key, value in url.query.items() if "password" not in key}
    return sa.URL.create(
        "postgresql", url.username, None, url.host, url.port, url.database, query
    ).render_as_string()


def open_engine(url: sa.URL) -> sa.Engine:
    """An engine that is known to connect; its schema is not checked."""
    engine = sa.create_engine(
        url.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **url.query}),
        # Older PgBouncers in transaction mode have no prepared statements.
        connect_args={"prepare_threshold": None, "client_encoding": "utf8"},
        pool_pre_ping=True,
        hide_parameters=True,
    )
    try:
        engine.connect().close()
    except DBAPIError as error:
        raise CdtrackError(
            f"Cannot reach the database at {shown(url)}: {first_line(error.orig or error)}. "
            f"Check {VARIABLE}, and that the server is running."
        ) from None
    return engine


def connect(text: str | None = None) -> sa.Engine:
    """The database, with the schema that this code expects. Only the local server is migrated unasked."""
    url = team_url(text)
    engine = open_engine(url or local.start())
    if url is None and migrate.is_behind(engine):
        with local.lock():
            migrate.upgrade(engine)
    migrate.check(engine)
    return engine
