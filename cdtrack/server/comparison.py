"""Runs, sizes or studies in one chart."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import altair as alt
import sqlalchemy as sa

from cdtrack.db import warnings
from cdtrack.db.statement import execute
from cdtrack.domain import axes
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.thresholds import DEFAULTS, Thresholds
from cdtrack.report import charts, step_charts
from cdtrack.report.charts import KL, KL_MEAN, RECOVERED, Log, Measure, Share
from cdtrack.report.parts import Figure, View
from cdtrack.report.plots import usual_penalty
from cdtrack.report.sections import when
from cdtrack.report.snapshot import Result, Row, snapshot
from cdtrack.server.address import Parameters

MOST_STUDIES = 12

POINTS = """
    WITH cells AS (
        SELECT p.*, r.tokens_seen, r.faithfulness, p.kl_recovered IS NOT NULL AS has_effect,
               max(layer_rank) OVER (PARTITION BY series_id) AS last_layer
        FROM cdtrack.planned_results p
        LEFT JOIN (
            SELECT DISTINCT series_id, checkpoint_rank, cell_id, tokens_seen, faithfulness
            FROM cdtrack.cell_results WHERE study = ANY({studies})
        ) AS r USING (series_id, checkpoint_rank, cell_id)
        -- A search chooses its sites and penalties anew for each run, so they do not compare.
        WHERE study = ANY({studies}) AND series_id IN (SELECT id FROM cdtrack.series WHERE NOT is_searched)
    )
    SELECT study, model, series_id, condition_id, task, dtype, objective, method, penalty, layers,
           CASE WHEN layers <> 'median of all' THEN min(layer) END AS layer,
           checkpoint, checkpoint_rank + 1 AS place, step, max(tokens_seen) AS tokens_seen, count(*) AS n,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl_recovered) AS kl_recovered,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY compared_occupancy) FILTER (WHERE has_effect) AS occupancy,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl) FILTER (WHERE has_effect) AS kl,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl_mean) AS kl_mean,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY faithfulness) AS faithfulness
    FROM cells
    JOIN LATERAL (VALUES (1, 'median of all', layer_rank), (2, 'first', 0), (3, 'middle', last_layer / 2), (4, 'last', last_layer))
         AS chosen (depth, layers, rank) ON rank = layer_rank
    GROUP BY study, model, series_id, condition_id, task, dtype, objective, method, penalty, depth, layers,
             checkpoint, checkpoint_rank, step
    HAVING count(kl) = count(*)
    ORDER BY task NULLS FIRST, objective = 'task' DESC, objective = 'downstream' DESC, objective, method = 'svd' DESC, method, penalty, depth,
             study, model, series_id, checkpoint_rank
"""

_ACROSS = (
    Measure("step", "Training step", ",d"),
    Measure("tokens_seen", "Tokens seen", "~s"),
    Measure("place", "Checkpoint's place", "d"),
)
_MEASURES = (
    RECOVERED, Measure("occupancy", "Occupancy", ".1%"), KL, KL_MEAN,
    Measure("faithfulness", "Faithfulness", ".1%"),
)  # fmt: skip


def page(database: sa.Engine, thresholds: Thresholds, parameters: Parameters) -> dict[str, Any]:
    known = [row.name for row in execute(database, "SELECT name FROM cdtrack.studies ORDER BY name")]
    chosen = list(dict.fromkeys(parameters.texts("study")))
    if unknown := [name for name in chosen if name not in known]:
        raise CdtrackError(f"There is no study called {unknown[0]!r}.")
    if len(chosen) > MOST_STUDIES:
        raise CdtrackError(f"One chart takes at most {MOST_STUDIES} studies. Choose fewer.")
    return {"known": known, "chosen": chosen}


def chart(database: sa.Engine, studies: Sequence[str], thresholds: Thresholds = DEFAULTS) -> dict[str, Any]:
    with snapshot(database, studies[0]) as scope:
        points = scope.query(POINTS, studies=list(studies))
        curves = scope.query(when.CURVES, studies=list(studies), min_accuracy=thresholds.min_accuracy)
        conditions = {
            row["id"]: axes.of_condition(row) for row in scope.query("TABLE cdtrack.conditions").rows
        }
    with database.connect() as connection:
        doubts = warnings.of_studies(connection, studies, warnings.BESIDE_RESULTS)

    def run(row: Row, *further: str) -> str:
        return " · ".join([*[row["study"]] * (len(studies) > 1), row["model"], *further])

    def named(row: Row) -> Row:
        further = axes.unusual_axes(row | conditions[row["condition_id"]])
        return {"run": run(row, *further), "on": row["task"] or axes.PLAIN_TEXT, "λ": str(row["penalty"])}

    points = _with_own_penalties(points.mapped(named))
    views = [
        _lines(points, measure, axis, is_log)
        for measure, axis in product(_MEASURES, _ACROSS)
        if points.values(measure.column) and points.values(axis.column)
        for is_log in step_charts.scales(points.distinct(axis.column))
    ]
    drawn = {*points.values("study"), *curves.values("study")}
    return {
        "behaviour": replace(
            when.figure(curves.mapped(lambda row: {"run": run(row)}), "run"), expects="study"
        ),
        "figure": Figure(
            "Through training", points, views, ["on", "objective", "method", "λ", "layers"], expects="study"
        ),
        "doubts": [
            *doubts,
            *(f"{name} has no checkpoint whose cells are all done." for name in studies if name not in drawn),
        ],
    }


def _with_own_penalties(points: Result) -> Result:
    """Where no penalty is common to all runs, the first choice shows each run at one of its own."""
    penalties = {
        series: set(points.where(series_id=series).values("penalty"))
        for series in points.distinct("series_id")
    }
    if not penalties or set.intersection(*penalties.values()):
        return points
    usual = {series: usual_penalty(sorted(own)) for series, own in penalties.items()}
    rows = [row | {"λ": "each run's own"} for row in points.rows if row["penalty"] == usual[row["series_id"]]]
    return replace(points, rows=rows + points.rows)


def _lines(points: Result, measure: Measure, axis: Measure, is_log: bool) -> View:
    scale = (Log if measure in (KL, KL_MEAN) else Share).over(points, measure.column)
    legend = alt.Legend(title=None, orient="bottom", columns=3, labelLimit=320)
    line = (
        alt.Chart()
        .transform_calculate(**scale.lift(y=measure.column))
        .encode(
            x=step_charts.axis(axis.column, axis.title, points.values(axis.column), is_log),
            y=alt.Y(**scale.position("y", measure.title)),
        )
    )
    colours = alt.Scale(scheme="tableau10" if len(points.distinct("run")) <= 10 else "tableau20")
    tooltip = charts.tips("run", "checkpoint", "layer", "penalty", axis, measure, charts.cases("Cells"))
    layers = (
        line.mark_line(strokeWidth=1.8).encode(color=alt.Color("run:N", legend=None, scale=colours)),
        line.mark_point(filled=True, size=55, opacity=1).encode(
            color=alt.Color("run:N", legend=legend, scale=colours),
            shape=alt.Shape("run:N", legend=legend),
            tooltip=tooltip,
        ),
    )
    unplaced = sorted({row["run"] for row in points.rows if row[axis.column] is None})
    return View(
        # With a scale in common, colour and shape would each have a legend.
        alt.layer(*layers, data=charts.ROWS)
        .resolve_scale(color="independent", shape="independent")
        .properties(width=charts.WIDTH - 60, height=380),
        "Each point is the median over seeds and the chosen layers, once all their cells are done. First, middle and last are among each model's own layers in its study. "
        "Occupancy, KL and KL recovered leave out sites that have no effect. Studies may differ in their text and settings."
        + f" Checkpoints that do not tell this axis are left out, in: {', '.join(unplaced)}." * bool(unplaced)
        + scale.note,
        {"measure": measure.title, "across": axis.title, "scale": "logarithmic" if is_log else "linear"},
        needs=measure.column,
    )
