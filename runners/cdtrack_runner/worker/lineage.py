"""Matching concepts between checkpoints. It needs only stored codes, so any worker can do it at any time."""

import logging
from functools import lru_cache

import sqlalchemy as sa

from cdtrack.db import matchings, shared
from cdtrack.domain.errors import first_line
from cdtrack.tracking.errors import Lost
from cdtrack_runner.engine.evaluation import matching
from cdtrack_runner.engine.progress import Progress
from cdtrack_runner.worker.retry import REFUSALS
from cdtrack_runner.worker.signals import StopSignals
from cdtrack_runner.worker.store import DatabaseStore

log = logging.getLogger(__name__)


def match_missing(
    store: DatabaseStore, study_id: int | None, signals: StopSignals, progress: Progress
) -> None:
    """Matches the concepts of each pair of dictionaries that is due, because its cells finished or its study changed."""
    database, download = store.database, lru_cache(8)(store.dictionary_by_id)
    while due := matchings.due(database, study_id):
        missing = matchings.missing(database, due)
        for done, (earlier_id, later_id) in enumerate(missing):
            progress("matching concepts between checkpoints", done, len(missing))
            # Another worker may have matched them since the list was read.
            if matchings.exists(database, earlier_id, later_id):
                continue
            try:
                pairs = matching.match(download(earlier_id).dictionary, download(later_id).dictionary)
                matchings.add(database, earlier_id, later_id, [pair._asdict() for pair in pairs])
            except (Lost, shared.Gone, sa.exc.IntegrityError):
                # A dictionary is lost or deleted. The pair becomes due again once that dictionary is back, or is
                # replaced.
                continue
            except REFUSALS:
                raise
            except Exception as error:
                signals.check()
                # The pair is marked as done all the same. Otherwise every worker would meet this error in turn.
                log.warning(
                    "Two checkpoints' concepts stay unmatched until their study is enqueued again. %s.",
                    first_line(error),
                )
        matchings.tick_off(database, due)
