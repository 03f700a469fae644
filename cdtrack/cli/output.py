"""Rows as a table for people, or as JSON for programs."""

import json
import math
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import click

# Every module of this package is imported at start-up, and `--help` needs no tables.
if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table
    from rich.text import Text

# Text from the database must not steer the terminal.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
_ON_ONE_LINE = {ord("\n"): "\\n", ord("\t"): "\\t"}
_LONGEST_UNBROKEN = 16


def show(*parts: "RenderableType", err: bool = False) -> None:
    from rich.console import Console

    # A pipe has no width to fit.
    piped = not (sys.stderr if err else sys.stdout).isatty()
    console = Console(stderr=err, width=100_000 if piped else None, highlight=False)
    with console.capture() as captured:
        for part in parts:
            console.print(part, crop=False)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), err=err)


def written(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, Mapping):
        return ", ".join(f"{written(name)} {written(inner)}" for name, inner in value.items())
    if isinstance(value, Decimal) and value != value.to_integral_value():
        value = float(value)
    if isinstance(value, float):
        return f"{value:.0f}" if 9999 < abs(value) < 1e15 else f"{value:.4g}"
    return str(_jsonable(value) if isinstance(value, bytes) else value).translate(_CONTROLS)


def plain(value: Any) -> "Text":
    from rich.text import Text

    return Text(written(value))


def _is_numeric(values: Iterable[Any]) -> bool:
    return all(isinstance(value, int | float | Decimal | None) for value in values)


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]], header: bool = True) -> "Table":
    """For a few rows. Long text is wrapped to fit the terminal; numbers and names stay whole."""
    from rich import box
    from rich.table import Table

    rows = list(rows)
    made = Table(
        box=box.SIMPLE_HEAD if header else None,
        show_edge=False,
        pad_edge=False,
        collapse_padding=header,
        show_header=header,
    )
    for place, name in enumerate(columns):
        values = [row[place] for row in rows]
        widest = max(len(written(value)) for value in (name, *values))
        made.add_column(
            plain(name),
            justify="right" if _is_numeric(values) else "left",
            overflow="fold",
            # Without it rich narrows a column to nothing, and says no word.
            min_width=min(widest, _LONGEST_UNBROKEN),
        )
    for row in rows:
        made.add_row(*map(plain, row))
    return made


def records(rows: Sequence[Mapping[str, Any]]) -> "Table":
    return table(list(rows[0]), [list(row.values()) for row in rows])


def listing(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    """The lines of a result of any size, for which rich is too slow. If it is wider than the terminal, a block per row."""
    from rich.cells import cell_len

    names, *texts = [[written(value).translate(_ON_ONE_LINE) for value in row] for row in (columns, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(names, *texts, strict=True)]
    if (
        sys.stdout.isatty()
        and rows
        and sum(widths) + 2 * len(widths) - 2 > shutil.get_terminal_size().columns
    ):
        longest = max(map(len, names))
        for number, row in enumerate(texts, 1):
            yield f"── row {number} ──"
            yield from (f"{name:<{longest}}  {text}" for name, text in zip(names, row, strict=True))
        return
    numeric = [_is_numeric(row[place] for row in rows) for place in range(len(columns))]
    for row in (names, ["─" * width for width in widths], *texts):
        gaps = (" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
        padded = (
            gap + text if right else text + gap for text, gap, right in zip(row, gaps, numeric, strict=True)
        )
        yield "  ".join(padded).rstrip()


def heading(text: str) -> "Text":
    from rich.text import Text

    return Text(f"\n{text}", style="bold")


def echo_json(value: Any, indent: int | None = 2) -> None:
    click.echo(json.dumps(_jsonable(value), indent=indent, allow_nan=False, default=str))


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _jsonable(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(inner) for inner in value]
    if isinstance(value, Decimal) and value.is_finite() and value == value.to_integral_value():
        return int(value)
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    return value.isoformat() if isinstance(value, date) else value


def memory(least: int, ample: int) -> str:
    return f"{least / 1e9:,.1f} GB of memory at least, and {ample / 1e9:,.1f} GB to run at full speed"
