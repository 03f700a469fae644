"""What a study keeps of the results and checkpoints that leave its grid."""

from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from cdtrack.db import tables as t
from cdtrack.domain.identity import digest
from cdtrack.domain.plan import Checkpoint, EarlierModel, LeavingResult, PlannedCell


def leaving(connection: sa.Connection, study_id: int, cells: Sequence[PlannedCell]) -> list[LeavingResult]:
    """The study's finished cells that are not among these."""
    rows = connection.execute(
        sa.text("""
            SELECT DISTINCT ON (c.id) c.id, g.model, g.checkpoint, c.checkpoint_id, c.target_id, c.objective,
                   EXISTS (SELECT FROM cdtrack.retractions WHERE cell_id = c.id),
                   g.untrained_seed IS NOT NULL OR series.is_searched OR c.settings ? 'also'
            FROM cdtrack.study_cells g JOIN cdtrack.cells c ON c.id = g.cell_id JOIN cdtrack.series ON series.id = g.series_id
            WHERE g.study_id = :study_id AND c.state = 'done'
              AND NOT EXISTS (SELECT FROM unnest(CAST(:identities AS text[])) AS staying WHERE staying = c.identity)
            ORDER BY c.id, g.checkpoint_rank"""),
        {"study_id": study_id, "identities": [cell.identity for cell in cells]},
    )
    return [LeavingResult(*row) for row in rows]


def sightings(connection: sa.Connection, checkpoint_ids: Collection[str]) -> Sequence[sa.Row]:
    """Each location where one of the checkpoints was seen, with the time and the checkpoint's files."""
    seen = sa.select(t.checkpoint_locations, t.checkpoints.c.files).join_from(
        t.checkpoint_locations, t.checkpoints
    )
    return connection.execute(seen.where(t.checkpoints.c.id.in_(checkpoint_ids))).all()


def keep_cells(connection: sa.Connection, study_id: int, reasons: Mapping[int, str]) -> None:
    """While they are still in the grid, which has their names."""
    connection.execute(
        sa.text("""
            INSERT INTO cdtrack.set_aside_cells (study_id, cell_id, model, checkpoint, step, method, condition_id, reason)
            SELECT g.study_id, g.cell_id, g.model, g.checkpoint, g.step, g.method, series.condition_id, reason
            FROM unnest(CAST(:ids AS bigint[]), CAST(:reasons AS text[])) AS kept (cell_id, reason)
            JOIN cdtrack.study_cells g USING (cell_id) JOIN cdtrack.series ON series.id = g.series_id
            WHERE g.study_id = :study_id ORDER BY g.cell_id, g.checkpoint_rank
            ON CONFLICT DO NOTHING"""),
        {"study_id": study_id, "ids": list(reasons), "reasons": list(reasons.values())},
    )


def dropped_readings(connection: sa.Connection, study_id: int, model: str) -> frozenset[str]:
    """The readings of the tasks whose results on this model an edit of the study has set aside."""
    query = sa.text("""
        SELECT DISTINCT reading FROM cdtrack.set_aside_cells
        JOIN cdtrack.cells c ON c.id = cell_id JOIN cdtrack.inputs i ON i.id = c.input_id
        WHERE (study_id, model, reason) = (:study_id, :model, 'dropped') AND reading IS NOT NULL""")
    return frozenset(connection.scalars(query, {"study_id": study_id, "model": model}))


def forget_returned(connection: sa.Connection, study_id: int) -> None:
    returned = sa.select(t.study_cells.c.cell_id).filter_by(study_id=study_id)
    kept = t.set_aside_cells
    connection.execute(sa.delete(kept).where(kept.c.study_id == study_id, kept.c.cell_id.in_(returned)))


def keep_checkpoints(connection: sa.Connection, study_id: int, model: EarlierModel) -> None:
    run = {
        "study_id": study_id,
        "run": digest(checkpoints=sorted((c.label, c.id) for c in model.checkpoints)),
    }
    of_model = {"model": model.name, "origin": model.origin, "tokenizer_id": model.tokenizer_id}
    rows = [
        run
        | of_model
        | dict(zip(("blocks", "width"), model.size, strict=True))
        | {"checkpoint": c.label, "step": c.step, "checkpoint_id": c.id, "location": c.location}
        | {"is_abandoned": c.id in model.abandoned}
        for c in model.checkpoints
    ]
    connection.execute(sa.delete(t.former_checkpoints).filter_by(**run))
    connection.execute(insert(t.former_checkpoints), rows)


def former_models(connection: sa.Connection, study_id: int) -> list[EarlierModel]:
    """Newest first. They have no budgets: the cells that were set aside name those."""
    former = t.former_checkpoints
    rows = connection.execute(
        sa.select(former, t.checkpoints.c.files)
        .join_from(former, t.checkpoints)
        .where(former.c.study_id == study_id)
        .order_by(sa.func.max(former.c.created_at).over(partition_by=former.c.run).desc(), former.c.run)
    )
    return [_model(list(of_run)) for _, of_run in groupby(rows, key=lambda row: row.run)]


def _model(rows: list[sa.Row]) -> EarlierModel:
    return EarlierModel(
        rows[0].model,
        rows[0].origin,
        (rows[0].blocks, rows[0].width),
        rows[0].tokenizer_id,
        [Checkpoint(row.checkpoint, row.step, row.checkpoint_id, row.location) for row in rows],
        {row.checkpoint_id: row.files for row in rows},
        abandoned=frozenset(row.checkpoint_id for row in rows if row.is_abandoned),
    )
