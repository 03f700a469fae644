"""Curves over the real steps of training, with their intervals and onsets."""

from collections.abc import Sequence
from statistics import median
from typing import Any

import altair as alt

from cdtrack.report import charts
from cdtrack.report.charts import Measure
from cdtrack.report.parts import View
from cdtrack.report.snapshot import Result

_COLOURS = [
    charts.BLUE, charts.VERMILION, charts.GREEN, charts.PINK, charts.ORANGE, charts.PURPLE, charts.SKY, charts.BROWN,
    charts.OLIVE, charts.INK, "#882255", "#44AA99",
]  # fmt: skip
# About the width of a paper's page, so that labels keep their size there.
_WIDTH, _HEIGHT = 640, 240
_MARKS = "A diamond marks the onset, and a cross where it is lost again, if it is. The bar through either is the 95% interval of its step."


def axis(column: str, title: str, values: Sequence[float], is_log: bool) -> alt.X:
    # An axis' own format takes one prefix for all labels, and so writes 10 as 0k.
    labels: dict[str, Any] = {
        "labelExpr": "format(datum.value, '~s')",
        "labelOverlap": "greedy",
        "labelSeparation": 6,
    }
    x = alt.X(f"{column}:Q", title=title)
    if not is_log:
        return charts.changed(
            x,
            scale=alt.Scale(zero=False, nice=False, padding=10),
            axis=alt.Axis(tickMinStep=1, tickCount=8, **labels),
        )
    least, most = min((value for value in values if value > 0), default=1), max(values, default=1)
    factors = (1,) if most > 1000 * least else (1, 3) if most > 30 * least else (1, 2, 3, 5)
    ticks = [factor * 10**power for power in range(16) for factor in factors]
    # Linear below the first step, so that step 0 has a place.
    return charts.changed(
        x,
        scale=alt.Scale(type="symlog", constant=least / 3, zero=False, nice=False, padding=10),
        axis=alt.Axis(values=[0, *(tick for tick in ticks if least <= tick <= most)], **labels),
    )


def scales(steps: Sequence[float]) -> tuple[bool, bool]:
    """Whether the first scale and the second are logarithmic. Steps that crowd at the start, as Pythia's do, open on that one."""
    is_crowded = bool(steps) and median(steps) < max(steps) / 10
    return is_crowded, not is_crowded


def views(points: Result, measures: Sequence[Measure], line: str, caption: str) -> list[View]:
    """For each measure, on both scales, with a curve for each value of the column `line`.

    The columns onset, onset_low and onset_high name checkpoints of a row's curve.
    """
    has_steps = len(points.values("step")) == len(points.rows)
    return [
        View(
            _curves(points, measure, line, has_steps, is_log),
            f"{caption} Bands are 95% intervals. {_MARKS}",
            {"measure": measure.title, "scale": "logarithmic" if is_log else "linear"},
        )
        for measure in measures
        for is_log in (scales(points.distinct("step")) if has_steps else (False,))
    ]


def _curves(
    points: Result, measure: Measure, line: str, has_steps: bool, is_log: bool
) -> alt.LayerChart | alt.FacetChart:
    column = measure.column
    x = axis("x", "Training step" if has_steps else "Checkpoint, in order", points.values("step"), is_log)
    y = alt.Y(f"{column}:Q", title=measure.title)
    if column == "accuracy":
        y = charts.changed(
            y, scale=alt.Scale(domain=[0, 1], padding=6, nice=False), axis=alt.Axis(format=".0%", tickCount=5)
        )
    legend = alt.Legend(
        orient="top", title=None, symbolOpacity=1, symbolType="stroke", symbolStrokeWidth=3, columnPadding=16
    )
    colour = alt.Color(f"{line}:N", sort=None, scale=alt.Scale(range=_COLOURS), legend=legend)
    curve = (
        alt.Chart()
        .transform_calculate(x="datum.step" if has_steps else "datum.checkpoint_rank + 1")
        .encode(x=x, color=colour)
    )
    # Vega warns of a layer without values. So every layer has all rows, and a mark that does not apply has no extent.
    band = curve.transform_calculate(
        **{
            end: f"isValid(datum.{column}_{end}) ? datum.{column}_{end} : datum.{column}"
            for end in ("low", "high")
        }
    )
    is_onset = "datum.checkpoint == datum.onset"
    has_interval = f"{is_onset} && (isValid(datum.onset_low) || isValid(datum.onset_high))"
    interval = (
        curve.transform_calculate(
            **{end: f"datum.checkpoint == datum.onset_{end} ? datum.x : null" for end in ("low", "high")}
        )
        .transform_joinaggregate(
            low="min(low)", high="max(high)", first="min(x)", last="max(x)", groupby=[line]
        )
        # An interval that is open at one end reaches the end of the run.
        .transform_calculate(
            x2=f"{has_interval} ? (isValid(datum.onset_high) ? datum.high : datum.last) : datum.x"
        )
        .transform_calculate(
            x=f"{has_interval} ? (isValid(datum.onset_low) ? datum.low : datum.first) : datum.x"
        )
    )
    level = (
        alt.Chart()
        .transform_aggregate(level="mean(chance)" if column == "accuracy" else "count()")
        .transform_calculate(level="datum.level" if column == "accuracy" else "0")
        .mark_rule(color=charts.GREY, strokeDash=[4, 3], aria=False)
        .encode(y=alt.Y("level:Q", title=measure.title))
    )
    tooltip = charts.tips(line, "checkpoint", measure, *charts.interval(measure), "verdict")
    return alt.layer(
        level,
        band.mark_area(opacity=0.15, aria=False).encode(
            y=alt.Y("low:Q", title=measure.title), y2=alt.Y2("high")
        ),
        curve.mark_line().encode(
            y=y, strokeWidth=alt.condition("datum.is_marked", alt.value(3.6), alt.value(1.8))
        ),
        interval.mark_rule(strokeWidth=5, opacity=0.55, aria=False).encode(x2=alt.X2("x2"), y=y),
        curve.mark_point(filled=True, opacity=1).encode(
            y=y,
            size=alt.condition(is_onset, alt.value(170), alt.value(34)),
            shape=alt.value(
                alt.expr(f"{is_onset} ? (datum.verdict == 'lost' ? 'cross' : 'diamond') : 'circle'")
            ),
            tooltip=[*tooltip, *charts.tips("onset", "onset_low", "onset_high")],
        ),
        data=charts.ROWS,
    ).properties(width=_WIDTH, height=_HEIGHT)
