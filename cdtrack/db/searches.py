"""Reading what a search decides by, and writing how far it has come."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import sqlalchemy as sa

from cdtrack.db.statement import execute
from cdtrack.domain.catalogue import METHOD_VERSION
from cdtrack.domain.cost import Sizes
from cdtrack.domain.plan import Axes, Budget, PlannedCell

# None of these is measured on test rows.
_RESULTS = sa.text("""
    SELECT identity, jsonb_build_object(
        'curve', (SELECT jsonb_build_object('value', search_accuracy, 'low', search_accuracy_low,
                                            'high', search_accuracy_high, 'chance', chance)
                  FROM cdtrack.behaviour_results WHERE cell_id = c.id),
        'mask', (SELECT jsonb_build_object('faithfulness', calibration_faithfulness, 'ceiling', calibration_ceiling,
                                           'recovered', coalesce(calibration_recovered, 0))
                 FROM cdtrack.task_results WHERE cell_id = c.id),
        'circuit', (SELECT jsonb_build_object(
            'clean', calibration_clean, 'empty', calibration_empty, 'is_fitted', is_fitted,
            'members', (SELECT members FROM cdtrack.circuit_masks WHERE cell_id = c.id AND is_best),
            'components', (SELECT jsonb_agg(jsonb_build_object(
                'name', component, 'site', site, 'layer', layer, 'head', head, 'in_circuit', in_circuit,
                'effect', calibration_effect, 'direct_effect', calibration_direct_effect,
                'target_effect', calibration_target_effect) ORDER BY position)
                FROM cdtrack.circuit_components WHERE cell_id = c.id))
            FROM cdtrack.circuit_results WHERE cell_id = c.id))
    FROM cdtrack.cells c WHERE identity = ANY(:identities) AND state = 'done'""")


def results(database: sa.Engine | sa.Connection, identities: Sequence[str]) -> dict[str, Any]:
    """Of the finished ones among these cells."""
    if isinstance(database, sa.Connection):
        return dict(database.execute(_RESULTS, {"identities": list(identities)}).all())
    return {row[0]: row[1] for row in execute(database, _RESULTS, identities=list(identities))}


def due(database: sa.Engine, study_id: int | None) -> Sequence[sa.Row]:
    """The searches whose awaited cells have ended, and not all by failing.

    Only the release that planned a search knows its rules.
    """
    query = """
        SELECT study_id, model, plan, updated_at FROM cdtrack.searches
        WHERE waits_for IS NOT NULL AND study_id = coalesce(:study_id, study_id) AND plan ->> 'release' = :release
          AND (SELECT bool_or(state = 'done') AND bool_and(state IN ('done', 'failed')) FROM cdtrack.cells WHERE identity = ANY(waits_for))"""
    return execute(database, query, study_id=study_id, release=version("cdtrack"))


def advance(
    database: sa.Engine,
    search: sa.Row,
    stage: str | None,
    awaited: Sequence[str],
    budgets: Sequence[Budget],
    series: Mapping[Axes, tuple[Budget, Sizes | None]],
    cells: Sequence[tuple[PlannedCell, Mapping[str, Any]]],
) -> None:
    """Adds those that the study lacks; each cell comes with its series' settings.

    Nothing happens if the search has changed since it was read, or while an enqueue is being written.
    """

    def of_cell(cell: PlannedCell, settings: Mapping[str, Any]) -> dict[str, Any]:
        columns = {name: value for name, value in cell._asdict().items() if name != "axes"}
        return columns | {
            "condition": asdict(cell.axes.condition),
            "settings": {**settings, **(cell.own_settings or {})},
        }

    new_series = [
        {
            "condition": asdict(axes.condition),
            "dtype": axes.dtype,
            "budget_id": budget.id,
            "sizes": sizes and asdict(sizes),
        }
        for axes, (budget, sizes) in series.items()
    ]
    execute(
        database,
        """SELECT cdtrack.advance_search(:study_id, :model, :read_at, :stage, CAST(:awaited AS text[]),
                  CAST(:budgets AS jsonb), CAST(:series AS jsonb), CAST(:cells AS jsonb), :method_version, :release)""",
        study_id=search.study_id,
        model=search.model,
        read_at=search.updated_at,
        stage=stage,
        awaited=list(awaited) or None,
        budgets=json.dumps([{"id": budget.id, "k": budget.k} for budget in budgets]),
        series=json.dumps(new_series),
        cells=json.dumps([of_cell(*pair) for pair in cells]),
        method_version=METHOD_VERSION,
        release=version("cdtrack"),
    )


def scored_checkpoints(connection: sa.Connection, study_id: int) -> set[str]:
    """The ids of the study's checkpoints that are in a curve."""
    query = sa.text("""
        SELECT DISTINCT checkpoint_id
        FROM cdtrack.study_checkpoints JOIN cdtrack.study_cells USING (study_id, model, checkpoint)
        WHERE study_id = :id AND series_id IN (SELECT id FROM cdtrack.series WHERE kind = 'behaviour')""")
    return set(connection.scalars(query, {"id": study_id}))


def passed_over(connection: sa.Connection, study_id: int, checkpoint_ids: Sequence[str]) -> set[str]:
    """Those of these checkpoints that the study has, with no cell at all."""
    query = sa.text("""
        SELECT checkpoint_id
        FROM cdtrack.study_checkpoints LEFT JOIN cdtrack.study_cells USING (study_id, model, checkpoint)
        WHERE study_id = :id AND checkpoint_id = ANY(:checkpoint_ids)
        GROUP BY checkpoint_id HAVING count(series_id) = 0""")
    return set(connection.scalars(query, {"id": study_id, "checkpoint_ids": list(checkpoint_ids)}))
