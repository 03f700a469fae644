"""Effects that no cell brought about, such as those of a finished study that has since asked for them."""

import logging

import sqlalchemy as sa

from cdtrack.db import effects
from cdtrack.domain.errors import first_line
from cdtrack_runner.worker import retry
from cdtrack_runner.worker.retry import REFUSALS
from cdtrack_runner.worker.shared_results import SharedResults
from cdtrack_runner.worker.signals import StopSignals

log = logging.getLogger(__name__)


def measure_some(
    database: sa.Engine,
    study_id: int | None,
    shared_results: SharedResults,
    signals: StopSignals,
    failed: set[int],
) -> bool:
    """Those of one checkpoint, so that cells need not wait long. False if none is left but those in `failed`."""
    missing = [row for row in retry.database(effects.missing, database, study_id) if row.id not in failed]
    chosen = [row for row in missing if row.checkpoint_id == missing[0].checkpoint_id]
    for place, row in enumerate(chosen):
        try:
            shared_results.measure_effects(row.id, {one.layer for one in chosen})
        except REFUSALS:
            raise
        except Exception as error:
            signals.check()
            lost = [row] if shared_results.model_cache.loaded == row.checkpoint_id else chosen[place:]
            failed.update(one.id for one in lost)
            log.warning(
                "This worker cannot measure the effects of %d dictionaries. %s.", len(lost), first_line(error)
            )
            break
    return bool(missing)
