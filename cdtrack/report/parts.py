"""What a section is made of. The page lays these out, and lists the SQL of each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import altair as alt

from cdtrack.report import charts
from cdtrack.report.snapshot import Result, StudyScope


@dataclass(frozen=True)
class Finding:
    """The answer with which a section of plain text opens: `figure` and `claim` make one sentence."""

    figure: str
    claim: str
    basis: str
    source: Result


@dataclass(frozen=True)
class View:
    """One way to draw a figure's rows. The reader reaches it by picking `choices`."""

    chart: alt.TopLevelMixin
    caption: str
    choices: Mapping[str, str] = field(default_factory=dict)
    # Picked in this view only, after the figure's own.
    pick: Sequence[str] = ()
    # It is offered only if one of the picked rows has a value in this column.
    needs: str | None = None


@dataclass(frozen=True)
class Figure:
    title: str
    source: Result
    views: Sequence[View]
    # Columns of which the reader sees one value at a time; the first row's is the default.
    pick: Sequence[str] = ()
    # A column for each value of which the chart is repeated, with scales of its own.
    repeat: str | None = None
    # Where pickers start, if not at a row whose `is_preferred` is true or else at their first value.
    start: Mapping[str, Any] = field(default_factory=dict)
    # A column whose values the reader expects to see. The caption names those that the pickers leave out.
    expects: str | None = None
    folded: bool = False
    # "model" or "task", if it draws them all. On the page, `is_marked` is then true in the rows of the one that the menu is at.
    marks: str | None = None


@dataclass(frozen=True)
class Excerpts:
    """Concepts with their passages, for one value of each `pick` column at a time."""

    title: str
    source: Result
    caption: str
    pick: Sequence[str]
    start: Mapping[str, Any] = field(default_factory=dict)
    layout: str = "passages"  # or "prompts", for a task's rows at both ends


@dataclass(frozen=True)
class Statement:
    """A finding. Each line of its text is set apart."""

    subject: str
    text: str
    source: Result
    # If given, it shows only while the page's menus are at this task and model.
    task: str | None = None
    model: str | None = None
    # If given, it shows only while the pickers of its section's chart are at these values.
    picked: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Note:
    """Says what is lacking for a part of a section."""

    text: str
    source: Result
    is_warning: bool = False
    task: str | None = None
    model: str | None = None


@dataclass(frozen=True)
class Column:
    name: str
    heading: str
    # Given for numbers only, which are set flush right.
    format: Callable[[Any], str] | None = None
    # The page of the dashboard to which a value links, for its row's cell.
    opens: str | None = None


@dataclass(frozen=True)
class Table:
    """A row that has a `task` shows only while the page is at that task. So it is with `model`, unless that is a column."""

    title: str
    source: Result
    columns: Sequence[Column]
    caption: str = ""
    folded: bool = False


Part = Finding | Statement | Figure | Table | Excerpts | Note


@dataclass(frozen=True)
class Section:
    label: str
    title: str
    reading: str
    parts_of: Callable[[StudyScope], Sequence[Part]]
    # Shown when no part has a row.
    needs: str = "No cell has finished yet."
    # If set, `build` sees one penalty at a time.
    per_penalty: bool = True
    is_folded: bool = False

    @property
    def name(self) -> str:
        return self.label.lower().replace(" ", "-")

    def build(self, scope: StudyScope) -> Sequence[Part]:
        with charts.unchecked():
            return self.parts_of(scope)
