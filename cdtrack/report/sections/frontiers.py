"""KL against occupancy along the penalties, and comparisons at equal occupancy."""

import altair as alt

from cdtrack.report import charts
from cdtrack.report.charts import KL, KL_MEAN, RECOVERED, Log, Measure, Share
from cdtrack.report.parts import Figure, Note, Part, Section, View
from cdtrack.report.snapshot import Result, StudyScope
from cdtrack.report.words import level

CURVES = """
    SELECT model, checkpoint, layer, method, objective, seed, penalty,
           compared_occupancy, soft_occupancy, kl, kl_mean, kl_recovered, ceiling
    FROM cdtrack.frontiers
    WHERE {scope} AND planned > 1
    ORDER BY model, checkpoint_rank, objective = 'downstream' DESC, objective, method = 'svd' DESC, method,
             layer, seed, penalty
"""

MATCHED = """
    SELECT occupancy, compared, held, this, other, rate, gain, n, left_out
    FROM unnest({occupancies}::float8[]) AS occupancy, cdtrack.frontier_comparison({study}, occupancy)
    WHERE {condition}
    ORDER BY compared, held IN ('downstream', 'svd') DESC, held, occupancy, this, other
"""

_OTHER = {"method": "objective", "objective": "method"}


def build(scope: StudyScope) -> list[Part]:
    curves = scope.query(CURVES)
    if not curves.rows:
        return [Note(SECTION.needs, curves)]
    parts: list[Part] = [figure(curves)]
    matched = scope.query(MATCHED, occupancies=sorted({0.25, 0.5, 0.75, 0.9, scope.thresholds.max_occupancy}))
    for compared, held in _OTHER.items():
        pairs = matched.where(compared=compared).mapped(
            lambda row: {_OTHER[row["compared"]]: row["held"], "at": f"Occupancy {level(row['occupancy'])}"}
        )
        if any(pairs.values("n")):
            title = f"{compared.capitalize()}s at equal occupancy"
            parts.append(Figure(title, pairs, [_matrix(pairs, compared)], pick=[held]))
        elif pairs.rows:
            lack = f"No two {compared}s have finished curves that both reach an occupancy compared here."
            parts.append(Note(f"{lack} A wider range of penalties would give some.", pairs))
    return parts


def figure(curves: Result) -> Figure:
    views = [_curves(curves, compared, measure) for compared in _OTHER for measure in (RECOVERED, KL)]
    return Figure("Frontiers", curves, views, pick=["model", "checkpoint"])


def _curves(curves: Result, compared: str, measure: Measure) -> View:
    scale = (Log if measure == KL else Share).over(curves, measure.column)
    styles, occupancy = charts.kind(curves, compared), charts.occupancy(curves)
    curve = (
        alt.Chart()
        .transform_calculate(**scale.lift(y=measure.column))
        .encode(
            x=alt.X(**Share().position(occupancy.column, occupancy.title)),
            y=alt.Y(**scale.position("y", measure.title)),
        )
    )
    tooltip = charts.tips(
        "layer", "method", "objective", "seed", "penalty", occupancy, KL, KL_MEAN, RECOVERED, charts.CEILING
    )
    layers = alt.layer(
        curve.mark_line(strokeWidth=1.6).encode(color=styles["color"], detail=alt.Detail("seed:N")),
        curve.mark_point(filled=True, size=46, opacity=1).encode(tooltip=tooltip, **styles),
    )
    caption = (
        "Each point is one penalty, and each line one seed. Transfer is measured in the last checkpoint."
    )
    return View(
        charts.by_layer(layers, curves, height=190),
        caption + scale.note,
        {"compare": f"{compared.capitalize()}s", "measure": measure.title},
        pick=[_OTHER[compared]],
    )


def _matrix(pairs: Result, compared: str) -> View:
    names = charts.order(pairs.mapped(lambda row: {compared: row["this"]}), compared)
    rate = Measure("rate", "Row has the lower KL", ".0%")
    counts = charts.cases("Sites compared"), Measure("left_out", "Out of range or unfinished", ",d")
    tile = alt.Chart().encode(
        x=alt.X(
            "other:N",
            scale=alt.Scale(domain=names),
            axis=alt.Axis(title=None, ticks=False, domain=False, labelAngle=-35),
        ),
        y=alt.Y(
            "this:N",
            scale=alt.Scale(domain=names),
            axis=alt.Axis(title=None, ticks=False, domain=False, labelPadding=5),
        ),
        tooltip=charts.tips(
            "this", "other", rate, Measure("gain", "Median gain in KL recovered", "+.1%"), *counts
        ),
    )
    colour = alt.Color(
        "rate:Q", scale=alt.Scale(domain=[-0.4, 1.4], scheme="blueorange", reverse=True), legend=None
    )
    text = tile.transform_filter("datum.n > 0").transform_calculate(count="'of ' + datum.n")
    layers = alt.layer(
        tile.mark_rect(stroke="white", strokeWidth=2).encode(color=colour),
        text.mark_text(dy=-5, fontSize=12, color=charts.INK).encode(text=alt.Text("rate:Q", format=".0%")),
        text.mark_text(dy=9, fontSize=9, color=charts.INK).encode(text=alt.Text("count:N")),
    )
    side = min(56, (charts.WIDTH // len(pairs.distinct("at")) - 24) // len(names))
    chart = layers.properties(width=side * len(names), height=38 * len(names)).facet(
        column=alt.Column("at:N", sort=pairs.distinct("at"), title=None), data=charts.ROWS
    )
    caption = (
        "The share of sites at which the row's curve has a lower KL than the column's, each read off the straight "
        "line between two fitted masks. A site counts only if both curves reach that occupancy, so tiles rest on "
        "different sites, and an empty one on none."
    )
    return View(
        chart, caption + " Transfer meets the others at the last checkpoint only." * (compared == "objective")
    )


SECTION = Section(
    "Frontiers",
    "What does each further concept buy?",
    "A curve joins one site's masks across all penalties, whichever the menu shows; where one curve lies above "
    "another in KL recovered, it keeps more of the site's effect with the same share of its concepts. Methods may differ in how many they have.",
    build,
    needs="A frontier needs finished cells at several penalties. To get them, add a line such as "
    "penalties = [0.0001, 0.001, 0.01] to the study and enqueue it again: finished cells are kept.",
    per_penalty=False,
    is_folded=True,
)
