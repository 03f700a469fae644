"""Measuring, while the worker is idle, the concepts' effects that finished cells lack.

They may be missing because a study set `effects = true` after its cells were done, or because a transfer cell used
its source's stored dictionary without loading that checkpoint.
"""

import logging

from cdtrack.db import effects
from cdtrack.domain.errors import first_line
from cdtrack_runner.pipeline.shared_results import SharedResults
from cdtrack_runner.worker.retry import REFUSALS
from cdtrack_runner.worker.signals import StopSignals
from cdtrack_runner.worker.store import DatabaseStore

log = logging.getLogger(__name__)


def measure_some(
    store: DatabaseStore, study_id: int | None, signals: StopSignals, given_up: set[int]
) -> bool:
    """Measures the effects in one checkpoint's dictionaries, and no more, so that new cells need not wait long.

    The ids of dictionaries that this worker cannot measure are added to `given_up`. Returns whether there was any
    to try.
    """
    missing = [row for row in effects.missing(store.database, study_id) if row.id not in given_up]
    dictionaries = [row for row in missing if row.checkpoint_id == missing[0].checkpoint_id]
    shared = SharedResults(store, store.model_cache, {row.layer for row in dictionaries})
    for index, row in enumerate(dictionaries):
        try:
            # Another worker may have measured them since the list was read.
            if not store.has_effects(row.id):
                shared.measure_effects(shared.dictionary(store.key_of(row.id)))
        except REFUSALS:
            raise
        except Exception as error:
            signals.check()
            # If the checkpoint could not be loaded, the remaining dictionaries would fail alike.
            failed = [row] if store.model_cache.loaded == row.checkpoint_id else dictionaries[index:]
            given_up.update(dictionary.id for dictionary in failed)
            log.warning(
                "This worker cannot measure the effects of %d dictionaries. %s.",
                len(failed),
                first_line(error),
            )
            break
    return bool(missing)
