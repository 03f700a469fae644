"""The charts of a task: its curve above the layers that carry it, and single concepts' effects."""

from typing import Any

import altair as alt

from cdtrack.domain.thresholds import Thresholds
from cdtrack.report import charts
from cdtrack.report.charts import Measure
from cdtrack.report.parts import View
from cdtrack.report.snapshot import Result

ACCURACY = Measure("accuracy", "Accuracy", ".0%")
LOGIT_DIFF = Measure("logit_diff", "Logit difference")
EFFECT = Measure("effect", "Effect")
LINKS = alt.Shape(
    "link:N",
    legend=None,
    scale=alt.Scale(
        domain=["first", "linked", "broken", "missing"],
        range=["circle", "circle", "diamond", "triangle-left"],
    ),
)
LINK_SHAPES = "A diamond is a birth, where that chain breaks. At a triangle the checkpoint before is not done or not matched, so the concept may be older."
_OF_PEAK = Measure("share_of_peak", "Share of its peak", ".0%")
_ROUTES = {
    "concepts": "In their own checkpoint",
    "transfer": "By transfer to the last",
}


def _width(source: Result) -> int:
    return min(charts.WIDTH - 200, 130 * max(2, source.most("checkpoint", per="model")))


def _checkpoints(source: Result) -> alt.X:
    """Bands, so that the points of a curve stand over the middle of the tiles."""
    return charts.changed(
        charts.checkpoints(source, width=_width(source)),
        scale=alt.Scale(type="band", padding=0),
        bandPosition=0.5,
    )


def tiles(points: Result) -> list[View]:
    routes = [what for what in _ROUTES if what in points.values("what")]
    panels = [_tiles(points, what, is_lowest=what == routes[-1]) for what in routes]
    caption = (
        "Above, the untouched model. A tile is the score that a site's mask recovers, as a share of the most that it recovers at any "
        "checkpoint. Tiles are outlined from where that stays at 50% or more. A grey line has no clear rise, or is not done. "
        "A gap is a checkpoint that the search skipped for that site."
    )
    return [
        View(
            alt.vconcat(_curve(points, measure), *panels, data=charts.ROWS, spacing=12).resolve_scale(
                x="shared"
            ),
            caption,
            {"measure": measure.title},
        )
        for measure in (ACCURACY, LOGIT_DIFF)
    ]


def _curve(points: Result, measure: Measure) -> Any:
    y = alt.Y(f"{measure.column}:Q", title=measure.title, axis=alt.Axis(tickCount=3))
    if measure == ACCURACY:
        y = charts.changed(y, scale=alt.Scale(domain=[0, 1], padding=6, nice=False), axis=charts.PERCENT_AXIS)
    curve = (
        alt.Chart()
        .transform_aggregate(
            [alt.AggregatedFieldDef(op="max", field=measure.column, **{"as": measure.column})],
            groupby=["model", "checkpoint", "checkpoint_rank"],
        )
        .encode(x=charts.changed(_checkpoints(points), axis=None), y=y)
    )
    return alt.layer(
        curve.mark_line(color=charts.INK),
        curve.mark_circle(size=40, color=charts.INK, opacity=1).encode(
            tooltip=charts.tips("checkpoint", measure)
        ),
    ).properties(width=_width(points), height=90)


def _tiles(points: Result, what: str, is_lowest: bool) -> Any:
    x = charts.changed(
        charts.checkpoints(points, width=_width(points)), scale=alt.Scale(type="band", padding=0)
    )
    order = alt.EncodingSortField("layer", op="min", order="descending")
    tile = (
        alt.Chart()
        .transform_filter(f"datum.what == '{what}'")
        .encode(
            x=x if is_lowest else charts.changed(x, axis=None),
            y=alt.Y(
                "name:N", title=None, sort=order, axis=alt.Axis(ticks=False, domain=False, labelLimit=200)
            ),
            tooltip=charts.tips(
                "checkpoint", "name", _OF_PEAK, Measure("gain", "In nats"), "verdict", "cell_id"
            ),
        )
    )
    scale = alt.Scale(domain=[0, 1], range=["#f3f8fc", "#4aa3d6"], interpolate="rgb", clamp=True)
    layers = [
        tile.mark_rect(stroke="white", strokeWidth=2).encode(
            color=alt.Color("share_of_peak:Q", scale=scale, legend=None)
        ),
        tile.transform_filter("datum.has_formed").mark_rect(
            filled=False, stroke=charts.INK, strokeWidth=1.3, aria=False
        ),
    ]
    if _width(points) / points.most("checkpoint", per="model") > 34:
        # Rounded down, so that a tile which falls short of half never reads 50%.
        known = tile.transform_filter("isValid(datum.share_of_peak)").transform_calculate(
            text="format(floor(100 * datum.share_of_peak + 1e-6) / 100, '.0%')"
        )
        layers.append(known.mark_text(fontSize=11, color=charts.INK).encode(text=alt.Text("text:N")))
    heading = alt.Title(_ROUTES[what], fontSize=11.5, fontWeight="normal", color=charts.GREY, frame="group")
    step = 24 if points.most("layer", per="series_id") <= 8 else 15
    return alt.layer(*layers, title=heading).properties(width=_width(points), height=alt.Step(step))


def lineages(curves: Result, thresholds: Thresholds) -> View:
    x = _checkpoints(curves)
    legend = alt.Legend(
        orient="top", title=None, labelExpr="'Concept ' + datum.value", symbolOpacity=1, columnPadding=16
    )
    colours = alt.Scale(range=[charts.BLUE, charts.ORANGE, charts.GREEN, charts.PINK])
    line = (
        alt.Chart()
        .transform_calculate(shown="isValid(datum.effect) ? datum.effect : datum.attribution")
        .encode(x=x, color=alt.Color("final_concept:N", sort=None, scale=colours, legend=legend))
    )
    y = alt.Y("shown:Q", title=EFFECT.title)
    tooltip = charts.tips(
        "checkpoint", "concept", "final_concept", EFFECT, *charts.interval(EFFECT), Measure("attribution", "Attribution"),
        Measure("correlation", "Correlation with the checkpoint before", ".2f"), "link",
    )  # fmt: skip
    # Keeps on the axis the checkpoints that no lineage reaches.
    frame = (
        charts.every_checkpoint(alt.Chart().transform_sample(1))
        .mark_rule(color="#f1f2f5", aria=False)
        .encode(x=x)
    )
    layers = alt.layer(
        frame,
        line.mark_rule(strokeWidth=7, opacity=0.2).encode(
            y=alt.Y("effect_low:Q", title=EFFECT.title), y2=alt.Y2("effect_high")
        ),
        line.mark_line(strokeWidth=2).encode(y=y),
        line.mark_point(size=70, filled=True).encode(
            y=y,
            shape=LINKS,
            opacity=alt.condition("isValid(datum.effect)", alt.value(1), alt.value(0.35)),
            tooltip=tooltip,
        ),
        data=charts.ROWS,
    )
    return View(
        layers.properties(width=_width(curves), height=200),
        "Each final concept is followed back while its code correlates with one in the checkpoint before by at least "
        f"{thresholds.min_correlation:g}. {LINK_SHAPES} Bars are 95% intervals. A pale point is the first-order "
        "estimate, where a concept was not among those measured.",
    )
