"""The charts of circuits: a map of one checkpoint's components, components through training, and a head's attention."""

from typing import Any

import altair as alt

from cdtrack.report import charts
from cdtrack.report.charts import Measure
from cdtrack.report.parts import View
from cdtrack.report.snapshot import Result
from cdtrack.report.task_charts import ACCURACY, EFFECT

DIRECT = Measure("direct_effect", "Direct effect")
UNDER_MEAN = Measure("mean_effect", "Effect under the mean")
ATTRIBUTION = Measure("attribution", "Attribution")
SCORES = (
    Measure("previous_token_score", "Previous token", ".2f"),
    Measure("duplicate_token_score", "Duplicate token", ".2f"),
    Measure("induction_score", "Induction", ".2f"),
)
_TIPS = charts.tips(
    "component", "checkpoint", "verdict", EFFECT, *charts.interval(EFFECT), DIRECT, UNDER_MEAN, ATTRIBUTION
)
_BARE: dict[str, Any] = {"ticks": False, "domain": False, "labelPadding": 5}
_COLOURS = (
    "Blue supports the behaviour and orange opposes it, as a share of the most that all components together add to the score "
    "at any checkpoint, on a square-root scale. Framed tiles are in the best circuit, and any grey ones were not measured."
)


def maps(components: Result) -> list[View]:
    """Layers by heads, with a column for the MLPs."""
    shown = {
        "Effects": (
            (EFFECT, DIRECT),
            "A direct effect is what reaches the output without passing through a later layer. "
            * bool(components.values(DIRECT.column))
            + _COLOURS,
        ),
        "Under the mean": (
            (UNDER_MEAN, ATTRIBUTION),
            f"An attribution is an estimate from gradients. {_COLOURS}",
        ),
        "Attention": (
            SCORES,
            "Where each head attends, on random tokens that are repeated twice. Framed heads are in the best circuit.",
        ),
    }
    views = []
    for name, (wanted, caption) in shown.items():
        if measures := [measure for measure in wanted if components.values(measure.column)]:
            panels = [_map(components, measure, len(measures)) for measure in measures]
            views.append(View(alt.hconcat(*panels, data=charts.ROWS), caption, {"show": name}))
    return views


def _map(components: Result, measure: Measure, panels: int) -> Any:
    columns = len(components.distinct("place"))
    side = max(6, min(38, (charts.WIDTH - 120 - 60 * panels) // (panels * columns)))
    x_axis = alt.Axis(title="Head", labelAngle=0, labelOverlap=side < 16, **_BARE)
    tile = alt.Chart().encode(
        x=alt.X("place:O", sort=alt.EncodingSortField("place_rank", op="min"), axis=x_axis),
        y=alt.Y("layer:O", title="Layer", sort="descending", axis=alt.Axis(labelOverlap=side < 12, **_BARE)),
        tooltip=[*_TIPS, *charts.tips(*SCORES)],
    )
    if measure in SCORES:
        tile = tile.transform_filter("isValid(datum.head)")
        scale = alt.Scale(domain=[0, 1], range=["#f7f8fa", charts.PURPLE], interpolate="rgb")
        colour = alt.Color(
            f"{measure.column}:Q",
            title="Attention",
            scale=scale,
            legend=alt.Legend(format=".0%", gradientLength=120),
        )
        filled = tile.mark_rect(stroke="white", strokeWidth=1).encode(color=colour)
    else:
        filled = _by_share(tile, measure)
    return alt.layer(filled, _framed(tile)).properties(
        title=measure.title, width=alt.Step(side), height=alt.Step(side)
    )


def through_training(points: Result) -> list[View]:
    """`points` has the curve's rows, which name no component, and then the main components'."""
    width = min(charts.WIDTH - 160, 90 * max(2, points.most("checkpoint", per="model")))
    x = charts.changed(
        charts.checkpoints(points, width=width), scale=alt.Scale(type="band", paddingInner=0, paddingOuter=0)
    )
    of_curve = (
        alt.Chart()
        .transform_filter("!isValid(datum.component)")
        .encode(x=charts.changed(x, axis=None, bandPosition=0.5))
    )
    y = alt.Y("accuracy:Q", title="Accuracy", scale=alt.Scale(domain=[0, 1]), axis=charts.PERCENT_AXIS)
    curve = alt.layer(
        of_curve.mark_line(color=charts.INK).encode(y=y),
        of_curve.mark_point(filled=True, opacity=1, color=charts.INK).encode(
            y=y, tooltip=charts.tips("checkpoint", ACCURACY)
        ),
    ).properties(width=width, height=110)
    order = alt.EncodingSortField("position", op="min", order="descending")
    tile = (
        alt.Chart()
        .transform_filter("isValid(datum.component)")
        .encode(x=x, y=alt.Y("component:N", sort=order, axis=alt.Axis(title=None, **_BARE)), tooltip=_TIPS)
    )

    def view(measure: Measure) -> View:
        tiles = alt.layer(_by_share(tile, measure), _framed(tile)).properties(
            width=width, height=alt.Step(20)
        )
        return View(
            alt.vconcat(curve, tiles, data=charts.ROWS, spacing=10).resolve_scale(x="shared"),
            f"The components that matter most at any checkpoint, with later layers on top. {_COLOURS}",
            {"measure": measure.title},
        )

    return [
        view(measure)
        for measure in (EFFECT, DIRECT, UNDER_MEAN, ATTRIBUTION)
        if points.values(measure.column)
    ]


def sites() -> View:
    site = alt.Chart().encode(
        y=charts.changed(charts.rows("name"), axis=alt.Axis(title=None, labelLimit=240, **_BARE)),
        tooltip=charts.tips(
            "name",
            "checkpoint",
            "verdict",
            EFFECT,
            *charts.interval(EFFECT),
            Measure("site_share", "Site's share", ".0%"),
        ),
    )
    verdicts = alt.Scale(
        domain=["supports", "opposes", "compensated", "no effect", "unsure"],
        range=[charts.BLUE, charts.VERMILION, charts.GREEN, charts.GREY, "#c5cad3"],
    )
    layers = alt.layer(
        site.mark_bar().encode(
            x=alt.X("effect:Q", title="Fall in the logit difference"),
            color=alt.Color("verdict:N", scale=verdicts, legend=alt.Legend(orient="top", title=None)),
        ),
        site.transform_calculate(
            **{
                end: f"isValid(datum.{end}) ? datum.{end} : datum.effect"
                for end in ("effect_low", "effect_high")
            }
        )
        .mark_rule(color=charts.INK, aria=False)
        .encode(x=alt.X("effect_low:Q", title="Fall in the logit difference"), x2=alt.X2("effect_high")),
        data=charts.ROWS,
    )
    return View(
        layers.properties(width=520, height=alt.Step(22)),
        "What is lost at the last checkpoint when one site is ablated. Lines are 95% intervals.",
    )


def _by_share(tile: alt.Chart, measure: Measure) -> alt.Chart:
    """On a scale of square roots, since a circuit's effects differ tenfold."""
    scale = alt.Scale(
        type="sqrt",
        domain=[-1, 0, 1],
        range=[charts.VERMILION, "white", charts.BLUE],
        interpolate="rgb",
        clamp=True,
    )
    legend = alt.Legend(
        title="Share of the score", format=".0%", values=[-1, -0.25, 0, 0.25, 1], gradientLength=120
    )
    return (
        tile.transform_calculate(
            share=f"isValid(datum.{measure.column}) ? datum.{measure.column} / datum.whole : null"
        )
        .mark_rect(stroke="#f1f2f5", strokeWidth=1)
        .encode(color=alt.Color("share:Q", scale=scale, legend=legend))
    )


def _framed(tile: alt.Chart) -> alt.Chart:
    return tile.transform_filter("datum.in_circuit").mark_rect(
        filled=False, stroke=charts.INK, strokeWidth=1.3
    )


def attention() -> View:
    """Of one prompt at a time. Each label is a token's place, a space, and its text."""
    text = "slice(datum.value, indexof(datum.value, ' ') + 1)"

    def axis(title: str, angle: int) -> alt.Axis:
        return alt.Axis(title=title, labelExpr=text, labelAngle=angle, labelLimit=110, **_BARE)

    scale = alt.Scale(domain=[0, 1], range=["#f7f8fa", charts.PURPLE], interpolate="rgb")
    chart = (
        charts.base()
        .mark_rect(stroke="white", strokeWidth=1)
        .encode(
            x=alt.X(
                "to_token:O", sort=alt.EncodingSortField("to_place", op="min"), axis=axis("Attends to", -60)
            ),
            y=alt.Y("from_token:O", sort=alt.EncodingSortField("from_place", op="min"), axis=axis("From", 0)),
            color=alt.Color("weight:Q", title="Attention", scale=scale, legend=alt.Legend(format=".0%")),
            tooltip=charts.tips("from_token", "to_token", Measure("weight", "Attention", ".0%")),
        )
    )
    return View(
        chart.properties(width=alt.Step(20), height=alt.Step(20)),
        "Each line shows where one token of a test prompt attends.",
    )
