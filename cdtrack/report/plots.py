"""The report's figures as Altair charts that hold their rows. Keywords do what the page's menus do."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import altair as alt
import pandas as pd
import sqlalchemy as sa
import vl_convert

from cdtrack.domain import axes, files
from cdtrack.domain.errors import CdtrackError
from cdtrack.report import charts
from cdtrack.report.parts import Figure, Note, Section
from cdtrack.report.sections import SECTIONS, leading
from cdtrack.report.snapshot import Result, Row, StudyScope, snapshot

T = TypeVar("T")

# These need no more than the rows of cell_results.
OF_CELLS = ("frontiers", "heat_maps", "controls")
_PLACE = ["model", "checkpoint_rank", "checkpoint", "layer", "method", "objective"]
_MEANS = [
    "soft_occupancy", "compared_occupancy", "kl", "kl_recovered", "kl_hard", "kl_full", "kl_centred", "kl_shuffled",
    "kl_mean", "kl_zero",
]  # fmt: skip
_NOISE_FLOOR = 1e-7
# Further names that the manual gives. Each stands for the first of these sections that has a chart.
_ALIASES = {"behaviour": ("what", "when"), "circuits": ("where",)}
_FORMATS = (".svg", ".pdf", ".png")


@charts.unchecked()
def of_study(
    database: sa.Engine, study: str, name: str, choices: Mapping[str, Any], *, titled: bool = True
) -> alt.TopLevelMixin:
    menus = _Menus(choices)
    with snapshot(database, study) as whole:
        leads = leading(whole)
        sections = {_spelt(section.name): section for section in (*leads, *SECTIONS)}
        if not (
            meant := [sections[own] for own in _ALIASES.get(_spelt(name), [_spelt(name)]) if own in sections]
        ):
            raise CdtrackError(
                f"The report of {study} has no section {name!r}. It has: {', '.join(sections)}."
            )
        for section in meant:
            scope = whole if section in leads else _narrowed(whole.conditions(), section, menus)
            parts = section.build(scope)
            if figures := [part for part in parts if isinstance(part, Figure) and part.source.rows]:
                break
        # The page leaves out frontiers of one point.
        if not figures and section.name == "frontiers":
            rows = scope.query("SELECT * FROM cdtrack.cell_results WHERE {scope} AND kl IS NOT NULL").rows
            figures = [_figure(pd.DataFrame(rows), "frontiers")] if rows else []
    if not figures:
        lack = next(
            (part.text for part in parts if isinstance(part, Note)),
            "It has only text." if parts and parts[0].source.rows else section.needs,
        )
        raise CdtrackError(f"The section {name} of {study} has no chart. {lack}")
    return _chart(menus.narrow(figures, "figure", [figure.title for figure in figures])[0], menus, titled)


def save(database: sa.Engine, study: str, name: str, output: Path, choices: Mapping[str, Any]) -> str:
    """Writes a chart without title or caption, and gives those."""
    if (ending := output.suffix.lower()) not in _FORMATS:
        raise CdtrackError(f"Cannot write {output}: a figure's name ends in {', '.join(_FORMATS)}.")
    if not output.parent.is_dir():
        raise CdtrackError(f"Cannot write {output}: the folder {output.parent} does not exist.")
    spec = of_study(database, study, name, choices, titled=False).to_dict(validate=False)
    about, release = spec.pop("description"), alt.VEGALITE_VERSION.rpartition(".")[0]
    if ending == ".svg":
        files.replace(output, vl_convert.vegalite_to_svg(spec, release).encode())
    elif ending == ".pdf":
        files.replace(output, vl_convert.vegalite_to_pdf(spec, release))
    else:
        files.replace(output, vl_convert.vegalite_to_png(spec, release, scale=3))
    return about


@charts.unchecked()
def of_cells(cells: pd.DataFrame, name: str, choices: Mapping[str, Any]) -> alt.TopLevelMixin:
    if (name := _spelt(name)) not in OF_CELLS:
        raise CdtrackError(
            f"An analysis has the charts {', '.join(OF_CELLS)}. For {name!r}, enqueue the study and use db.plot."
        )
    menus, rows = _Menus(choices), _rows(cells.assign(k=cells.series_k))
    for menu in ("task", *(axis.name for axis in axes.OF_CONDITION)):
        rows = menus.narrow(rows, menu, [row[menu] for row in rows], is_shown=False)
    if name != "frontiers":
        penalties = [row["penalty"] for row in rows]
        rows = menus.narrow(rows, "penalty", penalties, usual_penalty(penalties))
    return _chart(_figure(pd.DataFrame(rows), name), menus)


def _figure(cells: pd.DataFrame, name: str) -> Figure:
    cells = cells.astype(dict.fromkeys(_MEANS, float))
    if name == "frontiers":
        table = cells[[*_PLACE, "seed", "penalty", *_MEANS]].sort_values([*_PLACE, "seed", "penalty"])
        table["ceiling"] = 1 - table.kl_full / table.kl_mean.where(table.kl_mean >= _NOISE_FLOOR)
    else:
        groups = cells.groupby(_PLACE)
        table = groups[_MEANS].mean().assign(n=groups.size()).reset_index()
    # A menu starts at its first row's value.
    rows = sorted(
        _rows(table),
        key=lambda row: (
            row["objective"] != "task",
            row["objective"] != "downstream",
            row["method"] != "svd",
        ),
    )
    return import_module(f"cdtrack.report.sections.{name}").figure(Result("", rows))


def _rows(table: pd.DataFrame) -> list[Row]:
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _narrowed(conditions: list[StudyScope], section: Section, menus: "_Menus") -> StudyScope:
    conditions = menus.narrow(
        conditions, "task", [scope.condition.task for scope in conditions], is_shown=False
    )
    for axis in axes.OF_CONDITION:
        values = [scope.condition.values[axis.key] for scope in conditions]
        conditions = menus.narrow(conditions, axis.name, values, is_shown=False)
    if not section.per_penalty or not (scopes := conditions[0].penalties()):
        return conditions[0]
    penalties = [scope.penalty or 0 for scope in scopes]
    return menus.narrow(scopes, "penalty", penalties, usual_penalty(penalties))[0]


def usual_penalty(penalties: Sequence[float]) -> float:
    return min(penalties, key=lambda penalty: abs(math.log(max(penalty, 1e-12) / 0.001)))


def _chart(figure: Figure, menus: "_Menus", titled: bool = True) -> alt.TopLevelMixin:
    views, rows = list(figure.views), figure.source.rows
    for name in views[0].choices:
        views = menus.narrow(views, name, [view.choices[name] for view in views])
    for name in (*figure.pick, *views[0].pick):
        values = [row[name] for row in rows]
        first = max(rows, key=lambda row: row["checkpoint_rank"]) if name == "checkpoint" else rows[0]
        usual = next((row[name] for row in rows if row.get("is_preferred")), first[name])
        rows = menus.narrow(
            rows, name, values, figure.start[name] if figure.start.get(name, ...) in values else usual
        )
    menus.require_all_used()

    def holding(some: list[Row]) -> Any:
        return views[0].chart.properties(data=alt.InlineData(values=some))

    chart = holding(rows)
    if repeat := figure.repeat:
        names = dict.fromkeys(row[repeat] for row in rows)
        # The space is for Vega, which fails on a title that is exactly "constructor" or the like.
        panels = [
            holding([row for row in rows if row[repeat] == name]).properties(title=f"{name} ")
            for name in names
        ]
        chart = alt.vconcat(*panels).resolve_scale(color="independent", shape="independent")
    if not titled:
        about = f"{figure.title}. {views[0].caption}\nChoices: {'; '.join(menus.shown)}."
        return chart.properties(description=about).configure(**charts.THEME)
    subtitle = [" · ".join(menus.shown), *textwrap.wrap(views[0].caption, 150)]
    return chart.properties(
        title=alt.Title(figure.title, subtitle=subtitle, fontSize=15, offset=14)
    ).configure(**charts.THEME)


def _spelt(name: object) -> str:
    return str(name).lower().replace(" ", "_").replace("-", "_")


class _Menus:
    def __init__(self, choices: Mapping[str, Any]) -> None:
        self._choices, self._offered = choices, list[str]()
        self.shown: list[str] = []

    def narrow(
        self, items: Sequence[T], name: str, values: Sequence[Any], usual: Any = ..., is_shown: bool = True
    ) -> list[T]:
        """The items whose value is the chosen one, else the usual one, else the first. A choice among several is always shown."""
        options, chosen = list(dict.fromkeys(values)), values[0] if usual is ... else usual
        self._offered.append(name)
        if name in self._choices:
            wanted = self._choices[name]
            # "kl" is enough for "KL (nats)".
            matching = [option for option in options if option == wanted] or [
                option
                for option in options
                if _spelt(wanted) in (_spelt(option), _spelt(str(option).partition(" (")[0]))
                or (isinstance(option, float) and pd.to_numeric(str(wanted), errors="coerce") == option)
            ]
            if not matching:
                raise CdtrackError(
                    f"This chart has no {name} {wanted!r}. It has: {', '.join(map(repr, options))}."
                )
            chosen = matching[0]
        if is_shown or len(options) > 1:
            self.shown.append(f"{name}: {axes.PLAIN_TEXT if name == 'task' and chosen is None else chosen}")
        return [item for item, value in zip(items, values, strict=True) if value == chosen]

    def require_all_used(self) -> None:
        if unknown := [name for name in self._choices if name not in self._offered]:
            raise CdtrackError(
                f"This chart has no menu {unknown[0]!r}. It has: {', '.join(dict.fromkeys(self._offered))}."
            )
