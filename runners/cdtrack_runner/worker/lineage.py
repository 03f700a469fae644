"""Matching concepts between checkpoints. It needs only stored codes, so any worker can do it at any time."""

import logging
from collections.abc import Callable

import sqlalchemy as sa

from cdtrack.artifacts import Damaged
from cdtrack.db import matchings
from cdtrack_runner.engine import concepts
from cdtrack_runner.engine.dictionary import Dictionary
from cdtrack_runner.engine.subject import Progress
from cdtrack_runner.worker.stopping import patiently

log = logging.getLogger(__name__)


def match_missing(
    engine: sa.Engine, study_id: int | None, dictionary: Callable[[int], Dictionary], progress: Progress
) -> None:
    missing = patiently(matchings.missing, engine, study_id)
    for done, (earlier_id, later_id) in enumerate(missing):
        progress("matching concepts between checkpoints", done, len(missing))
        if patiently(matchings.exists, engine, earlier_id, later_id):
            continue
        try:
            pairs = concepts.match(dictionary(earlier_id), dictionary(later_id))
        except Damaged as error:
            log.warning("Two checkpoints' concepts stay unmatched. %s", error)
            continue
        patiently(matchings.add, engine, earlier_id, later_id, [pair._asdict() for pair in pairs])
