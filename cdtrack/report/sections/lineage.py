"""Where the last checkpoint's concepts came from, and how steadily they are selected."""

from dataclasses import replace

import altair as alt

from cdtrack.report import charts, overview
from cdtrack.report.charts import Measure
from cdtrack.report.parts import Column, Figure, Finding, Note, Part, Section, Table, View
from cdtrack.report.snapshot import Result, StudyScope
from cdtrack.report.words import count, number, percent, whole

CORRELATIONS = """
    SELECT model, method, layer, checkpoint, checkpoint_rank,
           avg(correlation) AS correlation, avg(first_correlation) AS first_correlation,
           count(*) FILTER (WHERE matched) AS n, count(*) AS planned
    FROM cdtrack.checkpoint_matchings
    WHERE {scope}
    GROUP BY model, method, layer, checkpoint, checkpoint_rank
    ORDER BY model, method = 'svd' DESC, method, layer, checkpoint_rank
"""

DRAWN = """
    WITH masks AS MATERIALIZED (
        SELECT model, layer, method, seed, checkpoint_rank, min(objective) AS objective,
               min(cell_id) FILTER (WHERE kl IS NOT NULL) AS cell_id,
               jsonb_object_agg(penalty, cdtrack.selection(cell_id)) AS selections
        FROM cdtrack.planned_results
        WHERE {scope} AND (objective, seed) = (
            SELECT objective, seed FROM cdtrack.planned_results WHERE {scope}
            ORDER BY objective = 'downstream' DESC, objective, seed LIMIT 1
        )
        GROUP BY model, layer, method, seed, checkpoint_rank
    ), shown AS MATERIALIZED (
        SELECT model, layer, method, seed, largest.concept AS final_concept
        FROM (SELECT DISTINCT ON (model, layer, method) * FROM masks ORDER BY model, layer, method, checkpoint_rank DESC) AS final,
             LATERAL (
                 SELECT concept FROM (
                     SELECT concept, row_number() OVER (ORDER BY energy DESC, concept) <= 24
                                     OR row_number() OVER (ORDER BY tau DESC, concept) <= 8 AS is_drawn
                     FROM (SELECT DISTINCT concept, energy, tau FROM cdtrack.concept_results WHERE cell_id = final.cell_id) AS scores
                 ) AS ranked
                 WHERE is_drawn
             ) AS largest
    )
    SELECT model, layer, method, seed, objective, final_concept, checkpoint, checkpoint_rank, concept, correlation, link,
           key::float8 AS penalty, substr(value, concept + 1, 1) = '1' AS selected
    FROM cdtrack.lineage({study}, {threshold}) JOIN masks USING (model, layer, method, seed, checkpoint_rank)
    JOIN shown USING (model, layer, method, seed, final_concept), jsonb_each_text(selections)
    WHERE {condition}
    ORDER BY model, layer, method = 'svd' DESC, method, final_concept, checkpoint_rank
"""

BIRTHS = """
    WITH starts AS (
        SELECT model, method, layer, checkpoint_rank, checkpoint, 1 AS concepts, first_correlation
        FROM cdtrack.births({study}, {threshold})
        WHERE {condition} AND verdict <> 'inactive'
        UNION ALL
        SELECT model, method, layer, checkpoint_rank, checkpoint, 0, NULL
        FROM cdtrack.study_dictionaries
        WHERE {scope}
    )
    SELECT model, method, layer, coalesce(checkpoint_rank, -1) AS checkpoint_rank,
           coalesce(checkpoint, '?') AS checkpoint, sum(concepts) AS n,
           cdtrack.ratio(sum(concepts), sum(sum(concepts)) OVER (PARTITION BY model, method, layer)) AS share,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY first_correlation) AS first_correlation
    FROM starts
    GROUP BY model, method, layer, starts.checkpoint_rank, starts.checkpoint
    ORDER BY model, method = 'svd' DESC, method, layer, checkpoint_rank
"""

STEADINESS = """
    SELECT penalty, objective, selected, streak, lasting, jaccard, chance, steps
    FROM (
        SELECT penalty, objective, count(streak) AS selected, avg(streak) AS streak, avg((streak > 1)::int) AS lasting
        FROM cdtrack.selection_spans({study}, {threshold})
        WHERE {condition} AND selected
        GROUP BY penalty, objective
    ) AS spans
    FULL JOIN (
        SELECT penalty, objective, avg(jaccard) AS jaccard, avg(chance) AS chance, count(jaccard) AS steps
        FROM cdtrack.checkpoint_overlaps({study}, {threshold})
        WHERE {condition}
        GROUP BY penalty, objective
    ) AS pairs USING (penalty, objective)
    ORDER BY penalty, objective
"""

OBJECTIVES = """
    SELECT objective_a, objective_b, avg(jaccard) AS jaccard, avg(chance) AS chance, count(jaccard) AS n
    FROM cdtrack.objective_overlaps
    WHERE {scope}
    GROUP BY objective_a, objective_b
    ORDER BY objective_a, objective_b
"""

OVERLAP = (Column("jaccard", "Mean overlap", percent), Column("chance", "By chance", percent))
STEADINESS_COLUMNS = (
    Column("objective", "Objective"),
    Column("selected", "Final concepts selected", whole),
    Column("lasting", "Also at the checkpoint before", percent),
    Column("streak", "Mean checkpoints in a row", number),
    *OVERLAP,
    Column("steps", "Pairs of checkpoints", whole),
)


def build(scope: StudyScope) -> list[Part]:
    study, threshold = scope.whole(), scope.thresholds.min_correlation
    correlations = study.query(CORRELATIONS)
    objectives = Table(
        "Overlap of selections between objectives",
        scope.query(OBJECTIVES),
        [
            Column("objective_a", "Objective"),
            Column("objective_b", "And"),
            *OVERLAP,
            Column("n", "Pairs", whole),
        ],
        "Do two objectives need the same concepts? Overlap is those that both masks select, over those that either does. "
        "Random masks of those sizes give the overlap by chance; well above it, the objectives agree.",
    )
    matched, planned = sum(correlations.values("n")), sum(correlations.values("planned"))
    if not matched:
        lack = "No two checkpoints have been matched yet: workers do it once both have a finished cell."
        return [Note(lack if planned else SECTION.needs, correlations), objectives]
    lack = (
        f"{whole(planned - matched)} of {count(planned, 'matching')} of consecutive checkpoints are still missing, "
        "or have an end without a dictionary. "
        "A lineage that reaches one is incomplete, and counts as no birth."
    )
    births = study.query(BIRTHS, threshold=threshold)
    drawn = study.query(DRAWN, threshold=threshold).at_penalty(scope.penalty)
    drawn = drawn.mapped(
        lambda row: {
            "mask": {True: "Selected", False: "Not selected", None: "Cell not done"}[row["selected"]]
        }
    )
    labels = overview.checkpoint_labels(study)
    drawn = drawn.mapped(lambda row: {"labels": labels[row["model"]]})
    pick = ["model", "layer", "method", "objective", "seed"]
    return [
        *_finding(births, study.pooled(), threshold),
        *[Note(lack, correlations)] * (matched < planned),
        Figure("Lineages", drawn, [_lineages(births, threshold)], pick),
        Figure("Births", births, [_births(births, threshold)], ["model"]),
        Figure(
            "Correlation beside its baseline",
            correlations,
            [_correlations(correlations, threshold)],
            ["model", "method"],
        ),
        Table(
            "Selection through training",
            study.query(STEADINESS, threshold=threshold).at_penalty(scope.penalty),
            STEADINESS_COLUMNS,
            "Do masks keep choosing the same concepts? The first columns follow each concept that the last mask selects back in time, and "
            "count for how long it was selected. Overlap is the concepts that two consecutive masks both select, over those that either does. "
            "Well above chance, the choice is steady.",
        ),
        objectives,
    ]


def _finding(births: Result, methods: list[str], threshold: float) -> list[Finding]:
    births = replace(births, rows=[row for row in births.rows if row["method"] in methods])
    concepts = sum(births.values("n"))
    # Long lineages are likelier to meet a missing matching, so a share of the others would be too low.
    if not concepts or births.where(checkpoint_rank=-1).rows:
        return []
    claim = (
        f"of the last checkpoint's concepts trace back to the first checkpoint, through correlations of at least "
        f"{threshold:g}. The others were born on the way."
    )
    basis = f"Over {count(concepts, 'concept')} of {', '.join(methods)}"
    return [
        Finding(percent(sum(births.where(checkpoint_rank=0).values("n")) / concepts), claim, basis, births)
    ]


def _lineages(axis: Result, threshold: float) -> View:
    width = min(charts.WIDTH - 60, 160 * axis.most("checkpoint", per="model"))
    correlation = Measure("correlation", "Correlation with the checkpoint before", ".2f")
    x = charts.checkpoints(axis, width=width)
    y = alt.Y(
        "final_concept:O",
        title="Concept at the last checkpoint",
        axis=alt.Axis(ticks=False, domain=False, labelFontSize=10),
    )
    legend = alt.Legend(orient="top", title=None, symbolSize=70, columnPadding=16, padding=8)
    masks = alt.Scale(
        domain=["Selected", "Not selected", "Cell not done"], range=[charts.BLUE, "white", "#b4bbc7"]
    )
    ends = alt.Scale(
        domain=["Born here", "Continues", "Not matched yet"], range=["diamond", "circle", "triangle-left"]
    )
    links = (
        alt.Chart()
        .transform_window(
            previous="lag(checkpoint)", groupby=["final_concept"], sort=[{"field": "checkpoint_rank"}]
        )
        .transform_calculate(previous="datum.previous || datum.checkpoint")
        .mark_rule(color="#98a2b3")
        .encode(
            x=x,
            x2=alt.X2("previous"),
            y=y,
            strokeWidth=alt.StrokeWidth(
                "correlation:Q",
                legend=None,
                scale=alt.Scale(domain=[threshold, 1], range=[0.6, 3.6], clamp=True, zero=False),
            ),
        )
    )
    points = (
        alt.Chart()
        .transform_calculate(
            end="datum.link == 'broken' ? 'Born here' : datum.link == 'missing' ? 'Not matched yet' : 'Continues'"
        )
        .mark_point(size=75, stroke=charts.INK, strokeWidth=0.9, opacity=1)
        .encode(
            x=x,
            y=y,
            fill=alt.Fill("mask:N", scale=masks, legend=legend),
            shape=alt.Shape("end:N", scale=ends, legend=legend),
            tooltip=charts.tips("checkpoint", "concept", "final_concept", correlation, "mask"),
        )
    )
    marked = (
        alt.Chart()
        .transform_filter("datum.is_marked")
        .mark_rule(color="#fbdf9d", strokeWidth=14, aria=False)
        .encode(y=y)
    )
    # Keeps on the axis the checkpoints that no lineage reaches.
    frame = (
        charts.every_checkpoint(alt.Chart().transform_sample(1))
        .mark_rule(color="#f1f2f5", aria=False)
        .encode(x=x)
    )
    return View(
        alt.layer(marked, frame, links, points, data=charts.ROWS).properties(
            width=width, height=alt.Step(15)
        ),
        f"The final concepts with most energy, up to 24, and the eight with the largest τ, each followed back while its test correlation with the checkpoint "
        f"before is at least {threshold:g}; a thicker line is a closer match. “cdtrack report --min-correlation” sets that threshold.",
    )


def _births(births: Result, threshold: float) -> View:
    width = min(460, charts.WIDTH // max(1, len(births.distinct("method"))) - 30)
    share = Measure("share", "Final concepts", ".0%")
    tile = (
        alt.Chart()
        .encode(
            x=charts.checkpoints(births, width=width),
            y=alt.Y("layer:O", title="Layer", sort="descending", axis=alt.Axis(ticks=False, domain=False)),
            tooltip=charts.tips(
                "layer", "checkpoint", share, charts.cases("Concepts"),
                Measure("first_correlation", "Median correlation with the first checkpoint", ".2f"),
            ),
        )
    )  # fmt: skip
    colour = alt.Color(
        "share:Q",
        scale=alt.Scale(domain=[0, 1], range=["#eef5fa", "#3d97cb"], interpolate="rgb"),
        legend=None,
    )
    layers = [tile.mark_rect(stroke="white").encode(color=colour)]
    if width / max(1, births.most("checkpoint", per="model")) > 22:
        layers.append(
            tile.transform_filter("datum.n > 0")
            .mark_text(fontSize=10, color=charts.INK)
            .encode(text=alt.Text("share:Q", format=".0%"))
        )
    chart = alt.layer(*layers).properties(width=width, height=alt.Step(24))
    return View(
        chart.facet(
            column=alt.Column("method:N", sort=charts.order(births, "method"), title=None), data=charts.ROWS
        ),
        f"The share of each layer's final concepts whose lineage starts at each checkpoint, at a correlation of {threshold:g}. "
        "Those in the first checkpoint were there all along. A wider gap between checkpoints breaks more links."
        + " “?” holds the incomplete lineages."
        * (-1 in births.values("checkpoint_rank")),
    )


def _correlations(correlations: Result, threshold: float) -> View:
    lines = {"With the checkpoint before": "correlation", "With the first checkpoint": "first_correlation"}
    styles = charts.series("line", list(lines), [charts.BLUE, charts.ORANGE], ["circle", "square"])
    folded = (
        alt.Chart()
        .transform_calculate(**{label: f"datum.{column}" for label, column in lines.items()})
        .transform_fold(list(lines), as_=["line", "y"])
        .encode(
            x=charts.checkpoints(correlations, width=charts.layer_width(correlations)),
            y=alt.Y(
                "y:Q",
                title="Median test correlation",
                scale=alt.Scale(domainMax=1),
                axis=alt.Axis(tickCount=4),
            ),
        )
    )
    tooltip = charts.tips(
        "checkpoint", "layer", *(Measure(column, label, ".2f") for label, column in lines.items())
    )
    layers = alt.layer(
        charts.rule(threshold, "y"),
        folded.mark_line(strokeWidth=1.6).encode(color=styles["color"]),
        folded.mark_point(filled=True, size=42, opacity=1).encode(tooltip=tooltip, **styles),
    )
    return View(
        charts.by_layer(layers, correlations, height=130),
        "Even unrelated models share features of the current token. If the first checkpoint is untrained, the orange line "
        "shows how much that alone gives, and a threshold (dashed) near it links concepts that need not be related. Means over seeds.",
    )


SECTION = Section(
    "Lineage",
    "Where did the final concepts come from?",
    "Concepts of consecutive checkpoints are paired by the correlation of their codes on the same passages; a final "
    "concept is born where that chain breaks, which also happens when a method only rotates the same directions.",
    build,
    needs="Lineages need two checkpoints of a model, and this study has one.",
    is_folded=True,
)
