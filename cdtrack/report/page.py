"""A study's report: one HTML file that needs nothing else."""

import base64
import functools
import gzip
import json
import re
from dataclasses import dataclass
from datetime import UTC
from importlib.metadata import version
from pathlib import Path
from typing import Any

import altair as alt
import jinja2
import sqlalchemy as sa
import vl_convert

from cdtrack.domain import files
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.thresholds import DEFAULTS, Thresholds
from cdtrack.report import charts, overview, words
from cdtrack.report.parts import Excerpts, Figure, Finding, Note, Part, Section
from cdtrack.report.sections import SECTIONS, leading
from cdtrack.report.snapshot import Condition, Row, Scope, snapshot

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("cdtrack.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
_TEMPLATES.globals["words"] = words


@dataclass(frozen=True)
class Panel:
    """A section in one condition and at one penalty, or over them all."""

    condition: Condition
    penalty: float | None
    parts: list[Part]

    @property
    def findings(self) -> list[Finding]:
        return [part for part in self.parts if isinstance(part, Finding)]

    @property
    def exhibits(self) -> list[tuple[str, Part]]:
        """Each with the name of the macro that lays it out."""
        return [
            (type(part).__name__, part)
            for part in self.parts
            if isinstance(part, Note) or (part.source.rows and not isinstance(part, Finding))
        ]

    @property
    def queries(self) -> list[str]:
        return list(dict.fromkeys(part.source.sql for part in self.parts))


def write(engine: sa.Engine, study: str, output: Path, thresholds: Thresholds = DEFAULTS) -> None:
    if not output.parent.is_dir():
        raise CdtrackError(f"Cannot write {output}: the folder {output.parent} does not exist.")
    files.replace(output, render(engine, study, thresholds).encode())


def render(engine: sa.Engine, study: str, thresholds: Thresholds = DEFAULTS) -> str:
    with snapshot(engine, study, thresholds) as whole:
        conditions = whole.conditions()
        grids = [overview.read(scope) for one in conditions for scope in one.penalties() or [one]]
        sections = [(section, _panels(section, conditions)) for section in SECTIONS]
        leads = [(one, _panels(one, [whole])) for one in leading([one.condition for one in conditions])]
    return _TEMPLATES.get_template("page.html.j2").render(
        study=study,
        taken_at=whole.taken_at.astimezone(UTC),
        version=version("cdtrack"),
        grids=grids,
        conditions=[one.condition for one in conditions],
        leads=leads,
        sections=sections,
        theme=charts.THEME,
        packed=_packed,
        packed_excerpts=_packed_excerpts,
        vega=_vega(),
    )


@functools.cache
def _vega() -> str:
    """Vega and the Vega-Lite that Altair writes for, from vl-convert's own copies."""
    wanted = alt.VEGALITE_VERSION.rpartition(".")[0]
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;", wanted)


def _panels(section: Section, conditions: list[Scope]) -> list[Panel]:
    scopes = [scope for one in conditions for scope in (section.per_penalty and one.penalties()) or [one]]
    return [Panel(scope.condition, scope.penalty, list(section.build(scope))) for scope in scopes]


def _packed(figure: Figure) -> dict[str, Any]:
    """What page.js draws from."""
    views = [
        {
            "choices": view.choices,
            "pick": view.pick,
            "caption": view.caption,
            "spec": view.chart.to_dict(validate=False),
        }
        for view in figure.views
    ]
    packed = {"title": figure.title, "pick": figure.pick, "repeat": figure.repeat, "views": views}
    # Columns that no view names, such as the bands of a study with one seed, would double the file.
    named = {"is_preferred", *re.findall(r"\w+", str(packed))}
    columns = [column for column in figure.source.rows[0] if column in named]
    return packed | {"start": figure.start, "table": _compressed(figure.source.rows, columns)}


def _packed_excerpts(part: Excerpts) -> dict[str, Any]:
    table = _compressed(part.source.rows, list(part.source.rows[0]))
    return {"pick": part.pick, "start": part.start, "table": table, "layout": part.layout}


def _compressed(rows: list[Row], columns: list[str]) -> str:
    """Column by column, so that like values lie together."""
    table = {column: [_short(row[column]) for row in rows] for column in columns}
    text = json.dumps(table, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _short(value: Any) -> Any:
    if isinstance(value, list):
        return [_short(each) for each in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value
