"""Reading one study as it stood at one moment, whatever workers commit meanwhile."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from textwrap import dedent, indent
from typing import Any, cast

import psycopg
import sqlalchemy as sa
from psycopg import sql
from psycopg.rows import dict_row

from cdtrack.db import control
from cdtrack.domain import axes
from cdtrack.domain.thresholds import DEFAULTS, Thresholds

Row = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """Rows, and the very text that gave them."""

    sql: str
    rows: list[Row]

    def values(self, column: str) -> list[Any]:
        return [row[column] for row in self.rows if row[column] is not None]

    def distinct(self, column: str) -> list[Any]:
        return list(dict.fromkeys(self.values(column)))

    def most(self, column: str, *, per: str) -> int:
        """The largest number of distinct values that `column` has for one value of `per`."""
        pairs = {(row[per], row[column]) for row in self.rows}
        return max(Counter(group for group, _ in pairs).values(), default=0)

    def mapped(self, change: Callable[[Row], Row]) -> "Result":
        """With the columns that `change` gives for each row."""
        return replace(self, rows=[row | change(row) for row in self.rows])

    def at_penalty(self, penalty: float | None) -> "Result":
        """Of a costly query that has run once for all penalties: one's rows, with the text that gives just those."""
        text = f"SELECT * FROM (\n{indent(self.sql, '    ')}\n) AS every_penalty\nWHERE penalty = {penalty or 0!r}"
        return Result(text, self.where(penalty=penalty).rows)

    def where(self, **wanted: Any) -> "Result":
        return replace(self, rows=[row for row in self.rows if wanted.items() <= row.items()])


@dataclass(frozen=True)
class LabelledCondition:
    id: int | None  # None where it is the study's only one, and no query needs to name it
    task: str | None
    # Its value on each axis, by the axis' key.
    values: Mapping[str, Any]
    # Words for the axes on which any of the study's conditions differs from the paper.
    axes: str = ""
    # Whether a search chose it. Its layers then differ in their checkpoints and penalties, and form no grid.
    is_searched: bool = False

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.task or axes.PLAIN_TEXT, self.axes]))


_ALL_CONDITIONS = LabelledCondition(None, None, {axis.key: axis.usual for axis in axes.OF_CONDITION})
_CONDITIONS = """
    SELECT conditions.*, is_searched FROM cdtrack.conditions JOIN (
        SELECT condition_id AS id, bool_and(is_searched) AS is_searched FROM cdtrack.series
        WHERE id IN (SELECT series_id FROM cdtrack.cell_status WHERE {scope} AND kind = 'concepts')
        GROUP BY condition_id
    ) AS used USING (id)
"""
_MODELS = """
    SELECT model, coalesce(replicate_of, model) AS original
    FROM cdtrack.study_models
    WHERE study_id = (SELECT id FROM cdtrack.studies WHERE name = {study})
    ORDER BY model
"""


@dataclass(frozen=True)
class StudyScope:
    """A study, or one condition and penalty of it, within a snapshot."""

    connection: psycopg.Connection
    taken_at: datetime
    study: str
    thresholds: Thresholds
    penalty: float | None = None
    # By SQL text, and shared by a snapshot's scopes.
    answers: dict[str, Result] = field(default_factory=dict)
    condition: LabelledCondition = _ALL_CONDITIONS

    def query(self, template: str, **values: Any) -> Result:
        """`{scope}` becomes the filter on study, condition and penalty, and `{study}` the quoted name. `{condition}` is
        the filter on the condition alone, for a function's rows.

        Literals, not parameters, so that a reader can run the text as the page shows it.
        """
        scope = sql.SQL("study = {}").format(self.study)
        condition: sql.Composable = sql.SQL("true")
        if self.condition.id is not None:
            condition = sql.SQL("condition_id = {}").format(self.condition.id)
            scope += sql.SQL(" AND ") + condition
        if self.penalty is not None:
            scope += sql.SQL(" AND penalty = {}").format(self.penalty)
        statement = sql.SQL(dedent(template).strip()).format(
            scope=scope, study=self.study, condition=condition, **values
        )
        text = statement.as_string(self.connection)
        if text not in self.answers:
            rows = self.connection.cursor(row_factory=dict_row).execute(text.encode())
            self.answers[text] = Result(text, [{name: _plain(row[name]) for name in row} for row in rows])
        return self.answers[text]

    def whole(self) -> "StudyScope":
        """All penalties. For a costly query, which then runs once for them all."""
        return replace(self, penalty=None)

    def conditions(self) -> list["StudyScope"]:
        """The sections tell rows apart by model, so each sees one condition at a time."""
        rows = sorted(self.query(_CONDITIONS).rows, key=_usual_first)
        grids = [row for row in rows if not row["is_searched"]]
        unusual = [axis for axis in axes.OF_CONDITION if any(row[axis.name] != axis.usual for row in grids)]

        def labelled(row: Row) -> LabelledCondition:
            values = axes.of_condition(row)
            words = ", ".join(axes.in_words(values, unusual))
            return LabelledCondition(
                row["id"] if len(rows) > 1 else None, row["task"], values, words, row["is_searched"]
            )

        return [replace(self, condition=labelled(row)) for row in rows] or [self]

    def of_text(self) -> list["StudyScope"]:
        """The conditions of plain text."""
        return [scope for scope in self.conditions() if scope.condition.task is None]

    def topics(self) -> list[str]:
        """What the page can be about: each task, and then plain text."""
        tasks = self.tasks()
        has_text = not tasks or ("concepts" in self.kinds() and bool(self.of_text()))
        return [*tasks, *[axes.PLAIN_TEXT] * has_text]

    def tasks(self) -> list[str]:
        return (
            self.whole()
            .query("SELECT DISTINCT task FROM cdtrack.cell_status WHERE {scope} ORDER BY task")
            .values("task")
        )

    def models(self) -> dict[str, str]:
        """The study's models, each with the one that it is a replicate of, or else with itself."""
        return {row["model"]: row["original"] for row in self.query(_MODELS).rows}

    def kinds(self) -> list[str]:
        """Of the study's cells."""
        return (
            self.whole().query("SELECT DISTINCT kind FROM cdtrack.cell_status WHERE {scope}").values("kind")
        )

    def pooled(self) -> list[str]:
        """The methods that statistics over all methods count."""
        methods = self.whole().query(
            "SELECT DISTINCT method FROM cdtrack.planned_results WHERE {scope} AND pooled ORDER BY method"
        )
        return methods.values("method")

    def penalties(self) -> list["StudyScope"]:
        planned = self.query(
            "SELECT DISTINCT penalty FROM cdtrack.cell_status WHERE {scope} ORDER BY penalty"
        )
        return [replace(self, penalty=penalty) for penalty in planned.values("penalty")]


def _usual_first(condition: Row) -> list[tuple[bool, Any]]:
    usual = {"task": None} | {axis.name: axis.usual for axis in axes.OF_CONDITION}
    return [(condition[name] != value, condition[name]) for name, value in usual.items()]


def _plain(value: Any) -> Any:
    return float(value) if isinstance(value, Decimal) else value


@contextmanager
def snapshot(database: sa.Engine, study: str, thresholds: Thresholds = DEFAULTS) -> Iterator[StudyScope]:
    with database.connect() as connection:
        connection.execute(sa.text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"))
        # Each query runs once, and compiling one often takes longer than running it.
        connection.execute(sa.text("SET LOCAL jit = off"))
        control.study_id(connection, study)
        taken_at = connection.execute(sa.select(sa.func.now())).scalar_one()
        yield StudyScope(
            cast(psycopg.Connection, connection.connection.driver_connection), taken_at, study, thresholds
        )
