"""The views and functions that a database has, and reading them with their types."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from psycopg import sql

from cdtrack.db import control, query
from cdtrack.domain.errors import CdtrackError

_ARROW = {
    "bool": pa.bool_(),
    "int4": pa.int64(),
    "int8": pa.int64(),
    "float8": pa.float64(),
    "numeric": pa.float64(),
    "_int4": pa.list_(pa.int64()),
    "_float4": pa.list_(pa.float64()),
    "_text": pa.list_(pa.string()),
}
_SQL = {pa.bool_(): "bool", pa.int64(): "int8", pa.float64(): "float8", pa.string(): "text"}
_SQL |= {pa.list_(kind): f"{name}[]" for kind, name in _SQL.items()}

_COLUMNS = """
    SELECT relname, obj_description(c.oid, 'pg_class'), array_agg(ARRAY[attname::text, typname::text] ORDER BY attnum), 0
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid JOIN pg_type t ON t.oid = atttypid
    WHERE relnamespace = 'cdtrack'::regnamespace AND relkind = 'v' AND relname = coalesce(%(name)s::text, relname)
    GROUP BY c.oid, relname
    ORDER BY relname
"""
_FUNCTIONS = """
    SELECT proname, obj_description(p.oid, 'pg_proc'), array_agg(ARRAY[name, typname::text] ORDER BY place), pronargs
    FROM pg_proc p, unnest(proargnames, proallargtypes) WITH ORDINALITY AS a (name, type, place)
    JOIN pg_type t ON t.oid = a.type
    WHERE pronamespace = 'cdtrack'::regnamespace AND proretset AND proargnames[1] = 'study'
      AND proname = coalesce(%(name)s::text, proname)
    GROUP BY p.oid, proname, pronargs
    ORDER BY proname
"""


@dataclass(frozen=True)
class ViewSchema:
    name: str
    comment: str | None
    # From the catalogue, so that a column keeps its type when it is empty or all NULL.
    schema: pa.Schema
    # A function reads as a view whose first columns are its arguments, and which needs filters on them.
    arguments: tuple[str, ...] = ()


def catalogue(database: sa.Engine) -> Mapping[str, ViewSchema]:
    """The views, then the functions that give a table for a study."""
    return _Catalogue(database)


class _Catalogue(Mapping[str, ViewSchema]):
    """Describes only what is asked for, since describing all takes longer than reading most views."""

    def __init__(self, database: sa.Engine) -> None:
        self._database = database
        self._known: dict[str, ViewSchema] = {}

    def __getitem__(self, name: str) -> ViewSchema:
        if name not in self._known and isinstance(name, str) and name.isprintable():
            self._known |= _described(self._database, name)
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    @cached_property
    def _all(self) -> dict[str, ViewSchema]:
        self._known = _described(self._database, None)
        return dict(self._known)


def _described(database: sa.Engine, only: str | None) -> dict[str, ViewSchema]:
    described = [
        row for text in (_COLUMNS, _FUNCTIONS) for row in query.run(database, text, {"name": only}).rows
    ]
    return {
        name: ViewSchema(
            name,
            comment,
            pa.schema((column, _ARROW.get(kind, pa.string())) for column, kind in columns),
            tuple(column for column, _ in columns[:arguments]),
        )
        for name, comment, columns, arguments in described
    }


def require_study(database: sa.Engine, name: str) -> None:
    with database.connect() as connection:
        control.study_id(connection, name)


def select(view: ViewSchema, filters: Mapping[str, Any]) -> str:
    """The view's rows in a fixed order. A filter is one value, None for NULL, or a collection of values."""
    if unknown := [name for name in filters if name not in view.schema.names]:
        raise CdtrackError(f"{view.name} has no column {unknown[0]}. It has: {', '.join(view.schema.names)}.")
    columns = [sql.SQL("{}::{}").format(sql.Identifier(f.name), sql.SQL(_SQL[f.type])) for f in view.schema]
    statement = sql.SQL("SELECT {} FROM {} WHERE {} ORDER BY {}").format(
        sql.SQL(", ").join(columns),
        _calls(view, filters) if view.arguments else sql.Identifier("cdtrack", view.name),
        sql.SQL(" AND ").join([sql.SQL("true"), *(_matches(*item) for item in filters.items())]),
        sql.SQL(", ").join(map(sql.Literal, range(1, len(columns) + 1))),
    )
    return statement.as_string()


def _calls(function: ViewSchema, given: Mapping[str, Any]) -> sql.Composable:
    """One call for each combination of the arguments' values."""
    if missing := [name for name in function.arguments if name not in given]:
        raise CdtrackError(f"{function.name} needs a value for: {', '.join(missing)}.")
    names = [sql.Identifier(name) for name in function.arguments]
    values = [
        sql.SQL("unnest(ARRAY[{}]::{}[]) AS {}").format(
            sql.SQL(", ").join(map(sql.Literal, dict.fromkeys(choices(given[field.name])))),
            sql.SQL(_SQL[field.type]),
            name,
        )
        for name, field in zip(names, function.schema, strict=False)
    ]
    call = sql.SQL("{}({})").format(sql.Identifier("cdtrack", function.name), sql.SQL(", ").join(names))
    return sql.SQL(", ").join([*values, call])


def choices(value: Any) -> list[Any]:
    return list(value) if np.iterable(value) and not isinstance(value, str) else [value]


def _matches(column: str, value: Any) -> sql.Composable:
    tests = [
        sql.SQL("{} IS NULL" if choice is None else "{} = {}").format(sql.Identifier(column), choice)
        for choice in choices(value)
    ]
    return sql.SQL("({})").format(sql.SQL(" OR ").join(tests)) if tests else sql.SQL("false")


def to_arrow(schema: pa.Schema, rows: Sequence[Sequence[Any]]) -> pa.Table:
    return pa.table(list(zip(*rows, strict=True)), schema=schema) if rows else schema.empty_table()
