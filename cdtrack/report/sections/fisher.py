"""The paper's local theory beside the measured KL."""

from dataclasses import replace
from statistics import median
from typing import Any

import altair as alt

from cdtrack.report import charts
from cdtrack.report.charts import KL, Log, Measure
from cdtrack.report.parts import Column, Figure, Part, Section, Table, View
from cdtrack.report.snapshot import Result, StudyScope
from cdtrack.report.words import number, percent, whole

CELLS = """
    SELECT model, checkpoint, layer, method, objective, kl, kl_quadratic, cdtrack.ratio(kl_quadratic, kl) AS ratio
    FROM cdtrack.cell_results
    WHERE {scope} AND cdtrack.resolved(kl, kl_recovered) > 0 AND kl_quadratic IS NOT NULL
    ORDER BY model, cell_id
"""

LAYERS = """
    SELECT model, objective, layer, kl, kl_quadratic, ratio, share_close, n
    FROM cdtrack.quadratic_agreement
    WHERE {scope} AND n > 0
    ORDER BY model, objective, layer
"""

MASKS = """
    SELECT model, checkpoint, layer, method, seed, cell_id, occupancy, downstream_occupancy, kl, kl_quadratic,
           kl_recovered, downstream_kl_recovered, excess,
           CASE WHEN is_refined THEN 'refined on the real KL' ELSE 'fitted to the approximation' END AS fit
    FROM cdtrack.fisher_comparison
    WHERE {scope}
    ORDER BY model, checkpoint_rank, layer, method, seed
"""

COLUMNS = (
    Column("model", "Model"),
    Column("objective", "Objective"),
    Column("layer", "Layer", whole),
    Column("kl", "Median KL", number),
    Column("kl_quadratic", "Median estimate", number),
    Column("ratio", "Median estimate / KL", number),
    Column("share_close", "Within a factor of 1.25", percent),
    Column("n", "Cells", whole),
)


def build(scope: StudyScope) -> list[Part]:
    cells, masks = scope.query(CELLS), scope.query(MASKS)
    paired = replace(masks, rows=[row for row in masks.rows if row["downstream_occupancy"] is not None])
    return [
        Figure("fisher beside downstream", paired, [_beside(paired)], pick=["model"]),
        Figure("The quadratic estimate against KL", cells, [_scatter(cells)], pick=["model"]),
        Table("Agreement by layer", scope.query(LAYERS), COLUMNS, folded=True),
    ]


def _beside(masks: Result) -> View:
    fits = ["fitted to the approximation", "refined on the real KL"]
    marks = charts.series("fit", fits, [charts.BLUE, charts.VERMILION], charts.SHAPES[:2])
    excess = Measure("excess", "KL + penalty, above downstream's", "+.0%")

    def panel(column: str, title: str) -> Any:
        ours, theirs = (
            Measure(column, f"{title}, fisher", ".1%"),
            Measure(f"downstream_{column}", f"{title}, downstream", ".1%"),
        )
        scale = charts.Share.over(masks, ours.column, theirs.column)
        points = (
            alt.Chart()
            .transform_calculate(**scale.lift(x=theirs.column, y=ours.column))
            .mark_point(filled=True, size=50, opacity=0.8)
            .encode(
                x=alt.X(**scale.position("x", theirs.title)),
                y=alt.Y(**scale.position("y", ours.title)),
                tooltip=charts.tips("checkpoint", "layer", "method", "cell_id", ours, theirs, excess),
                **marks,
            )
        )
        diagonal = (
            alt.Chart()
            .transform_aggregate(rows="count()")
            .transform_calculate(x="0", y="0", x2="1", y2="1")
            .mark_rule(color=charts.GREY, strokeDash=[4, 3], aria=False)
            .encode(
                x=alt.X("x:Q", title=theirs.title),
                y=alt.Y("y:Q", title=ours.title),
                x2=alt.X2("x2"),
                y2=alt.Y2("y2"),
            )
        )
        return alt.layer(diagonal, points).properties(width=300, height=300)

    typical = [row["excess"] for row in masks.rows if row["excess"] is not None]
    summary = (
        f" In the median, fisher's KL plus penalty is {percent(1 + median(typical))} of downstream's."
        if typical
        else ""
    )
    return View(
        alt.hconcat(panel("occupancy", "Occupancy"), panel("kl_recovered", "KL recovered"), data=charts.ROWS),
        f"Each point is one dictionary. Where the approximation failed, its mask was refined on the real KL. On the dashed line the two objectives agree.{summary}",
    )


def _scatter(cells: Result) -> View:
    ratio = Measure("ratio", "Estimate / KL")
    across, up = Log.over(cells, "kl"), Log.over(cells, "ratio")
    y: dict[str, Any] = up.position("y", ratio.title) | {
        "axis": alt.Axis(format="~g", zindex=0, values=[0.01, 0.1, 0.25, 0.5, 0.8, 1, 1.25, 2, 4, 10, 100])
    }
    points = (
        alt.Chart()
        .transform_calculate(**across.lift(x="kl"), **up.lift(y="ratio"))
        .mark_circle(size=34, opacity=0.75)
        .encode(
            x=charts.changed(
                alt.X(**across.position("x", KL.title)),
                axis=alt.Axis(format="~g", tickCount=3, grid=False, labelOverlap=True, labelSeparation=6),
            ),
            y=alt.Y(**y),
            color=charts.depth(),
            tooltip=charts.tips(
                "checkpoint", "layer", "method", KL, Measure("kl_quadratic", "½ δᵀGδ (nats)"), ratio
            ),
        )
    )
    band = (
        alt.Chart()
        .transform_aggregate(rows="count()")
        .transform_calculate(y="0.8", y2="1.25")
        .mark_rect(color=charts.PALE, opacity=0.5, aria=False)
        .encode(y=alt.Y(**y), y2=alt.Y2("y2"))
    )
    return View(
        charts.by_objective(alt.layer(band, charts.rule(1, "y"), points), cells, height=220, margin=130),
        f"Each point is one cell whose KL is at least 1e-7. The band is a factor of 1.25 each way.{across.note}{up.note}",
    )


SECTION = Section(
    "Fisher",
    "Can a cheap estimate stand in for the measured KL?",
    "While a mask changes the activation only a little, its KL can be estimated without running the later layers: as ½ δᵀGδ, where "
    "δ is the change and G the Fisher matrix, which says how much each direction matters. The objective fisher fits masks to that "
    "estimate. Points near the dashed line show that it is good here. Far from the line, rely on the objective downstream.",
    build,
    needs="No finished cell has both a KL above zero and a quadratic estimate.",
    is_folded=True,
)
