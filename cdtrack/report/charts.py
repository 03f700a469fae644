"""Encodings that all charts share. Charts name columns only: the page gives them their rows."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import altair as alt
from altair.utils.schemapi import debug_mode

from cdtrack.domain import catalogue, objectives
from cdtrack.report.snapshot import Result

Channel = TypeVar("Channel", bound=alt.SchemaBase)

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, VERMILION, PINK, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
PURPLE, BROWN, OLIVE = "#5D3A9B", "#8C510A", "#999933"
INK, GREY, PALE = "#1c2430", "#667085", "#e4e7ec"
SHAPES = ("circle", "square", "triangle-up", "diamond", "triangle-down", "cross")

_METHOD_COLOURS = (BLUE, ORANGE, GREEN, VERMILION, PINK, SKY, GREY, INK, PURPLE, BROWN)
# By name, in the order of the legends.
_COLOURS = {
    "objective": {name: objective.colour for name, objective in objectives.BY_NAME.items()},
    "method": dict(zip(catalogue.METHODS, _METHOD_COLOURS, strict=False)),
}
# For any other name, such as a plug-in or a saved autoencoder, which must never pass for a known method.
_OTHERS = (OLIVE, "#882255", "#44AA99", "#B8860B", "#332288", "#117733", "#E377C2", "#7F3C8D")

WIDTH = 1000
ROWS = alt.NamedData("rows")
PERCENT_AXIS = alt.Axis(format=".0%", values=[-1, -0.5, 0, 0.5, 1])

THEME = {
    "font": "Helvetica, Arial, sans-serif",
    "background": "white",
    "padding": 8,
    "view": {"stroke": None},
    "scale": {"invalid": {"color": {"value": PALE}}},
    "facet": {"spacing": 18},
    "concat": {"spacing": 22},
    "title": {"anchor": "start", "color": INK, "fontSize": 13, "subtitleColor": GREY, "limit": WIDTH},
    "header": {"labelFontSize": 12, "labelColor": INK, "labelPadding": 5},
    "axis": {
        "labelFontSize": 11,
        "labelColor": GREY,
        "titleFontSize": 11.5,
        "titleFontWeight": "normal",
        "titleColor": GREY,
        "gridColor": "#f1f2f5",
        "domainColor": "#c5cad3",
        "tickColor": "#c5cad3",
    },
    "legend": {"labelFontSize": 11.5, "titleFontSize": 11.5, "titleFontWeight": "normal", "labelLimit": 260},
}


@dataclass(frozen=True)
class Measure:
    column: str
    title: str
    format: str = ".3~g"

    def tip(self) -> alt.Tooltip:
        return alt.Tooltip(f"{self.column}:Q", title=self.title, format=self.format)


KL = Measure("kl", "KL (nats)")
KL_MEAN = Measure("kl_mean", "KL of the mean (nats)")
RELATIVE_KL = Measure("relative_kl", "Relative KL")
RECOVERED = Measure("kl_recovered", "KL recovered", ".1%")
OCCUPANCY = Measure("soft_occupancy", "Soft occupancy", ".1%")
CEILING = Measure("ceiling", "Ceiling, with all gates open", ".1%")


def occupancy(source: Result) -> Measure:
    """Over the live concepts, if any of the rows' dictionaries has dead ones."""
    if all(row["compared_occupancy"] == row["soft_occupancy"] for row in source.rows):
        return OCCUPANCY
    return Measure("compared_occupancy", "Occupancy (of live concepts)", ".1%")


@contextmanager
def unchecked() -> Iterator[None]:
    """Within this, Altair does not check each new object against Vega-Lite's schema, which takes most of a chart's time."""
    with debug_mode(False):
        yield


def changed(channel: Channel, **properties: Any) -> Channel:
    """A copy with these properties.

    Use this in place of Altair's chained setters, such as a channel's `axis`. Those note their channel on the class, so two of the
    dashboard's threads can get each other's.
    """
    copy = channel.copy(deep=False)
    for name, value in properties.items():
        copy[name] = value
    return copy


def base() -> alt.Chart:
    return alt.Chart(ROWS)


def tips(*shown: str | Measure) -> list[alt.Tooltip]:
    return [
        alt.Tooltip(f"{field}:N", title=field.removesuffix("_id").replace("_", " ").capitalize())
        if isinstance(field, str)
        else field.tip()
        for field in shown
    ]


def interval(measure: Measure) -> list[Measure]:
    return [
        Measure(f"{measure.column}_{end}", f"Its interval, {end} end", measure.format)
        for end in ("low", "high")
    ]


def cases(title: str) -> Measure:
    return Measure("n", title, ",d")


def rows(column: str, *, labels: bool = True) -> alt.Y:
    """A line of a dot plot for each value, in the order of the query."""
    axis = alt.Axis(
        title=None,
        grid=True,
        gridColor=PALE,
        ticks=False,
        domain=False,
        labels=labels,
        labelPadding=8,
    )
    return alt.Y(f"{column}:N", sort=None, axis=axis, scale=alt.Scale(paddingInner=0.5, paddingOuter=0.25))


def model_step(source: Result) -> alt.Step:
    """The height of a model's line in a dot plot."""
    return alt.Step(38 if len(source.distinct("model")) > 2 else 80, **{"for": "position"})


def order(source: Result, column: str) -> list[str]:
    """The objectives or methods that are present, in the catalogue's order."""
    known = _COLOURS[column]
    present = source.distinct(column)
    return [name for name in known if name in present] + sorted(set(present) - set(known))


def kind(source: Result, column: str) -> dict[str, Any]:
    """Colour and shape by objective or method: the same in every chart, and neither relied on alone."""
    known = _COLOURS[column]
    names = order(source, column)
    others = [name for name in names if name not in known]
    places = [[*known, *others].index(name) for name in names]
    return series(
        column,
        names,
        [known.get(name) or _OTHERS[others.index(name) % len(_OTHERS)] for name in names],
        [SHAPES[place % len(SHAPES)] for place in places],
    )


def series(
    column: str, names: Sequence[str], colours: Sequence[str], shapes: Sequence[str]
) -> dict[str, Any]:
    legend = alt.Legend(orient="top", title=None, symbolOpacity=1, symbolSize=80, columnPadding=16)
    return {
        "color": alt.Color(f"{column}:N", scale=alt.Scale(domain=names, range=colours), legend=legend),
        "shape": alt.Shape(f"{column}:N", scale=alt.Scale(domain=names, range=shapes), legend=legend),
    }


# "step143000" is written "143k" on an axis. Tooltips keep the whole label.
_STEP = "^(?:step|checkpoint)[-_]?([0-9]+)(?:-tokens[0-9]+B)?$"
_THOUSANDS = "^([1-9][0-9]*)000$"


def checkpoints(source: Result, *, width: int) -> alt.X:
    """Labels in training order, evenly spaced."""
    labels = [
        re.sub(_THOUSANDS, r"\1k", re.sub(_STEP, r"\1", label)) for label in source.distinct("checkpoint")
    ]
    shorter = f"replace(replace(datum.value, regexp('{_STEP}'), '$1'), regexp('{_THOUSANDS}'), '$1k')"
    room = width / max(1, source.most("checkpoint", per="model"))
    level = 5.8 * max(map(len, labels), default=0) <= room
    axis = alt.Axis(
        title="Checkpoint",
        labelExpr=shorter,
        labelFontSize=10,
        labelAngle=0 if level else -45,
        labelLimit=90,
        labelOverlap=room < 14,
    )
    return alt.X("checkpoint:O", sort=alt.EncodingSortField("checkpoint_rank", op="min"), axis=axis)


def every_checkpoint(chart: alt.Chart) -> alt.Chart:
    """Repeats each row for every checkpoint in its list of `labels`. A list of `ranks` is needed only if it has gaps."""
    ranked = chart.transform_calculate(ranks="datum.ranks || sequence(0, length(datum.labels))")
    return ranked.transform_flatten(["labels", "ranks"], as_=["checkpoint", "checkpoint_rank"])


def depth() -> alt.Color:
    """Deeper layers are lighter. The scheme's yellow end would be lost on white."""
    scale = alt.Scale(scheme=alt.SchemeParams("viridis", extent=[-0.08, 0.95]))
    return alt.Color("layer:O", scale=scale, legend=alt.Legend(title="Layer", symbolOpacity=1))


def dots(source: Result, column: str) -> alt.Chart:
    """Points for a dot plot, staggered so that equal values do not hide each other."""
    offset = alt.YOffset(f"{column}:N", sort=order(source, column))
    marks = alt.Chart().mark_point(filled=True, size=70, opacity=0.95)
    return marks.encode(yOffset=offset, **kind(source, column))


def rule(value: float, channel: str = "x") -> alt.Chart:
    """A dashed line, such as where there is no effect."""
    one_row = alt.Chart().transform_aggregate(rows="count()").transform_calculate(neutral=str(value))
    return one_row.mark_rule(color=GREY, strokeDash=[4, 3]).encode(
        {"x": alt.X, "y": alt.Y}[channel]("neutral:Q")
    )


def _lifted(floor: float, columns: dict[str, str]) -> dict[str, Any]:
    return {
        name: f"isValid(datum.{column}) ? max(datum.{column}, {floor:g}) : null"
        for name, column in columns.items()
    }


@dataclass(frozen=True)
class Share:
    """A scale up to 100%. KL recovered has no lower bound, so one outlier could flatten the rest."""

    floor: float = 0
    note: str = ""

    @classmethod
    def over(cls, source: Result, *columns: str) -> "Share":
        least = min((value for column in columns for value in source.values(column)), default=0)
        floor = min(0, math.floor(max(least, -1) * 4) / 4)
        return cls(floor, " Values below −100% are drawn at −100%." * (least < -1))

    def lift(self, **columns: str) -> dict[str, Any]:
        return _lifted(self.floor, columns)

    def position(self, column: str, title: str) -> dict[str, Any]:
        """From 0, or lower where the rows on show need it."""
        return {
            "shorthand": f"{column}:Q",
            "title": title,
            "scale": alt.Scale(zero=True, domainMax=1, padding=7, nice=False),
            "axis": PERCENT_AXIS,
        }


@dataclass(frozen=True)
class Log:
    """A logarithmic scale for values that may be zero, which it draws at a floor, and says so."""

    floor: float
    note: str

    @classmethod
    def over(cls, source: Result, *columns: str) -> "Log":
        values = [value for column in columns for value in source.values(column)]
        top = max([*values, 1e-9])
        # Rounding noise must not squeeze the rest into a corner.
        least = min(value for value in [*values, top] if value >= top * 1e-7)
        floor = 10.0 ** (math.ceil(math.log10(least)) - 1)
        raised = any(value < floor for value in values)
        return cls(floor, f" Values below {floor:g}, zero included, are drawn at {floor:g}." * raised)

    def lift(self, **columns: str) -> dict[str, Any]:
        """Arguments of `transform_calculate`. Tooltips keep the true value."""
        return _lifted(self.floor, columns)

    @staticmethod
    def position(column: str, title: str) -> dict[str, Any]:
        return {
            "shorthand": f"{column}:Q",
            "title": title,
            "scale": alt.Scale(type="log", nice=False, padding=10),
            "axis": alt.Axis(format="~g", tickCount=5, labelOverlap="greedy", labelSeparation=6),
        }


def panel_width(source: Result, *, margin: int) -> int:
    return min(460, (WIDTH + 70 - margin) // max(len(source.distinct("objective")), 1) - 22)


def row_height(source: Result) -> int:
    return 130 if len(source.distinct("model")) > 2 else 200


def _layers_across(source: Result) -> int:
    return {1: 2, 2: 2, 4: 4}.get(source.most("layer", per="model"), 3)


def layer_width(source: Result) -> int:
    return (WIDTH + 20) // _layers_across(source) - 20


def by_layer(chart: Any, source: Result, *, height: int) -> alt.FacetChart:
    header = alt.Header(title=None, labelExpr="'Layer ' + datum.value")
    return chart.properties(width=layer_width(source), height=height).facet(
        facet=alt.Facet("layer:O", header=header), columns=_layers_across(source), data=ROWS
    )


def by_objective(chart: Any, source: Result, *, height: int, margin: int) -> alt.FacetChart:
    """Panels side by side, leaving `margin` pixels for the axis and the legend."""
    column = alt.Column("objective:N", sort=order(source, "objective"), title=None)
    return chart.properties(width=panel_width(source, margin=margin), height=height).facet(
        column=column, data=ROWS
    )
