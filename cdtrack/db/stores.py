"""Which MLflow store the team uses. The database says, so that all workers write to one."""

import logging
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import sqlalchemy as sa

from cdtrack.db import tables as t
from cdtrack.errors import CdtrackError
from cdtrack.home import home

log = logging.getLogger(__name__)

VARIABLE = "MLFLOW_TRACKING_URI"
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


@dataclass(frozen=True)
class Address:
    uri: str
    host: str | None  # for a store that is no server: the machine whose disk holds the artifacts

    @property
    def sqlite_file(self) -> Path | None:
        return Path(str(sa.make_url(self.uri).database)) if self.uri.startswith("sqlite:") else None


def address(uri: str | None) -> Address:
    """As it is recorded: without credentials. None stands for the store under CDTRACK_HOME."""
    uri = (uri or "").strip() or sqlite_uri(home() / "mlflow" / "mlflow.db")
    scheme = uri.partition("://")[0].partition("+")[0]
    if scheme == "sqlite" and sa.make_url(uri).database:
        return Address(sqlite_uri(Path(str(sa.make_url(uri).database)).resolve()), socket.gethostname())
    if scheme not in ("http", "https", *_DATABASES[1:]):
        raise CdtrackError(
            f"The MLflow store ({VARIABLE}) must be a server, as in http://host:5000, "
            "or a database, as in sqlite:///mlflow.db. MLflow no longer keeps runs in a plain folder."
        )
    # Cut at the last @ before parsing, since a password may hold any character.
    full_scheme, _, rest = uri.partition("://")
    parts = urlsplit(f"{full_scheme}://{rest.rpartition('@')[2]}")
    query = urlencode(
        [(key, value) for key, value in parse_qsl(parts.query) if key not in ("user", "password")]
    )
    bare = f"{full_scheme}://{parts.netloc}{parts.path.rstrip('/')}" + (f"?{query}" if query else "")
    return Address(bare, socket.gethostname() if scheme in _DATABASES else None)


def sqlite_uri(path: Path) -> str:
    return sa.URL.create("sqlite", database=str(path)).render_as_string()


def history(connection: sa.Connection) -> list[Address]:
    """Newest first. Artifacts stay in the store that they were written to."""
    rows = connection.execute(sa.select(t.stores.c.uri, t.stores.c.host).order_by(t.stores.c.id.desc()))
    return list(dict.fromkeys(Address(*row) for row in rows))


def record(connection: sa.Connection, store: Address) -> None:
    if history(connection)[:1] != [store]:
        connection.execute(sa.insert(t.stores).values(uri=store.uri, host=store.host))


def record_first(connection: sa.Connection) -> None:
    recorded = history(connection)
    if not recorded:
        store = address(os.environ.get(VARIABLE))
        record(connection, store)
        if store.host and connection.scalar(sa.text("SELECT inet_server_addr() IS NOT NULL")):
            log.warning(
                "Artifacts will go to a store on %s, so only workers there can run. "
                "For a team, run `cdtrack db mlflow URI` with an MLflow server.",
                store.host,
            )
    elif mismatch := _mismatch(recorded[0]):
        log.warning("%s", mismatch)


def for_writing(connection: sa.Connection) -> Address:
    """The recorded store, with this machine's credentials. Raises if work written from here would be lost."""
    store = next(iter(history(connection)), None) or address(os.environ.get(VARIABLE))
    if mismatch := _mismatch(store):
        raise CdtrackError(mismatch)
    if store.host not in (None, socket.gethostname()):
        raise CdtrackError(
            f"The team's MLflow store is on the disk of {store.host}, where this machine cannot write. "
            "Start an MLflow server, and run `cdtrack db mlflow URI`."
        )
    return with_credentials(store)


def with_credentials(store: Address) -> Address:
    given = os.environ.get(VARIABLE, "").strip()
    return Address(given, store.host) if given and not store.sqlite_file and not _mismatch(store) else store


def _mismatch(store: Address) -> str | None:
    given = os.environ.get(VARIABLE, "").strip()
    if not given or address(given).uri == store.uri:
        return None
    return (
        f"{VARIABLE} is {address(given).uri}, but this database keeps its artifacts in {store.uri}. "
        "Unset the variable, or move the team with `cdtrack db mlflow URI`."
    )
