"""Streams the rows of one text file, in any format. A row is a string, a record of columns, or None."""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import ijson

from cdtrack.domain.errors import CdtrackError, first_line
from cdtrack.study.spec import Origin, Source

LONGEST_DOCUMENT = 50_000_000
_OTHER_SUFFIXES = {"ndjson": "jsonl", "text": "txt", "md": "txt", "tab": "tsv"}

# From a table's header, and what else to try if it lacks one, to the columns that are wanted.
Pick = Callable[[list[str], str], list[str]]
# Each row after its place, such as "line 3".
Rows = Iterator[tuple[str, Any]]


def of(path: Path) -> str | None:
    """The format that a file's name stands for."""
    name = Path(path.name.lower())
    suffix = Path(name.stem if name.suffix in _DECOMPRESSORS else name).suffix.lstrip(".")
    suffix = _OTHER_SUFFIXES.get(suffix, suffix)
    return suffix if suffix in _READERS else None


def was_always_read(path: Path) -> bool:
    """Whether 0.1.0 knew such a file. It skipped the others in a folder, and that folder's sample must not change."""
    return path.suffix.lower() not in {*_DECOMPRESSORS, ".arrow"} - {".gz"}


def rows(path: Path, source: Origin, pick: Pick) -> Rows:
    name = source.format or of(path)
    if name is None:
        raise CdtrackError(
            f"{path}: its name shows no format. Set `format` to one of: {', '.join(_READERS)}."
        )
    try:
        "a".encode(source.encoding)
    except LookupError:
        raise CdtrackError(
            f"{path}: `encoding` is {source.encoding!r}, which is unknown. Try 'cp1252'."
        ) from None
    try:
        yield from _READERS[name](path, source, pick)
    except UnicodeError:
        raise CdtrackError(
            f"{path} is not {source.encoding.removesuffix('-sig')} text. "
            "Set `encoding`, such as 'cp1252' or 'utf-16', or save the file as UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise CdtrackError(
            f"Cannot read {path}: {first_line(error)}. Check that the file is whole."
        ) from None


def find_column(columns: Iterable[str], wanted: str, place: object) -> str | None:
    """The column's name as the data spell it."""
    matches = [name for name in columns if name.strip().casefold() == wanted.strip().casefold()]
    if len(matches) > 1 and matches.count(wanted) != 1:
        raise CdtrackError(f"{place} has several columns called {wanted!r}. Rename all but one.")
    return wanted if wanted in matches else next(iter(matches), None)


def no_column(columns: Iterable[str], wanted: str, place: object, fix: str) -> CdtrackError:
    found = ", ".join(repr(name[:40]) for name in itertools.islice(columns, 12))
    return CdtrackError(f"{place} has no column {wanted!r}; it has {found}. {fix}.")


def too_long(
    place: object, fix: str = "Divide it; for plain text, set `document` to 'paragraph' or 'line'"
) -> CdtrackError:
    return CdtrackError(f"{place} has a document of more than {LONGEST_DOCUMENT:,} characters. {fix}.")


def counted(rows: Iterable[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _by_arrow(codec: str) -> Callable[[Path], Any]:
    def opened(path: Path) -> Any:
        import pyarrow

        return pyarrow.input_stream(path, compression=codec, buffer_size=2**20)

    return opened


def _unzipped(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [
            name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")
        ]
        if len(names) != 1:
            raise CdtrackError(f"{path} holds {len(names)} files. Unpack it, and name the folder.")
        return archive.open(names[0])


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".zip": _unzipped,
    ".xz": lzma.open,
    ".lzma": lzma.open,
    ".zst": _by_arrow("zstd"),
    ".zstd": _by_arrow("zstd"),
    ".lz4": _by_arrow("lz4"),
}


def _open(path: Path, source: Origin) -> IO[str]:
    stream = _DECOMPRESSORS.get(path.suffix.lower(), lambda plain: plain.open("rb"))(path)
    # A byte-order mark is no part of the text, also when the user names UTF-8 outright.
    return io.TextIOWrapper(
        stream, "utf-8-sig" if codecs.lookup(source.encoding).name == "utf-8" else source.encoding
    )


def _lines(path: Path, source: Origin) -> Iterator[str]:
    with _open(path, source) as stream:
        for line in itertools.islice(
            iter(lambda: stream.readline(LONGEST_DOCUMENT + 1), ""), source.skip_rows, None
        ):
            if len(line) > LONGEST_DOCUMENT:
                raise too_long(path)
            yield line


def _plain(path: Path, source: Origin, _pick: Pick) -> Rows:
    parts: list[str] = []
    size, first = 0, source.skip_rows + 1
    for line in _lines(path, source):
        parts.append(line)
        size += len(line)
        if size > LONGEST_DOCUMENT:
            raise too_long(path)
        if source.document == "line" or (source.document == "paragraph" and line.isspace()):
            yield f"line {first}", "".join(parts)
            parts, size, first = [], 0, first + len(parts)
    yield f"line {first}", "".join(parts)


def _json_lines(path: Path, source: Origin, _pick: Pick) -> Rows:
    for number, line in enumerate(_lines(path, source), source.skip_rows + 1):
        try:
            # Files that were joined with `cat` keep their byte-order marks.
            line = line.removeprefix("\ufeff")
            yield f"line {number}", json.loads(line, strict=False) if line.strip() else None
        except (ValueError, RecursionError) as error:
            raise CdtrackError(
                f"{path}, line {number}, is not JSON: {getattr(error, 'msg', error)}. Mend the line, or set `format`."
            ) from None


def _json(path: Path, source: Origin, _pick: Pick) -> Rows:
    """An array of rows, or one row after another: JSON Lines is often saved under this name."""
    in_this_row, given, is_array = 0, 0, False

    class Recoded:
        def read(self, size: int) -> bytes:
            nonlocal in_this_row
            in_this_row += size
            if in_this_row > LONGEST_DOCUMENT:
                raise too_long(
                    path, "Save it as an array of rows, or as JSON Lines, with one document to a row"
                )
            return stream.read(size).encode()

    with _open(path, source) as stream:
        try:
            events = ijson.parse(Recoded(), multiple_values=True)
            first = list(itertools.islice(events, 1))
            is_array = first == [("", "start_array", None)]
            for numbered in counted(ijson.items(itertools.chain(first, events), "item" if is_array else "")):
                in_this_row = 0
                given += numbered[1] is not None
                yield numbered
        except ijson.JSONError as error:
            if is_array or not _starts_with_a_whole_row(path, source):
                raise CdtrackError(
                    f"{path} is not JSON after its row {given:,}: {_cause(error)}. Mend it, or set `format`."
                ) from None
            # Python's own writer gives NaN and integers of any size, which only its own reader takes.
            lines = _json_lines(path, source.model_copy(update={"skip_rows": 0}), _pick)
            yield from itertools.islice((one for one in lines if one[1] is not None), given, None)


def _starts_with_a_whole_row(path: Path, source: Origin) -> bool:
    with _open(path, source) as stream:
        try:
            return isinstance(json.loads(stream.readline(LONGEST_DOCUMENT)), dict | str)
        except (ValueError, RecursionError):
            return False


def _cause(error: Exception) -> str:
    """ijson's message may be bytes."""
    text = error.args[0] if error.args else ""
    return first_line(Exception(text.decode(errors="replace") if isinstance(text, bytes) else text))


def _delimited(default: str) -> Callable[[Path, Origin, Pick], Rows]:
    def read(path: Path, source: Origin, pick: Pick) -> Rows:
        csv.field_size_limit(LONGEST_DOCUMENT)
        delimiter, latest, number = source.delimiter or default, "", source.skip_rows

        def lines() -> Iterator[str]:
            nonlocal latest, number
            for latest in _lines(path, source):
                number += 1
                yield latest

        def filled(skip_spaces: bool) -> Iterator[list[str]]:
            quoting: Any = csv.QUOTE_MINIMAL if source.quoted else csv.QUOTE_NONE
            reader = csv.reader(
                remaining, delimiter=delimiter, quoting=quoting, skipinitialspace=skip_spaces, strict=True
            )
            return (row for row in reader if any(field.strip() for field in row))

        remaining = lines()
        try:
            if (header := next(filled(skip_spaces=True), None)) is None:
                return
            hint = (
                ", or `delimiter` if the file uses another, or `skip_rows` if a title stands above the header"
            )
            places = {column: header.index(column) for column in pick(header, hint)}
            # In a task, a space that begins a field is part of a token, unless the header has such spaces too.
            for row in filled(isinstance(source, Source) or f"{delimiter} " in latest):
                # Spreadsheets add empty fields at the end of a row, or of the header.
                if any(field.strip() for field in row[len(header) :] + header[len(row) :]):
                    raise csv.Error(f"it has {len(row)} fields, and the header has {len(header)}")
                yield f"line {number}", {column: row[place] for column, place in places.items()}
        except csv.Error as error:
            raise CdtrackError(
                f"{path}, line {number}: {error}. Quote fields that hold the delimiter "
                "or a line break, set `delimiter`, or set `quoted = false` if quotation marks are part of the text."
            ) from None

    return read


def _parquet(path: Path, source: Origin, pick: Pick) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            batches = file.iter_batches(256, columns=pick(file.schema_arrow.names, ""), use_threads=False)
            yield from counted(row for batch in batches for row in batch.to_pylist())
    except pyarrow.ArrowException as error:
        raise CdtrackError(
            f"{path} is not a Parquet file: {first_line(error)}. Mend it, or set `format`."
        ) from None


def _arrow(path: Path, source: Origin, pick: Pick) -> Rows:
    """As `datasets` saves it, which is Arrow's stream format."""
    import pyarrow

    try:
        with pyarrow.ipc.open_stream(pyarrow.OSFile(str(path))) as batches:
            columns = pick(batches.schema.names, "")
            yield from counted(row for batch in batches for row in batch.select(columns).to_pylist())
    except pyarrow.ArrowException as error:
        raise CdtrackError(
            f"{path} is not a file of `save_to_disk`: {first_line(error)}. Mend it, or save it as Parquet."
        ) from None


_READERS: dict[str, Callable[[Path, Origin, Pick], Rows]] = {
    "jsonl": _json_lines,
    "json": _json,
    "csv": _delimited(","),
    "tsv": _delimited("\t"),
    "parquet": _parquet,
    "txt": _plain,
    "arrow": _arrow,
}
