"""The study file's tables: their keys, their defaults, and the rules between keys."""

from collections.abc import Collection
from itertools import product
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from cdtrack.domain import catalogue
from cdtrack.domain.errors import suggestion
from cdtrack.domain.plan import Condition
from cdtrack.study.spec import limits
from cdtrack.study.spec.values import (
    Count,
    Location,
    Name,
    Several,
    Text,
    folder_or_repository,
    head_name,
    known_encoding,
    normalised,
    one_of,
)


class UnknownKey(ValueError):
    def __init__(self, key: str, known: Collection[str]) -> None:
        super().__init__(f"has the unknown key {key!r}. {suggestion(key, known)}")
        self.key = key


class Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKey(key, cls.model_fields)
        return given


_Document = Annotated[str, one_of("file", "paragraph", "line")]
_DATASET_KEYS = {"config", "split", "revision"}
_FILE_KEYS = {"format", "encoding", "delimiter", "quoted", "skip_rows", "document"}


class Origin(Table):
    """Where rows come from, and how they are read: the keys that sources and tasks have in common."""

    path: Location | None = None
    dataset: Text | None = None
    config: Text | None = None
    split: Text = "train"
    revision: Text | None = None
    format: Annotated[str, one_of("jsonl", "json", "csv", "tsv", "parquet", "txt", "arrow")] | None = None
    encoding: Annotated[Text, AfterValidator(known_encoding)] = "utf-8-sig"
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
        if self.path:
            self._refuse(_DATASET_KEYS, "a hub `dataset`")
        else:
            self._refuse(_FILE_KEYS, "a `path`")

    @property
    def label(self) -> str:
        return str(self.path or self.dataset)


class Source(Origin):
    column: Text = "text"
    tokenizer: Annotated[Text, AfterValidator(folder_or_repository)] | None = None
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


_PROMPT_KEYS = {"prompt", "answer", "foil", "suffix", "separator", "counterfactual", "chat", "token_ids"}


class Task(Origin):
    name: Name
    builtin: Annotated[str, one_of(*catalogue.BUILTIN_TASKS)] | None = None
    rows: Annotated[int, Field(ge=40, le=limits.MOST_BUILTIN_ROWS)] = 1000
    prompt: Text = "prompt"
    answer: Text = "answer"
    foil: Text = "foil"
    suffix: Text = "suffix"
    good: Text | None = None
    bad: Text | None = None
    group: Text = "group"
    counterfactual: Text = "counterfactual"
    ablation: Annotated[str, one_of(*catalogue.ABLATIONS)] | None = None
    split_by: Text | None = None
    chat: bool = False
    field: Text | None = None
    token_ids: bool | None = None
    document: _Document = "line"
    separator: Annotated[str, Field(max_length=100, pattern="^[^\0]*$")] = " "
    bos: bool | None = None
    tokens: Annotated[int, Field(ge=1, le=limits.MOST_TOKENS)] = limits.MOST_TOKENS
    splits: Annotated[list[Annotated[float, Field(gt=0)]], AfterValidator(_shares)] = [0.5, 0.25, 0.25]
    fit_on: Annotated[str, one_of("task", "data")] = "task"

    @pydantic.model_validator(mode="before")
    @classmethod
    def _named_as_its_builtin(cls, given: Any) -> Any:
        return {"name": given["builtin"]} | given if isinstance(given, dict) and "builtin" in given else given

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.builtin:
            self._refuse(
                {*Origin.model_fields, *_PROMPT_KEYS, "good", "bad", "group", "split_by", "field"},
                "a task without `builtin`",
            )
            return self
        self._require_one_place("`path`, `dataset` or `builtin`")
        self._refuse({"rows"}, "a `builtin` task. For a file's first rows, there is `max_documents`")
        if (self.good is None) != (self.bad is None):
            raise ValueError("needs both `good` and `bad`, or neither.")
        if self.good:
            self._refuse(_PROMPT_KEYS, "a task without `good` and `bad`")
        return self


class Data(Table):
    tokens: Annotated[int, Field(ge=4, le=limits.MOST_TOKENS)] = 256
    train: Annotated[int, Field(ge=4, le=limits.MOST_EXAMPLES)] = 2048
    calibration: Annotated[int, Field(ge=2, le=limits.MOST_EXAMPLES)] = 512
    test: Annotated[int, Field(ge=2, le=limits.MOST_EXAMPLES)] = 512
    sources: Several[Annotated[Source, BeforeValidator(lambda v: {"path": v} if isinstance(v, str) else v)]]

    @property
    def sizes(self) -> dict[str, int]:
        return {split: getattr(self, split) for split in catalogue.SPLITS}


class MaskOptions(Table):
    steps: Annotated[int, Field(ge=1, le=100_000)] = 128
    batch_size: Annotated[int, Field(ge=1, le=limits.MOST_EXAMPLES)] = 32
    learning_rate: Annotated[float, Field(gt=0, le=100)] = 0.1
    precision: Annotated[str, one_of(*catalogue.PRECISIONS)] = "float32"
    keep_error: bool = False


_Weights = Annotated[str, one_of("safetensors", "bin")]


class CheckpointEntry(Table):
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


# These keys take two forms. With a discriminator, pydantic reports errors only for the form that was written.
# It puts the form's tag into the error's place, so the tags are blank.
_NameOrTable = Annotated[
    Annotated[Name, Tag("")] | Annotated[CheckpointEntry, Tag(" ")],
    Discriminator(lambda value: " " if isinstance(value, dict | CheckpointEntry) else ""),
]
_Layers = Annotated[
    Annotated[Annotated[int, Field(ge=1)], Tag("")] | Annotated[Several[Count], Tag(" ")],
    Discriminator(lambda value: " " if isinstance(value, list) else ""),
]
_K = Annotated[int, Field(ge=1, le=limits.MOST_SPARSE_CONCEPTS)]
_Concepts = Annotated[
    Annotated[_K, Tag("")] | Annotated[Several[_K], Tag(" ")],
    Discriminator(lambda value: " " if isinstance(value, list) else ""),
]


ALL_CHECKPOINTS = "all"


class ModelEntry(Table):
    name: Name
    repo: Text | None = None
    path: Location | None = None
    checkpoints: Several[_NameOrTable] | None = None
    layers: _Layers = 6
    family: Name | None = None
    replicate_of: Name | None = None
    tokenizer: Text | None = None
    base: Text | None = None
    adapter: bool | None = None
    concepts: _Concepts | None = None
    sites: Several[Annotated[str, one_of(*catalogue.SITES)]] = ["mlp"]
    heads: Several[Annotated[str, BeforeValidator(head_name)]] | None = None
    positions: Several[Annotated[str, one_of(*catalogue.POSITIONS)]] = ["target"]
    dtype: Annotated[str, one_of(*catalogue.DTYPES)] = "float32"
    kind: Annotated[Literal["causal", "masked"], one_of("causal", "masked")] | None = None
    weights: _Weights | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _all_of_a_folder(cls, given: Any) -> Any:
        """A folder's checkpoints are all taken anyway."""
        is_all = isinstance(given, dict) and given.get("checkpoints") == ALL_CHECKPOINTS and "path" in given
        return given | {"checkpoints": None} if is_all else given

    @pydantic.model_validator(mode="after")
    def _one_place(self) -> Self:
        placed = [isinstance(c, CheckpointEntry) and (c.repo or c.path) for c in self.checkpoints or [""]]
        if (self.repo and self.path) or not (self.repo or self.path or all(placed)):
            raise ValueError("needs either `repo` or `path`.")
        return self

    @pydantic.model_validator(mode="after")
    def _names_its_heads(self) -> Self:
        if (catalogue.HEAD in self.sites) != bool(self.heads):
            raise ValueError('needs both sites = "head" and a list such as heads = ["9.6"], or neither.')
        return self

    @property
    def names_its_sites(self) -> bool:
        """Whether it gives a grid, where a search would choose the sites."""
        return bool(self.model_fields_set & {"layers", "sites", "positions"}) or isinstance(
            self.concepts, list
        )

    @property
    def head_layers(self) -> dict[str, list[int]]:
        """The layers of each site that is a head."""
        layers: dict[str, list[int]] = {}
        for layer, head in sorted(tuple(map(int, name.split("."))) for name in self.heads or ()):
            layers.setdefault(catalogue.head_site(head), []).append(layer)
        return layers

    @property
    def each_site(self) -> list[str]:
        return [
            each for site in self.sites for each in (self.head_layers if site == catalogue.HEAD else [site])
        ]

    def count_sites(self, layers: list[int]) -> int:
        """In one checkpoint, counted once for each choice of positions and K."""
        return sum(len(self.head_layers.get(condition.site, layers)) for condition in self.conditions())

    @property
    def largest_k(self) -> int | None:
        return max(self.concepts) if isinstance(self.concepts, list) else self.concepts

    def conditions(self, task: str | None = None) -> list[Condition]:
        """Each choice of site, positions and K. K counts as a choice only if `concepts` is a list."""
        swept = sorted(self.concepts) if isinstance(self.concepts, list) else [None]
        return [
            Condition(task, k, site=site, positions=positions)
            for site, positions, k in product(self.each_site, self.positions, swept)
        ]


class TopK(Table):
    concepts: _K | None = None
    active: Annotated[int, Field(ge=1, le=limits.MOST_CONCEPTS)] = 32
    tokens: Annotated[int, Field(ge=1, le=limits.MOST_TOPK_TOKENS)] = 2_000_000
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None


class SavedDictionary(Table):
    name: Name
    format: Annotated[str, one_of("saelens", "sparsify")]
    path: Location | None = None
    repo: Text | None = None
    subfolder: Text | None = None
    revision: Text | None = None
    model: Name
    site: Annotated[str, one_of(*catalogue.WHOLE_SITES)]
    layer: Count
    checkpoint: Name | None = None
    centred: bool | None = None

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.path is None) == (self.repo is None):
            raise ValueError("needs either `path` or `repo`.")
        if self.path and self.revision:
            raise ValueError("has a `path`, so it cannot have a `revision` too.")
        if normalised(self.name) in catalogue.METHODS:
            raise ValueError(f"has the name {self.name!r}, which is a method's. Rename it.")
        return self
