"""A study's report: one HTML file that needs nothing else."""

import functools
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

from cdtrack.errors import CdtrackError
from cdtrack.report import charts, overview, words
from cdtrack.report.parts import Figure, Finding, Part, Section, Table
from cdtrack.report.sections import SECTIONS
from cdtrack.report.snapshot import Scope, snapshot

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
    """A section at one penalty, or over the whole study."""

    penalty: float | None
    parts: list[Part]

    @property
    def findings(self) -> list[Finding]:
        return [part for part in self.parts if isinstance(part, Finding)]

    @property
    def exhibits(self) -> list[Figure | Table]:
        return [part for part in self.parts if not isinstance(part, Finding) and part.source.rows]

    @property
    def queries(self) -> list[str]:
        return list(dict.fromkeys(part.source.sql for part in self.parts))


def write(engine: sa.Engine, study: str, output: Path) -> None:
    if not output.parent.is_dir():
        raise CdtrackError(f"Cannot write {output}: the folder {output.parent} does not exist.")
    output.write_text(render(engine, study), encoding="utf-8")


def render(engine: sa.Engine, study: str) -> str:
    with snapshot(engine, study) as whole:
        penalties = whole.penalties()
        grids = [overview.read(scope) for scope in penalties or [whole]]
        sections = [(section, _panels(section, whole, penalties)) for section in SECTIONS]
    return _TEMPLATES.get_template("page.html.j2").render(
        study=study,
        taken_at=whole.taken_at.astimezone(UTC),
        version=version("cdtrack"),
        grids=grids,
        sections=sections,
        theme=charts.THEME,
        packed=_packed,
        vega=_vega(),
    )


@functools.cache
def _vega() -> str:
    """Vega and the Vega-Lite that Altair writes for, from vl-convert's own copies."""
    wanted = alt.VEGALITE_VERSION.rpartition(".")[0]
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;", wanted)


def _panels(section: Section, whole: Scope, penalties: list[Scope]) -> list[Panel]:
    scopes = penalties if section.per_penalty and penalties else [whole]
    return [Panel(scope.penalty, list(section.build(scope))) for scope in scopes]


def _packed(figure: Figure) -> dict[str, Any]:
    """What page.js draws from."""
    views = [
        {"choices": view.choices, "caption": view.caption, "spec": view.chart.to_dict(validate=False)}
        for view in figure.views
    ]
    packed = {"title": figure.title, "pick": figure.pick, "repeat": figure.repeat, "views": views}
    # Columns that no view names, such as the bands of a study with one seed, would double the file.
    named = set(re.findall(r"\w+", str(packed)))
    columns = [column for column in figure.source.rows[0] if column in named]
    rows = [[_short(row[column]) for column in columns] for row in figure.source.rows]
    return packed | {"columns": columns, "rows": rows}


def _short(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value
