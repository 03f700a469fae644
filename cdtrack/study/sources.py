"""A source's documents, one at a time, and the same whatever the format."""

import glob
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cdtrack.errors import CdtrackError, first_line
from cdtrack.study import formats
from cdtrack.study.spec import Source

log = logging.getLogger(__name__)

# A hub data set can hold terabytes.
HUB_DOCUMENTS = 100_000
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_PATIENCE = 1000


def documents(source: Source) -> Iterator[str]:
    if source.path is None:
        texts, limit = _texts(_hub_rows(source), source, source.label), source.max_documents or HUB_DOCUMENTS
    else:
        texts = (text for path in _files(source) for text in _texts(formats.rows(path, source), source, path))
        limit = source.max_documents or 0
    for count, text in enumerate(texts, 1):
        yield text
        if count == limit:
            log.info(
                "%s: sampling from its first %s documents (`max_documents`).", source.label, f"{limit:,}"
            )
            return


def _files(source: Source) -> list[Path]:
    path = Path(source.label)
    if path.is_file():
        return [path]
    if path.is_dir():
        visible = [
            p
            for p in path.rglob("*")
            if p.is_file() and not any(part.startswith(".") for part in p.relative_to(path).parts)
        ]
        found = [p for p in visible if source.format or formats.of(p)]
        if skipped := sorted(set(visible) - set(found)):
            log.warning(
                "%s: skipped %d files of no known format, such as %s.", path, len(skipped), skipped[0].name
            )
    else:
        # Only the part that does not exist is a pattern: a real folder may have brackets in its name.
        root = next(parent for parent in path.parents if parent.exists())
        matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        found = [root / match for match in matches if (root / match).is_file()]
    if not found:
        raise CdtrackError(
            f"There is no text file at {path}. Check `path`, which is relative to the study file."
        )
    return sorted(found)


def _hub_rows(source: Source) -> Iterator[Any]:
    import datasets

    try:
        yield from datasets.load_dataset(
            source.dataset, source.config, split=source.split, revision=source.revision, streaming=True
        )
    except Exception as error:
        raise CdtrackError(
            f"Cannot read the data set {source.dataset}: {first_line(error)}. "
            "Check `dataset`, `config` and `split`; a gated one needs `hf auth login`."
        ) from error


def _texts(rows: Iterable[Any], source: Source, place: object) -> Iterator[str]:
    other_columns: list[str] = []
    with_column = without_column = 0
    for row in rows:
        if isinstance(row, dict) and row:
            column = formats.find_column(row, source.column, place)
            if column is None:
                other_columns, without_column = list(row), without_column + 1
                if without_column > _PATIENCE and not with_column:
                    break
                continue
            row, with_column = row[column], with_column + 1
        if row and isinstance(row, dict | list | bytes):
            raise CdtrackError(
                f"{place} holds a {type(row).__name__} where a document's text should be. "
                "Set `column` to one that holds strings, one document to a row."
            )
        if isinstance(row, str) and (text := _cleaned(row, place)):
            yield text
    if without_column and not with_column:
        raise formats.no_column(other_columns, source, place)
    if without_column:
        log.warning("%s: skipped %d rows that have no column %r.", place, without_column, source.column)


def _cleaned(text: str, place: object) -> str:
    if len(text) > formats.LONGEST_DOCUMENT:
        raise formats.too_long(place)
    # UTF-16 without a byte-order mark is valid UTF-8, with a NUL after each letter.
    if len(text) > 20 and 3 * text.count("\0") > len(text):
        raise CdtrackError(
            f"{place} is full of NUL characters. If it is UTF-16, set `encoding` to 'utf-16-le'."
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff")
    return _UNSTORABLE.sub("", text).strip()
