"""What the sections that compare sites and sizes have in common."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import altair as alt

from cdtrack.domain import axes
from cdtrack.domain.catalogue import WHOLE_SITES, head_of
from cdtrack.report import charts
from cdtrack.report.charts import Log, Measure, Share
from cdtrack.report.parts import Note
from cdtrack.report.snapshot import LabelledCondition, Result, StudyScope

SELECTED = Measure("selected", "Concepts selected", ",.3~f")
TIPS = (
    charts.KL_MEAN,
    charts.CEILING,
    Measure("ce_recovered_full", "Cross-entropy recovered, with all gates open", ".1%"),
    charts.RECOVERED,
    charts.OCCUPANCY,
    SELECTED,
    Measure("l0", "Codes that are not zero", ",.3~f"),
    charts.cases("Seeds"),
)

CELLS = """
    SELECT coalesce(task, 'plain text') AS "on", model, series_id, condition_id, k AS "K",
           checkpoint, checkpoint_rank, layer, method, objective, penalty,
           avg(kl_mean) AS kl_mean, count(kl_closed) > 0 AS keeps_error,
           avg(cdtrack.recovered(kl_full, kl_mean)) FILTER (WHERE kl_closed IS NULL) AS ceiling,
           avg(ce_recovered_full) FILTER (WHERE kl_closed IS NULL) AS ce_recovered_full, avg(kl_recovered) AS kl_recovered, avg(l0) AS l0,
           avg(compared_occupancy) AS soft_occupancy, avg(round(hard_occupancy * k)) AS selected, count(*) AS n
    FROM cdtrack.cell_results
    JOIN (
        SELECT series_id, checkpoint_rank, layer, method, objective, penalty FROM cdtrack.planned_results WHERE {scope}
        GROUP BY series_id, checkpoint_rank, layer, method, objective, penalty
        HAVING count(kl) = count(*)
    ) AS with_every_seed USING (series_id, checkpoint_rank, layer, method, objective, penalty)
    WHERE {scope} AND objective <> 'transfer'
    GROUP BY task, model, positions, series_id, condition_id, k, checkpoint, checkpoint_rank, layer, method, objective, penalty
    ORDER BY task NULLS FIRST, model, method = 'svd' DESC, method, objective = 'task' DESC, objective = 'downstream' DESC, objective,
             abs(ln(greatest(penalty, 1e-12) / 0.001)), positions DESC, k, series_id, checkpoint_rank, layer
"""

TOO_SMALL = """
    SELECT model, condition_id, message
    FROM cdtrack.study_warnings
    WHERE {scope} AND kind = 'k_too_small'
    ORDER BY model, series_id
"""


def cells(scope: StudyScope) -> Result:
    """Means over seeds, each with its condition's axes. So `swept_k` is K only where the study sweeps it."""
    conditions = _by_id(scope)
    means = scope.query(CELLS)
    of_grids = Result(
        means.sql, [row for row in means.rows if not conditions[row["condition_id"]].is_searched]
    )
    return of_grids.mapped(lambda row: dict(conditions[row["condition_id"]].values))


def over_seeds(source: Result) -> str:
    seeds = max(source.values("n"), default=1)
    return f" A point is a mean over {seeds} seeds, once all are done." * (seeds > 1)


def _by_id(scope: StudyScope) -> dict[int | None, LabelledCondition]:
    return {narrowed.condition.id: narrowed.condition for narrowed in scope.conditions()}


def notes(scope: StudyScope, source: Result, swept: bool) -> list[Note]:
    """Further down, a condition's warnings show only while the menu is at it."""
    conditions, limited = _by_id(scope), scope.query(TOO_SMALL)
    warnings = [
        Note(
            f"{row['model']} on {conditions[row['condition_id']].label}: {row['message']}",
            limited,
            True,
            conditions[row["condition_id"]].task or axes.PLAIN_TEXT,
            row["model"],
        )
        for row in limited.rows
        if bool(conditions[row["condition_id"]].values[axes.K.key]) == swept
    ]
    text = (
        "This study adds the dictionary's error back, so it has no ceiling to show, and KL recovered is measured from all gates closed. "
        "To judge K, run it without keep_error."
    )
    return warnings + [Note(text, source)] * any(source.values("keeps_error"))


def varied(source: Result, *columns: str) -> list[str]:
    return [column for column in columns if len({row[column] for row in source.rows}) > 1]


def by_site(source: Result) -> dict[str, Any]:
    colours = cycle((charts.BLUE, charts.VERMILION, charts.GREEN, charts.PINK, charts.ORANGE))
    known = [
        *WHOLE_SITES,
        *sorted(set(source.distinct("site")) - set(WHOLE_SITES), key=lambda site: head_of(site) or 0),
    ]
    styles = dict(zip(known, zip(colours, cycle(charts.SHAPES)), strict=False))
    sites = [site for site in known if site in source.distinct("site")]
    return charts.series(
        "site", sites, [styles[site][0] for site in sites], [styles[site][1] for site in sites]
    )


def lines(source: Result, x: alt.X, measure: Measure, styles: dict[str, Any]) -> tuple[Any, str]:
    """With a note on its scale."""
    y, lifted, note = alt.Y(f"{measure.column}:Q", title=measure.title), alt.Chart(), ""
    if measure != SELECTED:
        scale = (Log if measure == charts.KL_MEAN else Share).over(source, measure.column)
        y, note = alt.Y(**scale.position("y", measure.title)), scale.note
        lifted = lifted.transform_calculate(**scale.lift(y=measure.column))
    curve, tooltip = (
        lifted.encode(x=x, y=y),
        charts.tips(*(axis.key for axis in axes.OF_PLACE), "K", "checkpoint", "layer", *TIPS),
    )
    return alt.layer(
        curve.mark_line(strokeWidth=1.8).encode(color=styles["color"]),
        curve.mark_point(filled=True, size=55, opacity=1).encode(tooltip=tooltip, **styles),
    ), note


def side_by_side(
    source: Result, x: alt.X, measures: Sequence[Measure], styles: dict[str, Any], *, margin: int
) -> tuple[alt.HConcatChart, str]:
    """A panel of `lines` for each measure, which leaves `margin` pixels for its axis."""
    panels, width = (
        [lines(source, x, measure, styles) for measure in measures],
        charts.WIDTH // len(measures) - margin,
    )
    chart = alt.hconcat(*(panel.properties(width=width, height=220) for panel, _ in panels), data=charts.ROWS)
    return chart, "".join(dict.fromkeys(note for _, note in panels))
