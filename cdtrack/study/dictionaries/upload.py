"""Putting saved autoencoders where every worker finds them."""

import logging
from collections.abc import Sequence

import sqlalchemy as sa

from cdtrack.db import saved as saved_rows
from cdtrack.db import steering, stores
from cdtrack.study.dictionaries.saved import Saved
from cdtrack.tracking.artifacts import Store

log = logging.getLogger(__name__)


def upload(database: sa.Engine, dictionaries: Sequence[Saved]) -> None:
    """Those that the database does not have yet."""
    if not (missing := {one.id: one for one in dictionaries if saved_rows.file(database, one.id) is None}):
        return
    with database.begin() as connection:
        steering.lock(connection)
        # Now, or a study that then fails would leave a file in a store that the database does not know.
        stores.record_first(connection)
        store = Store(stores.for_writing(connection))
    store.prepare()
    for one in missing.values():
        log.info("Uploading %s.", one.origin)
        saved_rows.add(database, one.id, one.origin, store.put_shared("autoencoder", one.serialised()))
