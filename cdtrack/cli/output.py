"""Rows as a table for people, or as JSON for programs."""

import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import click
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

# Text from the database must not steer the terminal.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def show(*parts: RenderableType, err: bool = False) -> None:
    # A pipe has no width to fit.
    piped = not (sys.stderr if err else sys.stdout).isatty()
    console = Console(stderr=err, width=100_000 if piped else None)
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), err=err)


def plain(value: Any) -> Text:
    if isinstance(value, Mapping):
        value = ", ".join(f"{name} {inner}" for name, inner in value.items())
    written = (
        ""
        if value is None
        else f"{value:.4g}"
        if isinstance(value, float) and abs(value) < 1e4
        else str(value)
    )
    return Text(written.translate(_CONTROLS))


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]], header: bool = True) -> Table:
    rows = list(rows)
    made = Table(box=box.SIMPLE_HEAD if header else None, show_edge=False, pad_edge=False, show_header=header)
    for place, name in enumerate(columns):
        numeric = all(isinstance(row[place], int | float | Decimal | None) for row in rows)
        made.add_column(plain(name), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        made.add_row(*map(plain, row))
    return made


def records(rows: Sequence[Mapping[str, Any]]) -> Table:
    return table(list(rows[0]), [list(row.values()) for row in rows])


def heading(text: str) -> Text:
    return Text(f"\n{text}", style="bold")


def echo_json(value: Any) -> None:
    click.echo(json.dumps(_jsonable(value), indent=2, allow_nan=False, default=str))


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _jsonable(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(inner) for inner in value]
    if isinstance(value, Decimal) and value.is_finite() and value == value.to_integral_value():
        return int(value)
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value
