"""A source's documents, one at a time, and the same whatever the format."""

import glob
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cdtrack.domain.errors import CdtrackError, first_line
from cdtrack.study import hub
from cdtrack.study.spec import Origin, Source
from cdtrack.study.text import formats, token_ids

log = logging.getLogger(__name__)

# A hub data set can hold terabytes.
HUB_DOCUMENTS = 100_000
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_PATIENCE = 1000
_ABSENT: Any = object()
_ABOUT_ARROW = ("state.json", "dataset_info.json", "dataset_dict.json")
_APART = " If they are, give them a source of their own."
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\.(md|txt))?", re.IGNORECASE)


def documents(source: Source, records: Iterable[Any] | None = None) -> Iterator[str]:
    """A path that leads nowhere is refused at once, before any source has been read."""
    if records is not None:
        return _texts(records, source, source.label)
    return _documents(source, find_files(source) if source.path else [])


def _documents(source: Source, files: list[Path]) -> Iterator[str]:
    if source.path is None:
        texts, limit = _texts(hub_rows(source), source, source.label), source.max_documents or HUB_DOCUMENTS
    else:
        texts = (text for path in files for text in _texts(_rows(path, source), source, path))
        limit = source.max_documents or 0
    for count, text in enumerate(texts, 1):
        yield text
        if count == limit:
            log.info(
                "%s: sampling from its first %s documents (`max_documents`).", source.label, f"{limit:,}"
            )
            return


def _rows(path: Path, source: Source) -> Iterator[Any]:
    def pick(header: list[str], hint: str) -> list[str]:
        if (column := _column(header, source.column, path)) is None:
            raise formats.no_column(header, source.column, path, f"Set `column`{hint}")
        return [column[0]]

    return (row for _, row in formats.rows(path, source, pick))


def find_files(source: Origin) -> list[Path]:
    path = Path(source.label)
    if path.is_file():
        return [path]
    # Only the part that does not exist is a pattern: a real folder may have brackets in its name.
    root = next(parent for parent in (path, *path.parents) if parent.exists())
    pattern = "**" if root == path else str(path.relative_to(root))
    matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 - Path's takes hidden files too
    visible = {root / match for match in matches if (root / match).is_file()}
    found = {p for p in visible if (source.format or formats.of(p)) and not _ABOUT_THE_DATA.fullmatch(p.name)}
    if any(path.suffix == ".arrow" for path in found):
        # `save_to_disk` describes its data in these.
        visible -= {path for path in visible if path.name in _ABOUT_ARROW}
        found &= visible
    found = found if source.format else set(filter(formats.was_always_read, found)) or found
    if visible and not found:
        raise CdtrackError(f"No file at {path} has a name that shows its format. Set `format`.")
    if skipped := sorted(visible - found):
        log.warning(
            "%s: skipped %d files that do not look like data, such as %s."
            + _APART * any(map(formats.of, skipped)),
            path,
            len(skipped),
            skipped[0].name,
        )
    if not found:
        raise CdtrackError(
            f"There is no text file at {path}. Check `path`, which is relative to the study file."
        )
    return sorted(found)


def hub_rows(source: Origin) -> Iterator[Any]:
    commit = hub.dataset_commit(source.label, source.revision or "main")
    import datasets

    try:
        # With the prefix, a folder of the same name is not taken for it.
        rows = datasets.load_dataset(
            f"hf://datasets/{source.dataset}",
            source.config,
            split=source.split,
            revision=commit or source.revision,
            streaming=True,
        )
        # Images and sound beside the text would need libraries of their own.
        yield from rows.decode(False) if rows.features else rows
    except Exception as error:
        if commit is None:
            fix = "HF_HUB_OFFLINE is set: unset it, or save the data as a file and give its `path`"
        else:
            fix = "Check `config` and `split`; a gated one needs `hf auth login`"
        # The lines after the first list the configurations.
        cause = first_line(Exception(" ".join(str(error).split())[:400]))
        raise CdtrackError(f"Cannot read the data set {source.dataset}: {cause}. {fix}.") from error


def _texts(rows: Iterable[Any], source: Source, place: object) -> Iterator[str]:
    other_columns: list[str] = []
    with_column = without_column = 0
    for row in rows:
        if isinstance(row, dict) and row:
            if (column := _column(row, source.column, place)) is None or (
                value := _below(row, column)
            ) is _ABSENT:
                other_columns, without_column = list(row), without_column + 1
                if without_column > _PATIENCE and not with_column:
                    break
                continue
            row, with_column = value, with_column + 1
        if row and isinstance(row, list):
            row = _as_text(row, source, place)
        if row and isinstance(row, dict | list | bytes):
            raise CdtrackError(
                f"{place} holds a {type(row).__name__} where a document's text should be. "
                "Set `column` to one that holds strings, or save the data with one document to a row."
            )
        if isinstance(row, str) and (text := cleaned(row, place)).strip():
            yield text.rstrip() if source.verbatim else text.strip()
    if without_column and not with_column:
        raise formats.no_column(other_columns, source.column, place, "Set `column`")
    if without_column:
        log.warning("%s: skipped %d rows that have no column %r.", place, without_column, source.column)


def _column(names: Iterable[str], wanted: str, place: object) -> list[str] | None:
    """The column as the data spell it, and any keys below it: "page.text" is `text` in `page`, unless a column has that name."""
    for first, *rest in ([wanted], wanted.split(".")):
        if (found := formats.find_column(names, first, place)) is not None:
            return [found, *rest]
    return None


def _below(value: Any, keys: list[str]) -> Any:
    for key in keys:
        if value is None:
            return None
        if not isinstance(value, dict) or key not in value:
            return _ABSENT
        value = value[key]
    return value


def _as_text(items: list[Any], source: Source, place: object) -> Any:
    """A chat's turns, or token ids. Any other list stays one."""
    if all(type(item) is int for item in items):
        if source.tokenizer is None:
            raise CdtrackError(
                f"{place} holds token ids. Set `tokenizer` in this source to the one that made them, so that they can be read as text."
            )
        return token_ids.decode(items, source.tokenizer, place)
    turns = [
        item.get("content", item.get("value", _ABSENT)) if isinstance(item, dict) else _ABSENT
        for item in items
    ]
    # A turn that only calls a tool has no text.
    return "\n\n".join(filter(None, turns)) if all(isinstance(turn, str | None) for turn in turns) else items


def cleaned(text: str, place: object) -> str:
    if len(text) > formats.LONGEST_DOCUMENT:
        raise formats.too_long(place)
    # UTF-16 without a byte-order mark is valid UTF-8, with a NUL after each letter.
    if len(text) > 20 and 3 * text.count("\0") > len(text):
        raise CdtrackError(
            f"{place} is full of NUL characters. If it is UTF-16, set `encoding` to 'utf-16-le'."
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff")
    # Some systems save a letter and its accent apart, which a tokenizer would read as other text.
    return unicodedata.normalize("NFC", _UNSTORABLE.sub("", text))
