"""Reading how a study and its cells stand, before it is written again."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import sqlalchemy as sa

from cdtrack.db import set_aside
from cdtrack.db import tables as t
from cdtrack.domain.cells import Where
from cdtrack.domain.plan import (
    Budget,
    Checkpoint,
    Condition,
    EarlierBudget,
    EarlierModel,
    Input,
    PlannedCell,
    Remains,
)


@dataclass(frozen=True)
class Earlier:
    """A study as the database has it."""

    id: int
    owner: str
    owner_role: str
    same_role: bool
    priority: int
    definition: dict[str, Any]
    sources: list[str]
    models: list[EarlierModel]  # those that it has, and then its former ones
    tasks: dict[str, str]  # each one's content
    former_budgets: list[EarlierBudget]  # of the cells that it has set aside, newest first
    has_first_defaults: bool


def name_of(connection: sa.Connection, study_id: int) -> str | None:
    return connection.scalar(sa.select(t.studies.c.name).filter_by(id=study_id))


def earlier(connection: sa.Connection, name: str) -> Earlier | None:
    same_role = (t.studies.c.owner_role == sa.func.current_user()).label("same_role")
    study = connection.execute(sa.select(t.studies, same_role).where(t.studies.c.name == name)).first()
    if study is None:
        return None
    models = connection.execute(
        sa.select(t.study_models).filter_by(study_id=study.id).order_by("model")
    ).all()
    tasks = sa.select(t.study_tasks.c.task, t.study_tasks.c.content).filter_by(study_id=study.id)
    contents: dict[str, str] = dict(connection.execute(tasks).all())
    former_budgets = sa.text("""
        SELECT budget_id FROM cdtrack.set_aside_cells JOIN cdtrack.cells ON id = cell_id
        WHERE study_id = :id AND budget_id IS NOT NULL GROUP BY budget_id ORDER BY max(created_at) DESC""")
    return Earlier(
        study.id,
        study.owner,
        study.owner_role,
        study.same_role,
        study.priority,
        study.definition,
        study.samples,
        [
            *(_earlier_model(connection, model, contents) for model in models),
            *set_aside.former_models(connection, study.id),
        ],
        contents,
        [
            _earlier_budget(connection, id_)
            for id_ in connection.scalars(former_budgets, {"id": study.id}).all()
        ],
        study.has_first_defaults,
    )


def _earlier_model(connection: sa.Connection, model: sa.Row, contents: dict[str, str]) -> EarlierModel:
    """`contents` has the content of each of the study's tasks."""
    listed = [
        sa.select(
            table.c.checkpoint, table.c.step, table.c.checkpoint_id, table.c.location, t.checkpoints.c.files
        )
        .join_from(table, t.checkpoints)
        .where(table.c.study_id == model.study_id, table.c.model == model.model)
        for table in (t.study_checkpoints, t.missed_checkpoints)
    ]
    checkpoints = connection.execute(sa.union_all(*listed)).all()
    parts = [t.conditions.c[field.name] for field in fields(Condition)]
    query = sa.select(t.series.c.budget_id, t.series.c.bos, *parts).join_from(t.series, t.conditions)
    query = query.where(
        t.series.c.study_id == model.study_id, t.series.c.model == model.model, ~t.series.c.is_searched
    )
    series = connection.execute(query.order_by(t.series.c.id)).all()
    return EarlierModel(
        model.model,
        model.origin,
        (model.blocks, model.width),
        model.tokenizer_id,
        [Checkpoint(*row[:-1]) for row in checkpoints],
        {row.checkpoint_id: row.files for row in checkpoints},
        {
            Condition.of(row._mapping): _earlier_budget(connection, row.budget_id)
            for row in series
            if row.budget_id
        },
        is_current=True,
        bos={contents[row.task]: row.bos for row in series if row.task in contents},
        dropped_readings=set_aside.dropped_readings(connection, model.study_id, model.model),
    )


def _earlier_budget(connection: sa.Connection, budget_id: str) -> EarlierBudget:
    budget = connection.execute(sa.select(t.budgets).where(t.budgets.c.id == budget_id)).one()
    columns = [t.inputs.c[field.name] for field in fields(Input)]
    pinned = connection.execute(sa.select(*columns).where(t.inputs.c.id == budget.input_id)).first()
    return EarlierBudget(
        replace(Budget.of(budget._mapping), k=None) if pinned else Budget(k=budget.k),
        Input(*pinned) if pinned else None,
        budget.k is not None,
    )


def in_use(connection: sa.Connection, checkpoint_ids: Collection[str]) -> set[str]:
    cells = t.cells.c
    running = sa.select(cells.target_id).where(
        cells.state == "running",
        cells.lease_ends_at > sa.func.clock_timestamp(),
        cells.target_id.in_(checkpoint_ids),
    )
    return set(connection.scalars(running))


def remains(connection: sa.Connection, budget: Budget | None, checkpoint_ids: set[str]) -> Remains:
    # First: what stops running after this is seen as done below, or is looked at again.
    running = in_use(connection, checkpoint_ids)
    cells, fitted = t.cells.c, t.dictionaries.c
    done = sa.select(cells.identity).where(
        cells.state == "done", cells.budget_id == (budget and budget.id), cells.target_id.in_(checkpoint_ids)
    )
    if budget is None:
        return Remains(set(connection.scalars(done)), set(), running)
    k = budget.k or sa.select(t.budgets.c.k).where(t.budgets.c.id == budget.id).scalar_subquery()
    stored = connection.execute(
        sa.select(t.dictionaries).where(fitted.k == k, fitted.checkpoint_id.in_(checkpoint_ids))
    )
    dictionaries = {(row.input_id, row.checkpoint_id, Where.of(row._mapping), row.method) for row in stored}
    return Remains(set(connection.scalars(done)), dictionaries, running)


def ended(connection: sa.Connection, cells: Sequence[PlannedCell]) -> set[str]:
    """The identities of those that are done or have failed."""
    query = sa.text(
        "SELECT identity FROM cdtrack.cells WHERE identity = ANY(:identities) AND state IN ('done', 'failed')"
    )
    return set(connection.scalars(query, {"identities": [cell.identity for cell in cells]}))


def survey(
    connection: sa.Connection, name: str, cells: Sequence[PlannedCell]
) -> tuple[dict[str, Counter[str]], int]:
    """Each model's count of cells by state, or as new or held; and how many others the study has now."""
    given = {"name": name, "identities": [c.identity for c in cells], "models": [c.model for c in cells]}
    counts = sa.text("""
        WITH held AS (
            SELECT DISTINCT cell_id FROM cdtrack.study_cells g JOIN cdtrack.studies s ON s.id = g.study_id
            WHERE s.name = :name AND steering <> 'wanted'
        )
        SELECT model, CASE WHEN state <> 'done' AND cell_id IS NOT NULL THEN 'held' ELSE coalesce(state, 'new') END,
               count(*)
        FROM unnest(CAST(:identities AS text[]), CAST(:models AS text[])) AS wanted (identity, model)
        LEFT JOIN cdtrack.cells c USING (identity) LEFT JOIN held ON cell_id = c.id
        GROUP BY 1, 2""")
    states: dict[str, Counter[str]] = defaultdict(Counter)
    for model, state, count in connection.execute(counts, given):
        states[model][state] = count
    dropped = sa.text("""
        SELECT count(*) FROM (
            SELECT c.identity FROM cdtrack.studies s
            JOIN cdtrack.study_cells g ON g.study_id = s.id JOIN cdtrack.cells c ON c.id = g.cell_id
            WHERE s.name = :name
            EXCEPT SELECT unnest(CAST(:identities AS text[]))
        ) AS others""")
    return states, connection.scalar(dropped, given)
