"""A study from its TOML file or from a dict, or else a message for each mistake in it."""

import itertools
import os
import re
import reprlib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from cdtrack.domain.errors import CdtrackError
from cdtrack.study.spec import tables
from cdtrack.study.spec.limits import MOST_STUDY_BYTES, MOST_STUDY_LEVELS, MOST_STUDY_VALUES
from cdtrack.study.spec.study import Study
from cdtrack.study.spec.values import Name

# Stands for the file of a study that was given as a dict. Its folder is the working directory.
UNSAVED = Path("study")

_MOST_MISTAKES_SHOWN = 20
# A key such as a.b.c with too many parts. tomllib's memory grows with the square of their number.
_LONG_DOTTED_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|'[^'\n]*+'|"(?:[^"\\\n]|\\.)*+")[ \t]*+){{{MOST_STUDY_LEVELS}}}"""
)
_TABLES_BY_PLACE: dict[str, type[tables.Table]] = {
    "above the first [table]": Study,
    "under [data]": tables.Data,
    "under [mask]": tables.MaskOptions,
    "under [[models]]": tables.ModelEntry,
    "under [[data.sources]]": tables.Source,
    "under [[tasks]]": tables.Task,
    "under [topk]": tables.TopK,
    "under [[dictionaries]]": tables.SavedDictionary,
}
_WHAT_TO_ADD = {
    "data.sources": "a [[data.sources]] table, or remove [data]: tasks have keys of their own",
    "models": "a [[models]] table",
}


def read(given: Path | Mapping[str, Any]) -> tuple[Path, Study]:
    return (given, load(given)) if isinstance(given, Path) else (UNSAVED, of_keys(given))


def of_keys(given: Mapping[str, Any]) -> Study:
    """From what `tomllib` would read. Paths, tuples, ranges and arrays may stand for text and lists, and None for no key."""
    return _validated(given, UNSAVED)


def load(path: Path) -> Study:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_STUDY_BYTES + 1)
        if len(content) > MOST_STUDY_BYTES:
            raise CdtrackError(
                f"{path} has more than {MOST_STUDY_BYTES:,} bytes, the limit for a study file. "
                "Give the path of the TOML file that names your data and models."
            )
        text = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig"))
        if _LONG_DOTTED_KEY.search(text):
            raise _too_deep(path)
        given = tomllib.loads(text)
    except OSError as error:
        raise CdtrackError(f"Cannot read {path}: {error.strerror}. Give the path of a study file.") from None
    except UnicodeDecodeError:
        raise CdtrackError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise CdtrackError(f"{path} is not valid TOML: {error}. `cdtrack init` writes an example.") from None
    except RecursionError:
        raise _too_deep(path) from None
    return _validated(given, path)


def checked_name(name: str) -> str:
    try:
        return pydantic.TypeAdapter(Name).validate_python(name)
    except pydantic.ValidationError:
        raise CdtrackError(
            "A study's name must be visible text on one line, of at most 200 characters."
        ) from None


def _too_deep(path: Path) -> CdtrackError:
    return CdtrackError(
        f"{path} has lists or tables nested more than {MOST_STUDY_LEVELS} levels deep. "
        "No key takes such a value: remove it."
    )


def _as_toml_types(given: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A copy made of dicts, lists and scalars. The limits also stop an endless range, or a list that holds itself."""
    values_seen = itertools.count(1)

    def copy(value: Any, level: int) -> Any:
        if level > MOST_STUDY_LEVELS:
            raise _too_deep(path)
        if next(values_seen) > MOST_STUDY_VALUES:
            raise CdtrackError(
                f"{path} has more than {MOST_STUDY_VALUES:,} values. Shorten its lists, or divide it into several studies."
            )
        if isinstance(value, Mapping):
            return {str(key): copy(item, level + 1) for key, item in value.items() if item is not None}
        is_array = hasattr(value, "tolist")
        if isinstance(value, list | tuple | range) or (is_array and getattr(value, "ndim", 0) > 0):
            return [copy(item, level + 1) for item in value]
        if isinstance(value, int) and value.bit_length() > 1000:
            # Python refuses to print the largest of these, so no later message could show it.
            raise CdtrackError(f"{path} has a number of more than 300 digits. No key takes one: remove it.")
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value.tolist() if is_array else value

    return copy(given, 0)


def _validated(given: Mapping[str, Any], path: Path) -> Study:
    try:
        return Study.model_validate(_as_toml_types(given, path), context={"folder": path.absolute().parent})
    except pydantic.ValidationError as error:
        mistakes = [_mistake(detail)[:1000] for detail in error.errors()[:_MOST_MISTAKES_SHOWN]]
        if (unshown := error.error_count() - len(mistakes)) > 0:
            mistakes.append(f"and {unshown:,} more mistakes.")
        raise CdtrackError("\n".join(f"{path}: {mistake}" for mistake in mistakes)) from None


def _mistake(detail: Any) -> str:
    """One of pydantic's errors as a sentence that begins with its key, such as `models[0].layers`."""
    parts = (
        f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"] if str(part).strip()
    )
    place = "".join(parts).lstrip(".") or "the study"
    if detail["type"] == "value_error":
        return f"{place} {_misplaced(detail['ctx']['error']) or detail['ctx']['error']}"
    if detail["type"] == "missing":
        return f"{place} is missing. Add {_WHAT_TO_ADD.get(place, 'it')}."
    if detail["type"] == "too_short":
        return f"{place} is empty. Give at least one."
    written = reprlib.repr(detail["input"])
    if detail["type"] == "model_type":
        return f"{place} is {written}, but should be a table of keys."
    # pydantic's message reads "Input should be ...".
    return f"{place} is {written}, but {detail['msg'].split(' ', 1)[1]}."


def _misplaced(error: ValueError) -> str | None:
    """Where a key belongs, if it is unknown in its own table but known in another."""
    for place, table in _TABLES_BY_PLACE.items():
        if isinstance(error, tables.UnknownKey) and error.key in table.model_fields:
            return f"has the key {error.key!r}, which belongs {place}."
    return None
