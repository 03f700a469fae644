"""A list of cells, and one cell's measures, controls and provenance."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import altair as alt
import sqlalchemy as sa
from psycopg import sql

from cdtrack.db import cells
from cdtrack.db.results import MEASURES, TASK_MEASURES
from cdtrack.db.statement import execute
from cdtrack.domain import axes
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.thresholds import Thresholds
from cdtrack.report import charts
from cdtrack.report.charts import KL, Log
from cdtrack.report.parts import Figure, View
from cdtrack.report.sections import where
from cdtrack.report.snapshot import Result, Row, StudyScope, snapshot
from cdtrack.report.task_charts import LOGIT_DIFF
from cdtrack.server import trail
from cdtrack.server.address import Parameters
from cdtrack.server.paging import Page

LISTED = """
    SELECT cell_status.*, r.k, r.selected, r.compared_occupancy, r.kl, r.kl_recovered, r.faithfulness, r.is_retracted, r.has_leak, count(*) OVER () AS total
    FROM cdtrack.cell_status
    LEFT JOIN (
        SELECT DISTINCT cell_id, k, round(hard_occupancy * k) AS selected, compared_occupancy, kl, kl_recovered, faithfulness,
               retracted IS NOT NULL AS is_retracted, leaked_examples > 0 AS has_leak
        FROM cdtrack.cell_results WHERE {scope}
    ) AS r USING (cell_id)
    WHERE {scope} AND {filters}
    ORDER BY {order}, model, series_id, checkpoint_rank, layer, method, objective, penalty, seed, cell_id
    {page}
"""

CIRCUITS = """
    SELECT checkpoint, cell_id, is_done, is_fitted, size, faithfulness, faithfulness_low, faithfulness_high
    FROM cdtrack.circuit_cells
    LEFT JOIN (
        SELECT DISTINCT cell_id, size, faithfulness, faithfulness_low, faithfulness_high FROM cdtrack.circuits WHERE {scope} AND is_best
    ) AS best USING (cell_id)
    WHERE {scope} AND (model, task) = ({model}, {task}) AND objective IS NULL
    ORDER BY checkpoint_rank
"""

TARGET = """
    SELECT checkpoint FROM cdtrack.study_checkpoints
    WHERE study_id = (SELECT id FROM cdtrack.studies WHERE name = {study}) AND model = {model}
      AND checkpoint_id = (SELECT target_id FROM cdtrack.cells WHERE id = {cell})
    ORDER BY checkpoint_rank DESC
"""

CONTROL = "SELECT * FROM cdtrack.transfer_controls WHERE {scope} AND cell_id = {cell} AND is_done"

PLACE = (
    "SELECT * FROM cdtrack.cell_status WHERE {scope} AND cell_id = {cell} ORDER BY series_id, checkpoint_rank"
)
RESULT = "SELECT * FROM cdtrack.cell_results WHERE {scope} AND cell_id = {cell} ORDER BY series_id, checkpoint_rank"

COMPONENTS = """
    SELECT * FROM (
        SELECT DISTINCT ON (position) * FROM cdtrack.components WHERE {scope} AND cell_id = {cell} AND effect IS NOT NULL
    ) AS measured
    ORDER BY greatest(abs(effect), abs(direct_effect)) DESC, position
"""

CONTROLS = """
    SELECT DISTINCT control.*
    FROM cdtrack.cell_results, LATERAL (VALUES
        (1, 'This mask', kl, kl_low, kl_high),
        (2, 'Its gates rounded to 0 or 1', kl_hard, NULL, NULL),
        (3, 'Closed concepts at their means', kl_centred, NULL, NULL),
        (4, 'The same with shuffled gates', kl_shuffled, NULL, NULL),
        (5, 'All gates open', kl_full, NULL, NULL),
        (6, 'All gates closed', kl_closed, NULL, NULL),
        (7, 'The mean activation', kl_mean, kl_mean_low, kl_mean_high),
        (8, 'Zero', kl_zero, NULL, NULL)
    ) AS control (place, replacement, kl, kl_low, kl_high)
    WHERE {scope} AND cell_id = {cell} AND control.kl IS NOT NULL
    ORDER BY place
"""

TASK_CONTROLS = """
    SELECT DISTINCT control.*
    FROM cdtrack.cell_results, LATERAL (VALUES
        (1, 'The untouched model', logit_diff_clean),
        (2, 'All gates open', logit_diff_full),
        (3, 'This mask', logit_diff),
        (4, 'Only its concepts ablated', logit_diff_removed),
        (5, 'All gates closed', logit_diff_closed),
        (6, 'The site ablated', logit_diff_ablated)
    ) AS control (place, replacement, logit_diff)
    WHERE {scope} AND cell_id = {cell} AND control.logit_diff IS NOT NULL
    ORDER BY place
"""

_MEANINGS = """SELECT attname::text, col_description(attrelid, attnum) FROM pg_attribute
               WHERE attrelid = 'cdtrack.cell_results'::regclass AND attnum > 0"""
# The form's menus, in its order, with their labels.
FILTERS = {
    "model": "Model", "task": "Task", "kind": "Kind", "checkpoint": "Checkpoint", "site": "Site", "positions": "Positions",
    "layer": "Layer", "series_k": "K", "method": "Method", "objective": "Objective", "penalty": "Penalty", "seed": "Seed",
    "state": "State",
}  # fmt: skip
_WHOLES = ("layer", "seed", "series_k", "series_id", "condition_id")
SORTS = {
    "place": "model",
    "faithfulness": "r.faithfulness DESC NULLS LAST",
    "KL recovered": "r.kl_recovered DESC NULLS LAST",
    "KL": "r.kl NULLS LAST",
    "occupancy": "r.compared_occupancy NULLS LAST",
    "cell": "cell_id",
}
_COLUMNS = {name: name for name in (*FILTERS, *_WHOLES)} | {"task": f"coalesce(task, '{axes.PLAIN_TEXT}')"}
OPTIONS = f"""
    SELECT {", ".join(f"array_agg(DISTINCT {_COLUMNS[name]}) AS {name}" for name in FILTERS if name != "checkpoint")},
           ARRAY(SELECT checkpoint FROM cdtrack.cell_status WHERE {{scope}} GROUP BY 1 ORDER BY min(checkpoint_rank), 1) AS checkpoint
    FROM cdtrack.cell_status WHERE {{scope}}
"""


def listed(database: sa.Engine, thresholds: Thresholds, parameters: Parameters) -> dict[str, Any]:
    readers: dict[str, Callable[[str], Any]] = dict.fromkeys(FILTERS, parameters.text)
    readers |= dict.fromkeys(_WHOLES, parameters.whole) | {"penalty": parameters.number}
    filters = {name: read(name) for name, read in readers.items() if name in parameters}
    tests = [sql.SQL(_COLUMNS[name] + " = {}").format(value) for name, value in filters.items()]
    sort = parameters.choice("sort", list(SORTS))
    with snapshot(database, parameters.text("study"), thresholds) as scope:
        page = Page.of(
            scope,
            parameters,
            LISTED,
            filters=sql.SQL(" AND ").join(tests) if tests else sql.SQL("true"),
            order=sql.SQL(SORTS[sort]),
        )
        if page.total == 1 and "from_mark" in parameters:
            return {"redirect": ("cell", {"study": scope.study, "cell": page.result.rows[0]["cell_id"]})}
        (present,) = scope.query(OPTIONS).rows
    # With the address's own value, even if no cell has it.
    options = {
        name: [
            value for value in dict.fromkeys([*(present[name] or ()), filters.get(name)]) if value is not None
        ]
        for name in FILTERS
    }
    menus = [
        (name, label, options[name])
        for name, label in FILTERS.items()
        if len(options[name]) > 1 or name in filters
    ]
    return {
        "study": scope.study,
        "filters": filters,
        "menus": menus,
        "sort": sort,
        "sorts": list(SORTS),
        "page": page,
    }


@contextmanager
def opened(
    database: sa.Engine, thresholds: Thresholds, parameters: Parameters
) -> Iterator[tuple[StudyScope, Row, Row | None]]:
    """The address's cell under its study's names, and its result. Without a study, that is the oldest that has it."""
    cell = parameters.whole("cell")
    if not (study := parameters.text("study", "") or cells.coordinates(database, cell)["study"]):
        raise CdtrackError(f"No study has cell {cell} any more. `cdtrack show {cell}` still shows it.")
    with snapshot(database, study, thresholds) as scope:
        if not (places := scope.query(PLACE, cell=cell).rows):
            raise CdtrackError(f"{study} has no cell {cell}.")
        yield scope, places[0], next(iter(scope.query(RESULT, cell=cell).rows), None)


def detail(database: sa.Engine, thresholds: Thresholds, parameters: Parameters) -> dict[str, Any]:
    with opened(database, thresholds, parameters) as (scope, place, result):
        cell = place["cell_id"]
        controls = scope.query(TASK_CONTROLS if place["task"] else CONTROLS, cell=cell)
        components = scope.query(COMPONENTS, cell=cell)
        circuits = scope.query(CIRCUITS, model=place["model"], task=place["task"] or "")
        tiles = (
            scope.query(where.COMPONENTS).where(
                cell_id=cell, task=place["task"], checkpoint=place["checkpoint"]
            )
            if components.rows
            else components
        )
        target = scope.query(TARGET, model=place["model"], cell=cell).values("checkpoint")
        is_control = place["untrained_seed"] is not None and bool(scope.query(CONTROL, cell=cell).rows)
        steps = trail.of(scope, place)
    provenance, stored = cells.provenance(database, cell), cells.result(database, cell)
    if stored:
        names = ("site", "k", "rank", "iterations", "converged", "train_nmse", "engine", "mlflow_run_id")
        provenance |= {name: getattr(stored, name) for name in names}
    of_whole_model = cells.table_measures(database, cell)
    meanings = {name: meaning for name, meaning in execute(database, _MEANINGS)}  # noqa: C416 - rows are no pairs to mypy
    return {
        "study": scope.study,
        "place": place,
        "result": result,
        "trail": steps,
        "is_control": is_control,
        "target": target[0] if target else "the last checkpoint",
        "circuits": circuits,
        "circuit": next(iter(circuits.where(cell_id=cell).rows), None),
        "map": where.map_of(tiles, []) if tiles.rows else None,
        # From the table, since the view hides those of a retracted result.
        "measures": [
            (name, getattr(stored, name), meanings[name])
            for name in (*TASK_MEASURES, *MEASURES)
            if stored and getattr(stored, name) is not None
        ],
        "of_whole_model": of_whole_model,
        "components": components.rows,
        "controls": Figure(
            "The mask beside its controls",
            controls,
            [(_task_controls if place["task"] else _controls)(controls)],
        ),
        "provenance": {
            name: value
            for name, value in provenance.items()
            if value is not None and name not in ("state", "error")
        },
        "attempts": cells.attempts(database, cell),
    }


def _task_controls(controls: Result) -> View:
    bars = (
        charts.base()
        .mark_bar(color=charts.BLUE)
        .encode(
            x=alt.X("logit_diff:Q", title=LOGIT_DIFF.title),
            y=charts.changed(charts.rows("replacement"), sort=controls.values("replacement")),
            tooltip=charts.tips("replacement", LOGIT_DIFF),
        )
    )
    return View(
        bars.properties(width=640, height=alt.Step(24)),
        "The task's score on the test rows, with each of these.",
    )


def _controls(controls: Result) -> View:
    log = Log.over(controls, "kl", "kl_low", "kl_high")
    line = (
        alt.Chart()
        .transform_calculate(**log.lift(x="kl", low="kl_low", high="kl_high"))
        .encode(
            y=charts.changed(charts.rows("replacement"), sort=controls.values("replacement")),
            tooltip=charts.tips("replacement", KL, *charts.interval(KL)),
        )
    )
    layers = (
        line.mark_rule(strokeWidth=7, color=charts.BLUE, opacity=0.25).encode(
            x=alt.X(**log.position("low", KL.title)), x2=alt.X2("high")
        ),
        line.mark_point(filled=True, size=70, color=charts.BLUE, opacity=1).encode(
            x=alt.X(**log.position("x", KL.title))
        ),
    )
    return View(
        alt.layer(*layers, data=charts.ROWS).properties(width=640, height=alt.Step(24)),
        "How far the prediction moves when each of these replaces the activation. Bars are 95% intervals."
        + log.note,
    )
