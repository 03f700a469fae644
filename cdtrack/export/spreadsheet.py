"""CSV in which text stays text when a spreadsheet opens it."""

import csv
import json
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

# A spreadsheet runs a field that starts with one of these as a formula, quoted or not.
_FORMULA = ("=", "+", "-", "@")


def write_csv(stream: TextIO, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that would run as a formula gets a leading apostrophe, and NULL is an empty field."""
    writer = csv.writer(stream)
    writer.writerow(map(_field, columns))
    writer.writerows(map(_field, row) for row in rows)


def _field(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA) or value.startswith(("\t", "\r"))):
        return "'" + value
    return value
