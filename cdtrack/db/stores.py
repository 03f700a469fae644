"""Which MLflow store the team uses. The database says, so that all workers write to one."""

import logging
import os
import socket

import sqlalchemy as sa

from cdtrack.db import local
from cdtrack.db import tables as t
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.store import VARIABLE, Address, address, mismatch, with_credentials

log = logging.getLogger(__name__)


def history(connection: sa.Connection) -> list[Address]:
    """Newest first. Artifacts stay in the store that they were written to."""
    rows = connection.execute(sa.select(t.stores.c.uri, t.stores.c.host).order_by(t.stores.c.id.desc()))
    found = [Address(*row) for row in rows]
    here = address(None)
    elsewhere = [
        one for one in found if one != here and one.sqlite_file and one.sqlite_file.match("mlflow/mlflow.db")
    ]
    if elsewhere and here.sqlite_file and here.sqlite_file.exists() and local.is_at(connection.engine.url):
        # The home was moved or copied, and its store with it.
        found = [here if one in elsewhere else one for one in found]
    return list(dict.fromkeys(found))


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


def for_writing(connection: sa.Connection) -> Address:
    """The recorded store, with this machine's credentials. Raises if work written from here would be lost."""
    store = next(iter(history(connection)), None) or address(os.environ.get(VARIABLE))
    if problem := mismatch(store):
        raise CdtrackError(problem)
    if store.host not in (None, socket.gethostname()):
        raise CdtrackError(
            f"The team's MLflow store is on the disk of {store.host}, where this machine cannot write. "
            "Start an MLflow server, and run `cdtrack db mlflow URI`."
        )
    return with_credentials(store)
