"""Making lost files again while the worker is idle.

A file is **lost** if the database refers to it, and MLflow no longer has it intact. A lost file that a claimed cell
needs does not wait for this: `store` and `inputs` make it again at once.
"""

import logging

import sqlalchemy as sa

from cdtrack.db import lost
from cdtrack.domain.errors import first_line
from cdtrack.domain.store import Artifact
from cdtrack_runner.pipeline.shared_results import SharedResults
from cdtrack_runner.worker.retry import REFUSALS
from cdtrack_runner.worker.signals import StopSignals
from cdtrack_runner.worker.store import DatabaseStore

log = logging.getLogger(__name__)


def remake_some(store: DatabaseStore, study_id: int | None, signals: StopSignals, given_up: set[int]) -> bool:
    """Remakes the lost files of one kind and checkpoint, and no more, so that new cells need not wait long.

    The ids of files that this worker cannot make are added to `given_up`. Returns whether there was any file to
    try.
    """
    files = [file for file in lost.to_mend(store.database, study_id) if file.id not in given_up]
    for file in files:
        if (file.kind, file.checkpoint_id) != (files[0].kind, files[0].checkpoint_id):
            continue
        try:
            _remake(store, file)
        except REFUSALS:
            raise
        except Exception as error:
            signals.check()
            given_up.add(file.id)
            log.warning("This worker cannot make a lost %s file again. %s.", file.kind, first_line(error))
    return bool(files)


def _remake(store: DatabaseStore, file: sa.Row) -> None:
    if store.files.recover(Artifact(file.run_id, file.path, file.sha256)):
        if file.kind == "dictionary":
            lost.match_again(store.database, file.owner_id)
    # Asking for token ids or for a dictionary makes them again if they are lost.
    elif file.kind == "token ids":
        store.inputs.token_ids(file.input_id)
    elif file.kind == "dictionary":
        SharedResults(store, store.model_cache, layers=()).dictionary(store.key_of(file.owner_id))
    else:
        # A cell's own file can be made only by computing the cell again.
        store.supersede(file.id)
