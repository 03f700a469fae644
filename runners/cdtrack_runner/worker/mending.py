"""Making lost files again that no waiting cell needs."""

import logging

import sqlalchemy as sa

from cdtrack.db import lost
from cdtrack.domain.errors import first_line
from cdtrack.domain.store import Artifact
from cdtrack_runner.worker import retry
from cdtrack_runner.worker.retry import REFUSALS
from cdtrack_runner.worker.shared_results import SharedResults
from cdtrack_runner.worker.signals import StopSignals

log = logging.getLogger(__name__)


def mend_some(
    database: sa.Engine,
    study_id: int | None,
    shared_results: SharedResults,
    signals: StopSignals,
    failed: set[int],
) -> bool:
    """Those of one kind and checkpoint, so that cells need not wait long. False if none is left but those in `failed`."""
    missing = [row for row in retry.database(lost.to_mend, database, study_id) if row.id not in failed]
    for row in (
        one for one in missing if (one.kind, one.checkpoint_id) == (missing[0].kind, missing[0].checkpoint_id)
    ):
        try:
            if shared_results.files.is_back(Artifact(row.run_id, row.path, row.sha256)):
                retry.database(lost.match_again, database, row.owner_id if row.kind == "dictionary" else 0)
            elif row.kind == "token ids":
                shared_results.mend_token_ids(row.input_id)
            elif row.kind == "dictionary":
                shared_results.mend_dictionary(row.owner_id)
            else:
                shared_results.supersede(row.id)
        except REFUSALS:
            raise
        except Exception as error:
            signals.check()
            failed.add(row.id)
            log.warning("This worker cannot make a lost %s file again. %s.", row.kind, first_line(error))
    return bool(missing)
