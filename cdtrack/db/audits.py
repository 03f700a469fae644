"""The record of checks on what was stored, and of the results that they found wrong."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from cdtrack.db import tables as t
from cdtrack.db.statement import execute

WRONG_IDS = "cdtrack 0.1.0 did not read the text with the tokenizer as it was saved. Enqueue the study again."


def may_record(database: sa.Engine) -> bool:
    return execute(database, "SELECT has_table_privilege('cdtrack.retractions', 'INSERT')")[0][0]


def unchecked_inputs(database: sa.Engine, tokenizer_ids: Collection[str] | None) -> Sequence[sa.Row]:
    found = sa.select(t.inputs).join(t.token_ids).outerjoin(t.input_checks)
    found = found.where(t.input_checks.c.input_id.is_(None))
    return execute(
        database, found if tokenizer_ids is None else found.where(t.inputs.c.tokenizer_id.in_(tokenizer_ids))
    )


def input_check(database: sa.Engine, input_id: str) -> sa.Row | None:
    return next(iter(execute(database, sa.select(t.input_checks).filter_by(input_id=input_id))), None)


def wrong_inputs(database: sa.Engine) -> set[str]:
    return {row.input_id for row in execute(database, sa.select(t.input_checks).filter_by(right_ids=False))}


def record_input(database: sa.Engine, input_id: str, right_ids: bool, counts: Mapping[str, Any]) -> None:
    # The check's own row comes last, so that it is made again if this is cut short.
    if not right_ids:
        _retract(database, "c.input_id = :id AND c.state = 'done'", WRONG_IDS, input_id)
    row = insert(t.input_checks).values(input_id=input_id, right_ids=right_ids, **counts)
    execute(database, row.on_conflict_do_nothing())


def unchecked_checkpoints(database: sa.Engine) -> Sequence[sa.Row]:
    """Those behind results of 0.1.0, each with its kind."""
    return execute(
        database,
        """SELECT DISTINCT used.id, i.kind
           FROM cdtrack.workers w
           JOIN cdtrack.attempts a ON a.worker_id = w.id AND a.outcome = 'done'
           JOIN cdtrack.cells c ON c.id = a.cell_id
           JOIN cdtrack.inputs i ON i.id = c.input_id, unnest(ARRAY[c.checkpoint_id, c.target_id]) AS used (id)
           WHERE w.schema_revision IS NULL AND used.id NOT IN (SELECT checkpoint_id FROM cdtrack.checkpoint_checks)
           ORDER BY 1""",
    )


def record_checkpoint(database: sa.Engine, checkpoint_id: str, fault: str | None) -> None:
    if fault:
        # Unfinished cells too: one for transfer can still run, from a dictionary that is already stored.
        reason = f"cdtrack 0.1.0 measured what it should have refused. {fault}"
        _retract(database, ":id IN (c.checkpoint_id, c.target_id)", reason, checkpoint_id)
    execute(
        database, insert(t.checkpoint_checks).values(checkpoint_id=checkpoint_id).on_conflict_do_nothing()
    )


def record_loading(database: sa.Engine, checkpoint_id: str, fault: str | None) -> None:
    """Loading a checkpoint tells whether 0.1.0 dropped any of its tensors."""
    if checkpoint_id in {row.id for row in unchecked_checkpoints(database)} and may_record(database):
        record_checkpoint(database, checkpoint_id, fault)


def studies_with_checkpoints(database: sa.Engine, checkpoint_ids: Collection[str]) -> list[str]:
    held = sa.select(t.studies.c.name).join(
        t.study_checkpoints, t.study_checkpoints.c.study_id == t.studies.c.id
    )
    held = held.where(t.study_checkpoints.c.checkpoint_id.in_(checkpoint_ids))
    return [row.name for row in execute(database, held.distinct().order_by("name"))]


def withdrawn(database: sa.Engine) -> Sequence[sa.Row]:
    """For each reason, the studies in which an upgrade replaced values by NULL."""
    return execute(
        database,
        """SELECT reason, array_agg(DISTINCT s.name) AS studies
           FROM (SELECT DISTINCT cell_id, reason FROM cdtrack.withdrawn_measures) AS w
           JOIN cdtrack.study_cells g USING (cell_id) JOIN cdtrack.studies s ON s.id = g.study_id
           GROUP BY reason ORDER BY reason""",
    )


def _retract(database: sa.Engine, condition: str, reason: str, id: str) -> None:
    execute(
        database,
        f"""INSERT INTO cdtrack.retractions (cell_id, reason)
            SELECT c.id, :reason FROM cdtrack.cells c WHERE {condition} ON CONFLICT DO NOTHING""",
        reason=reason,
        id=id,
    )
