"""The charts of a task: its curve above the layers that carry it, and single concepts' effects."""

from typing import Any

import altair as alt

from cdtrack.domain.thresholds import Thresholds
from cdtrack.report import charts
from cdtrack.report.charts import OCCUPANCY, Measure
from cdtrack.report.parts import View
from cdtrack.report.snapshot import Result
from cdtrack.report.words import level

ACCURACY = Measure("accuracy", "Accuracy", ".0%")
LOGIT_DIFF = Measure("logit_diff", "Logit difference")
EFFECT = Measure("effect", "Effect")
_OF_MASKS = (
    Measure("site_share", "Site's share", ".1%"),
    Measure("faithfulness", "Faithfulness", ".1%"),
    Measure("necessity", "Necessity", ".1%"),
    OCCUPANCY,
)


def _width(source: Result) -> int:
    return min(charts.WIDTH - 60, 150 * max(2, source.most("checkpoint", per="series_id")))


def _checkpoints(source: Result) -> alt.X:
    """Bands, so that the points of a curve stand over the middle of the tiles."""
    return charts.checkpoints(source, width=_width(source)).scale(type="band", padding=0).bandPosition(0.5)


def through_training(masks: Result, thresholds: Thresholds) -> list[View]:
    routes = {
        "Carried by a layer's concepts, in their own checkpoint": False,
        "Carried in the last checkpoint, by transfer from each": True,
    }
    tiles = [
        _tiles(masks, title, is_transfer)
        for title, is_transfer in routes.items()
        if masks.where(is_transfer=is_transfer).rows
    ]
    caption = (
        "Above, the untouched model with 95% intervals; its points are filled from where it has the behaviour, at an accuracy of "
        f"{level(thresholds.min_accuracy)} or more. A tile is what the best mask's concepts bring back when the layer is replaced by its mean, as a "
        "share of the last checkpoint's logit difference. Tiles are outlined from where the concepts carry the behaviour: the site's share stays "
        f"at {level(thresholds.min_site_share)} or more, and faithfulness at {level(thresholds.min_faithfulness)}. "
        "A grey tile has no clear behaviour or effect, no mask within the occupancy, or is not done. Transfer fits a linear map, so it can "
        "read from an early checkpoint what that checkpoint does not use."
    )
    if not all(masks.values("has_foil")):
        caption += " Without foils, accuracy is the share of likeliest tokens, the logit difference is the answer's log-probability, and a tile is a share of its probability."
    return [
        View(
            alt.vconcat(_curve(masks, measure), *tiles, data=charts.ROWS, spacing=12),
            caption,
            {"measure": measure.title},
        )
        for measure in (ACCURACY, LOGIT_DIFF)
    ]


def _curve(masks: Result, measure: Measure) -> Any:
    column = measure.column
    points = (
        alt.Chart()
        .transform_window(copy="row_number()", groupby=["checkpoint"])
        .transform_filter("datum.copy == 1")
        .encode(x=_checkpoints(masks).axis(None))
    )
    y = alt.Y(f"{column}:Q", title=measure.title)
    if measure == ACCURACY:
        y = y.scale(domain=[0, 1], padding=6, nice=False).axis(charts.PERCENT_AXIS)
    chance = alt.Chart().transform_filter("datum.has_foil").transform_sample(1)
    return alt.layer(
        chance.transform_calculate(chance="0.5" if measure == ACCURACY else "0")
        .mark_rule(color=charts.GREY, strokeDash=[4, 3])
        .encode(y=alt.Y("chance:Q", title=measure.title)),
        points.mark_rule(color=charts.BLUE, strokeWidth=7, opacity=0.2).encode(
            y=alt.Y(f"{column}_low:Q", title=measure.title), y2=f"{column}_high:Q"
        ),
        points.mark_line(color=charts.BLUE, strokeWidth=2).encode(y=y),
        points.mark_point(size=70, stroke=charts.BLUE, opacity=1).encode(
            y=y,
            fill=alt.condition("datum.has_behaviour", alt.value(charts.BLUE), alt.value("white")),
            tooltip=charts.tips(
                "checkpoint", measure, *charts.interval(measure), charts.cases("Test prompts")
            ),
        ),
    ).properties(width=_width(masks), height=150)


def _tiles(masks: Result, title: str, is_transfer: bool) -> Any:
    is_lowest = is_transfer or not masks.where(is_transfer=True).rows
    x = charts.checkpoints(masks, width=_width(masks)).scale(type="band", padding=0)
    tile = (
        alt.Chart()
        .transform_filter(f"{'' if is_transfer else '!'}datum.is_transfer")
        .encode(
            x=x if is_lowest else x.axis(None),
            y=alt.Y("layer:O", title="Layer", sort="descending").axis(ticks=False, domain=False),
            tooltip=charts.tips("checkpoint", "layer", *_OF_MASKS, "objective", "penalty", "cell_id"),
        )
    )
    scale = alt.Scale(domain=[0, 1], range=["#f3f8fc", "#4aa3d6"], interpolate="rgb", clamp=True)
    layers = [
        tile.mark_rect(stroke="white", strokeWidth=2).encode(
            color=alt.Color("carried:Q", scale=scale, legend=None)
        ),
        tile.transform_filter("datum.carries").mark_rect(
            filled=False, stroke=charts.INK, strokeWidth=1.3, aria=False
        ),
    ]
    if _width(masks) / masks.most("checkpoint", per="series_id") > 34:
        known = tile.transform_filter("isValid(datum.carried)")
        layers.append(
            known.mark_text(fontSize=11, color=charts.INK).encode(text=alt.Text("carried:Q", format=".0%"))
        )
    heading = alt.Title(title, fontSize=11.5, fontWeight="normal", color=charts.GREY, frame="group")
    step = 24 if masks.most("layer", per="series_id") <= 8 else 15
    return alt.layer(*layers, title=heading).properties(width=_width(masks), height=alt.Step(step))


def lineages(rows: Result, curves: Result, thresholds: Thresholds) -> View:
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
        Measure("correlation", "Correlation with the checkpoint before", ".2f"),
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
            y=alt.Y("effect_low:Q", title=EFFECT.title), y2="effect_high:Q"
        ),
        line.mark_line(strokeWidth=2).encode(y=y),
        line.mark_circle(size=60).encode(
            y=y,
            opacity=alt.condition("isValid(datum.effect)", alt.value(1), alt.value(0.35)),
            tooltip=tooltip,
        ),
        data=charts.ROWS,
    )
    return View(
        layers.properties(width=_width(curves), height=200),
        "Each final concept is followed back while its code correlates with one in the checkpoint before by at least "
        f"{thresholds.min_correlation:g}, and a line starts where that chain breaks. Bars are 95% intervals. A pale point is the first-order "
        "estimate, where a concept was not among those measured.",
    )
