"""Writing a planned study: what it defines, its names and its cells."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from operator import attrgetter
from typing import Any, cast

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, insert

from cdtrack.db import control, set_aside
from cdtrack.db import tables as t
from cdtrack.domain.catalogue import METHOD_VERSION, TRANSFER
from cdtrack.domain.plan import (
    Axes,
    Checkpoint,
    Dataset,
    PlannedCell,
    PlannedSearch,
    PlannedSeries,
    PlannedStudy,
)


def save(connection: sa.Connection, study: PlannedStudy, keep_pause: bool = False) -> int:
    """Gives the study's id. With `keep_pause`, the cells that are new to a paused study are paused."""
    sample, series = study.sample, study.series
    by_seed = sample.datasets, *(task.datasets for task in study.tasks)
    datasets = {dataset.id: dataset for of_seeds in by_seed for dataset in of_seeds.values()}
    datasets |= {task.of_curve.id: task.of_curve for task in study.tasks}
    with_inputs = [*series, *(pattern for search in study.searches for pattern in search.patterns)]
    used = {
        given.dataset_id
        for planned in with_inputs
        for given in (*planned.fit_inputs, *planned.inputs.values())
    }
    for dataset in (datasets[dataset_id] for dataset_id in sorted(used)):
        _define_dataset(connection, dataset)
    # A model is named once, by its first series of concepts if it has one.
    by_model: dict[str, PlannedSeries] = {}
    for planned in sorted(series, key=lambda planned: (planned.is_searched, not planned.budget)):
        by_model.setdefault(planned.model.name, planned)
    with_transfer = {cell.model for cell in study.cells if cell.objective == TRANSFER}
    with_transfer |= {search.model for search in study.searches if search.patterns}
    for planned in by_model.values():
        _define_model(connection, planned, planned.model.name in with_transfer)
    for planned in with_inputs:
        _define_inputs(connection, planned, datasets)

    row = {"owner": study.owner, "owner_role": sa.func.current_user(), "priority": study.priority}
    row |= {
        "definition": study.definition,
        "unpooled_methods": study.unpooled_methods,
        "samples": sample.sources,
        "has_first_defaults": study.has_first_defaults,
        "updated_at": sa.func.clock_timestamp(),
    }
    upsert = (
        insert(t.studies)
        .values(name=study.name, **row)
        .on_conflict_do_update(index_elements=["name"], set_=row)
    )
    study_id = connection.execute(upsert.returning(t.studies.c.id)).scalar_one()

    # The grid is written anew. What was paused or cancelled in it stays so.
    grid_before = sa.select(t.study_cells.c.cell_id, t.study_cells.c.steering).where(
        t.study_cells.c.study_id == study_id
    )
    before = dict(connection.execute(grid_before).all())
    is_paused = keep_pause and connection.scalar(sa.select(t.studies.c.paused).filter_by(id=study_id))
    connection.execute(sa.delete(t.study_models).where(t.study_models.c.study_id == study_id))
    connection.execute(sa.delete(t.study_tasks).filter_by(study_id=study_id))
    named = [
        {
            "study_id": study_id,
            "task": task.name,
            "content": task.content,
            "has_foil": task.has_foil,
            "fit_on": task.fit_on,
            "blind_accuracy": task.blind_accuracy,
        }
        for task in study.tasks
    ]
    _add(connection, t.study_tasks, named)
    for planned in by_model.values():
        _name_model(connection, study_id, planned)
    for search in study.searches:
        _open_search(connection, study_id, search, [p for p in with_inputs if p.model.name == search.model])
    now = _place_cells(connection, study_id, study, _name_series(connection, study_id, series), before)
    if is_paused:
        added = sa.update(t.study_cells).filter_by(study_id=study_id).values(steering="paused")
        connection.execute(
            added.where(
                t.study_cells.c.cell_id == sa.any_(sa.literal(list({*now} - {*before}), ARRAY(sa.BigInteger)))
            )
        )
    has_deleted = not all(checkpoint.files for planned in series for checkpoint in planned.model.checkpoints)
    if has_deleted or any(None not in method.ids for planned in series for method in planned.methods):
        _mark_holes(connection, study_id)
    set_aside.forget_returned(connection, study_id)
    control.take_from_trash(connection, study_id)
    control.refresh_priorities(connection, list({*before, *now}))
    return study_id


def _add(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> int:
    """Inserts the rows that are missing, and counts them."""
    if not rows:
        return 0
    return len(
        connection.execute(insert(table).on_conflict_do_nothing().returning(*table.primary_key), rows).all()
    )


def _define_dataset(connection: sa.Connection, dataset: Dataset) -> None:
    if _add(connection, t.datasets, [{"id": dataset.id}]):
        _add(connection, t.passages, [{"dataset_id": dataset.id, **asdict(p)} for p in dataset.passages])
        rows = [
            {"dataset_id": dataset.id, "split": passage.split, "position": passage.position}
            | {
                name: getattr(row, name)
                for name in ("prompt", "answer", "foil", "suffix", "answer_list", "foil_list")
            }
            for passage, row in zip(dataset.passages, dataset.rows, strict=False)
        ]
        _add(connection, t.task_rows, rows)


def _define_inputs(
    connection: sa.Connection, planned: PlannedSeries, datasets: Mapping[str, Dataset]
) -> None:
    for given in (*planned.fit_inputs, *planned.inputs.values()):
        if (
            _add(connection, t.inputs, [{"id": given.id, "is_scoring_checked": True, **asdict(given)}])
            and given.reading
            and planned.reading
        ):
            dataset = datasets[given.dataset_id]
            examples = [
                {"input_id": given.id, "split": passage.split, "position": passage.position} | vars(example)
                for passage, example in zip(
                    dataset.passages, planned.reading.of_dataset(dataset), strict=True
                )
            ]
            _add(connection, t.task_examples, examples)
    budgets = {
        budget.id: budget
        for budget in (planned.budget, *(method.budget for method in planned.methods))
        if budget
    }
    _add(connection, t.budgets, [{"id": key, **asdict(budget)} for key, budget in budgets.items()])


def _define_model(connection: sa.Connection, planned: PlannedSeries, has_transfer: bool) -> None:
    tokenizer = planned.tokenizer
    if _add(connection, t.tokenizers, [{"id": tokenizer.id}]):
        files = [
            {"tokenizer_id": tokenizer.id, "name": name, "content": data}
            for name, data in tokenizer.files.items()
        ]
        _add(connection, t.tokenizer_files, files)
    seen = [checkpoint for checkpoint in planned.model.checkpoints if checkpoint.files]
    bases = {adapter.base.id: adapter.base for adapter in seen if adapter.base}
    seen = [*bases.values(), *seen, *(planned.model.untrained if has_transfer else ())]
    rows = [
        {"id": c.id, "files": c.files, "base_id": c.base and c.base.id, "untrained_seed": c.untrained_seed}
        for c in seen
    ]
    _add(connection, t.checkpoints, rows)
    locations = [{"checkpoint_id": c.id, "location": c.location, "host": c.host} for c in seen]
    _add(connection, t.checkpoint_locations, locations)


def _name_model(connection: sa.Connection, study_id: int, planned: PlannedSeries) -> None:
    model, key = planned.model, {"study_id": study_id, "model": planned.model.name}
    connection.execute(
        insert(t.study_models).values(
            **key,
            kind=model.shape.kind,
            family=model.family,
            replicate_of=model.replicate_of,
            origin=model.origin,
            blocks=model.shape.blocks,
            width=model.shape.width,
            tokenizer_id=planned.tokenizer.id,
            budget_id=planned.budget and planned.budget.id,
        )
    )

    def row(checkpoint: Checkpoint) -> dict[str, Any]:
        return key | {
            "checkpoint": checkpoint.label,
            "step": checkpoint.step,
            "checkpoint_id": checkpoint.id,
            "location": checkpoint.location,
        }

    ranked = [
        row(checkpoint) | {"checkpoint_rank": rank, "tokens_seen": checkpoint.tokens_seen}
        for rank, checkpoint in enumerate(model.checkpoints)
    ]
    _add(connection, t.study_checkpoints, ranked)
    _add(connection, t.missed_checkpoints, [row(checkpoint) for checkpoint in planned.missed])


def _open_search(
    connection: sa.Connection, study_id: int, search: PlannedSearch, series: Sequence[PlannedSeries]
) -> None:
    key = {"study_id": study_id, "model": search.model}
    connection.execute(
        insert(t.searches).values(**key, plan=search.plan, stage=search.stage, waits_for=search.waits_for)
    )
    input_ids = {given.id for planned in series for given in planned.inputs.values()}
    needs = [{"input_id": input_id, "checkpoint_id": None} for input_id in sorted(input_ids)]
    needs += [{"input_id": None, "checkpoint_id": c.id} for c in series[0].model.untrained if search.patterns]
    connection.execute(insert(t.search_needs), [key | need for need in needs])


def _name_series(
    connection: sa.Connection, study_id: int, series: Sequence[PlannedSeries]
) -> dict[tuple[str, Axes], int]:
    """Their ids. One that the study had before keeps its id."""
    ids = {}
    for planned in series:
        condition = asdict(planned.axes.condition)
        _add(connection, t.conditions, [condition])
        condition_id = connection.scalar(sa.select(t.conditions.c.id).filter_by(**condition))
        key = {"study_id": study_id, "model": planned.model.name, "condition_id": condition_id}
        rest = {
            "dtype": planned.axes.dtype,
            "budget_id": planned.budget and planned.budget.id,
            "sizes": planned.sizes and asdict(planned.sizes),
            "is_searched": planned.is_searched,
            "bos": planned.bos,
        }
        upsert = (
            insert(t.series)
            .values(**key, **rest, kind=planned.kind)
            .on_conflict_do_update(index_elements=list(key), set_=rest)
        )
        ids[planned.model.name, planned.axes] = connection.execute(
            upsert.returning(t.series.c.id)
        ).scalar_one()
    connection.execute(
        sa.delete(t.series).where(t.series.c.study_id == study_id, t.series.c.id.not_in(ids.values()))
    )
    return ids


def _place_cells(
    connection: sa.Connection,
    study_id: int,
    study: PlannedStudy,
    series_ids: Mapping[tuple[str, Axes], int],
    before: dict[int, str],
) -> Sequence[int]:
    """Adds the cells that the database lacks, and writes the grid. Gives the ids of its cells.

    A worker's few cells go through `advance_search` instead. A study's may be too many for one JSON value, and a
    function with the owner's rights must not read its caller's temporary table.
    """
    connection.exec_driver_sql("""
        CREATE TEMPORARY TABLE planned (
            place serial, identity text, group_key text, input_id text, budget_id text, checkpoint_id text,
            target_id text, layer integer, method_id text, objective text, penalty double precision, model text, method text,
            checkpoint text, seed integer, checkpoint_rank integer, layer_rank integer, step bigint, kind text,
            series_id bigint, own_settings jsonb
        ) ON COMMIT DROP""")
    driver = cast(psycopg.Connection, connection.connection.driver_connection)
    columns = [name for name in PlannedCell._fields if name not in ("axes", "own_settings")]
    values_of = attrgetter(*columns)
    with driver.cursor().copy(
        f"COPY planned ({', '.join(columns)}, series_id, own_settings) FROM STDIN".encode()
    ) as copy:
        for cell in study.cells:
            copy.write_row(
                (
                    *values_of(cell),
                    series_ids[cell.model, cell.axes],
                    json.dumps(cell.own_settings) if cell.own_settings else "{}",
                )
            )
    connection.exec_driver_sql("ANALYZE planned")
    settings = {series_ids[series.model.name, series.axes]: series.settings for series in study.series}
    connection.execute(
        sa.text("""
            INSERT INTO cdtrack.cells (identity, group_key, input_id, budget_id, checkpoint_id, target_id, layer,
                                       method, objective, penalty, settings, method_version, priority, release, kind)
            SELECT identity, group_key, input_id, budget_id, checkpoint_id, target_id, layer,
                   method_id, objective, penalty, (:settings -> series_id::text) || own_settings, :version, :priority, :release, kind
            FROM planned p WHERE NOT EXISTS (SELECT FROM cdtrack.cells c WHERE c.identity = p.identity)
            ORDER BY place
            ON CONFLICT (identity) DO NOTHING""").bindparams(sa.bindparam("settings", type_=JSONB)),
        {
            "settings": settings,
            "release": version("cdtrack"),
            "version": METHOD_VERSION,
            "priority": study.priority,
        },
    )
    placed = sa.text("""
        INSERT INTO cdtrack.study_cells (study_id, model, checkpoint, layer, method, objective, penalty, seed,
                                         checkpoint_rank, layer_rank, step, series_id, cell_id, steering, untrained_seed)
        SELECT :study_id, model, checkpoint, p.layer, p.method, p.objective, p.penalty, seed,
               checkpoint_rank, layer_rank, step, series_id, c.id, coalesce(steering, 'wanted'),
               (own_settings ->> 'untrained')::integer
        FROM planned p
        JOIN cdtrack.cells c USING (identity)
        LEFT JOIN unnest(CAST(:ids AS bigint[]), CAST(:steerings AS text[])) AS before (id, steering) USING (id)
        RETURNING cell_id""")
    return connection.scalars(
        placed, {"study_id": study_id, "ids": list(before), "steerings": list(before.values())}
    ).all()


def _mark_holes(connection: sa.Connection, study_id: int) -> None:
    """A checkpoint that is deleted, or has no saved dictionary, lacks some cells. Without their rows, the views would take what is left for whole."""
    holes = sa.text("""
        WITH grid AS (
            SELECT * FROM cdtrack.study_cells
            WHERE study_id = :study_id AND series_id IN (SELECT id FROM cdtrack.series WHERE NOT is_searched)
        )
        INSERT INTO cdtrack.study_cells (study_id, model, checkpoint, checkpoint_rank, step, layer, layer_rank,
                                         method, objective, penalty, seed, series_id)
        SELECT study_id, model, checkpoint, checkpoint_rank, step, layer, layer_rank, method, objective, penalty, seed, series_id
        FROM cdtrack.study_checkpoints
        JOIN (SELECT DISTINCT model, series_id, method, layer, layer_rank FROM grid) AS layers USING (model)
        JOIN (SELECT DISTINCT series_id, method, objective, penalty, seed FROM grid) AS others USING (series_id, method)
        WHERE study_id = :study_id
        ON CONFLICT DO NOTHING""")
    connection.execute(holes, {"study_id": study_id})
