"""Matching concepts between checkpoints. It needs only stored codes, so any worker can do it at any time."""

import logging
from collections.abc import Callable
from functools import lru_cache

import sqlalchemy as sa

from cdtrack.db import matchings
from cdtrack.errors import first_line
from cdtrack_runner.engine import concepts
from cdtrack_runner.engine.dictionary import Dictionary
from cdtrack_runner.engine.subject import Progress
from cdtrack_runner.worker.services import REFUSALS, database
from cdtrack_runner.worker.stopping import Stopping

log = logging.getLogger(__name__)


def match_missing(
    engine: sa.Engine,
    study_id: int | None,
    dictionary: Callable[[int], Dictionary],
    progress: Progress,
    stopping: Stopping,
) -> None:
    recent = lru_cache(8)(dictionary)
    while due := database(matchings.due, engine, study_id):
        missing = database(matchings.missing, engine, due)
        for done, (earlier_id, later_id) in enumerate(missing):
            progress("matching concepts between checkpoints", done, len(missing))
            if database(matchings.exists, engine, earlier_id, later_id):
                continue
            try:
                pairs = concepts.match(recent(earlier_id), recent(later_id))
            except REFUSALS:
                raise
            except Exception as error:
                stopping.check()
                # Left due, this pair would stop every worker in turn.
                log.warning(
                    "Two checkpoints' concepts stay unmatched until their study is enqueued again. %s.",
                    first_line(error),
                )
                continue
            database(matchings.add, engine, earlier_id, later_id, [pair._asdict() for pair in pairs])
        database(matchings.tick_off, engine, due)
