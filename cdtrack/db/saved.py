"""The autoencoders that studies have brought."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from cdtrack.db import shared
from cdtrack.db import tables as t
from cdtrack.db.statement import execute
from cdtrack.domain.store import Artifact


def file(database: sa.Engine, digest: str) -> Artifact | None:
    found = execute(database, sa.select(t.saved_dictionaries).filter_by(id=digest))
    return shared.artifact(database, found[0].artifact_id) if found else None


def is_lost(database: sa.Engine, digest: str) -> bool:
    return bool(
        execute(
            database,
            sa.select(t.saved_dictionaries)
            .filter_by(id=digest)
            .join(t.lost_files, t.lost_files.c.artifact_id == t.saved_dictionaries.c.artifact_id),
        )
    )


def put(database: sa.Engine, digest: str, origin: str, uploaded: Artifact) -> None:
    """In place of any earlier file."""
    file = {"artifact_id": shared.add_artifact(database, uploaded)}
    execute(
        database,
        insert(t.saved_dictionaries)
        .values(id=digest, origin=origin, **file)
        .on_conflict_do_update(index_elements=["id"], set_=file),
    )
