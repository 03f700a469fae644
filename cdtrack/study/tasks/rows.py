"""A task's rows, the same whatever the format. What cannot be read is an error that names the row and the column."""

import difflib
import itertools
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from functools import partial
from typing import Any

from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.tasks import Row
from cdtrack.study.spec import MOST_ROWS, Task
from cdtrack.study.tasks import builtin
from cdtrack.study.text import formats, sources

log = logging.getLogger(__name__)

LONGEST_FIELD = 100_000
_OPTIONAL = ("foil", "suffix", "group")
# A word or a mark, with the space before it.
_WORD = re.compile(r"\s*(?:\w+(?:['’-]\w+)*|\S)")
_LAST_WORD = re.compile(r"(.*\S)(\s+\w+(?:['’-]\w+)*)(\W*)", re.DOTALL)
_HIDDEN = re.compile("[\x1b\xa0\xad\u2007\u200b\u202f\u2060\ufeff]")
_CLOSING = tuple(".,;:!?)]}%…’”'")


def read(task: Task, records: Iterable[Any] | None = None) -> list[Row]:
    if task.builtin:
        return builtin.rows(task.builtin, task.rows)
    found = _rows(task) if records is None else _parsed(task, task.label, formats.counted(records))
    rows = list(itertools.islice(found, min(task.max_documents or MOST_ROWS + 1, MOST_ROWS + 1)))
    if not rows:
        raise CdtrackError(f"{task.label} has no rows.")
    if len(rows) > MOST_ROWS:
        raise CdtrackError(
            f"{task.label} has more than {MOST_ROWS:,} rows. Set `max_documents` to read fewer."
        )
    without = [row for row in rows if row.foil is None]
    if without and len(without) < len(rows):
        raise CdtrackError(
            f"{without[0].place}, has no {task.foil!r}, though other rows do. Give every row a foil, or none."
        )
    if without:
        log.info(
            "%s has no foils (column %r), so the answer's log-probability is measured. If another column has them, set `foil`.",
            task.label,
            task.foil,
        )
    _warn_of_slips(task, rows)
    return rows


def _warn_of_slips(task: Task, rows: list[Row]) -> None:
    """Each may be meant, so the text stays as it is. But each changes the tokens, and is hard to see in a file."""
    slips: dict[str, Callable[[Row], object]] = {
        "prompts begin with a space or have several before the answer, and the model will read those": lambda row: (
            row.prompt[:1].isspace() or re.search(r"\S  +\Z", _up_to_answer(row))
        ),
        "rows hold a no-break space or an invisible character, which a tokenizer does not read as a space": lambda row: (
            _HIDDEN.search(row.text + (row.foil or ""))
        ),
        "rows have an empty prompt, so that they begin with the answer": lambda row: (
            not (row.prompt or task.good)
        ),
    }
    for slip, has in slips.items():
        if found := list(filter(has, rows)):
            log.warning("%d %s. See %s.", len(found), slip, found[0].place)


def _up_to_answer(row: Row) -> str:
    return row.prompt + row.answer.removesuffix(row.answer.lstrip())


def _rows(task: Task) -> Iterator[Row]:
    if task.path is None:
        yield from _parsed(task, task.label, formats.counted(sources.hub_rows(task)))
        return
    for path in sources.find_files(task):
        records = formats.rows(path, task, partial(_picked, task, path))
        if (task.format or formats.of(path)) == "txt":
            yield from (_sentence(task, text, f"{path}, {place}") for place, text in records if text.strip())
        else:
            yield from _parsed(task, path, records)


def _picked(task: Task, place: object, header: list[str], hint: str) -> list[str]:
    return list(_columns(task, place, header, hint).values())


def _columns(task: Task, place: object, header: list[str], hint: str = "") -> dict[str, str]:
    """By key of the task: the column's name as the data spell it."""
    found = {}
    for key in ("good", "bad", "group") if task.good else ("prompt", "answer", *_OPTIONAL):
        wanted = getattr(task, key)
        if (column := formats.find_column(header, wanted, place)) is not None:
            found[key] = column
        elif key not in _OPTIONAL or key in task.model_fields_set:
            raise formats.no_column(header, wanted, place, f"Set `{key}`{hint}")
    return found


def _parsed(task: Task, origin: object, records: formats.Rows) -> Iterator[Row]:
    for number, record in records:
        place = f"{origin}, {number}"
        if not isinstance(record, dict | None):
            raise CdtrackError(
                f"{place}, is a {type(record).__name__}, but should be an object with named fields."
            )
        if not record:
            continue
        columns = _columns(task, f"{place},", list(record))
        values = {
            key: _text(record[column], f"{place}, column {column!r},", key) for key, column in columns.items()
        }
        # Files that were joined repeat their header.
        if all(values[key].strip() == column.strip() for key, column in columns.items()):
            continue
        needed = ["good", "bad"] if task.good else ["answer"] + ["prompt"] * (not values.get("suffix"))
        if empty := [key for key in needed if not values[key].strip(" ")]:
            raise CdtrackError(
                f"{place}, column {columns[empty[0]]!r}, is empty. Fill it in, or remove the row."
            )
        group = values.get("group") or None
        if task.good:
            yield _pair(values["good"].strip(), values["bad"].strip(), group, place)
        else:
            yield _prompted(values, task.separator, group, place)


def _text(value: Any, place: str, key: str) -> str:
    # pandas writes a missing value as NaN, and whole numbers in a column that has one as 1.0.
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if key == "group" and isinstance(value, str | float | Decimal | bool):
        return re.sub(
            r"^(\d+)\.0$", r"\1", unicodedata.normalize("NFKC", sources.cleaned(str(value), place)).strip()
        )
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise CdtrackError(f"{place} holds {str(value)[:40]}, which is no text. Save it as a string.")
    if len(value) > LONGEST_FIELD:
        raise CdtrackError(
            f"{place} has more than {LONGEST_FIELD:,} characters. Shorten it, or remove the row."
        )
    return sources.cleaned(value, place)


def _prompted(values: Mapping[str, str], separator: str, group: str | None, place: str) -> Row:
    """A space before the answer belongs to its token, on whichever side it was written."""
    prompt, space = values["prompt"].removesuffix(" "), " " * values["prompt"].endswith(" ")

    def joined(text: str) -> str:
        text = text.rstrip(" ")
        if space:
            return space + text.removeprefix(" ")
        return text if not prompt or prompt[-1].isspace() or text[0].isspace() else separator + text

    foil, suffix = values.get("foil", ""), values.get("suffix", "").rstrip(" ")
    if suffix and separator == " " and not suffix[0].isspace() and not suffix.startswith(_CLOSING):
        suffix = " " + suffix
    return Row(
        prompt,
        joined(values["answer"]),
        joined(foil) if foil.strip(" ") else None,
        suffix,
        group,
        place=place,
    )


def _pair(good: str, bad: str, group: str | None, place: str) -> Row:
    ours, theirs = _WORD.findall(good), _WORD.findall(bad)
    before = _shared(ours, theirs)
    # Where one sentence only adds words, the other's side of the contrast is the word that follows.
    room = max(0, min(len(ours), len(theirs)) - before - 1)
    after = min(room, _shared(ours[::-1], theirs[::-1]))
    answer, foil = ours[before : len(ours) - after], theirs[before : len(theirs) - after]
    changes = difflib.SequenceMatcher(None, answer, foil, autojunk=False).get_opcodes()
    cause = "several_runs" if sum(kind != "equal" for kind, *_ in changes) > 1 else None
    texts = map("".join, (ours[:before], answer, foil, ours[len(ours) - after :]))
    return Row(next(texts), next(texts), next(texts), next(texts), group, cause, place)


def _shared(first: list[str], second: list[str]) -> int:
    return sum(
        1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    )


def _sentence(task: Task, text: str, place: str) -> Row:
    """Plain text has no columns: the last word is the answer."""
    text = _text(text, f"{place},", "prompt").strip()
    if "\t" in text or task.model_fields_set & {"prompt", "answer", "good", *_OPTIONAL}:
        raise CdtrackError(
            f"{place}, is read as plain text, which has no columns. Set `format`, such as 'tsv'."
        )
    if not (found := _LAST_WORD.fullmatch(text)):
        raise CdtrackError(
            f"{place}, does not end in a word that has others before it. Mend it, or remove it."
        )
    return Row(found[1], found[2], None, found[3], place=place)
