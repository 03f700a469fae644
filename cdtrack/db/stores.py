"""Which MLflow store the team uses. The database says, so that all workers write to one."""

import logging
import os
import socket
from dataclasses import replace

import sqlalchemy as sa

from cdtrack.db import local
from cdtrack.db import tables as t
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.home import home
from cdtrack.domain.identity import digest
from cdtrack.domain.store import VARIABLE, Address, Artifact, StoreUser, address, mismatch, with_credentials

log = logging.getLogger(__name__)

# Tells this database's MLflow runs from those of another that shares the store. Copies and restores keep it.
_MARK = "SELECT md5(extract(epoch FROM created_at)::text) FROM cdtrack.stores ORDER BY id LIMIT 1"
# What a copy changes: a dump is restored into another cluster or database, a base backup starts another timeline,
# and a copied data folder runs on another port or, if it is a home's, in another home.
_PLACE = """SELECT system_identifier, (pg_control_checkpoint()).timeline_id, oid, current_setting('port') AS port, datname
            FROM pg_control_system(), pg_database WHERE datname = current_database()"""
# The oldest files lie in the first store, and the newest in the last. What `gc` has still to delete is there too.
_SOME_FILES = """(SELECT run_id, path, sha256 FROM cdtrack.artifacts ORDER BY id DESC LIMIT 10)
                 UNION ALL (SELECT run_id, path, sha256 FROM cdtrack.artifacts ORDER BY id LIMIT 10)
                 UNION ALL (SELECT run_id, coalesce(path, ''), '' FROM cdtrack.discarded_files ORDER BY id LIMIT 1)"""


def history(connection: sa.Connection) -> list[Address]:
    """Newest first. Artifacts stay in the store that they were written to."""
    rows = connection.execute(sa.select(t.stores.c.uri, t.stores.c.host).order_by(t.stores.c.id.desc())).all()
    if not rows:
        return []
    recorded = [Address(*row) for row in rows]
    if local.is_at(connection.engine.url):
        recorded = [address(None) if _came_with_the_home(store) else store for store in recorded]
    user = _user(connection)
    return [replace(store, user=user) for store in dict.fromkeys(recorded)]


def _came_with_the_home(store: Address) -> bool:
    """Whether it was the store inside this home, before the home was moved or copied."""
    if not (store.sqlite_file and store.sqlite_file.match("mlflow/mlflow.db")):
        return False
    # A copy whose own store is away must wait for it, and not turn to the original's.
    is_in_a_home = os.access(store.sqlite_file.parents[1] / "postgres", os.F_OK)
    return is_in_a_home or (home() / "mlflow" / "mlflow.db").exists()


def _user(connection: sa.Connection) -> StoreUser:
    place, url = connection.execute(sa.text(_PLACE)).one(), connection.engine.url
    sockets = local.sockets_of(url)
    if local.is_at(url):
        description = f"the home {home()} on {socket.gethostname()}"
    else:
        description = f"the database {place.datname} at {url.host or url.query.get('host')}:{place.port}"
    return StoreUser(
        connection.scalar(sa.text(_MARK)),
        digest(server=list(place[:4]), home=sockets),
        description,
        tuple(Artifact(*row) for row in connection.execute(sa.text(_SOME_FILES))),
    )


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
    elif problem := mismatch(recorded[0]):
        log.warning("%s", problem)


def current(connection: sa.Connection) -> Address:
    """The recorded store or, if there is none yet, the one that the first `enqueue` from here would record."""
    return next(iter(history(connection)), None) or address(os.environ.get(VARIABLE))


def for_writing(connection: sa.Connection) -> Address:
    """The recorded store, with this machine's credentials. Raises if work written from here would be lost."""
    store = current(connection)
    if problem := mismatch(store):
        raise CdtrackError(problem)
    if store.host not in (None, socket.gethostname()):
        raise CdtrackError(
            f"The team's MLflow store is on the disk of {store.host}, where this machine cannot write. "
            "Start an MLflow server, and run `cdtrack db mlflow URI`."
        )
    return with_credentials(store)
