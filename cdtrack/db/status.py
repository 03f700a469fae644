"""Where the studies and the workers stand."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from cdtrack.catalogue import METHOD_VERSION
from cdtrack.db import steering
from cdtrack.db.statement import execute
from cdtrack.db.workers import ALIVE

STATES = ("pending", "running", "done", "failed", "paused", "cancelled")
_IN_STUDY = "(CAST(:study AS text) IS NULL OR study = :study)"
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Status:
    studies: Rows
    workers: Rows
    failures: Rows
    waiting: Rows
    warnings: list[str]


def status(engine: sa.Engine, study: str | None = None) -> Status:
    if study is not None:
        with engine.connect() as connection:
            steering.study_id(connection, study)
    return Status(
        _progress(engine, study),
        _workers(engine),
        _failures(engine, study),
        _waiting(engine, study),
        repeated_weights(engine, study),
    )


def _rows(engine: sa.Engine, sql: str, **parameters: Any) -> Rows:
    return [row._asdict() for row in execute(engine, sql, **parameters)]


def _progress(engine: sa.Engine, study: str | None) -> Rows:
    """Time left is what is open, at the study's pace in the last hour. It is unknown while nothing runs."""
    counts = ", ".join(f"count(*) FILTER (WHERE state = '{state}') AS {state}" for state in STATES)
    return _rows(
        engine,
        f"""
        SELECT *, CASE WHEN running > 0 THEN (pending + running) * (
            SELECT extract(epoch FROM max(a.ended_at) - min(a.started_at))::float8 / count(*)
            FROM cdtrack.cell_status c JOIN cdtrack.attempts a ON a.cell_id = c.cell_id AND a.attempt = c.attempts
            WHERE c.study = counted.study AND a.outcome = 'done' AND a.ended_at > now() - interval '1 hour'
        ) END AS seconds_left
        FROM (SELECT study, count(*) AS cells, {counts} FROM cdtrack.cell_status WHERE {_IN_STUDY} GROUP BY study) AS counted
        ORDER BY study""",
        study=study,
    )


def _workers(engine: sa.Engine) -> Rows:
    return _rows(
        engine,
        f"""
        SELECT w.id AS worker, w.host, w.pid, w.device, count(held.worker_id) AS running, {ALIVE} AS alive,
               round(extract(epoch FROM clock_timestamp() - w.seen_at))::integer AS seconds_silent
        FROM cdtrack.workers w
        LEFT JOIN (
            SELECT a.worker_id FROM cdtrack.cells c
            JOIN cdtrack.attempts a ON a.cell_id = c.id AND a.attempt = c.attempt WHERE c.state = 'running'
        ) AS held ON held.worker_id = w.id
        WHERE {ALIVE} OR held.worker_id IS NOT NULL GROUP BY w.id ORDER BY w.id""",
    )


def _failures(engine: sa.Engine, study: str | None) -> Rows:
    return _rows(
        engine,
        f"""
        SELECT study, split_part(error, E'\\n', 1) AS cause, count(*) AS cells, min(cell_id) AS example
        FROM cdtrack.cell_status WHERE state = 'failed' AND {_IN_STUDY} GROUP BY 1, 2 ORDER BY 1, 3 DESC, 4""",
        study=study,
    )


def _waiting(engine: sa.Engine, study: str | None) -> Rows:
    """Pending cells that there is more to say about than that no worker has come to them."""
    return _rows(
        engine,
        f"""
        WITH refused AS (
            SELECT DISTINCT ON (r.checkpoint_id) r.checkpoint_id, 'Declined on ' || w.host || ': ' || r.reason AS reason
            FROM cdtrack.refusals r JOIN cdtrack.workers w ON w.id = r.worker_id
            ORDER BY r.checkpoint_id, r.created_at DESC
        )
        SELECT study, reason, count(*) AS cells FROM (
            SELECT study, CASE
                WHEN c.method_version <> {METHOD_VERSION}
                    THEN 'Needs workers of method version ' || c.method_version || '; or enqueue the study again.'
                WHEN c.not_before > now() THEN 'Will be tried again, after: ' || split_part(c.error, E'\\n', 1)
                ELSE coalesce(target.reason, source.reason, pinned.reason) END AS reason
            FROM cdtrack.cell_status s
            JOIN cdtrack.cells c ON c.id = s.cell_id
            JOIN cdtrack.budgets b ON b.id = c.budget_id
            LEFT JOIN refused target ON target.checkpoint_id = c.target_id
            LEFT JOIN refused source ON source.checkpoint_id = c.checkpoint_id
            LEFT JOIN refused pinned ON pinned.checkpoint_id = b.checkpoint_id AND b.k IS NULL
            WHERE s.state = 'pending' AND {_IN_STUDY}
        ) AS explained
        WHERE reason IS NOT NULL GROUP BY 1, 2 ORDER BY 1, 3 DESC, 2""",
        study=study,
    )


def repeated_weights(
    engine: sa.Engine, study: str | None = None, checkpoint_id: str | None = None
) -> list[str]:
    """Some public suites serve one set of weights under several names."""
    rows = execute(
        engine,
        f"""
        SELECT study, model, string_agg(checkpoint, ' and ' ORDER BY checkpoint_rank) AS labels
        FROM (SELECT id, name AS study FROM cdtrack.studies) AS s
        JOIN cdtrack.study_checkpoints held ON held.study_id = s.id
        JOIN cdtrack.checkpoints c ON c.id = held.checkpoint_id
        WHERE {_IN_STUDY} GROUP BY study, model, coalesce(c.fingerprint, c.id)
        HAVING count(*) > 1 AND coalesce(bool_or(c.id = :checkpoint_id), true) ORDER BY 1, 2, 3""",
        study=study,
        checkpoint_id=checkpoint_id,
    )
    return [
        f"In {row.study}, the checkpoints {row.labels} of {row.model} hold the same weights." for row in rows
    ]
