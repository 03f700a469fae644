"""The study file: its keys, their defaults and their limits."""

import difflib
import os
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, ValidationInfo

from cdtrack.domain import catalogue, methods
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.plan import Condition

MOST_CELLS = 1_000_000
MOST_EXAMPLES = 100_000
MOST_TOKENS = 8192
MOST_TOKENS_IN_ALL = 100_000_000
MOST_CONCEPTS = 8192
MOST_SPARSE_CONCEPTS = 131_072
MOST_TOPK_TOKENS = 2_000_000_000
MOST_ROWS = 100_000
MOST_BUILTIN_ROWS = 10_000
_INTEGER = 2**31 - 1

T = TypeVar("T")


def suggestion(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(word.lower(), known, 1)
    return f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(known)}."


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _distinct(values: list[T]) -> list[T]:
    if repeated := [value for value, count in Counter(map(repr, values)).items() if count > 1]:
        raise ValueError(f"lists {repeated[0]} twice. Remove one.")
    return values


def _spelt(value: Any) -> Any:
    return value.strip().lower().replace("-", "_").replace(" ", "_") if isinstance(value, str) else value


def _choice(*known: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        name = _spelt(value)
        if name not in known:
            raise ValueError(f"is {value!r}, which is unknown. {suggestion(str(name), known)}")
        return name

    return BeforeValidator(check)


def _printable(text: str) -> str:
    if not text.strip() or any(ord(character) < 32 for character in text):
        raise ValueError("must be visible text on one line.")
    return text


def _beside_the_file(path: str, info: ValidationInfo) -> str:
    return str(beside((info.context or {}).get("folder", Path()), path))


def _folder_or_repository(name: str, info: ValidationInfo) -> str:
    path = _beside_the_file(name, info)
    return path if Path(path).exists() or name.startswith((".", "/", "~")) else name


def beside(folder: Path, path: str) -> Path:
    joined = folder / os.path.expanduser(path)  # noqa: PTH111 - Path's raises for an unknown user
    # A link's own name tells the format: DVC and the hub's cache link to files that are named by a hash.
    return joined.parent.resolve() / joined.name if joined.is_file() else joined.resolve()


Text = Annotated[str, AfterValidator(_printable)]
Name = Annotated[Text, Field(max_length=200)]
Location = Annotated[Text, AfterValidator(_beside_the_file)]
Count = Annotated[int, Field(ge=0, le=_INTEGER)]
Several = Annotated[list[T], BeforeValidator(_listed), Field(min_length=1), AfterValidator(_distinct)]


class _Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                if home := next((name for name, table in _HOMES.items() if key in table.model_fields), None):
                    raise ValueError(f"has the key {key!r}, which belongs {home}.")
                raise ValueError(f"has the unknown key {key!r}. {suggestion(key, cls.model_fields)}")
        return given


_Document = Annotated[str, _choice("file", "paragraph", "line")]
_OF_DATASETS = {"config", "split", "revision"}
_OF_FILES = {"format", "encoding", "delimiter", "quoted", "skip_rows", "document"}


class Origin(_Table):
    """The keys that sources and tasks have in common."""

    path: Location | None = None
    dataset: Text | None = None
    config: Text | None = None
    split: Text = "train"
    revision: Text | None = None
    format: Annotated[str, _choice("jsonl", "json", "csv", "tsv", "parquet", "txt", "arrow")] | None = None
    encoding: Text = "utf-8-sig"
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    quoted: bool = True
    skip_rows: Count = 0
    document: _Document = "file"
    max_documents: Annotated[int, Field(ge=1)] | None = None

    def _refuse(self, keys: set[str], owner: str) -> None:
        if misplaced := self.model_fields_set & keys:
            raise ValueError(f"has {min(misplaced)!r}, which only applies to {owner}. Remove it.")

    def _require_one_place(self, places: str) -> None:
        if (self.path is None) == (self.dataset is None):
            raise ValueError(f"needs either {places}.")
        self._refuse(*((_OF_DATASETS, "a hub `dataset`") if self.path else (_OF_FILES, "a `path`")))

    @property
    def label(self) -> str:
        return str(self.path or self.dataset)


class Source(Origin):
    column: Text = "text"
    tokenizer: Annotated[Text, AfterValidator(_folder_or_repository)] | None = None
    verbatim: bool = False

    @pydantic.model_validator(mode="after")
    def _one_place(self) -> Self:
        self._require_one_place("`path` or `dataset`")
        return self


def _shares(values: list[float]) -> list[float]:
    if len(values) != 3 or abs(sum(values) - 1) > 0.011:
        raise ValueError(
            f"is {values}, but should be three shares that add up to 1, such as [0.5, 0.25, 0.25]."
        )
    return values


_OF_PROMPTS = {"prompt", "answer", "foil", "suffix", "separator"}


class Task(Origin):
    name: Name
    builtin: Annotated[str, _choice(*catalogue.BUILTIN_TASKS)] | None = None
    rows: Annotated[int, Field(ge=40, le=MOST_BUILTIN_ROWS)] = 1000
    prompt: Text = "prompt"
    answer: Text = "answer"
    foil: Text = "foil"
    suffix: Text = "suffix"
    good: Text | None = None
    bad: Text | None = None
    group: Text = "group"
    document: _Document = "line"
    separator: Annotated[str, Field(max_length=100, pattern="^[^\0]*$")] = " "
    bos: bool | None = None
    tokens: Annotated[int, Field(ge=1, le=MOST_TOKENS)] = MOST_TOKENS
    splits: Annotated[list[Annotated[float, Field(gt=0)]], AfterValidator(_shares)] = [0.5, 0.25, 0.25]
    fit_on: Annotated[str, _choice("task", "data")] = "task"

    @pydantic.model_validator(mode="before")
    @classmethod
    def _named_as_its_builtin(cls, given: Any) -> Any:
        return {"name": given["builtin"]} | given if isinstance(given, dict) and "builtin" in given else given

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.builtin:
            self._refuse(
                {*Origin.model_fields, *_OF_PROMPTS, "good", "bad", "group"}, "a task without `builtin`"
            )
            return self
        self._require_one_place("`path`, `dataset` or `builtin`")
        self._refuse({"rows"}, "a `builtin` task. For a file's first rows, there is `max_documents`")
        if (self.good is None) != (self.bad is None):
            raise ValueError("needs both `good` and `bad`, or neither.")
        if self.good:
            self._refuse(_OF_PROMPTS, "a task without `good` and `bad`")
        return self


class Data(_Table):
    tokens: Annotated[int, Field(ge=4, le=MOST_TOKENS)] = 256
    train: Annotated[int, Field(ge=4, le=MOST_EXAMPLES)] = 2048
    calibration: Annotated[int, Field(ge=2, le=MOST_EXAMPLES)] = 512
    test: Annotated[int, Field(ge=2, le=MOST_EXAMPLES)] = 512
    sources: Several[Annotated[Source, BeforeValidator(lambda v: {"path": v} if isinstance(v, str) else v)]]

    @property
    def sizes(self) -> dict[str, int]:
        return {split: getattr(self, split) for split in catalogue.SPLITS}


class Mask(_Table):
    steps: Annotated[int, Field(ge=1, le=100_000)] = 128
    batch_size: Annotated[int, Field(ge=1, le=MOST_EXAMPLES)] = 32
    learning_rate: Annotated[float, Field(gt=0, le=100)] = 0.1
    precision: Annotated[str, _choice(*catalogue.PRECISIONS)] = "float32"
    keep_error: bool = False


_Weights = Annotated[str, _choice("safetensors", "bin")]


class Checkpoint(_Table):
    label: Name | None = None
    repo: Text | None = None
    revision: Text | None = None
    path: Location | None = None
    step: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    weights: _Weights | None = None

    @pydantic.model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.path and (self.repo or self.revision):
            raise ValueError("has a `path`, so it cannot have a `repo` or a `revision` too.")
        return self


# Tagged, so that an error speaks only of the form that was meant.
_CheckpointEntry = Annotated[
    Annotated[Name, Tag("")] | Annotated[Checkpoint, Tag(" ")],
    Discriminator(lambda value: " " if isinstance(value, dict | Checkpoint) else ""),
]
_Layers = Annotated[
    Annotated[Annotated[int, Field(ge=1)], Tag("")] | Annotated[Several[Count], Tag(" ")],
    Discriminator(lambda value: " " if isinstance(value, list) else ""),
]
_K = Annotated[int, Field(ge=1, le=MOST_SPARSE_CONCEPTS)]
_Concepts = Annotated[
    Annotated[_K, Tag("")] | Annotated[Several[_K], Tag(" ")],
    Discriminator(lambda value: " " if isinstance(value, list) else ""),
]


class Model(_Table):
    name: Name
    repo: Text | None = None
    path: Location | None = None
    checkpoints: Several[_CheckpointEntry] | None = None
    layers: _Layers = 6
    family: Name | None = None
    replicate_of: Name | None = None
    tokenizer: Text | None = None
    concepts: _Concepts | None = None
    sites: Several[Annotated[str, _choice(*catalogue.SITES)]] = ["mlp"]
    positions: Several[Annotated[str, _choice(*catalogue.POSITIONS)]] = ["target"]
    dtype: Annotated[str, _choice(*catalogue.DTYPES)] = "float32"
    kind: Annotated[Literal["causal", "masked"], _choice("causal", "masked")] | None = None
    weights: _Weights | None = None

    @pydantic.model_validator(mode="after")
    def _one_place(self) -> Self:
        placed = [isinstance(c, Checkpoint) and (c.repo or c.path) for c in self.checkpoints or [""]]
        if (self.repo and self.path) or not (self.repo or self.path or all(placed)):
            raise ValueError("needs either `repo` or `path`.")
        return self

    @property
    def largest_k(self) -> int | None:
        return max(self.concepts) if isinstance(self.concepts, list) else self.concepts

    def conditions(self, task: str | None = None) -> list[Condition]:
        """Only a list makes K an axis."""
        swept = sorted(self.concepts) if isinstance(self.concepts, list) else [None]
        return [Condition(task, *axes) for axes in product(self.sites, self.positions, swept)]


class TopK(_Table):
    concepts: _K | None = None
    active: Annotated[int, Field(ge=1, le=MOST_CONCEPTS)] = 32
    tokens: Annotated[int, Field(ge=1, le=MOST_TOPK_TOKENS)] = 2_000_000
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None


class SavedDictionary(_Table):
    name: Name
    format: Annotated[str, _choice("saelens", "sparsify")]
    path: Location | None = None
    repo: Text | None = None
    subfolder: Text | None = None
    revision: Text | None = None
    model: Name
    site: Annotated[str, _choice(*catalogue.SITES)]
    layer: Count
    checkpoint: Name | None = None
    centred: bool | None = None

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.path is None) == (self.repo is None):
            raise ValueError("needs either `path` or `repo`.")
        if self.path and self.revision:
            raise ValueError("has a `path`, so it cannot have a `revision` too.")
        if _spelt(self.name) in catalogue.METHODS:
            raise ValueError(f"has the name {self.name!r}, which is a method's. Rename it.")
        return self


def _method(value: Any, info: ValidationInfo) -> Any:
    """A plug-in and a saved dictionary keep their spelling."""
    if "dictionaries" not in info.data:
        # They have an error of their own.
        return value
    others = [
        *(one.name for one in info.data["dictionaries"]),
        *(one.name for one in methods.plug_ins().values()),
    ]
    if value in others:
        return value
    if _spelt(value) not in catalogue.METHODS:
        raise ValueError(
            f"is {value!r}, which is unknown. {suggestion(str(_spelt(value)), [*catalogue.METHODS, *others])} "
            "Another package's method must be installed here, and a saved autoencoder needs a [[dictionaries]] table."
        )
    return _spelt(value)


class Study(_Table):
    name: Name
    dictionaries: Annotated[list[SavedDictionary], BeforeValidator(_listed)] = []
    methods: Several[Annotated[str, BeforeValidator(_method)]] = list(catalogue.DEFAULT_METHODS)
    objectives: Several[Annotated[str, _choice(*catalogue.OBJECTIVES)]] = list(catalogue.DEFAULT_OBJECTIVES)
    penalties: Several[Annotated[float, Field(ge=0, le=1e6), AfterValidator(abs)]] = [0.001]
    seeds: Several[Count] = [0]
    priority: Annotated[int, Field(ge=-_INTEGER, le=_INTEGER)] = 0
    generation: Count = 0
    effects: bool = False
    data: Data | None = None
    tasks: Annotated[list[Task], BeforeValidator(_listed)] = []
    mask: Mask = Mask()
    topk: TopK = TopK()
    models: Several[Model]

    @property
    def unpooled_methods(self) -> list[str]:
        """Statistics over all methods are of one kind: the factorisations, or else the autoencoders, or else the baselines."""
        sparse = {catalogue.TOPK, *(entry.name for entry in self.dictionaries)}
        kinds = {name: 2 if name in catalogue.BASELINES else int(name in sparse) for name in self.methods}
        return [name for name, kind in kinds.items() if kind > min(kinds.values())]

    def objectives_of(self, task: str | None) -> list[str]:
        """None stands for the plain text."""
        if task is None:
            return [name for name in self.objectives if name != catalogue.TASK and self.data]
        return (
            self.objectives if "objectives" in self.model_fields_set else [*catalogue.DEFAULT_TASK_OBJECTIVES]
        )

    def model(self, name: str) -> Model:
        return next(model for model in self.models if model.name == name)

    @property
    def fitted_methods(self) -> set[str]:
        """Those whose K is the model's `concepts`."""
        own_k = {
            catalogue.NEURONS,
            *[catalogue.TOPK] * bool(self.topk.concepts),
            *(one.name for one in self.dictionaries),
        }
        return set(self.methods) - own_k

    @property
    def measured(self) -> list[str | None]:
        """The names of the tasks, after None if the plain text has cells."""
        return [name for name in (None, *(task.name for task in self.tasks)) if self.objectives_of(name)]

    @pydantic.model_validator(mode="after")
    def _has_something_to_measure(self) -> Self:
        if not self.data and not self.tasks:
            raise ValueError("has nothing to measure. Add a [[data.sources]] table or a [[tasks]] table.")
        if catalogue.TASK in self.objectives and not self.tasks:
            raise ValueError("has the objective 'task', and no task. Add a [[tasks]] table.")
        if len({task.name for task in self.tasks}) < len(self.tasks):
            raise ValueError("has two tasks with one name. Rename one.")
        if not self.data and (shared := [task.name for task in self.tasks if task.fit_on == "data"]):
            raise ValueError(
                f"fits the task {shared[0]!r} on data, and has none. Add a [[data.sources]] table."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        originals = {model.name: model.replicate_of for model in self.models}
        if len(originals) < len(self.models):
            raise ValueError("has two models with one name. Rename one.")
        for name, original in originals.items():
            if original and originals.get(original, "absent") is not None:
                raise ValueError(
                    f"says that {name} is a replicate of {original!r}. "
                    "Name another model of this study, which is no replicate itself."
                )
        total = sum(self.data.sizes.values()) * self.data.tokens * len(self.seeds) if self.data else 0
        if total > MOST_TOKENS_IN_ALL:
            raise ValueError(
                f"asks for {total:,} tokens over all examples and seeds; the limit is {MOST_TOKENS_IN_ALL:,}. "
                "Lower one of the three."
            )
        return self


_HOMES: dict[str, type[_Table]] = {
    "above the first [table]": Study,
    "under [data]": Data,
    "under [mask]": Mask,
    "under [[models]]": Model,
    "under [[data.sources]]": Source,
    "under [[tasks]]": Task,
    "under [topk]": TopK,
    "under [[dictionaries]]": SavedDictionary,
}
_MISSING = {
    "data.sources": "a [[data.sources]] table, or remove [data]: tasks have keys of their own",
    "models": "a [[models]] table",
}


# Stands for the file of a study that has none. Its folder is the working directory.
UNSAVED = Path("study")


def checked_name(name: str) -> str:
    try:
        return pydantic.TypeAdapter(Name).validate_python(name)
    except pydantic.ValidationError:
        raise CdtrackError(
            "A study's name must be visible text on one line, of at most 200 characters."
        ) from None


def read(given: Path | Mapping[str, Any]) -> tuple[Path, Study]:
    return (given, load(given)) if isinstance(given, Path) else (UNSAVED, of_keys(given))


def of_keys(given: Mapping[str, Any]) -> Study:
    """From what `tomllib` would read. Paths, tuples, ranges and arrays may stand for text and lists, and None for no key."""
    return _validated(_plain(given), UNSAVED)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(one) for key, one in value.items() if one is not None}
    if isinstance(value, list | tuple | range):
        return [_plain(one) for one in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def load(path: Path) -> Study:
    try:
        given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise CdtrackError(f"Cannot read {path}: {error.strerror}. Give the path of a study file.") from None
    except UnicodeDecodeError:
        raise CdtrackError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise CdtrackError(f"{path} is not valid TOML: {error}. `cdtrack init` writes an example.") from None
    return _validated(given, path)


def _validated(given: dict[str, Any], path: Path) -> Study:
    try:
        return Study.model_validate(given, context={"folder": path.absolute().parent})
    except pydantic.ValidationError as error:
        raise CdtrackError("\n".join(f"{path}: {_problem(one)}" for one in error.errors())) from None


def _problem(error: Any) -> str:
    parts = (
        f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"] if str(part).strip()
    )
    place = "".join(parts).lstrip(".") or "the study"
    if error["type"] == "value_error":
        return f"{place} {error['ctx']['error']}"
    if error["type"] == "missing":
        return f"{place} is missing. Add {_MISSING.get(place, 'it')}."
    if error["type"] == "too_short":
        return f"{place} is empty. Give at least one."
    if error["type"] == "model_type":
        return f"{place} is {error['input']!r}, but should be a table of keys."
    return f"{place} is {error['input']!r}, but {error['msg'].split(' ', 1)[1]}."
