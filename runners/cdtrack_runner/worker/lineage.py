"""Matching concepts between checkpoints. It needs only stored codes, so any worker can do it at any time."""

import logging
from collections.abc import Callable
from functools import lru_cache

import sqlalchemy as sa

from cdtrack.db import matchings, shared
from cdtrack.domain.errors import first_line
from cdtrack.tracking.artifacts import Lost
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary
from cdtrack_runner.engine.evaluation import matching
from cdtrack_runner.engine.intervention.activations import Progress
from cdtrack_runner.worker import retry
from cdtrack_runner.worker.retry import REFUSALS
from cdtrack_runner.worker.signals import StopSignals

log = logging.getLogger(__name__)


def match_missing(
    database: sa.Engine,
    study_id: int | None,
    dictionary: Callable[[int], AnyDictionary],
    progress: Progress,
    signals: StopSignals,
) -> None:
    recent = lru_cache(8)(dictionary)
    while due := retry.database(matchings.due, database, study_id):
        missing = retry.database(matchings.missing, database, due)
        for done, (earlier_id, later_id) in enumerate(missing):
            progress("matching concepts between checkpoints", done, len(missing))
            if retry.database(matchings.exists, database, earlier_id, later_id):
                continue
            try:
                pairs = matching.match(recent(earlier_id), recent(later_id))
                retry.database(
                    matchings.add, database, earlier_id, later_id, [pair._asdict() for pair in pairs]
                )
            except (Lost, shared.Gone, sa.exc.IntegrityError):
                # The pair is due again once its dictionary is mended, or its cells are done anew.
                continue
            except REFUSALS:
                raise
            except Exception as error:
                signals.check()
                # Left due, this pair would stop every worker in turn.
                log.warning(
                    "Two checkpoints' concepts stay unmatched until their study is enqueued again. %s.",
                    first_line(error),
                )
        retry.database(matchings.tick_off, database, due)
