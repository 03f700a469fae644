"""Putting what 0.1.0 stored to the checks that it lacked. Each is made once, and its outcome recorded."""

from pathlib import Path

import sqlalchemy as sa

from cdtrack.audit import token_ids
from cdtrack.db import audits, shared, tables, warnings
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.identity import file_digest
from cdtrack.study.models import architecture, snapshots, tensors
from cdtrack.study.models.architecture import Unmeasurable


def findings(database: sa.Engine) -> list[str]:
    found: list[str] = []
    if audits.may_record(database):
        token_ids.check_stored(database, None, found.append)
        _check_checkpoints(database)
    with database.connect() as connection:
        found += warnings.of_studies(connection, None, warnings.SERIOUS)
    if unchecked := audits.studies_with_checkpoints(
        database, [row.id for row in audits.unchecked_checkpoints(database)]
    ):
        found.append(
            f"In {', '.join(unchecked)}: cdtrack 0.1.0 may have dropped tensors of a checkpoint. To tell, run this as a "
            "submitter or a worker, with the [worker] extra, on a machine that reaches the checkpoints. For .bin "
            "files on the hub, run `cdtrack verify` on a cell of each checkpoint."
        )
    return list(dict.fromkeys(found)) + [
        f"In {', '.join(row.studies)}: values of cdtrack 0.1.0 are now NULL, and kept in withdrawn_measures. {row.reason}"
        for row in audits.withdrawn(database)
    ]


def _check_checkpoints(database: sa.Engine) -> None:
    out_of_reach = set()
    for checkpoint_id, kind in audits.unchecked_checkpoints(database):
        files = shared.row(database, tables.checkpoints, checkpoint_id).files
        for place in shared.locations(database, checkpoint_id):
            if place.location in out_of_reach:
                continue
            try:
                if not _is_told(place, checkpoint_id, files, kind):
                    continue
                fault = None
            except Unmeasurable as error:
                fault = error.cause
            except (CdtrackError, OSError):
                out_of_reach.add(place.location)
                continue
            audits.record_checkpoint(database, checkpoint_id, fault)
            break


def _is_told(place: sa.Row, checkpoint_id: str, files: dict[str, str | None], kind: str) -> bool:
    """Raises if the checkpoint cannot be measured rightly. False if this place cannot tell."""
    if not place.host:
        snapshot = snapshots.of_repository(place.location, checkpoint_id)
    elif all(file_digest(Path(place.location, name)) == digest for name, digest in files.items()):
        snapshot = snapshots.of_folder(Path(place.location))
    else:
        return False
    names = architecture.weight_files(snapshot)
    architecture.shape(snapshot, names[1], kind)
    return tensors.require_known(snapshot, names, kind)
