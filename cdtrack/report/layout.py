"""From a section's parts to HTML and what its script draws from. The report and the dashboard share this."""

import base64
import functools
import gzip
import json
import re
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import altair as alt
import jinja2
import vl_convert

from cdtrack.domain import axes, glossary
from cdtrack.report import charts, overview, words
from cdtrack.report.parts import Excerpts, Figure, Finding, Note, Part, Section, Statement, Table
from cdtrack.report.snapshot import LabelledCondition, Row, StudyScope

_RETRACTED = "SELECT cell_id FROM cdtrack.cell_results WHERE {scope} AND retracted IS NOT NULL LIMIT 1"
# Each uses those before it.
_SCRIPTS = ("choices.js", "exhibit.js", "excerpts.js", "rows.js", "figure.js", "place.js", "page.js")
# By these, a chart's table says what a row is of, and a mark leads to its cells.
_COORDINATES = (
    "study",
    "model",
    "series_id",
    "checkpoint",
    "layer",
    "method",
    "objective",
    "penalty",
    "seed",
    "cell_id",
    "component",
    "checkpoint_rank",
)


@dataclass(frozen=True)
class Panel:
    """A section in one condition and at one penalty, or over them all."""

    condition: LabelledCondition
    penalty: float | None
    parts: list[Part]

    @staticmethod
    def of(section: Section, scope: StudyScope) -> "Panel":
        parts = list(section.build(scope))
        if (
            any(isinstance(part, Finding) for part in parts)
            and not scope.query(overview.EFFECTS).rows[0]["with_effect"]
        ):
            parts = [part for part in parts if not isinstance(part, Finding)]
        if not any(part.source.rows for part in parts) and (retracted := scope.query(_RETRACTED)).rows:
            parts.append(Note("There is nothing to show here. Retracted results are left out.", retracted))
        return Panel(scope.condition, scope.penalty, [*parts, *_lacks(scope, parts)])

    @property
    def findings(self) -> list[Finding]:
        return [part for part in self.parts if isinstance(part, Finding)]

    @property
    def statements(self) -> list[Statement]:
        return [part for part in self.parts if isinstance(part, Statement)]

    @property
    def exhibits(self) -> list[tuple[str, Part]]:
        """Each with the name of the macro that lays it out."""
        return [
            (type(part).__name__, part)
            for part in self.parts
            if isinstance(part, Note) or (part.source.rows and not isinstance(part, Finding | Statement))
        ]

    @property
    def other_queries(self) -> list[str]:
        """Those that no chart or table shows as its own."""
        shown = {part.source.sql for _, part in self.exhibits if not isinstance(part, Note)}
        return list(
            dict.fromkeys(
                part.source.sql for part in self.parts if part.source.rows and part.source.sql not in shown
            )
        )

    @property
    def wording(self) -> str:
        texts = []
        for _, part in self.exhibits:
            if isinstance(part, Figure):
                texts += [
                    part.title,
                    *(text for view in part.views for text in (view.caption, *view.choices.values())),
                ]
            elif isinstance(part, Table):
                texts += [part.title, part.caption, *(column.heading for column in part.columns)]
            elif isinstance(part, Excerpts):
                texts += [part.title, part.caption]
        return " ".join(texts)


def _lacks(scope: StudyScope, parts: list[Part]) -> list[Note]:
    """A chart is hidden while the menu is at a model that it has no rows of. Unless a statement says why, a note does."""
    picked = [
        part
        for part in parts
        if isinstance(part, Figure | Excerpts) and "model" in part.pick and part.source.rows
    ]
    told = {part.model for part in parts if isinstance(part, Statement)}
    drawn = {part.title: part.source.distinct("model") for part in picked}
    lacking = {
        model: [f"“{title}”" for title in drawn if model not in drawn[title]] for model in scope.models()
    }
    return [
        Note(f"{model} has no results for {' or '.join(titles)}.", picked[0].source, model=model)
        for model, titles in lacking.items()
        if titles and model not in told
    ]


@functools.cache
def templates(*packages: str) -> jinja2.Environment:
    """The report's, and those of further packages."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(name, ".") for name in (*packages, "cdtrack.report")]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals |= {
        "axes": axes,
        "words": words,
        "glossary": glossary,
        "places_of": _places_of,
        "packed": _packed,
        "packed_excerpts": _packed_excerpts,
    }
    return environment


def script() -> str:
    parts = (files("cdtrack.report").joinpath(name).read_text(encoding="utf-8") for name in _SCRIPTS)
    return "\n".join([f"const theme = {json.dumps(charts.THEME)};", *parts])


@functools.cache
def vega() -> str:
    """Vega and the Vega-Lite that Altair writes for, from vl-convert's own copies."""
    wanted = alt.VEGALITE_VERSION.rpartition(".")[0]
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;", wanted)


def _places_of(part: Part, rows: list[Row] | None = None) -> list[tuple[str | None, str | None]]:
    """The pairs of a topic and a model at which the page's menus show a part, or these rows of it. None stands for any."""
    if isinstance(part, Statement | Note):
        return [(part.task, part.model)]
    if isinstance(part, Figure | Excerpts):
        names = set(part.pick)
    else:
        names = {"task", "model"} - {column.name for column in getattr(part, "columns", ())}

    def picked(row: Row, name: str) -> str | None:
        return row.get(name) if name in names else None

    pairs = (
        (picked(row, "task") or picked(row, "on"), picked(row, "model")) for row in rows or part.source.rows
    )
    return list(dict.fromkeys(pairs))


@charts.unchecked()
def _packed(figure: Figure) -> dict[str, Any]:
    """What figure.js draws from."""
    views = [
        {
            "choices": view.choices,
            "pick": view.pick,
            "needs": view.needs,
            "caption": view.caption,
            "spec": view.chart.to_dict(validate=False),
        }
        for view in figure.views
    ]
    packed = {
        "title": figure.title,
        "pick": figure.pick,
        "repeat": figure.repeat,
        "expects": figure.expects,
        "marks": figure.marks,
        "views": views,
    }
    # Columns that no view names, such as the bands of a study with one seed, would double the file.
    named = {"is_preferred", *_COORDINATES, *re.findall(r"\w+", str(packed))}
    columns = [column for column in figure.source.rows[0] if column in named]
    return packed | {"start": figure.start, "table": _compressed(figure.source.rows, columns)}


def _packed_excerpts(part: Excerpts) -> dict[str, Any]:
    table = _compressed(part.source.rows, list(part.source.rows[0]))
    return {"pick": part.pick, "start": part.start, "table": table, "layout": part.layout}


def _compressed(rows: list[Row], columns: list[str]) -> str:
    """Column by column, so that like values lie together."""
    # A mark leads to its cells by its exact penalty.
    table = {
        column: [row[column] if column == "penalty" else _short(row[column]) for row in rows]
        for column in columns
    }
    text = json.dumps(table, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _short(value: Any) -> Any:
    if isinstance(value, list):
        return [_short(element) for element in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value
